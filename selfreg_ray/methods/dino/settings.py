import re
from typing import Any, Literal, Self

from pydantic import model_validator

from selfreg_ray.methods import (
    BackboneName,
    BackboneSettings,
    linear_range,
    log_range,
    one_of,
    setting,
)
from selfreg_ray.methods.dino.curriculum import LARGEST_AREA, NAMED, CropStage, Curriculum

_SEARCHED = {"crop_schedule": "searched"}


def _area(default: float, what: str, low: float, high: float) -> Any:
    return setting(
        default, what, gt=0, le=LARGEST_AREA, when=_SEARCHED, search=linear_range(low, high)
    )


def _share(default: float, stage: int) -> Any:
    text = f"Relative length of stage {stage}."
    return setting(default, text, gt=0, when=_SEARCHED, search=log_range(0.5, 4))


class DINOSettings(BackboneSettings):
    epochs: int = setting(300, "Passes over the images. Each ends with a score.", ge=1)
    batch_size: int = setting(256, "Images a step, over all workers together.", ge=2)
    backbone: BackboneName = setting("vit_small_patch16_224", "Any model of timm's, or small_cnn.")
    pretrained: bool = setting(False, "Start from timm's weights.")
    crop_schedule: (
        Literal["paper_0.2", "paper_0.3", "plain", "small", "reversed", "searched"]
        | list[CropStage]
    ) = setting(
        "paper_0.2",
        "Areas of local crops: a name, searched, or a list of {low, high, share}.",
        search=one_of("paper_0.2", "paper_0.3", "searched"),
    )
    low_1: float = _area(0.3, "Smallest area in stage 1.", 0.15, 0.35)
    high_1: float = _area(0.4, "Largest area in stage 1.", 0.35, 0.4)
    share_1: float = _share(1, 1)
    low_2: float = _area(0.15, "Smallest area in stage 2.", 0.08, 0.3)
    high_2: float = _area(0.4, "Largest area in stage 2.", 0.3, 0.4)
    share_2: float = _share(1, 2)
    low_3: float = _area(0.1, "Smallest area in stage 3.", 0.05, 0.2)
    high_3: float = _area(0.3, "Largest area in stage 3.", 0.2, 0.4)
    share_3: float = _share(2, 3)
    low_4: float = _area(0.05, "Smallest area in stage 4.", 0.03, 0.15)
    high_4: float = _area(0.2, "Largest area in stage 4.", 0.1, 0.4)
    share_4: float = _share(2, 4)
    local_crops: int = setting(8, "Local views of each image.", ge=1)
    local_size: int | None = setting(
        None, "Side of local views. Default: 3/7 of image_size, to the nearest 16 or patch.", ge=4
    )
    lr: float = setting(
        5e-4, "Peak rate of AdamW for a batch of 256.", gt=0, search=log_range(1e-4, 2e-3)
    )
    warmup: float = setting(1 / 30, "Share of training over which the rate rises.", ge=0, lt=1)
    weight_decay: float = setting(0.04, "Weight decay at the start.", ge=0)
    final_weight_decay: float = setting(0.4, "Weight decay at the end.", ge=0)
    clip: float = setting(3, "Largest norm of each tensor's gradient.", gt=0)
    drop_path: float = setting(0.1, "Stochastic depth of a ViT student.", ge=0, lt=1)
    teacher_temperature: float = setting(
        0.04, "Sharpens the teacher's outputs.", gt=0, search=linear_range(0.02, 0.07)
    )
    student_temperature: float = setting(0.1, "Sharpens the student's outputs.", gt=0)
    teacher_momentum: float = setting(
        0.996, "First momentum of the teacher's average; it rises to 1.", ge=0, le=1
    )
    centre_momentum: float = setting(0.9, "Momentum of the centre.", ge=0, le=1)
    outputs: int = setting(65_536, "Outputs of the head.", ge=2)
    head_width: int = setting(2048, "Width of the head's hidden layers.", ge=1)
    head_bottleneck: int = setting(256, "Width of the head's normalised layer.", ge=1)
    freeze_epochs: int = setting(1, "Epochs for which the head's last layer is frozen.", ge=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.curriculum()
        return self

    def curriculum(self) -> Curriculum:
        schedule = self.crop_schedule
        if schedule == "searched":
            lows, highs, shares = (
                [getattr(self, f"{part}_{stage}") for stage in (1, 2, 3, 4)]
                for part in ("low", "high", "share")
            )
            return Curriculum.mended(lows, highs, shares, self.epochs)
        if not schedule:
            raise ValueError("crop_schedule needs a stage")
        return Curriculum.given(
            NAMED[schedule] if isinstance(schedule, str) else schedule, self.epochs
        )

    @property
    def patch(self) -> int:
        """The side of a ViT's patches, of which a view must hold a whole number, or else 1."""
        named = re.search(r"patch(\d+)", self.backbone)
        return int(str(self.backbone_args.get("patch_size") or (named[1] if named else 1)))

    def local_side(self, image_size: int) -> int:
        unit = self.patch if 16 % self.patch else 16
        usual = min(max(round(image_size * 3 / 7 / unit), 1) * unit, image_size // 2)
        return self.local_size or max(usual // self.patch, 1) * self.patch
