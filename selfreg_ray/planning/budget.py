"""Shares a search's trainings and time between its trials and their confirmation."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.rungs import SHARES
from selfreg_ray.store.records import Record

# Kept back for test scores and for stopping Ray: a share of the time, and seconds.
CLOSING = (0.02, 1.5)
# The most that a stage gets of the time that is left, since the trials come only after it.
STAGE_SHARE = 0.5
# How much slower than expected a trial may be, and still end in time.
_SLACK = 1.15


class Design(NamedTuple):
    """What confirmation trains: so many trials, and the baseline if any, on so many seeds."""

    finalists: int
    seeds: int
    trainings: int


def design(search: PreparedSearch, allowed: float, complete: int) -> Design:
    """The most that fits into `allowed` trainings. Seeds count for more than a third contender."""
    limits, baseline = search.spec.search, int(bool(search.method.baseline(search.reference)))
    groups = min(limits.confirm + 1, complete) + baseline
    if not limits.confirm or len(search.objectives) > 1 or groups < 2 or not complete:
        return Design(0, 0, 0)
    fitting = math.floor(min(allowed + 1e-6, groups * limits.confirm_seeds))
    groups = max(fitting // limits.confirm_seeds, 2)
    seeds = min(limits.confirm_seeds, fitting // groups)
    return Design((groups - baseline) * bool(seeds), seeds, groups * seeds)


class Budget:
    """Work is counted in full trainings of the first trial."""

    def __init__(self, search: PreparedSearch, ledger: Ledger) -> None:
        self._search, self._ledger, self._limits = search, ledger, search.spec.search
        self._epochs = search.reference.epochs
        self._by_trial: dict[str, float] = {}
        self.committed = 0.0
        self._least_cost: float | None = None
        # The trial that has come furthest tells the speed best: its position, and its seconds.
        self._furthest: tuple[float, float] | None = None
        self._designs: dict[float, Design] = {}

    def count(self, trial: Record) -> None:
        """What it has trained, or will have when it next pauses."""
        training = trial.state in ("pending", "running")
        epochs = (trial.until or trial.planned_epochs) if training else trial.position
        self.committed += (epochs - self._by_trial.get(trial.id, 0)) / self._epochs
        self._by_trial[trial.id] = epochs
        if trial.state == "paused":
            self._least_cost = min(self._least_cost or math.inf, trial.position / self._epochs)
        if trial.position and (not self._furthest or trial.position >= self._furthest[0]):
            self._furthest = trial.position, trial.seconds

    @property
    def training_seconds(self) -> float:
        """0 until a trial has reported."""
        return self._furthest[1] / self._furthest[0] * self._epochs if self._furthest else 0

    @property
    def least_cost(self) -> float:
        """What a new trial takes until its first pause."""
        return self._least_cost or SHARES[0]

    def cost(self, trial: Record, until: float | None) -> float:
        return ((until or trial.planned_epochs) - trial.position) / self._epochs

    def reserved(self, slots: int) -> Design:
        """What `budget` or `time` sets aside for confirmation."""
        limits, share = self._limits, min(self._limits.confirm_share, 0.9)
        allowed = share * limits.budget if limits.budget else math.inf
        if limits.time:
            turns = share * limits.time / self.training_seconds if self.training_seconds else 0
            allowed = min(allowed, math.floor(turns) * slots)
        if allowed not in self._designs:
            most = limits.trials if self._search.space.searched else 1
            self._designs[allowed] = design(self._search, allowed, most)
        return self._designs[allowed]

    def for_confirmation(self, slots: int) -> float:
        """The trainings that confirmation may take, now that the trials have ended."""
        limits, share = self._limits, self._limits.confirm_share
        allowed = self.committed * share / (1 - share) if share < 1 else math.inf
        if not limits.budget and not limits.time:
            return allowed
        # Trials that a limit has ended seldom use up quite all of their part.
        slack = 1.1 if self._ledger.manifest.ended else 1
        allowed = min(slack * allowed, (limits.budget or math.inf) * share)
        if limits.time and self.training_seconds:
            seconds = min(self.seconds_in_all(), share * limits.time)
            allowed = min(allowed, math.floor(seconds / self.training_seconds + 0.2) * slots)
        return allowed

    def seconds_in_all(self) -> float:
        """Until all training must have ended."""
        limit = self._limits.time or math.inf
        return limit * (1 - CLOSING[0]) - CLOSING[1] - self._ledger.elapsed

    def seconds_for_trials(self, slots: int) -> float:
        turns = math.ceil(self.reserved(slots).trainings / slots)
        return self.seconds_in_all() - turns * self.training_seconds

    def work_for_trials(self, slots: int) -> float:
        limit = self._limits.budget or math.inf
        return limit - self.reserved(slots).trainings - self.committed

    def deadline(self, record: Record, slots: int) -> float:
        """The time by the clock at which a job of this record must stop."""
        confirming = self._ledger.manifest.phase != "search"
        left = self.seconds_in_all() if confirming else self.seconds_for_trials(slots)
        return self._ledger.now + left * (STAGE_SHARE if record.kind == "stage" else 1)

    def is_last_call(self, trials: list[Record], next_cost: float, slots: int) -> bool:
        """Whether these must go on now, if they are to end within the limits."""
        costs = [self.cost(trial, None) for trial in trials]
        work = max(*costs, sum(costs) / slots) + next_cost
        late = _SLACK * work * self.training_seconds >= self.seconds_for_trials(slots)
        return late or sum(costs) + next_cost > self.work_for_trials(slots)

    def estimate(self, training: Iterable[Record], slots: int) -> float | None:
        """Seconds until the end, where that can be told."""
        limits, manifest, found = self._limits, self._ledger.manifest, []
        if manifest.phase != "search":
            found.append(sum(self.cost(record, None) for record in training))
        elif limits.budget:
            found.append(limits.budget - self.committed)
        elif not limits.time and (drawn := len(self._by_trial)):
            in_all = self.committed / drawn * limits.trials
            found.append(
                in_all - self.committed + design(self._search, in_all / 2, drawn).trainings
            )
        seconds = [work * self.training_seconds / slots for work in found if self.training_seconds]
        seconds += [max(limits.time - self._ledger.elapsed, 0)] if limits.time else []
        return min(seconds, default=None)
