"""Decides from the records alone which paused trials go on, and which stop.

Every trial pauses at each rung. A free slot first goes to a trial that has earned the next one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from selfreg_ray.planning.predictor import Predictor, ranks
from selfreg_ray.planning.rungs import REDUCTION, Rungs, Score
from selfreg_ray.store.records import Record

# A leader goes on at once, when so many trials have reached its rung. At the last, one is enough.
LEADS_AMONG = 3
OPTIMISM = 0.7
# A rung is flat if the usual scores of so many trials span less than this share of the way to the
# best later score.
FLAT_AMONG, FLAT_SHARE = 5, 0.05
# The rungs never let a slow starter through. So of the trials past this number, one in so many is
# trained to its end, whatever its place.
LONG_SHOTS_AFTER, LONG_SHOT_EVERY = 80, 20


def least_ended(trials: float) -> float:
    """How many of so many trials should be trained to their ends."""
    return (trials - LONG_SHOTS_AFTER) / LONG_SHOT_EVERY


class Policy:
    def __init__(self, rungs: Rungs, predictor: Predictor) -> None:
        self._rungs, self._predictor = rungs, predictor
        self.paused: dict[str, Record] = {}
        # For each rung: the score of each trial that has reached it, and those that went on.
        # Methods learn at different paces, so each has rungs of its own.
        self._arrived: dict[tuple[int, str], dict[str, Score]] = defaultdict(dict)
        self._promoted: dict[tuple[int, str], set[str]] = defaultdict(set)
        self._at: dict[str, tuple[int, str]] = {}

    def tell(self, trial: Record) -> None:
        """Called whenever a trial's state changes."""
        scores = self._rungs.scores(trial)
        self._at[trial.id] = len(scores) - 1, trial.method
        for rung, score in enumerate(scores):
            self._arrived[rung, trial.method][trial.id] = score
            if rung < len(scores) - 1 or trial.state not in ("paused", "pruned", "rejected"):
                self._promoted[rung, trial.method].add(trial.id)
        self.paused.pop(trial.id, None)
        if trial.state == "paused":
            self.paused[trial.id] = trial

    def promotion(self, affordable: Callable[[Record], bool]) -> Record | None:
        """A paused trial that should go on, or None if a new one should start."""
        for rung, scores in sorted(self._arrived.items(), reverse=True):
            waiting = [t for t in self.paused.values() if self._at[t.id] == rung and affordable(t)]
            if not waiting:
                continue
            best = max(waiting, key=lambda trial: scores[trial.id])
            enough = len(scores) >= LEADS_AMONG or rung[0] == len(self._rungs) - 1
            if (enough and best.id == max(scores, key=scores.__getitem__)) or self._is_flat(*rung):
                return best
            promoted = len(self._promoted[rung])
            if promoted < len(scores) // REDUCTION:
                # By turns the best so far, and the one whose end is predicted best.
                return self.most_promising(waiting) if promoted % 2 else best
        return None

    def most_promising(self, trials: list[Record]) -> Record:
        return trials[int(self._predictor.promise(trials, OPTIMISM).argmax())]

    def _is_flat(self, rung: int, method: str) -> bool:
        """Whether trials have hardly begun to learn there. Their order is then luck: all go on.

        Where most trials never learn, the one that did best later already stands out.
        """

        def gains(number: int) -> list[tuple[float, str]]:
            scores = self._arrived.get((number, method), {}).items()
            return [(gain, name) for name, (_, gain) in scores if math.isfinite(gain)]

        own = [gain for gain, _ in gains(rung)]
        later = [found for number in range(rung + 1, len(self._rungs)) for found in gains(number)]
        if len(own) < FLAT_AMONG or not later:
            return False
        low, high = np.quantile(own, [0.25, 0.9]).tolist()
        best, leader = max(later)
        high = max(high, self._arrived[rung, method][leader][1])
        return bool(high - low < FLAT_SHARE * (best - low))

    def furthest_first(self) -> list[Record]:
        """The paused trials, with those first that should end if only a few can."""

        def standing(trial: Record) -> tuple[int, Score]:
            rung = self._at[trial.id]
            return rung[0], self._arrived[rung][trial.id]

        return sorted(
            (t for t in self.paused.values() if self._at[t.id][0] >= 0), key=standing, reverse=True
        )

    def hopeless(self, most: int, spared: str | None) -> Iterator[Record]:
        """The paused trials past the number `most`: those that rank lowest on their own rungs."""
        if len(self.paused) <= most:
            return
        shares = {
            (rung, name): share
            for rung, scores in self._arrived.items()
            for name, share in zip(scores, ranks([*scores.values()]), strict=True)
        }
        others = [trial for trial in self.paused.values() if trial.id != spared]
        others.sort(key=lambda trial: shares.get((self._at[trial.id], trial.id), 0))
        yield from others[: len(self.paused) - most]
