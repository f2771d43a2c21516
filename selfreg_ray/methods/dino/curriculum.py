"""The area of local crops, by epoch."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from pydantic import Field, model_validator

from selfreg_ray.methods import Strict

LARGEST_AREA = 0.4


class CropStage(Strict):
    """Crops cover from `low` to `high` of the image, for `share` of the epochs, relatively."""

    low: float = Field(gt=0)
    high: float = Field(le=LARGEST_AREA)
    share: float = Field(1, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be below high ({self.high})")
        return self


def _stages(*rows: tuple[float, float, float]) -> list[CropStage]:
    return [CropStage(low=low, high=high, share=share) for low, high, share in rows]


NAMED = {
    "paper_0.2": _stages((0.3, 0.4, 1), (0.15, 0.4, 1), (0.1, 0.3, 2), (0.05, 0.2, 2)),
    "paper_0.3": _stages((0.3, 0.4, 1), (0.2, 0.4, 1), (0.1, 0.3, 2), (0.05, 0.3, 2)),
    "plain": _stages((0.05, 0.4, 1)),
    # Two controls, which tell the effect of the order from that of smaller crops.
    "small": _stages((0.05, 0.2, 1)),
    "reversed": _stages((0.05, 0.2, 2), (0.1, 0.3, 2), (0.15, 0.4, 1), (0.3, 0.4, 1)),
}


def boundaries(shares: Sequence[float], epochs: int) -> list[int]:
    """The epochs at which stages after the first begin, rounded half up in exact arithmetic."""
    sums = list(itertools.accumulate(Fraction(str(share)) for share in shares))
    return [math.floor(epochs * part / sums[-1] + Fraction(1, 2)) for part in sums[:-1]]


@dataclass(frozen=True)
class Curriculum:
    areas: list[tuple[float, float]]
    starts: list[int]

    @classmethod
    def given(cls, stages: Sequence[CropStage], epochs: int) -> Self:
        starts = boundaries([stage.share for stage in stages], epochs)
        for number, (start, end) in enumerate(itertools.pairwise([0, *starts, epochs]), 1):
            if start == end:
                raise ValueError(
                    f"with {epochs} epochs, stage {number} of crop_schedule is empty; "
                    "train for longer or use fewer stages"
                )
        return cls([(stage.low, stage.high) for stage in stages], starts)

    @classmethod
    def mended(
        cls, lows: Sequence[float], highs: Sequence[float], shares: Sequence[float], epochs: int
    ) -> Self:
        """Any draw made valid: no bound rises, each low is below its high, no stage is empty."""
        if epochs < len(shares):
            raise ValueError(f"a searched crop_schedule needs {len(shares)} epochs or more")
        highs = list(itertools.accumulate(highs, min))
        lows = [
            min(low, 0.95 * high)
            for low, high in zip(itertools.accumulate(lows, min), highs, strict=True)
        ]
        starts: list[int] = []
        for left, start in zip(itertools.count(len(shares) - 1, -1), boundaries(shares, epochs)):
            starts.append(min(max(start, starts[-1] + 1 if starts else 1), epochs - left))
        return cls(list(zip(lows, highs, strict=True)), starts)

    def stage(self, epoch: int) -> int:
        return bisect.bisect_right(self.starts, epoch)

    def area(self, epoch: int) -> tuple[float, float]:
        return self.areas[self.stage(epoch)]
