"""The model that the methods which train a classifier produce."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.roles import Role
from selfreg_ray.data.shared import NoRoom
from selfreg_ray.methods.backbones import Backbone, BackboneSettings
from selfreg_ray.methods.context import infer
from selfreg_ray.methods.fixed import Rest, Split, Trunk
from selfreg_ray.methods.model import Model
from selfreg_ray.methods.workers import Workers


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

    @property
    def classes(self) -> list[str]:
        """Their names, in the order of the logits."""
        return cast(list[str], self.config["classes"])

    def predict(self, images: Tensor) -> list[dict[str, object]]:
        probabilities, numbers = self(images).softmax(1).max(1)
        return [
            {"label": self.classes[number], "probability": probability}
            for number, probability in zip(numbers.tolist(), probabilities.tolist(), strict=True)
        ]

    def evaluate(self, images: Images, reference: Images | None) -> Mapping[str, object]:
        """A row of `confusion` counts what the images of one true class were taken for."""
        assert isinstance(images, LabelledImages)
        logits, classes = self.outputs(images), self.classes
        confusion = np.zeros((len(classes), len(classes)), int)
        np.add.at(confusion, (images.labels, logits.argmax(1).numpy()), 1)
        rows = enumerate(zip(classes, confusion, strict=True))
        per_class = {name: float(row[n] / row.sum()) for n, (name, row) in rows if row.any()}
        details = {"per_class": per_class, "classes": classes, "confusion": confusion.tolist()}
        return {**accuracies(logits, images.labels), **details}


def at_chance(logits: Tensor, labels: np.ndarray) -> bool:
    """Whether the mean accuracy over the classes is within two deviations of guessing's."""
    counts = np.bincount(labels)
    counts = counts[counts > 0]
    chance = 1 / len(counts)
    deviation = math.sqrt((chance * (1 - chance) / counts).sum()) / len(counts)
    least = min(chance + 2 * deviation, (1 + chance) / 2)
    return accuracies(logits, labels)["class_mean_accuracy"] < least


class Network(nn.Module):
    """Takes images that are already `image_size` wide, or the outputs of the model's trunk."""

    def __init__(self, backbone: Backbone | Rest, bottleneck: int, classes: int) -> None:
        """`bottleneck` is the width of a layer before the head, or 0 for none."""
        super().__init__()
        # The trunk, for a method that gives images to a network that has a fixed part.
        self.before: Callable[[Tensor], Tensor] | None = None
        self.backbone = backbone
        self.neck = nn.Sequential()
        if bottleneck:
            linear = nn.Linear(backbone.width, bottleneck)
            self.neck.extend([linear, nn.BatchNorm1d(bottleneck), nn.ReLU()])
        self.head = nn.Linear(bottleneck or backbone.width, classes)

    def features(self, images: Tensor) -> Tensor:
        """What the head is given, shaped N,width."""
        return self.neck(self.backbone(self.before(images) if self.before else images))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


class Classifier(Labeller):
    """One network, or several whose probabilities are averaged, after a shared trunk if any."""

    trunk: Trunk

    def __init__(
        self,
        *,
        backbone: str,
        backbone_args: dict[str, object],
        classes: list[str],
        bottleneck: int | list[int] = 0,
        members: int = 1,
        votes: list[float] | None = None,
        last_fixed: str | None = None,
        start: BackboneSettings | None = None,
        split: Split | None = None,
        **sizes: int,
    ) -> None:
        """`start` gives a new backbone its weights, and `split` is one that is already cut.

        `bottleneck` may have a width for each of the `members`, and `votes` a weight for each.
        """
        super().__init__(
            backbone=backbone,
            backbone_args=backbone_args,
            classes=classes,
            bottleneck=bottleneck,
            members=members,
            votes=votes,
            **sizes,
        )

        def whole() -> Backbone:
            return Backbone(backbone, backbone_args, start, self.image_size)

        self.split = split or (
            Split.of(whole(), last_fixed, self.image_size) if last_fixed else None
        )
        if self.split:
            self.trunk, self.config["last_fixed"] = self.split.trunk, self.split.last_fixed
        self._votes = votes or [1.0] * members
        self.networks: Any = nn.ModuleList(
            Network(self.split.new_rest() if self.split else whole(), width, len(classes))
            for width in (bottleneck if isinstance(bottleneck, list) else [bottleneck] * members)
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[0]

    def embed(self, images: Tensor) -> Tensor:
        return self.logits_and_features(images)[1]

    def logits_and_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """For images of any size: logits shaped N,classes, and features shaped N,width."""
        images = self.prepare(images)
        return self.after_trunk(self.trunk(images) if self.split else images)

    def after_trunk(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The same two, from what the fixed part of the backbone gives."""
        features = [network.neck(network.backbone(values)) for network in self.networks]
        logits = [network.head(f) for network, f in zip(self.networks, features, strict=True)]
        if len(logits) == 1:
            return logits[0], features[0]
        weighted = [
            own.log_softmax(1) + math.log(vote / sum(self._votes))
            for own, vote in zip(logits, self._votes, strict=True)
        ]
        return torch.stack(weighted).logsumexp(0), torch.cat(features, 1)

    def outputs(self, images: Images) -> Tensor:
        return self._infer(images, len(images), 0)

    def embeddings(self, images: Images, count: int) -> Tensor:
        return self._infer(images, count, 1)

    def _infer(self, images: Images, count: int, part: int) -> Tensor:
        """All the models of a search share the features of its test set."""
        if self.split:
            with contextlib.suppress(NoRoom):
                images = self.trunk.attach(images)
        run = self.after_trunk if images.features else self.logits_and_features
        return infer(lambda batch, _: run(batch)[part], images.sample(count), Workers(self.device))
