"""Brings pixels of more than 8 bits to 8, on one scale for a whole set."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from selfreg_ray.data.questions import Question


class Extent(NamedTuple):
    """The least and the largest finite value of some pixels, and the usual white of their type."""

    low: float
    high: float
    white: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Extent":
        finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        return cls(low, high, 1 if values.dtype.kind == "f" else 65535)


def to_bytes(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """Values past either end are cut off there, and NaN is black."""
    scaled = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)


def require_usual_range(extents: Iterable[Extent]) -> None:
    """Asks, if the type's usual range would cut the values off or lose most of their contrast."""
    by_type: dict[float, tuple[float, float]] = {}
    for low, high, white in extents:
        before = by_type.get(white, (low, high))
        by_type[white] = min(low, before[0]), max(high, before[1])
    for white, (low, high) in by_type.items():
        if low < -white / 1000 or high > white * 1.001 or 0 < high < white / 4:
            whole_bits = white > 1 and low >= 0
            ends = [0, 2 ** int(high).bit_length() - 1] if whole_bits else [min(low, 0), high]
            raise Question(
                f"its pixels run from {low:g} to {high:g}, where their type suggests 0 to "
                f"{white:g}",
                {"black and white": {"range": [float(f"{end:.6g}") for end in ends]}},
            )
