"""Scoring for classifiers that adapt to target images whose labels nobody has."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from selfreg_ray.methods import (
    ClassifierMethod,
    ClassifierSettings,
    Context,
    Evaluation,
    Role,
    setting,
)
from selfreg_ray.methods.contract import Modes
from selfreg_ray.methods.dann import validators

SCORED_IMAGES = 5000


class AdaptationSettings(ClassifierSettings):
    batch_size: int = setting(32, "Images a step from each domain, over all workers.", ge=2)
    bottleneck: int = setting(256, "Width of the layer between backbone and classifier.", ge=1)
    min_class_share: float = setting(
        0.5,
        "Reject an epoch that in effect predicts fewer than this share of the classes. Lower it "
        "if the target lacks classes.",
        ge=0,
        le=1,
    )


class Adaptation[A: AdaptationSettings](ClassifierMethod[A]):
    roles: ClassVar = {**ClassifierMethod.roles, "target": Role()}

    def __init__(self, settings: A, context: Context, **shape: Any) -> None:
        super().__init__(settings, context, bottleneck=settings.bottleneck, **shape)
        self.target, held_out = context.split(context.data["target"])
        self.held_out_target = held_out.sample(SCORED_IMAGES)
        self.epoch_size = min(len(self.source), len(self.target))
        self.predicted = torch.zeros(len(self.source.classes))

    def evaluate(self, epoch: int) -> Evaluation:
        classes = len(self.source.classes)
        both = self.context.infer(
            lambda images: torch.cat(self.model.logits_and_features(images), 1),
            self.held_out_target,
        )
        if not both.isfinite().all():
            return Evaluation(dict.fromkeys(self.objectives(self.context.data), math.nan))
        probabilities, features = both[:, :classes].softmax(1), both[:, classes:]
        self.predicted = validators.class_counts(probabilities)
        effective = validators.effective_classes(self.predicted)
        scores = {
            "bnm": validators.bnm(probabilities),
            "scaled_bnm": validators.scaled_bnm(both[:, :classes]),
            "im": validators.information(probabilities),
            "class_ami": validators.class_ami(probabilities, features),
            "effective_classes": effective,
        }
        breach = None
        # Held-out images cannot show more classes than there are of them.
        if effective <= self.settings.min_class_share * min(classes, len(both)):
            breach = f"collapsed: it predicts {effective:.1f} of {classes} classes on the target"
        return Evaluation(scores | self.labelled_scores(), breach)

    def pictures(self) -> dict[str, Tensor]:
        return {"predicted_classes": self.predicted}

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        return {"bnm": "max", "scaled_bnm": "max", "im": "max", "class_ami": "max"}
