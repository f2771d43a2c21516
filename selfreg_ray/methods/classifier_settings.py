"""The settings of every method that trains a classifier, with defaults that follow the backbone."""

from typing import Literal, Self, cast

from pydantic import model_validator

from selfreg_ray.methods.backbones import BackboneSettings, is_transformer, starts_trained
from selfreg_ray.spec.settings import Settings, log_range, setting

# What differs from the papers when the backbone is pretrained.
PRETRAINED = {
    "batch_size": 32,
    "optimizer": "adamw",
    "lr": 2e-3,
    "weight_decay": 0.05,
    "schedule": "cosine",
    "lr_warmup": 0.1,
    "batch_norm": "fixed",
    "label_smoothing": 0.1,
    "class_balance": 0.5,
}
FROZEN = {"batch_size": 64, "lr": 0.01}
# AdamW's rate for the backbone itself, at the default `lr`.
CONVOLUTIONAL_LR, TRANSFORMER_LR = 1e-4, 2e-5
SGD = {"lr": 0.01, "weight_decay": 5e-4, "backbone_lr_scale": 0.1}


class AugmentSettings(Settings):
    """The random changes to an image that `ClassifierMethod.augment` makes."""

    flip: bool = setting(False, "Mirror half of the images. Wrong for digits and text.")
    rotate: float = setting(0, "Largest turn, in degrees.", ge=0, le=180)
    shift: float = setting(0, "Largest move, as a share of the side.", ge=0, le=0.5)
    zoom: tuple[float, float] = setting((1, 1), "Smallest and largest scale, such as [0.8, 1.1].")
    jitter: float = setting(0, "Strength of brightness, contrast and colour changes.", ge=0, le=1)
    tint: float = setting(0, "Most that a colour channel's range is narrowed by.", ge=0, lt=1)
    invert: float = setting(
        0, "Share of images made negatives. Harms unless the test domain has such.", ge=0, le=1
    )

    @model_validator(mode="after")
    def _check_zoom(self) -> Self:
        if not 0 < self.zoom[0] <= self.zoom[1]:
            raise ValueError("zoom is [smallest, largest], both above 0")
        return self

    def augmentation(self) -> dict[str, object]:
        """The settings above that change an image."""
        names = AugmentSettings.model_fields.keys() - Settings.model_fields.keys()
        values = {name: getattr(self, name) for name in sorted(names)}
        return {k: v for k, v in values.items() if v != AugmentSettings.model_fields[k].default}


class ClassifierSettings(AugmentSettings, BackboneSettings):
    """The declared defaults are the papers'. `defaults` gives those for a pretrained backbone."""

    recipe: Literal["auto", "paper"] = setting(
        "auto", "auto takes defaults that suit a pretrained backbone, and paper keeps the papers'."
    )
    freeze: float = setting(
        0, "Share of the backbone's blocks, from the input, that stay fixed.", ge=0, le=1
    )
    views: int | None = setting(
        2,
        "With freeze, augmented or restyled copies of each image whose features are kept; null "
        "keeps no features, and augments afresh at each step.",
        ge=1,
    )
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "What moves the weights.")
    lr: float = setting(0.01, "Learning rate.", gt=0, search=log_range(1e-3, 0.03))
    backbone_lr_scale: float | None = setting(
        None, "The backbone's share of lr. Default: all of it, or the method's own.", gt=0
    )
    lr_warmup: float = setting(0, "Share of training over which the rate rises.", ge=0, lt=1)
    momentum: float = setting(0.9, "Momentum of SGD, or AdamW's first beta.", ge=0, lt=1)
    weight_decay: float = setting(0, "SGD's L2 penalty, or AdamW's decay.", ge=0)
    schedule: Literal["constant", "cosine", "annealed"] = setting(
        "constant", "Course of the rate. annealed is DANN's: (1 + 20 progress) ** -0.75."
    )
    batch_norm: Literal["updated", "fixed"] = setting(
        "updated", "Whether the backbone's BatchNorm statistics follow the training images."
    )
    label_smoothing: float = setting(0, "Share of each label spread over all classes.", ge=0, lt=1)
    class_balance: float = setting(
        0, "How far rare source classes are repeated; at 1 all are equally frequent.", ge=0, le=1
    )
    target_share: float = setting(
        0.25, "Share of the labelled training images that come from labelled_target.", ge=0, lt=1
    )
    reject_chance: bool = setting(True, "Reject an epoch that is at chance on the source.")

    @classmethod
    def defaults(cls, given: dict[str, object]) -> dict[str, object]:
        found = super().defaults(given)
        values = found | given
        if values["recipe"] == "paper" or not starts_trained(values):
            return found
        recipe = cls.pretrained_defaults(frozen=values["freeze"] == 1)
        rate = TRANSFORMER_LR if is_transformer(str(values["backbone"])) else CONVOLUTIONAL_LR
        recipe["backbone_lr_scale"] = round(rate / cast(float, recipe["lr"]), 6)
        return found | recipe | (SGD if given.get("optimizer") == "sgd" else {})

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, object]:
        """What replaces the declared defaults. `frozen` means that all of the backbone is fixed."""
        return PRETRAINED | (FROZEN if frozen else {})

    @property
    def follows_backbone(self) -> bool:
        """Whether the defaults are those for a pretrained backbone."""
        return self.recipe == "auto" and self.starts_trained
