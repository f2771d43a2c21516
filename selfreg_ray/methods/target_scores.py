"""Scores a classifier on target images whose labels nobody has."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from selfreg_ray.data.images import Images
from selfreg_ray.methods import validators
from selfreg_ray.methods.contract import Modes
from selfreg_ray.methods.neighbours import Neighbourhood

SCORED_IMAGES = 5000
NEIGHBOUR_AGREEMENT = "neighbour_agreement"
# That score, times the root of the accuracy on held-out labelled target images.
LABELLED_AGREEMENT = "labelled_agreement"
OBJECTIVES: Modes = dict.fromkeys(
    ("bnm", "scaled_bnm", "im", "class_ami", NEIGHBOUR_AGREEMENT), "max"
)


def uses_neighbours(objectives: Collection[str]) -> bool:
    """Whether any of these objectives is scored on all the target, by its neighbours."""
    return NEIGHBOUR_AGREEMENT in objectives or LABELLED_AGREEMENT in objectives


class TargetScores:
    """With a `neighbourhood`, `images` are the ones that it describes."""

    def __init__(self, images: Images, neighbourhood: Neighbourhood | None) -> None:
        self.images, self._neighbourhood = images, neighbourhood
        self.counts = torch.zeros(1)

    def __call__(self, logits: Tensor, features: Tensor | None) -> dict[str, float]:
        """`class_ami` is left out unless `features` are given."""
        if not logits.isfinite().all():
            return dict.fromkeys([*OBJECTIVES, "effective_classes"], math.nan)
        probabilities = logits.softmax(1)
        self.counts = validators.class_counts(probabilities)
        scores = {
            "bnm": validators.bnm(probabilities),
            "scaled_bnm": validators.scaled_bnm(logits),
            "im": validators.information(probabilities),
            "effective_classes": validators.effective_classes(self.counts),
        }
        if features is not None:
            scores["class_ami"] = validators.class_ami(probabilities, features)
        if self._neighbourhood:
            scores |= self._neighbourhood.scores(logits.argmax(1))
        return scores
