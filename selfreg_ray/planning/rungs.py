"""The points of a training at which trials are compared, and each trial's scores there."""

import math
from dataclasses import dataclass
from typing import Self

from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.records import Epoch, Look, Record

# About a third of the trials that reach a rung go on to the next, which is three times as far.
REDUCTION = 3
SHARES = (0.02, 0.06, 0.18, 0.54)
# A rung before this many epochs is a look within the first one. Later ones are at an epoch's end.
_WHOLE_FROM = 0.75

# Whether it broke no guard, and the objective with its sign set so that more is better.
type Score = tuple[bool, float]
WORST: Score = (False, -math.inf)


@dataclass(frozen=True)
class Rungs:
    # Of the epochs that follow a trial's grace period.
    shares: tuple[float, ...]
    looks: bool

    @classmethod
    def of(cls, spec: Spec) -> Self:
        """Few trials get few rungs, or hardly any would come to its end.

        Ray Train takes many seconds to start, which a part of an epoch does not repay.
        """
        count = min(max(round(math.log(spec.search.trials, REDUCTION)), 1), len(SHARES))
        return cls(SHARES[-count:], looks=not spec.resources.on_train)

    def __len__(self) -> int:
        return len(self.shares)

    def positions(self, planned: int, grace: int) -> list[float]:
        """In epochs. In a short training several rungs fall together, or on its end."""
        found = [share * (planned - grace) for share in self.shares]
        within = self.looks and not grace
        return [p if within and p < _WHOLE_FROM else grace + max(round(p), 1) for p in found]

    def next_pause(self, trial: Record) -> float | None:
        positions = self.positions(trial.planned_epochs, trial.grace)
        return next((p for p in positions if trial.position < p < trial.planned_epochs), None)

    def scores(self, trial: Record) -> list[Score]:
        """Its best so far at each rung that it has reached."""
        if not trial.position:
            return []
        seen: list[tuple[float, Epoch | Look]] = [(look.position, look) for look in trial.looks]
        seen += enumerate(trial.history, 1)
        scores = [(at, (not s.breach, trial.objectives[0].gain(s.metrics))) for at, s in seen]
        positions = self.positions(trial.planned_epochs, trial.grace)
        return [
            max((s for at, s in scores if at <= p), default=scores[0][1])
            for p in positions
            if p <= trial.position
        ]

    def time(self, rung: int) -> float:
        """From 0 at the first rung to 1 at the end of a training, on a log scale."""
        return math.log(self.shares[rung] / self.shares[0]) / -math.log(self.shares[0])
