"""What the methods that train a classifier on labelled source images have in common."""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.data import colour, draws, geometry
from selfreg_ray.data.draws import Draws
from selfreg_ray.data.images import MAX_HELD_OUT, Images, LabelledImages
from selfreg_ray.data.roles import Role
from selfreg_ray.errors import InputError
from selfreg_ray.methods import target_scores
from selfreg_ray.methods.backbones import pretrained_start, sized_args
from selfreg_ray.methods.classifier import Classifier, Network, accuracies, at_chance
from selfreg_ray.methods.classifier_settings import ClassifierSettings
from selfreg_ray.methods.context import Context, Step, infer
from selfreg_ray.methods.contract import Evaluation, Method, Modes
from selfreg_ray.methods.fixed import PLAIN, View, fixed_part
from selfreg_ray.methods.labelled import HELD_TARGET_SHARE, LEFT_OUT_ACCURACY, LabelledParts
from selfreg_ray.methods.neighbours import Neighbourhood, neighbourhood
from selfreg_ray.methods.target_scores import (
    LABELLED_AGREEMENT,
    NEIGHBOUR_AGREEMENT,
    SCORED_IMAGES,
    TargetScores,
    uses_neighbours,
)
from selfreg_ray.seeds import code_version
from selfreg_ray.spec.settings import Settings

# Steps on features are so cheap that an epoch has at least so many.
LEAST_FROZEN_STEPS = 15
# Fewer held-out images than this cannot show that a model is at chance.
_TELLING_IMAGES = 50


class ClassifierMethod[C: ClassifierSettings](Method[C]):
    """Builds a classifier and its optimizer, and scores it. A subclass adds `step`.

    A batch of `source` goes through `augment`, and then through `network`.

    Attributes:
        takes_features: Set it if `step` also works where a batch holds the kept outputs of a
            fixed backbone. Those have four axes, as images do.
        source: The labelled images to train on, with any labelled target images.
        held_out: The images of `data.source` that score the result.
        optimizer: For the model's weights. `scheduled` sets its rate.
        on_features: Whether this trial's batches hold such kept outputs.
    """

    settings_type: ClassVar[type[Settings]] = ClassifierSettings
    roles: ClassVar[Mapping[str, Role]] = {
        "source": Role(labels="required"),
        "target": Role(required=False),
        "labelled_target": Role(labels="required", required=False),
        "validation": Role(labels="required", required=False),
        "test": Role(labels="required", required=False),
    }
    takes_features: ClassVar[bool] = False
    model: Classifier

    def __init__(self, settings: C, context: Context, **classifier: object) -> None:
        """`classifier` overrides arguments of `Classifier`."""
        shape: dict[str, Any] = classifier
        super().__init__(settings, context)
        labelled = context.labelled("source")
        if len(labelled.classes) < 2:
            raise InputError("data.source: a classifier needs two classes or more")
        shape.setdefault("start", settings)
        if settings.freeze:
            size, device = context.image_size, context.device
            shape["split"] = fixed_part(settings, settings.freeze, size, device)
        self.model = Classifier(
            backbone=settings.backbone,
            backbone_args=sized_args(settings, context.image_size),
            classes=labelled.classes,
            image_size=context.image_size,
            load_size=context.load_size,
            **shape,
        )
        self.on_features = bool(settings.freeze and settings.views and self.takes_features)
        for network in self.model.networks:
            if settings.freeze and not self.on_features:
                network.before = self.model.trunk.forward
            if settings.follows_backbone:
                # A random head's first gradients would only damage pretrained features.
                nn.init.zeros_(network.head.weight)
                nn.init.zeros_(network.head.bias)
        self.parts = parts = LabelledParts.of(context)
        plain = self.for_scoring(parts.images)
        self._plain_source, self.held_out = (
            plain.subset(parts.source),
            plain.subset(parts.held_source),
        )
        self._scored = {
            LEFT_OUT_ACCURACY: plain.subset(parts.left_out).sample(MAX_HELD_OUT),
            "labelled_target_accuracy": plain.subset(parts.held_target),
        }
        self.source = self.for_training(parts.images).subset(parts.training(settings.target_share))
        self.epoch_size = self.at_least_an_epoch(len(self.source))
        if settings.class_balance:
            self.source = self.source.balanced(settings.class_balance)
        self.optimizer = self.new_optimizer()
        self._target_scores = self._scorer() if "target" in context.data else None

    @property
    def network(self) -> Network:
        """The model's first network, from a batch to logits shaped N,classes."""
        return self.model.networks[0]

    def train(self, mode: bool = True) -> Self:
        """As for any module, but BatchNorm stays in evaluation mode if the settings fix it."""
        super().train(mode)
        for network in self.model.networks if self.settings.batch_norm == "fixed" else ():
            for layer in network.backbone.modules():
                if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                    layer.eval()
        return self

    def at_least_an_epoch(self, images: int) -> int:
        """`images`, or more where an epoch of so few would be too short to be worth scoring."""
        cheap = self.on_features and self.model.trunk.whole
        return max(images, LEAST_FROZEN_STEPS * self.settings.batch_size * cheap)

    def for_scoring[S: Images](self, images: S, view: View = PLAIN) -> S:
        """`images`, with the kept features of that view if this trial trains on such."""
        return self.model.trunk.attach(images, [view]) if self.on_features else images

    def for_training[S: Images](self, images: S) -> S:
        """`images`, with the features of every view if this trial trains on such."""
        return self.model.trunk.attach(images, self.views()) if self.on_features else images

    def views(self) -> list[View]:
        """The plain image first, and then its augmented copies, if anything is augmented."""
        changes, context = self.settings.augmentation(), self.context
        own = sys.modules[type(self).change_pixels.__module__]
        if not changes and context.load_size == context.image_size and own.__name__ == __name__:
            return [PLAIN]
        code = inspect.getsource(self.change_pixels) if own.__name__ == __name__ else own.__name__
        key = [changes, code, code_version(colour, draws, geometry)]
        return [PLAIN, *(View(key, self.change_pixels, n) for n in range(self.settings.views or 0))]

    def augment(self, images: Tensor, draws: Draws) -> Tensor:
        """A batch of `source` as `network` takes it: randomly changed, or one view of each."""
        if not self.on_features:
            return self.change_pixels(images, draws)
        views = self.split_views(images)
        if views.shape[1] == 1:
            return images
        rows = torch.arange(len(images), device=images.device)
        return views[rows, draws.integers(len(images), views.shape[1])]

    def unaugmented(self, images: Tensor) -> Tensor:
        """A batch of `source` as `network` takes it, without any random change."""
        return self.split_views(images)[:, 0] if self.on_features else self.model.prepare(images)

    def split_views(self, features: Tensor) -> Tensor:
        """A batch of kept features, with the views on the second axis."""
        return features.unflatten(1, (-1, self.model.trunk.row_shape[0]))

    def change_pixels(self, images: Tensor, draws: Draws) -> Tensor:
        """The augmentation that the settings ask for, from N,3,H,W to N,3,size,size."""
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

    def new_optimizer(self, *more: nn.Parameter) -> torch.optim.Optimizer:
        """For the model's trainable weights and `more`. A group's `lr_scale` scales its rate."""
        settings, networks = self.settings, self.model.networks
        groups: list[dict[str, Any]] = [{"params": [*networks.parameters(), *more]}]
        if scale := self.backbone_lr_scale():
            bodies = [p for network in networks for p in network.backbone.parameters()]
            new = [p for n in networks for p in (*n.neck.parameters(), *n.head.parameters())]
            groups = [{"params": bodies, "lr_scale": scale}, {"params": [*new, *more]}]
        if settings.optimizer == "sgd":
            return self.sgd(groups)
        # As is usual with AdamW, norms and biases do not decay.
        parted = [
            group
            | {"params": [p for p in group["params"] if (p.dim() > 1) == decays]}
            | {"weight_decay": settings.weight_decay * decays}
            for group in groups
            for decays in (True, False)
        ]
        return torch.optim.AdamW(parted, settings.lr, (settings.momentum, 0.999), fused=True)

    def backbone_lr_scale(self) -> float | None:
        """The backbone's rate as a share of `lr`, or None for all of it."""
        return self.settings.backbone_lr_scale

    def sgd(
        self, parameters: Iterable[Tensor] | Iterable[dict[str, object]]
    ) -> torch.optim.Optimizer:
        """SGD with the settings' rate, momentum and decay, for weights or for groups of them."""
        settings = self.settings
        return torch.optim.SGD(
            parameters,
            settings.lr,
            settings.momentum,
            weight_decay=settings.weight_decay,
            fused=True,
        )

    def scheduled(self, step: Step) -> torch.optim.Optimizer:
        """The optimizer, at the rate that the warm-up and the schedule give this step."""
        factor = {
            "constant": 1,
            "cosine": (1 + math.cos(math.pi * step.progress)) / 2,
            "annealed": (1 + 20 * step.progress) ** -0.75,
        }[self.settings.schedule]
        if step.progress < self.settings.lr_warmup:
            factor *= 0.1 + 0.9 * step.progress / self.settings.lr_warmup
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.lr * factor * group.get("lr_scale", 1)
        return self.optimizer

    def task_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of logits shaped N,classes, with the settings' smoothing."""
        smoothing = self.settings.label_smoothing
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    def supervised_loss(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """`task_loss` of the network on a batch, in the form that `Step.minimise` takes."""
        task = self.task_loss(self.network(images), labels)
        return {"loss": task, "task": task}

    def outputs(
        self, images: Images, change: Callable[[Tensor, Draws], Tensor] = PLAIN.change
    ) -> tuple[Tensor, Tensor]:
        """The model's logits and features, each batch first passed through `change`."""
        model = self.model
        run = model.after_trunk if images.features else model.logits_and_features

        def joined(batch: Tensor, draws: Draws) -> Tensor:
            return torch.cat(run(change(batch, draws)), 1)

        both, classes = infer(joined, images, self.context.workers), len(self.held_out.classes)
        return both[:, :classes], both[:, classes:]

    def accuracy(
        self, images: LabelledImages, change: Callable[[Tensor, Draws], Tensor] | None = None
    ) -> float:
        """On `images`, whose pixels first go through `change(batch, draws)` if it is given."""
        if change:
            images = images.with_features(None)
        logits = self.outputs(images, change or PLAIN.change)[0]
        return accuracies(logits, images.labels)["accuracy"]

    def accuracy_in(self, view: View) -> float:
        """On the held-out images as that view shows them."""
        if self.on_features:
            return self.accuracy(self.for_scoring(self.held_out, view))
        return self.accuracy(self.held_out, view.change)

    def neighbourhood(self, target: Images, count: int) -> Neighbourhood:
        """Of the first `count` target images, by the first trial's backbone as it starts."""
        context = self.context
        trunk = fixed_part(self.reference, 1, context.image_size, context.device).trunk
        parts = self.parts
        source = trunk.attach(parts.images).subset(parts.training(self.reference.target_share))
        return neighbourhood(source, trunk.attach(target).sample(count), parts.target_domain)

    def _scorer(self) -> TargetScores:
        """Neighbours need all the target's images. The other scores are of held-out ones."""
        target = self.context.data["target"]
        if uses_neighbours(self.context.objectives):
            images = self.for_scoring(target).sample(SCORED_IMAGES)
            return TargetScores(images, self.neighbourhood(target, SCORED_IMAGES))
        return TargetScores(
            self.context.split(self.for_scoring(target))[1].sample(SCORED_IMAGES), None
        )

    def labelled_scores(self) -> dict[str, float]:
        """The accuracy on each labelled set that is not trained on."""
        scores = {"source_accuracy": self.accuracy(self.held_out)}
        scores |= {name: self.accuracy(images) for name, images in self._scored.items() if images}
        if "validation" in self.context.data:
            validation = self.for_scoring(self.context.labelled("validation"))
            scores["validation_accuracy"] = self.accuracy(validation)
        return scores

    def evaluate(self, epoch: int) -> Evaluation:
        scores = self.labelled_scores()
        breach = self._chance(scores["source_accuracy"])
        wanted = self.context.objectives
        if self._target_scores:
            logits, features = self.outputs(self._target_scores.images)
            clustered = "class_ami" in wanted or not uses_neighbours(wanted)
            scores = self._target_scores(logits, features if clustered else None) | scores
        if LABELLED_AGREEMENT in wanted:
            right = scores["labelled_target_accuracy"]
            scores[LABELLED_AGREEMENT] = scores[NEIGHBOUR_AGREEMENT] * math.sqrt(right)
        if not self._target_scores or "robust_accuracy" in wanted:
            view = View(["corrupted", code_version(colour, draws, geometry)], colour.corrupt)
            corrupted = self.accuracy_in(view)
            robust = (scores["source_accuracy"] + corrupted) / 2
            scores = {"robust_accuracy": robust, "corrupted_accuracy": corrupted, **scores}
        return Evaluation(scores, breach)

    def _chance(self, accuracy: float) -> str | None:
        """Why a model that has learnt nothing may not win, whatever it scores on the target."""
        settings, counts = self.settings, np.bincount(self.held_out.labels)
        if not settings.reject_chance or not accuracy <= (1 + counts.max() / counts.sum()) / 2:
            return None
        sets = [self.held_out]
        if len(self.held_out) < _TELLING_IMAGES:
            sets.append(self._plain_source.sample(4 * _TELLING_IMAGES))
        logits = torch.cat([self.outputs(images)[0] for images in sets])
        if not at_chance(logits, np.concatenate([images.labels for images in sets])):
            return None
        if settings.starts_trained and settings.freeze < 1 and settings.optimizer == "sgd":
            cause = "SGD often ruins a pretrained backbone; try optimizer: adamw, or freeze: 1"
        elif settings.starts_trained:
            cause = "check the labels, lower lr, or train for more steps"
        else:
            cause = "a backbone that is not pretrained needs many more steps, or another lr"
        return f"at chance on the source ({accuracy:.0%} right); {cause}"

    def shift_source(self, offsets: Tensor) -> None:
        """Adds a row of `offsets` to the kept features of each domain of the source."""
        for name in ("source", "held_out", "_plain_source"):
            images = getattr(self, name)
            moved = dataclasses.replace(images.features, offsets=offsets[..., None, None])
            setattr(self, name, images.with_features(moved))

    def pictures(self) -> dict[str, Tensor]:
        return {"predicted_classes": self._target_scores.counts} if self._target_scores else {}

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        few = data.get("labelled_target")
        can_hold = few is not None and few.held(HELD_TARGET_SHARE, 0).any()
        labelled = {
            "validation_accuracy": "validation" in data,
            "labelled_target_accuracy": can_hold,
            LABELLED_AGREEMENT: can_hold and "target" in data,
        }
        found: Modes = {name: "max" for name, offered in labelled.items() if offered}
        domains: Modes = {LEFT_OUT_ACCURACY: "max"} if len(data["source"].pixels.parts) > 1 else {}
        if "target" in data:
            found |= cls.unlabelled_objectives() | target_scores.OBJECTIVES
        return found | domains | cls.unlabelled_objectives() | {"source_accuracy": "max"}

    @classmethod
    def unlabelled_objectives(cls) -> Modes:
        """What to optimise when the user has no labels from the test domain."""
        return {"robust_accuracy": "max"}

    @classmethod
    def default_objective(cls, data: Mapping[str, Images], settings: Settings) -> str:
        """Neighbours mean something only in the features of a pretrained backbone."""
        assert isinstance(settings, ClassifierSettings)
        offered = cls.objectives(data)
        if "target" in data and settings.follows_backbone and "validation" not in data:
            return LABELLED_AGREEMENT if LABELLED_AGREEMENT in offered else NEIGHBOUR_AGREEMENT
        return next(iter(offered))

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        return {"backbone": pretrained_start(has_gpu), "freeze": 1}
