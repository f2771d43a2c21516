import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import (
    Context,
    Evaluation,
    Images,
    InputError,
    Method,
    Modes,
    Role,
    Step,
    Variant,
    random_crop,
    random_flip,
)
from selfreg_ray.methods.cyclegan import metrics
from selfreg_ray.methods.cyclegan.networks import Discriminator
from selfreg_ray.methods.cyclegan.pool import ImagePool
from selfreg_ray.methods.cyclegan.projected import FeatureMaps, ProjectedDiscriminator
from selfreg_ray.methods.cyclegan.realism import kept_realism
from selfreg_ray.methods.cyclegan.settings import CycleGANSettings
from selfreg_ray.methods.cyclegan.translator import Translator

SCORED_IMAGES = 1000
# No norm follows a generator's last layer, and its thousands of inputs are all positive. At the
# full rate, a step of Adam shifts a residual's whole colour, and patches burn out to white.
OUTPUT_RATE = 0.1


def least_squares(logits: Tensor, wanted: float) -> Tensor:
    return (logits.float() - wanted).square().mean()


class CycleGAN(Method[CycleGANSettings]):
    """Generators that turn one kind of object into another and leave the background alone."""

    settings_type = CycleGANSettings
    roles: ClassVar = {
        "source": Role(),
        "target": Role(),
        "validation": Role(required=False),
        "test": Role(required=False),
    }
    judged_early = ("kid",)
    former_names: ClassVar = {
        "judges": "discriminators",
        "judge_optimizer": "discriminator_optimizer",
    }
    model: Translator

    def __init__(self, settings: CycleGANSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.source, held_out = context.split(context.data["source"])
        self.target, real = context.split(context.data["target"])
        if min(len(held_out), len(real)) < 2:
            raise InputError("KID needs two held-out images of each domain; raise data.holdout")
        self.held_out = held_out.sample(SCORED_IMAGES)
        self.measured = context.data.get("validation", held_out).sample(SCORED_IMAGES)
        self.epoch_size = max(len(self.source), len(self.target))
        size = context.image_size
        self.model = Translator(
            generator=settings.generator,
            residual=settings.residual,
            image_size=size,
            load_size=context.load_size,
            **settings.shape(size),
        )
        discriminator = self._discriminator_maker()
        # The first of each pair is about the source domain, and the second about the target.
        self.discriminators = torch.nn.ModuleList([discriminator(), discriminator()])
        self.pools: Any = torch.nn.ModuleList(ImagePool(settings.pool, size) for _ in range(2))
        last = {self.model.to_target.output_weight, self.model.to_source.output_weight}
        slow = last if settings.residual else set()
        groups = [
            {
                "params": list(parameters),
                "initial_lr": settings.lr * (OUTPUT_RATE if is_slow else 1),
            }
            for is_slow, parameters in groupby(self.model.parameters(), slow.__contains__)
        ]
        discriminating = {
            "params": list(self.discriminators.parameters()),
            "initial_lr": settings.discriminator_lr or settings.lr,
        }
        self.generator_optimizer, self.discriminator_optimizer = (
            torch.optim.Adam(side, betas=(0.5, 0.999), fused=True)
            for side in (groups, [discriminating])
        )
        sets = self.held_out, real.sample(SCORED_IMAGES)
        self.realism = kept_realism(
            self.reference.kid_network(), context, self.model.prepare, *sets
        )
        self.curve = torch.zeros(len(metrics.THRESHOLDS))

    def _discriminator_maker(self) -> Callable[[], torch.nn.Module]:
        settings = self.settings
        if network := settings.discriminator_network():
            sample = [self.context.first(images, 32) for images in (self.source, self.target)]
            maps = FeatureMaps(network, 2 * self.model.prepare(torch.cat(sample)) - 1)
            return partial(ProjectedDiscriminator, maps)
        return partial(Discriminator, settings.discriminator_width, settings.discriminator_depth)

    def schedule(self, progress: float) -> None:
        factor = min(1, (1 - progress) / max(self.settings.decay, 1e-9))
        for group in (
            self.generator_optimizer.param_groups + self.discriminator_optimizer.param_groups
        ):
            group["lr"] = group["initial_lr"] * factor

    def step(self, step: Step) -> dict[str, Tensor]:
        self.schedule(step.progress)
        real = [self._batch(step, images) for images in (self.source, self.target)]
        losses = step.minimise(self.generator_optimizer, self.generator_losses, *real)
        batches, workers, offered = [], step.workers, step.index * step.batch_size
        for pool, true, name in zip(self.pools, real, ("fake_a", "fake_b"), strict=True):
            # Every worker keeps the whole pool, so that one checkpoint holds it.
            shown = pool.exchange(workers.gather(losses.pop(name)), offered, step.random.host)
            batches.append(torch.cat([true, workers.shard(shown)]))
        return losses | step.minimise(
            self.discriminator_optimizer, self.discriminator_losses, *batches
        )

    def discriminator_losses(self, *batches: Tensor) -> dict[str, Tensor]:
        """Each batch is real images, and then as many translations."""
        halves = [
            discriminator(batch).chunk(2)
            for discriminator, batch in zip(self.discriminators, batches, strict=True)
        ]
        a, b = ((least_squares(true, 1) + least_squares(fake, 0)) / 2 for true, fake in halves)
        return {"loss": a + b, "discriminator": a + b}

    def generator_losses(self, a: Tensor, b: Tensor) -> dict[str, Tensor]:
        """Three generator calls serve for six: under instance norm, batch mates change nothing."""
        count, identity = len(a), self.settings.lambda_id > 0
        to_b, to_a = self.model.to_target, self.model.to_source
        fake_b, *same_b = to_b(torch.cat([a, b]) if identity else a).split(count)
        fake_a, back_a, *same_a = to_a(torch.cat([b, fake_b, *[a] * identity])).split(count)
        fooled = [
            least_squares(d(fake), 1)
            for d, fake in zip(self.discriminators, (fake_a, fake_b), strict=True)
        ]
        losses = {
            "adversarial": fooled[0] + fooled[1],
            "cycle": functional.l1_loss(back_a, a) + functional.l1_loss(to_b(fake_a), b),
        }
        if identity:
            losses["identity"] = functional.l1_loss(same_a[0], a) + functional.l1_loss(same_b[0], b)
        kept = losses["cycle"] + self.settings.lambda_id * losses.get("identity", 0)
        total = losses["adversarial"] + self.settings.lambda_cyc * kept
        return losses | {"loss": total, "fake_a": fake_a, "fake_b": fake_b}

    def _batch(self, step: Step, images: Images) -> Tensor:
        batch = random_crop(step.images(images), self.context.image_size, step.random)
        return 2 * (random_flip(batch, step.random) if self.settings.flip else batch) - 1

    def evaluate(self, epoch: int) -> Evaluation:
        """A generator that does nothing keeps all background, so it must also translate."""
        scores = self.model.evaluate(self.measured, None)
        self.curve = torch.tensor([value for name, value in scores.items() if "_within_" in name])
        distance = self.realism.distance(self.context, self.model)
        untranslated = self.realism.untranslated
        ratio = distance / untranslated if untranslated > 0 else math.inf
        scores |= {"kid": distance, "kid_ratio": ratio}
        limit = self.reference.max_kid_ratio
        if untranslated <= 0:
            return Evaluation(scores, "KID cannot tell the domains apart; hold out more images")
        if ratio > limit:
            reason = f"it does not translate: KID is {ratio:.2f} of the inputs', above {limit:g}"
            return Evaluation(scores, reason)
        return Evaluation(scores)

    def pictures(self) -> dict[str, Tensor]:
        before = self.model.prepare(self.context.first(self.measured))
        after = self.model.translate(before)
        # White is a CIE76 difference of 50 or more.
        difference = (metrics.delta_e(before, after) / 50)[:, None].expand_as(before)
        return {
            "input_output_difference": torch.stack([before, after, difference]),
            "share_within_threshold": self.curve.nan_to_num(),
        }

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        has_masks = data.get("validation", data["source"]).masks is not None
        return {"background" if has_masks else "unchanged": "max", "kid": "min"}

    @classmethod
    def check(cls, settings: CycleGANSettings, image_size: int) -> None:
        settings.check_size(image_size)

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        """Discriminators on pretrained features teach a short training much more."""
        start: dict[str, object] = {"discriminator_backbone": "resnet18.a1_in1k"}
        start["kid_backbone"] = "resnet50.a1_in1k"
        small = {"width": 16, "epochs": 6, "epoch_steps": 100, "batch_size": 2}
        return start if has_gpu else start | small

    @classmethod
    def starter_image_size(cls, has_gpu: bool) -> int:
        return 256 if has_gpu else 64

    @classmethod
    def baseline(cls, settings: CycleGANSettings) -> Variant:
        changed: dict[str, Any] = {"generator": "resnet", "residual": False}
        if settings.generator != "resnet":
            changed |= {"depth": None, "blocks": settings.blocks and 3 * settings.blocks}
        return Variant("ResNet generator", settings.model_copy(update=changed))

    @classmethod
    def grace(cls, settings: CycleGANSettings) -> int:
        """Translation comes late, and until then the idlest generator keeps most background."""
        return int(settings.epochs) // 2
