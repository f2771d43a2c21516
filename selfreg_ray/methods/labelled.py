"""Divides a classifier's labelled images into those that it trains on and those that score it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from selfreg_ray.data.images import LabelledImages, joined
from selfreg_ray.errors import InputError
from selfreg_ray.methods.context import Context

LEFT_OUT_ACCURACY = "left_out_accuracy"
# Of five labelled target images in a class, three are trained on and two choose the winner.
HELD_TARGET_SHARE = 0.4
MOST_REPEATS = 50


@dataclass(frozen=True)
class LabelledParts:
    """`images` is the source and then the labelled target. The rest are indices into it."""

    images: LabelledImages
    source: np.ndarray
    held_source: np.ndarray
    target: np.ndarray
    held_target: np.ndarray
    # One whole source domain, if the objective is to do well on a domain that was not trained on.
    left_out: np.ndarray

    @classmethod
    def of(cls, context: Context) -> Self:
        sets = [context.labelled(r) for r in ("source", "labelled_target") if r in context.data]
        images, seed = joined(sets), context.search_seed
        in_target = np.arange(len(images)) >= len(sets[0])
        shares = (context.holdout, HELD_TARGET_SHARE)
        held = np.concatenate([s.held(share, seed) for s, share in zip(sets, shares, strict=False)])
        left_out = np.zeros(len(images), bool)
        if LEFT_OUT_ACCURACY in context.objectives:
            left_out = images.domains == _domain_to_leave_out(sets[0])
            # Its copies in the other domains must not be trained on either.
            left_out = np.isin(images.looks, images.looks[left_out]) & ~in_target
        held_source = held & ~in_target & ~left_out
        if not held_source.any():
            raise InputError("data.source: too few images to hold any out for scoring")
        trained = ~(held | left_out) | context.final
        masks = trained & ~in_target, held_source, trained & in_target, held & in_target, left_out
        return cls(images, *map(np.flatnonzero, masks))

    def training(self, target_share: float) -> np.ndarray:
        """With the labelled target images repeated until they are about that share of all."""
        wanted = len(self.source) * target_share / (1 - target_share)
        repeats = min(max(round(wanted / max(len(self.target), 1)), 1), MOST_REPEATS)
        return np.concatenate([self.source, self.target.repeat(repeats)])

    @property
    def target_domain(self) -> int | None:
        """The number that `images.domains` has for the labelled target."""
        return int(self.images.domains[-1]) if len(self.target) else None


def _domain_to_leave_out(source: LabelledImages) -> int:
    """The last one, unless leaving out an earlier one takes fewer classes from the training."""
    domains = source.domains
    remaining = {d: len(np.unique(source.labels[domains != d])) for d in np.unique(domains)[::-1]}
    return int(max(remaining, key=remaining.__getitem__))
