"""Shares a search's trainings and time between its trials and their confirmation."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from selfreg_ray.planning import baselines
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
    """What confirmation trains: so many trials, and any baselines, on so many seeds."""

    finalists: int
    seeds: int
    trainings: int


def design(search: PreparedSearch, allowed: float, complete: int) -> Design:
    """The most that fits into `allowed` trainings. Seeds count for more than further finalists."""
    limits, others = search.spec.search, baselines.expected(search)
    paid = sum(not baselines.is_free(settings) for settings in others)
    least, most = (1 if others else 2), min(limits.confirm + 1, complete)
    if not limits.confirm or len(search.objectives) > 1 or most < least:
        return Design(0, 0, 0)
    fitting = math.floor(min(allowed + 1e-6, (most + paid) * limits.confirm_seeds))
    groups = max(fitting // limits.confirm_seeds, least + paid)
    seeds = min(limits.confirm_seeds, fitting // groups)
    return Design((groups - paid) * bool(seeds), seeds, groups * seeds)


def _unseen_share(search: PreparedSearch) -> float:
    """The test images that no trial reads, as a share of those that trials do."""
    read = {found.images: found.count for k, found in search.fingerprints.items() if k != "test"}
    test = search.fingerprints.get("test")
    return test.count / max(sum(read.values()), 1) if test and test.images not in read else 0


class Budget:
    """Work is counted in full trainings of the first trial."""

    def __init__(self, search: PreparedSearch, ledger: Ledger) -> None:
        self._search, self._ledger, self._limits = search, ledger, search.spec.search
        self._epochs = search.reference.epochs
        self._by_trial: dict[str, float] = {}
        self.committed = 0.0
        self._least_cost: float | None = None
        # For each method, the trial that has come furthest tells the speed best. These are its
        # position, and the seconds that a whole training takes at its pace.
        self._furthest: dict[str, tuple[float, float]] = {}
        self._most_setup = 0.0
        self._unseen = _unseen_share(search)
        self._designs: dict[float, Design] = {}

    def count(self, trial: Record) -> None:
        """What it has trained, or will have when it next pauses."""
        training = trial.state in ("pending", "running")
        epochs = trial.trained
        if training:
            epochs = max(epochs, trial.until or trial.planned_epochs)
        self.committed += (epochs - self._by_trial.get(trial.id, 0)) / self._epochs
        self._by_trial[trial.id] = epochs
        if trial.state == "paused":
            self._least_cost = min(self._least_cost or math.inf, trial.trained / self._epochs)
        if trial.position and trial.position >= self._furthest.get(trial.method, (0, 0))[0]:
            pace = (trial.seconds - trial.setup_seconds) / trial.trained
            epochs = self._search.references[trial.method].epochs
            self._furthest[trial.method] = trial.position, pace * epochs
        self._most_setup = max(self._most_setup, trial.setup_seconds)

    @property
    def training_seconds(self) -> float:
        """Of the slowest method, and 0 until a trial has reported."""
        return max((seconds for _, seconds in self._furthest.values()), default=0)

    @property
    def least_cost(self) -> float:
        """What a new trial takes until its first pause."""
        return self._least_cost or SHARES[0]

    def cost(self, trial: Record, until: float | None) -> float:
        return max((until or trial.planned_epochs) - trial.trained, 0) / self._epochs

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

    def for_baselines(self, slots: int) -> tuple[int, float]:
        """The trials that each baseline gets, and the trainings that all of those come to."""
        limits = self._limits
        if not limits.budget and not limits.time:
            least = self._baseline_costs[baselines.LEAST_TRIALS]
            return self._baseline_trials(max(baselines.SHARE * self.committed, least))
        allowed = limits.budget or math.inf
        if limits.time:
            in_time = limits.time * slots / self.training_seconds if self.training_seconds else 0
            allowed = min(allowed, in_time)
        return self._baseline_trials(baselines.SHARE * allowed * bool(self.reserved(slots).seeds))

    @functools.cached_property
    def _baseline_costs(self) -> dict[int, float]:
        return baselines.costs(self._search)

    def _baseline_trials(self, allowed: float) -> tuple[int, float]:
        return max(option for option in self._baseline_costs.items() if option[1] <= allowed)

    def for_confirmation(self, slots: int) -> float:
        """The trainings that confirmation may take, now that the trials have ended."""
        limits, share = self._limits, self._limits.confirm_share
        allowed = self.committed * share / (1 - share) if share < 1 else math.inf
        if not limits.budget and not limits.time:
            return allowed
        # Once the trials have used their part of a limit, the rest is for confirmation.
        out_of_time = self.seconds_for_trials(slots) <= self.training_seconds
        if out_of_time or self.work_for_trials(slots) <= 1:
            allowed = math.inf
        allowed = min(allowed, (limits.budget or math.inf) * share)
        if limits.time and self.training_seconds:
            seconds = min(self.seconds_in_all(), share * limits.time)
            allowed = min(allowed, math.floor(seconds / self.training_seconds + 0.2) * slots)
        return allowed

    def seconds_in_all(self) -> float:
        """Until confirmation must have ended. A final training and the test scores follow it."""
        return self._seconds_until_scoring() - _SLACK * self.training_seconds * self._search.refits

    def _seconds_until_scoring(self) -> float:
        # The test images will need features, at the rate that the others got theirs.
        closing = CLOSING[1] + self._most_setup * self._unseen
        return (self._limits.time or math.inf) * (1 - CLOSING[0]) - closing - self._ledger.elapsed

    def seconds_for_trials(self, slots: int) -> float:
        turns: float = math.ceil(self.reserved(slots).trainings / slots)
        turns += self.for_baselines(slots)[1] / slots if self._limits.time else 0
        return self.seconds_in_all() - turns * self.training_seconds

    def work_for_trials(self, slots: int) -> float:
        if not self._limits.budget:
            return math.inf
        later = self.reserved(slots).trainings + self.for_baselines(slots)[1] + self._search.refits
        return self._limits.budget - later - self.committed

    def deadline(self, record: Record, slots: int) -> float:
        """The time by the clock at which a job of this record must stop."""
        if record.method == "average":  # It trains nothing, and is a part of closing.
            return math.inf
        confirming = self._ledger.manifest.phase != "search"
        left = self.seconds_in_all() if confirming else self.seconds_for_trials(slots)
        left = self._seconds_until_scoring() if record.kind == "final" else left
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
