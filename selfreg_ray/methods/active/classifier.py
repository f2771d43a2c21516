"""The model that active learning produces. It needs no captions."""

import torch
from torch import Tensor

from selfreg_ray.methods import Backbone, Labeller, to_csv
from selfreg_ray.methods.active.features import extractor
from selfreg_ray.methods.active.heads import HEADS, SupportVectors, as_tensors, shapes_of


class FeatureClassifier(Labeller):
    """`shapes` gives each of the head's arrays its shape, and whether it holds integers."""

    def __init__(
        self,
        *,
        backbone: str,
        backbone_args: dict[str, object],
        classes: list[str],
        head: str,
        shapes: dict[str, tuple[list[int], bool]],
        selected: list[tuple[str, int]],
        **sizes: int,
    ) -> None:
        super().__init__(
            backbone=backbone,
            backbone_args=backbone_args,
            classes=classes,
            head=head,
            shapes=shapes,
            selected=selected,
            **sizes,
        )
        self.backbone = extractor(
            Backbone(backbone, backbone_args, None, self.image_size), backbone
        )
        empty = {
            name: torch.zeros(shape, dtype=torch.long if integer else torch.float32)
            for name, (shape, integer) in shapes.items()
        }
        self.head, self.selected = HEADS[head](empty), selected

    @classmethod
    def upgraded(
        cls, config: dict[str, object], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, object], dict[str, Tensor]]:
        if "head.coefficients" not in tensors:
            return config, tensors
        names = [name for name in tensors if name.startswith("head.")]
        stored = {name.removeprefix("head."): tensors.pop(name).numpy() for name in names}
        head = as_tensors(SupportVectors.from_pairs(stored))
        tensors |= {f"head.{name}": tensor for name, tensor in head.items()}
        return config | {"shapes": shapes_of(head)}, tensors

    def embed(self, images: Tensor) -> Tensor:
        return self.backbone(self.prepare(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))

    def files(self) -> dict[str, bytes]:
        rows = [
            {"order": order, "path": path, "label": self.classes[label]}
            for order, (path, label) in enumerate(self.selected)
        ]
        return {"selected.csv": to_csv(rows).encode()}
