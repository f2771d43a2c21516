"""The shared stage that turns each source image into features, once for a search."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from selfreg_ray.methods import (
    Backbone,
    BackboneSettings,
    Context,
    Evaluation,
    Images,
    Method,
    Model,
    Modes,
    Role,
    Step,
    frozen_backbone,
    sized_args,
)


def extractor(backbone: Backbone, name: str) -> Backbone:
    """The paper reads VGG's first fully connected layer, where timm's features are the second's."""
    if name.startswith("vgg"):
        backbone.body.pre_logits.fc2 = torch.nn.Identity()
    return backbone


class FeatureTable(Model):
    table: Tensor

    def __init__(
        self, *, backbone: str, backbone_args: dict[str, object], rows: int, **sizes: int
    ) -> None:
        super().__init__(backbone=backbone, backbone_args=backbone_args, rows=rows, **sizes)
        self.backbone = extractor(
            Backbone(backbone, backbone_args, None, self.image_size), backbone
        )
        self.register_buffer("table", torch.zeros(rows, self.backbone.width))

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.prepare(images))


class Features(Method[BackboneSettings]):
    settings_type = BackboneSettings
    roles: ClassVar = {"source": Role(labels="required", captions=True)}
    model: FeatureTable

    def __init__(self, settings: BackboneSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.epoch_size = 1
        self.model = FeatureTable(
            backbone=settings.backbone,
            backbone_args=sized_args(settings, context.image_size),
            rows=len(context.data["source"]),
            image_size=context.image_size,
            load_size=context.load_size,
        )
        self.model.backbone = extractor(
            frozen_backbone(settings, context.image_size), settings.backbone
        )

    def step(self, step: Step) -> dict[str, Tensor]:
        """Nothing is learnt: the one pass over the images is `evaluate`'s."""
        return {}

    def evaluate(self, epoch: int) -> Evaluation:
        self.model.table.copy_(self.context.infer(self.model, self.context.data["source"]))
        return Evaluation({"spread": float(self.model.table.std(0).mean())})

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        return {"spread": "max"}
