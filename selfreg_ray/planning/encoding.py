"""Configurations as rows of numbers between 0 and 1, for the model of scores."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from selfreg_ray.spec.ranges import Choices, Dimension
from selfreg_ray.spec.space import Params, dimension_of

# Two different choices are then 0.5 apart.
_CHOSEN = 0.5 / math.sqrt(2)


class Encoding:
    """A range is one column, and a choice has one for each value.

    A range that does not apply is at its middle, and a choice that does not has no value set.
    """

    def __init__(self, space: Mapping[str, dict[str, Any]]) -> None:
        self._dimensions: dict[str, Dimension] = {
            name: dimension for name, given in space.items() if (dimension := dimension_of(given))
        }
        widths = [
            len(d.choices) if isinstance(d, Choices) else 1 for d in self._dimensions.values()
        ]
        # For each column, the number of its parameter.
        self.parameters = np.arange(len(widths)).repeat(widths)

    def row(self, params: Params) -> np.ndarray:
        cells: list[float] = []
        for name, dimension in self._dimensions.items():
            if isinstance(dimension, Choices):
                cells += [
                    _CHOSEN * (name in params and params[name] == c) for c in dimension.choices
                ]
            else:
                cells.append(dimension.share_of(params[name]) if name in params else 0.5)
        return np.array(cells)

    def rows(self, draws: np.ndarray) -> np.ndarray:
        """A row for each of `draws`. Ranges with steps are not rounded."""
        columns, chosen = [np.zeros((len(draws), 0))], dict[str, np.ndarray]()
        for (name, dimension), shares in zip(self._dimensions.items(), draws.T, strict=True):
            applies = np.ones(len(draws), bool)
            for other, wanted in dimension.when.items():
                values = getattr(self._dimensions[other], "choices", [])
                allowed = wanted if isinstance(wanted, list) else [wanted]
                applies &= np.isin(chosen[other], [i for i, v in enumerate(values) if v in allowed])
            if isinstance(dimension, Choices):
                chosen[name] = np.where(applies, (shares * dimension.size).astype(int), -1)
                columns.append(_CHOSEN * (chosen[name][:, None] == np.arange(dimension.size)))
            else:
                columns.append(np.where(applies, shares, 0.5)[:, None])
        return np.hstack(columns)

    def draws(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.random((count, len(self._dimensions)))

    def values(self, draw: np.ndarray) -> Params:
        """A value for every parameter, whether or not it applies."""
        return {
            name: d.at(int(share * d.size)) if isinstance(d, Choices) else d.at_share(share)
            for (name, d), share in zip(self._dimensions.items(), draw.tolist(), strict=True)
        }
