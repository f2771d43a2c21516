import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import (
    Backbone,
    Context,
    Draws,
    Evaluation,
    Images,
    LabelledImages,
    Method,
    Modes,
    Role,
    Step,
    Variant,
    infer,
    place,
    pretrained_start,
    sized_args,
)
from selfreg_ray.methods.dino import probes
from selfreg_ray.methods.dino.embedder import Embedder
from selfreg_ray.methods.dino.losses import Head, dino_loss, entropy, teacher_probabilities
from selfreg_ray.methods.dino.settings import DINOSettings
from selfreg_ray.methods.dino.views import MultiCrop

KNOWN_IMAGES = 25_600
RETRIEVED_IMAGES = 1024
FINAL_LR = 1e-6
COLLAPSED_SPREAD = 1e-4


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class CurriculumDINO(Method[DINOSettings]):
    """A backbone learnt without labels, from local crops that shrink as training goes on."""

    settings_type = DINOSettings
    roles: ClassVar = {
        "source": Role(labels="optional"),
        "validation": Role(labels="required", required=False),
        "test": Role(labels="required", required=False),
    }
    # The teacher's backbone.
    model: Embedder
    centre: Tensor

    def __init__(self, settings: DINOSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.images, self.held_out = context.split(context.data["source"])
        self.epoch_size = len(self.images)
        self.curriculum = settings.curriculum()
        size = context.image_size
        self.crops = MultiCrop(size, settings.local_side(size), settings.local_crops)
        name, args = settings.backbone, sized_args(settings, size, dynamic_img_size=True)
        depth = {"drop_path_rate": settings.drop_path} if "dynamic_img_size" in args else {}
        self.student = Backbone(name, depth | args, settings, size)
        shape = (
            self.student.width,
            settings.head_width,
            settings.head_bottleneck,
            settings.outputs,
        )
        self.student_head, self.teacher_head = Head(*shape), Head(*shape).requires_grad_(False)
        self.model = Embedder(
            backbone=name, backbone_args=args, image_size=size, load_size=context.load_size
        ).requires_grad_(False)
        self.model.backbone.load_state_dict(self.student.state_dict())
        self.teacher_head.load_state_dict(self.student_head.state_dict())
        self.register_buffer("centre", torch.zeros(settings.outputs))
        self.learnt: Any = [*self.student.parameters(), *self.student_head.parameters()]
        self.averaged: Any = [*self.model.backbone.parameters(), *self.teacher_head.parameters()]
        groups = [{"params": [p for p in self.learnt if (p.dim() > 1) == d]} for d in (True, False)]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        place(self, context.device).eval()
        self.start = self._scores()

    def step(self, step: Step) -> dict[str, Tensor]:
        images = step.images(self.images)
        large = self.crops.global_views(images, step.random)
        small = self.crops.local_views(images, step.random, self.curriculum.area(step.epoch))
        self.schedule(step.progress)
        limit = functools.partial(self.limit_gradients, step.epoch)
        found = step.minimise(self.optimizer, self.losses, large, small, adjust=limit)
        means = [found.pop("mean_output"), found.pop("mean_target")]
        step.workers.average_(means)
        self.follow(step.progress, means[0])
        return found | {"teacher_mean_entropy": entropy(means[1])}

    def losses(self, large: Tensor, small: Tensor) -> dict[str, Tensor]:
        settings = self.settings
        with torch.no_grad():
            outputs = self.teacher_head(_features(self.model.backbone, large)).float()
            targets = teacher_probabilities(outputs, self.centre, settings.teacher_temperature)
        features = torch.cat([_features(self.student, views) for views in (large, small)], 1)
        loss = dino_loss(self.student_head(features).float(), targets, settings.student_temperature)
        return {
            "loss": loss,
            "distillation": loss,
            "teacher_entropy": entropy(targets).mean(),
            "mean_output": outputs.mean((0, 1)),
            "mean_target": targets.mean((0, 1)),
        }

    @torch.no_grad()
    def follow(self, progress: float, mean_output: Tensor) -> None:
        """Moves the teacher towards the student, and the centre towards the teacher's outputs."""
        momentum = cosine(self.settings.teacher_momentum, 1, progress)
        torch._foreach_lerp_(self.averaged, self.learnt, 1 - momentum)
        self.centre.lerp_(mean_output, 1 - self.settings.centre_momentum)

    def schedule(self, progress: float) -> None:
        settings = self.settings
        peak, warmup = settings.lr * settings.batch_size / 256, settings.warmup
        rate = cosine(peak, FINAL_LR, (progress - warmup) / (1 - warmup))
        decayed, plain = self.optimizer.param_groups
        decayed["lr"] = plain["lr"] = peak * progress / warmup if progress < warmup else rate
        decayed["weight_decay"] = cosine(
            settings.weight_decay, settings.final_weight_decay, progress
        )

    def limit_gradients(self, epoch: int) -> None:
        if epoch < self.settings.freeze_epochs:
            self.student_head.prototypes.grad = None
        gradients = [p.grad for p in self.learnt if p.grad is not None]
        scales = self.settings.clip / (torch.stack(torch._foreach_norm(gradients)) + 1e-6)
        torch._foreach_mul_(gradients, scales.clamp(max=1).unbind())

    def _scores(self) -> dict[str, float]:
        context = self.context
        features = context.infer(self.model, self.held_out)
        if not features.isfinite().all():
            return dict.fromkeys([*self.objectives(context.data), "spread", "retrieval"], math.nan)

        def two_views(images: Tensor, draws: Draws) -> Tensor:
            return _features(self.model.backbone, self.crops.global_views(images, draws))

        views = infer(two_views, self.held_out.sample(RETRIEVED_IMAGES), context.workers)
        scores = {
            "rankme": probes.rankme(features),
            "spread": probes.spread(features),
            "retrieval": probes.retrieval(*views.unbind(1)),
        }
        if isinstance(self.images, LabelledImages) and isinstance(self.held_out, LabelledImages):
            known = self.images.sample(KNOWN_IMAGES)
            bank = context.infer(self.model, known).to(context.device), known.labels
            asked = features.to(context.device), self.held_out.labels
            scores["knn_accuracy"] = probes.knn_accuracy(*bank, *asked)
        if "validation" in context.data:
            probed = context.labelled("validation").split(0.5, context.search_seed)
            parts = [x for half in probed for x in (context.infer(self.model, half), half.labels)]
            scores["validation_accuracy"] = probes.knn_accuracy(*parts)  # type: ignore[arg-type]
        return scores

    def evaluate(self, epoch: int) -> Evaluation:
        scores = self._scores()
        if "knn_accuracy" in scores:
            scores["knn_gain"] = scores["knn_accuracy"] - self.start["knn_accuracy"]
        scores["local_area_low"], scores["local_area_high"] = self.curriculum.area(epoch)
        # An untrained network's features are close together too, so this is held against its own.
        if scores["spread"] <= min(COLLAPSED_SPREAD, self.start["spread"] / 10):
            return Evaluation(
                scores, "collapsed: every image gets the same features", collapsed=True
            )
        # Noise has the highest rank of all.
        if "rankme" in self.context.objectives and scores["retrieval"] <= self.start["retrieval"]:
            return Evaluation(scores, "two views of an image match no better than before training")
        return Evaluation(scores)

    def pictures(self) -> dict[str, Tensor]:
        images = self.context.first(self.held_out, 6)
        pictures = {"global_crops": self.crops.global_views(images, Draws(0, images.device))}
        for stage, area in enumerate(self.curriculum.areas, 1):
            crops = self.crops.local_views(images, Draws(0, images.device), area)
            whole = functional.interpolate(images, crops.shape[-1], mode="area")
            pictures[f"stage_{stage}_crops"] = torch.cat([whole[:, None], crops], 1)
        return pictures

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        """Never the loss: smaller crops raise it, and collapse can lower it."""
        modes: Modes = {"validation_accuracy": "max"} if "validation" in data else {}
        if isinstance(data["source"], LabelledImages):
            modes["knn_accuracy"] = "max"
        return modes | {"rankme": "max"}

    @classmethod
    def check(cls, settings: DINOSettings, image_size: int) -> None:
        if (side := settings.local_side(image_size)) % settings.patch:
            raise ValueError(f"local_size ({side}) must be a multiple of {settings.patch} pixels")

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        """A short, gentle continuation of a backbone that was itself trained by DINO."""
        start = {"backbone": pretrained_start(False), "pretrained": True, "epochs": 12}
        start |= {"lr": {"low": 1e-5, "high": 2e-4, "log": True}, "outputs": 4096}
        return start if has_gpu else start | {"batch_size": 16, "epoch_steps": 5, "local_crops": 2}

    @classmethod
    def baseline(cls, settings: DINOSettings) -> Variant:
        return Variant("plain DINO", settings.model_copy(update={"crop_schedule": "plain"}))

    @classmethod
    def grace(cls, settings: DINOSettings) -> int:
        """Early on, trials are in different stages, and an easy one looks better than it is."""
        return int(settings.epochs) // 3


def _features(backbone: Backbone, views: Tensor) -> Tensor:
    """N,views,width from N,views,3,H,W, in one call."""
    batch = views.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    return backbone(batch).unflatten(0, views.shape[:2])
