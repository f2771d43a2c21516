"""Predicts how a configuration will rank at its end, from the scores of all trials so far."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import spatial, special
from threadpoolctl import ThreadpoolController

from selfreg_ray.planning.encoding import Encoding
from selfreg_ray.planning.gaussian import Points, Posterior, fit_scales
from selfreg_ray.planning.rungs import WORST, Rungs, Score
from selfreg_ray.store.records import Manifest, Record

MOST_OBSERVATIONS = 300
# The length scales are fitted again when the observations have grown by this factor.
_REFIT = 1.4
# A candidate this near to a trial, in a space whose sides are 1, would mostly repeat it.
_NEAR = 0.2


def observed(trial: Record, rungs: Rungs) -> list[tuple[float, Score]]:
    """Its best score so far at each rung and at its end, each with its time."""
    positions = rungs.positions(trial.planned_epochs, trial.grace)
    found = {positions[n]: (rungs.time(n), score) for n, score in enumerate(rungs.scores(trial))}
    if trial.state == "complete":
        found[trial.planned_epochs] = 1, (True, trial.gain)
    elif trial.state in ("diverged", "rejected", "failed"):
        return [(1, WORST)]
    return list(found.values())


def ranks(scores: Sequence[Score]) -> np.ndarray:
    """For each, the share of scores below it, with equal ones counted by half."""
    levels = {score: level for level, score in enumerate(sorted(set(scores)))}
    places = np.array([levels[score] for score in scores], int)
    counts = np.bincount(places)
    return (counts.cumsum() - counts / 2)[places] / len(scores)


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


class Predictor:
    """Works on ranks, so that an objective's scale does not matter, and spreads out the best."""

    def __init__(self, manifest: Manifest, rungs: Rungs) -> None:
        self.encoding, self._rungs = Encoding(manifest.space), rungs
        self._numbers: dict[str, int] = {}
        self._rows: list[np.ndarray] = []
        self._priors: list[float] = []
        self._observed: dict[int, list[tuple[float, Score]]] = {}
        self._fitted, self._scales = 0, np.ones(0)
        self._posterior: Posterior | None = None
        self._earlier: tuple[Posterior, float] | None = None
        if manifest.prior and manifest.space:
            with _libraries().limit(limits=1):
                self._learn_prior(manifest)

    @property
    def is_informed(self) -> bool:
        """Whether it can do better than chance."""
        return bool(self._earlier) or sum(map(bool, self._observed.values())) >= 5

    def tell(self, trial: Record) -> None:
        if trial.id not in self._numbers:
            self._numbers[trial.id] = len(self._rows)
            self._rows.append(self.encoding.row(trial.params))
            self._priors.append(float(self._prior(self._rows[-1][None])[0]))
        number, found = self._numbers[trial.id], observed(trial, self._rungs)
        if self._observed.get(number) != found:
            self._observed[number], self._posterior = found, None

    def promise(self, trials: Iterable[Record], deviations: float) -> np.ndarray:
        """An optimistic prediction of each trial's end."""
        numbers = np.array([self._numbers[trial.id] for trial in trials])
        return self._bound(self._points(numbers, np.ones(len(numbers))), deviations)

    def best_first(self, draws: np.ndarray, deviations: float) -> Iterator[np.ndarray]:
        """Those near a trial come last, but never more than a quarter of all.

        A trial that pauses early leaves its end as unknown as before, so the bound alone would
        offer the same place again and again.
        """
        rows = self.encoding.rows(draws)
        with _libraries().limit(limits=1):
            asked = Points(rows, np.ones(len(rows)), np.full(len(rows), -1), self._prior(rows))
        gaps = spatial.distance.cdist(rows, self._rows or rows[:0]).min(1, initial=_NEAR)
        order = np.lexsort([-self._bound(asked, deviations), gaps < np.quantile(gaps, 0.25)])
        return (draws[row] for row in order)

    def _bound(self, asked: Points, deviations: float) -> np.ndarray:
        # On such small matrices, more threads would only take cores from the trials.
        with _libraries().limit(limits=1):
            self._posterior = self._posterior or self._fit()
            return self._posterior.bound(asked, deviations) if self._posterior else asked.prior

    def _points(self, numbers: np.ndarray, times: np.ndarray) -> Points:
        rows = np.array([self._rows[number] for number in numbers])
        return Points(rows, times, numbers, np.array([self._priors[n] for n in numbers]))

    def _fit(self) -> Posterior | None:
        every = [(at, n, score) for n, found in self._observed.items() for at, score in found]
        if not every:
            return None
        # Those of the latest rungs and the latest trials say most.
        times, numbers, scores = zip(*sorted(every, reverse=True)[:MOST_OBSERVATIONS], strict=True)
        points, values = (
            self._points(np.array(numbers), np.array(times)),
            -np.log1p(-ranks(scores)) - 1,
        )
        if len(every) >= _REFIT * self._fitted:
            self._fitted = len(every)
            self._scales = fit_scales(points, values, self.encoding.parameters)
        posterior = Posterior(points, values, self._scales)
        if not (silent := [n for n, found in self._observed.items() if not found][-64:]):
            return posterior
        # A trial that has not reported is taken to score as predicted, so that the next differs.
        pending = self._points(np.array(silent), np.zeros(len(silent)))
        return Posterior(points + pending, np.append(values, posterior.mean(pending)), self._scales)

    def _learn_prior(self, manifest: Manifest) -> None:
        rows = np.array([self.encoding.row(seen.params) for seen in manifest.prior])
        times = np.array([seen.time for seen in manifest.prior])
        points = Points(rows, times, np.full(len(rows), -1), np.zeros(len(rows)))
        values = special.ndtri([seen.rank for seen in manifest.prior])
        mixed = np.random.default_rng(0).permutation(len(rows))
        earlier = Posterior(
            points, values, fit_scales(points[mixed], values[mixed], self.encoding.parameters)
        )
        self._earlier = earlier, 0
        self._earlier = earlier, float(self._prior(rows).mean())

    def _prior(self, rows: np.ndarray) -> np.ndarray:
        nothing = np.zeros(len(rows))
        if not self._earlier:
            return nothing
        earlier, centre = self._earlier
        return earlier.mean(Points(rows, nothing + 1, nothing - 1, nothing)) - centre
