"""The model that self-regularization, DANN and FixBi produce."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.roles import Role
from selfreg_ray.methods.backbones import Backbone, BackboneSettings
from selfreg_ray.methods.model import Model


def accuracies(logits: Tensor, labels: np.ndarray) -> dict[str, float]:
    """Overall, and averaged over the classes that occur. Outputs that are not finite score NaN."""
    right = np.where(logits.isnan().any(1).numpy(), np.nan, logits.argmax(1).numpy() == labels)
    counts = np.bincount(labels)
    by_class = np.bincount(labels, right)[counts > 0] / counts[counts > 0]
    return {"accuracy": float(right.mean()), "class_mean_accuracy": float(by_class.mean())}


class Labeller(Model):
    """A model whose outputs are one logit for each of `config["classes"]`."""

    output = "logits"
    test_role = Role(labels="required")
    test_mode = "max"

    def predict(self, images: Tensor) -> list[dict[str, Any]]:
        probabilities, numbers = self(images).softmax(1).max(1)
        return [
            {"label": self.config["classes"][number], "probability": probability}
            for number, probability in zip(numbers.tolist(), probabilities.tolist(), strict=True)
        ]

    def evaluate(self, images: Images, reference: Images | None) -> dict[str, float]:
        assert isinstance(images, LabelledImages)
        return accuracies(self.outputs(images), images.labels)


class Network(nn.Module):
    """Takes images that are already `image_size` wide."""

    def __init__(self, backbone: Backbone, bottleneck: int, classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = nn.Sequential()
        if bottleneck:
            linear = nn.Linear(backbone.width, bottleneck)
            self.neck.extend([linear, nn.BatchNorm1d(bottleneck), nn.ReLU()])
        self.head = nn.Linear(bottleneck or backbone.width, classes)

    def features(self, images: Tensor) -> Tensor:
        return self.neck(self.backbone(images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class Classifier(Labeller):
    """One network, or several whose probabilities are averaged."""

    def __init__(
        self,
        *,
        backbone: str,
        backbone_args: dict[str, Any],
        classes: list[str],
        bottleneck: int = 0,
        members: int = 1,
        start: BackboneSettings | None = None,
        **sizes: int,
    ) -> None:
        super().__init__(
            backbone=backbone,
            backbone_args=backbone_args,
            classes=classes,
            bottleneck=bottleneck,
            members=members,
            **sizes,
        )
        self.networks: Any = nn.ModuleList(
            Network(Backbone(backbone, backbone_args, start), bottleneck, len(classes))
            for _ in range(members)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[0]

    def embed(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[1]

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = self.prepare(images)
        features = [network.features(images) for network in self.networks]
        logits = [network.head(f) for network, f in zip(self.networks, features, strict=True)]
        if len(logits) == 1:
            return logits[0], features[0]
        mean = torch.stack(logits).log_softmax(2).logsumexp(0) - math.log(len(logits))
        return mean, torch.cat(features, 1)
