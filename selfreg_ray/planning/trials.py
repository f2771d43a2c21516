"""Chooses the next piece of work among the trials: a new one, or a paused one that goes on."""

from collections import Counter

from selfreg_ray.planning.budget import Budget
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.policy import Policy, least_ended
from selfreg_ray.planning.predictor import Predictor
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.rungs import Rungs
from selfreg_ray.planning.sampler import Sampler
from selfreg_ray.store.records import OUT_OF_TIME, Record
from selfreg_ray.store.run import trial_id
from selfreg_ray.training.reports import Trained

# After this many failures with no trial through, the rest would fail too.
FAILURES = 3


class Trials:
    def __init__(self, search: PreparedSearch, ledger: Ledger) -> None:
        self._search, self._ledger, self._manifest = search, ledger, ledger.manifest
        self._limits, self._rungs = search.spec.search, Rungs.of(search.spec)
        self._pauses = (
            self._limits.prune and len(search.objectives) == 1 and bool(search.space.searched)
        )
        self._pauses &= self._limits.trials > 1
        self._predictor = Predictor(self._manifest, self._rungs)
        self._sampler = Sampler(search, self._manifest, ledger.trials, self._predictor)
        self.policy, self.budget = Policy(self._rungs, self._predictor), Budget(search, ledger)
        self.states: Counter[str] = Counter()
        self._state_of: dict[str, str] = {}
        # Those that are on their way to their end without another pause.
        self._ending: set[str] = set()
        # The same, and those that have ended since.
        self._sent_to_end: set[str] = set()
        for trial in ledger.trials:
            self.tell(trial)

    def tell(self, trial: Record) -> None:
        """Called whenever a trial starts, goes on, pauses or ends."""
        before = self._state_of.get(trial.id)
        self.states.subtract([before] if before else [])
        self.states[trial.state] += 1
        self._state_of[trial.id] = trial.state
        self._ending.discard(trial.id)
        if trial.state != "paused" and trial.until is None:
            self._sent_to_end.add(trial.id)
            if not trial.finished:
                self._ending.add(trial.id)
        self.budget.count(trial)
        self.policy.tell(trial)
        self._predictor.tell(trial)
        if before != "paused":
            self._sampler.tell(trial)

    @property
    def may_draw(self) -> bool:
        failed, begun = self.states["failed"], len(self._ledger.trials)
        unfinished = self.states["pending"] + self.states["running"]
        hopeless = failed >= FAILURES and failed + unfinished == begun
        return begun < self._limits.trials and not self._manifest.ended and not hopeless

    def next_work(self, slots: int) -> list[Record]:
        """A trial, after any stages that it needs. Empty if none should train now."""
        budget, begun = self.budget, len(self._ledger.trials)
        first_cost = min(budget.least_cost, 1) if self._pauses else 1
        # Without pauses, a last trial is worth starting even if it will be cut short.
        shortest = min(first_cost, 0.5) * budget.training_seconds
        if begun and budget.seconds_for_trials(slots) <= shortest:
            self._end(f"The time budget ended the search after {begun} trials.")
            if self.states["complete"] or budget.seconds_for_trials(slots) <= 0:
                return []
        work, finishing = budget.work_for_trials(slots), self._finishing(slots)
        spare = work - sum(budget.cost(trial, None) for trial in finishing)
        if finishing and budget.is_last_call(finishing, first_cost, slots):
            return [self._go_on(finishing[0], None)]
        if spare >= 1 and self._long_shot_is_due(slots):
            return [self._go_on(self.policy.most_promising([*self.policy.paused.values()]), None)]

        def affordable(trial: Record) -> bool:
            cost = budget.cost(trial, self._rungs.next_pause(trial))
            return cost <= (work if trial in finishing else spare) + 1e-9

        if trial := self.policy.promotion(affordable):
            return [self._go_on(trial, self._rungs.next_pause(trial))]
        if begun and spare < first_cost - 1e-9:
            self._end(f"The budget ended the search after {begun} trials.")
        if self.may_draw and (records := self._draw(spare)):
            return records
        # No more will come, so the best must end, and so must the defaults that it is held against.
        if self.states["pending"] + self.states["running"] > len(self._ending):
            return []
        defaults = self.policy.paused.get(self._manifest.defaults or "")
        affords_defaults = defaults and budget.cost(defaults, None) <= spare
        last = [*finishing, *([defaults] if defaults and affords_defaults else [])]
        return [self._go_on(last[0], None)] if last else []

    def stop_surplus(self, everything: bool = False) -> list[Record]:
        """Ends the paused trials that there is no room to keep, and returns them."""
        paused = self.policy.paused.values()
        hopeless = self.policy.hopeless(self._limits.paused, self._manifest.defaults)
        stopped = list(paused if everything else hopeless)
        for trial in stopped:
            self.stop(trial, "it fell behind")
            self.tell(trial)
        return stopped

    def stop(self, trial: Record, reason: str = OUT_OF_TIME) -> None:
        ending = Trained(trial.step, state="pruned", reason=reason)
        if trial.history and trial.best_epoch is None:
            ending.state, ending.reason = "rejected", trial.history[-1].breach
        self._ledger.apply(trial, ending)

    def _long_shot_is_due(self, slots: int) -> bool:
        """Whether a paused trial should be trained to its end, though it has not earned that."""
        due = len(self._sent_to_end) < least_ended(len(self._ledger.trials))
        in_time = self.budget.seconds_for_trials(slots) > 2 * self.budget.training_seconds
        return due and in_time and self.may_draw and bool(self.policy.paused)

    def _finishing(self, slots: int) -> list[Record]:
        """The paused trials that must still end, for a winner and for enough finalists."""
        limited = self._limits.budget or self._limits.time
        finalists = self.budget.reserved(slots).finalists if limited else self._limits.confirm
        lacking = min(max(finalists, 1), 2) - self.states["complete"] - len(self._ending)
        if len(self._search.methods) > 1 and self.states["complete"]:
            # Each method's defaults have ended without earning it, and so has every probe.
            ended = (
                t for t in self._ledger.trials if t.state == "complete" or t.id in self._ending
            )
            earned = sum(
                t.params not in self._search.starts and t.planned_epochs > 1 for t in ended
            )
            lacking = min(finalists, 2) - earned
        return self.policy.furthest_first()[:lacking] if lacking > 0 else []

    def _end(self, why: str) -> None:
        if self.may_draw:
            self._manifest.ended = why

    def _go_on(self, trial: Record, until: float | None) -> Record:
        trial.state, trial.until = "pending", until
        self.tell(trial)
        return trial

    def _draw(self, spare: float) -> list[Record]:
        manifest, search, begun = self._manifest, self._search, len(self._ledger.trials)
        if (params := self._sampler.draw()) is None:
            self._end(f"The search space is used up, after {begun} trials.")
            return []
        lost = [name for name in manifest.given_up if name not in self._ledger.records]
        name = min(lost, default=trial_id(begun))
        records, several = search.trial_records(params, name), len(search.methods) > 1
        if name == trial_id(0) and params == search.space.defaults() and not several:
            manifest.defaults = name
            self._ledger.save_manifest()
        # Each method is trained to its end once, as its early scores may not compare with others'.
        whole = several and params in search.starts and spare >= 1
        if self._pauses and not whole:
            records[-1].until = self._rungs.next_pause(records[-1])
        self.tell(records[-1])
        return records
