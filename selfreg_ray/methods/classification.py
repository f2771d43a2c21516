"""What the methods that train a classifier on labelled source images have in common."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor
from torch.nn import functional

from selfreg_ray.data import colour, geometry
from selfreg_ray.data.draws import Draws
from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.roles import Role
from selfreg_ray.errors import InputError
from selfreg_ray.methods.backbones import BackboneSettings, sized_args
from selfreg_ray.methods.classifier import Classifier, Network, accuracies
from selfreg_ray.methods.context import Context, Step, infer
from selfreg_ray.methods.contract import Evaluation, Method, Modes
from selfreg_ray.spec.settings import Settings, log_range, setting


class AugmentSettings(Settings):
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


class ClassifierSettings(AugmentSettings, BackboneSettings):
    lr: float = setting(0.01, "Learning rate of SGD.", gt=0, search=log_range(1e-5, 0.03))
    momentum: float = setting(0.9, "Momentum of SGD.", ge=0, lt=1)
    weight_decay: float = setting(0, "L2 penalty on all weights.", ge=0)
    schedule: Literal["constant", "cosine", "annealed"] = setting(
        "constant", "Course of the rate. annealed is DANN's: (1 + 20 progress) ** -0.75."
    )


class ClassifierMethod[C: ClassifierSettings](Method[C]):
    """Builds the classifier and its optimizer, and scores it. A subclass adds `step`."""

    settings_type: ClassVar[type[Settings]] = ClassifierSettings
    roles: ClassVar[Mapping[str, Role]] = {
        "source": Role(labels="required"),
        "validation": Role(labels="required", required=False),
        "test": Role(labels="required", required=False),
    }
    model: Classifier

    def __init__(self, settings: C, context: Context, **shape: Any) -> None:
        """`shape` overrides arguments of `Classifier`."""
        super().__init__(settings, context)
        self.source, self.held_out = context.split(context.labelled("source"))
        self.epoch_size = len(self.source)
        if len(self.source.classes) < 2:
            raise InputError("data.source: a classifier needs two classes or more")
        shape.setdefault("start", settings)
        self.model = Classifier(
            backbone=settings.backbone,
            backbone_args=sized_args(settings, context.image_size),
            classes=self.source.classes,
            image_size=context.image_size,
            load_size=context.load_size,
            **shape,
        )
        self.optimizer = self.sgd(self.model.parameters())

    @property
    def network(self) -> Network:
        return self.model.networks[0]

    def sgd(self, parameters: Iterable[Any]) -> torch.optim.SGD:
        """A group's `share` scales its rate."""
        settings = self.settings
        return torch.optim.SGD(
            parameters,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def scheduled(self, step: Step) -> torch.optim.SGD:
        """The optimizer, at the rate that the schedule gives this step."""
        factor = {
            "constant": 1,
            "cosine": (1 + math.cos(math.pi * step.progress)) / 2,
            "annealed": (1 + 20 * step.progress) ** -0.75,
        }[self.settings.schedule]
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.lr * factor * group.get("share", 1)
        return self.optimizer

    def supervised_loss(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        task = functional.cross_entropy(self.network(images), labels)
        return {"loss": task, "task": task}

    def augment(self, images: Tensor, draws: Draws) -> Tensor:
        settings = self.settings
        images = geometry.random_crop(images, self.context.image_size, draws)
        if settings.flip:
            images = geometry.random_flip(images, draws)
        if settings.rotate or settings.shift or settings.zoom != (1, 1):
            images = geometry.random_affine(
                images, draws, settings.rotate, settings.shift, settings.zoom
            )
        if settings.invert:
            images = colour.random_invert(images, draws, settings.invert)
        if settings.tint:
            images = colour.random_tint(images, draws, settings.tint)
        if jitter := settings.jitter:
            drawn = colour.draw_jitter(draws, len(images), (jitter, jitter, jitter, jitter / 4))
            images = colour.colour_jitter(images, *drawn)
        return images

    def accuracy(self, images: LabelledImages, change: Any = lambda batch, _: batch) -> float:
        """On `images`, each first passed through `change(batch, draws)`."""

        def logits(batch: Tensor, draws: Draws) -> Tensor:
            return self.model(change(batch, draws))

        return accuracies(infer(logits, images, self.context.workers), images.labels)["accuracy"]

    def labelled_scores(self) -> dict[str, float]:
        scores = {"source_accuracy": self.accuracy(self.held_out)}
        if "validation" in self.context.data:
            scores["validation_accuracy"] = self.accuracy(self.context.labelled("validation"))
        return scores

    def evaluate(self, epoch: int) -> Evaluation:
        scores = self.labelled_scores()
        corrupted = self.accuracy(self.held_out, colour.corrupt)
        robust = (scores["source_accuracy"] + corrupted) / 2
        return Evaluation({"robust_accuracy": robust, "corrupted_accuracy": corrupted, **scores})

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        validation: Modes = {"validation_accuracy": "max"} if "validation" in data else {}
        return validation | cls.unlabelled_objectives() | {"source_accuracy": "max"}

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        """What to optimise when the user has no labels from the test domain."""
        return {"robust_accuracy": "max"}
