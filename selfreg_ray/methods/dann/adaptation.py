"""What classifiers that train on unlabelled target images have in common."""

import dataclasses
from typing import ClassVar

from selfreg_ray.methods import (
    SCORED_IMAGES,
    ClassifierMethod,
    ClassifierSettings,
    Context,
    Evaluation,
    Images,
    Modes,
    Role,
    Variant,
    linear_range,
    setting,
    uses_neighbours,
)
from selfreg_ray.methods.probe.method import ProbeSettings


class AdaptationSettings(ClassifierSettings):
    batch_size: int = setting(32, "Images a step from each domain, over all workers.", ge=2)
    bottleneck: int = setting(256, "Width of the layer between backbone and classifier.", ge=1)
    align: float = setting(
        0,
        "With freeze: 1, how far the source's mean feature is moved to the target's.",
        ge=0,
        le=1,
        search=linear_range(0, 1),
    )
    min_class_share: float = setting(
        0.5,
        "Reject an epoch that in effect predicts fewer than this share of the classes. Lower it "
        "if the target lacks classes.",
        ge=0,
        le=1,
    )

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, object]:
        own = {"epochs": 10, "epoch_steps": None, "min_class_share": 0, "align": 1}
        return super().pretrained_defaults(frozen) | own | ({"bottleneck": 128} if frozen else {})


class Adaptation[A: AdaptationSettings](ClassifierMethod[A]):
    roles: ClassVar = {**ClassifierMethod.roles, "target": Role()}
    takes_features = True

    def __init__(self, settings: A, context: Context, **shape: object) -> None:
        super().__init__(settings, context, bottleneck=settings.bottleneck, **shape)
        target = context.data["target"]
        self.target = self.training_part(self.for_training(target))
        self.epoch_size = min(self.epoch_size, self.at_least_an_epoch(len(self.target)))
        if settings.align and settings.freeze == 1 and self.on_features:
            shifts = self.neighbourhood(target, SCORED_IMAGES).shifts
            self.shift_source(settings.align * shifts.to(context.device))

    def training_part(self, target: Images) -> Images:
        """All of the target, unless the objective is scored on a held-out part."""
        holds_out = not uses_neighbours(self.context.objectives)
        return self.context.split(target)[0] if holds_out else target

    def evaluate(self, epoch: int) -> Evaluation:
        evaluation = super().evaluate(epoch)
        assert self._target_scores
        effective, classes = evaluation.metrics["effective_classes"], len(self.held_out.classes)
        # Scored images cannot show more classes than there are of them.
        if effective <= self.settings.min_class_share * min(
            classes, len(self._target_scores.images)
        ):
            breach = f"collapsed: it predicts {effective:.1f} of {classes} classes on the target"
            return dataclasses.replace(evaluation, breach=breach)
        return evaluation

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        return {"bnm": "max"}

    @classmethod
    def baselines(cls, settings: A) -> list[Variant]:
        """With a pretrained backbone, what its user would otherwise do with it."""
        if not settings.follows_backbone:
            return super().baselines(settings)
        plain = ClassifierSettings(**settings.model_dump(include=ClassifierSettings.in_use()))
        probe = ProbeSettings(**settings.model_dump(include=ProbeSettings.in_use()))
        return [Variant("source-only", plain, "source_only"), Variant("probe", probe, "probe")]
