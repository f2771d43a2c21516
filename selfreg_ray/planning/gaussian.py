"""A Gaussian process over a configuration and the time that it has been trained for."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, spatial

NOISE = 0.03
# What the scores of one trial share, beyond what their configuration explains.
_OWN_VARIANCE = 0.05
# How much of an earlier search's prediction may turn out to be too strong or too weak.
_PRIOR_VARIANCE = 0.3
_FITTED_POINTS = 200
# So many points' terms stay in a CPU's cache.
_AT_ONCE = 125
_ROOT_5 = math.sqrt(5)


@dataclass(frozen=True)
class Points:
    """Each array has a row for each point."""

    # Between 0 and 1. A choice takes several columns.
    configurations: np.ndarray
    # From 0 at the first rung to 1 at the end.
    times: np.ndarray
    # The same number for the points of one trial, and -1 for none.
    trials: np.ndarray
    # What earlier searches predict for the configuration, or 0.
    prior: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "Points":
        return Points(*(array[rows] for array in vars(self).values()))

    def __add__(self, other: "Points") -> "Points":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Points(*map(np.concatenate, pairs))

    def __len__(self) -> int:
        return len(self.times)


def kernel(one: Points, other: Points, scales: np.ndarray) -> np.ndarray:
    """Matérn-5/2 between configurations, fading with time, plus the trend that all trials share."""
    a, b = (points.configurations * (_ROOT_5 / scales) for points in (one, other))
    return _of_distance(one, other, spatial.distance.cdist(a, b))


def _of_distance(one: Points, other: Points, distance: np.ndarray) -> np.ndarray:
    alike = (1 + distance * (1 + distance / 3)) * np.exp(-distance)
    if one.trials.max() >= 0:
        alike += _OWN_VARIANCE * ((one.trials[:, None] == other.trials) & (other.trials >= 0))
    if other.prior.any():
        alike += np.outer(_PRIOR_VARIANCE * one.prior, other.prior)
    # There are only a few different times, so their terms are computed once for each.
    times, rows = np.unique(one.times, return_inverse=True)
    fading = _fading(times, other.times)
    alike *= fading[rows]
    alike += (1 + fading**2 + 4 * np.outer(times, other.times))[rows]
    return alike


def _fading(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.exp(-np.abs(one[:, None] - other) / 2)


def fit_scales(points: Points, values: np.ndarray, parameters: np.ndarray) -> np.ndarray:
    """The most probable length scale of each column. `parameters` numbers each one's parameter."""
    count = int(parameters.max(initial=0)) + 1
    usual = math.log(0.5 * math.sqrt(count / 7))
    points, values = points[:_FITTED_POINTS], (values - points.prior)[:_FITTED_POINTS]
    gaps = np.zeros((count, len(points), len(points)))
    for parameter, column in zip(parameters, points.configurations.T, strict=True):
        gaps[parameter] += (column[:, None] - column) ** 2
    fading, identity = _fading(points.times, points.times), np.eye(len(points))

    def cost(logs: np.ndarray) -> tuple[float, np.ndarray]:
        inverse_squares = np.exp(-2 * logs)
        distance = _ROOT_5 * np.sqrt(np.tensordot(inverse_squares, gaps, 1))
        factor = linalg.cho_factor(_of_distance(points, points, distance) + NOISE * identity)
        weights, inverse = linalg.cho_solve(factor, values), linalg.cho_solve(factor, identity)
        slope = 5 / 3 * (1 + distance) * np.exp(-distance) * fading
        gradient = np.tensordot(gaps, (inverse - np.outer(weights, weights)) * slope) / 2
        misfit = values @ weights / 2 + np.log(factor[0].diagonal()).sum()
        # Each scale has a log-normal prior about the usual one.
        return misfit + ((logs - usual) ** 2).sum() / 2, gradient * inverse_squares + logs - usual

    start, bounds = np.full(count, usual), [(usual - 4, usual + 4)] * count
    found = optimize.minimize(cost, start, jac=True, bounds=bounds, options={"maxiter": 15})
    return np.exp(found.x)[parameters]


class Posterior:
    def __init__(self, points: Points, values: np.ndarray, scales: np.ndarray) -> None:
        self._points, self._scales = points, scales
        covariance = kernel(points, points, scales) + NOISE * np.eye(len(points))
        self._factor = linalg.cholesky(covariance, lower=True, check_finite=False)
        self._weights = linalg.cho_solve((self._factor, True), values - points.prior)

    def mean(self, asked: Points) -> np.ndarray:
        return asked.prior + kernel(asked, self._points, self._scales) @ self._weights

    def bound(self, asked: Points, deviations: float) -> np.ndarray:
        """The mean, plus so many standard deviations."""
        if len(asked) > _AT_ONCE:
            parts = (asked[start : start + _AT_ONCE] for start in range(0, len(asked), _AT_ONCE))
            return np.concatenate([self.bound(part, deviations) for part in parts])
        across = kernel(asked, self._points, self._scales)
        known = linalg.solve_triangular(self._factor, across.T, lower=True, check_finite=False)
        own = 3 + _OWN_VARIANCE + _PRIOR_VARIANCE * asked.prior**2 + 4 * asked.times**2
        deviation = np.sqrt((own - (known**2).sum(0)).clip(min=0))
        return asked.prior + across @ self._weights + deviations * deviation
