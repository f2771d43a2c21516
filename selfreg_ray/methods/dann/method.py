import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.methods import Context, Step, log_range, setting
from selfreg_ray.methods.dann.adaptation import Adaptation, AdaptationSettings


class DANNSettings(AdaptationSettings):
    epochs: int = setting(20, "Rounds of epoch_steps. Each ends with a score.", ge=1)
    epoch_steps: int | None = setting(1000, "Steps an epoch; null for one pass.", ge=1)
    lr: float = setting(
        0.01,
        "Learning rate. A pretrained backbone gets a tenth.",
        gt=0,
        search=log_range(1e-3, 0.03),
    )
    weight_decay: float = setting(1e-3, "SGD's L2 penalty, or AdamW's decay.", ge=0)
    schedule: Literal["constant", "cosine", "annealed"] = setting(
        "annealed", "Course of the rate. annealed is (1 + 20 progress) ** -0.75."
    )
    lambda_domain: float = setting(
        1, "Final strength of the reversed gradient.", ge=0, search=log_range(0.1, 3)
    )
    discriminator_width: int = setting(1024, "Width of the domain discriminator.", ge=1)

    @classmethod
    def pretrained_defaults(cls, frozen: bool) -> dict[str, object]:
        own = {"discriminator_width": 128} if frozen else {}
        return super().pretrained_defaults(frozen) | own | {"lambda_domain": 0.3}


def reverse_gradient(features: Tensor, strength: Tensor | float) -> Tensor:
    """The same values, through which a gradient comes back times `-strength`."""
    return features.detach() - strength * (features - features.detach())


def reversal_strength(progress: float) -> float:
    """2 / (1 + exp(-step / 1000)) - 1 over 20,000 steps, and the same course for other lengths."""
    return math.tanh(10 * progress)


class DANN(Adaptation[DANNSettings]):
    """A classifier whose features hide from a discriminator which domain they came from."""

    settings_type = DANNSettings

    def __init__(self, settings: DANNSettings, context: Context) -> None:
        super().__init__(settings, context)
        width = settings.discriminator_width
        self.discriminator = nn.Sequential(
            *(nn.Linear(settings.bottleneck, width), nn.BatchNorm1d(width), nn.ReLU()),
            *(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()),
            nn.Linear(width, 1),
        )
        self.optimizer = self.new_optimizer(*self.discriminator.parameters())

    def backbone_lr_scale(self) -> float:
        return self.settings.backbone_lr_scale or (0.1 if self.settings.starts_trained else 1)

    def step(self, step: Step) -> dict[str, Tensor]:
        source, labels = step.labelled(self.source)
        images = [self.augment(batch, step.random) for batch in (source, step.images(self.target))]
        strength = source.new_full(
            (), self.settings.lambda_domain * reversal_strength(step.progress)
        )
        return step.minimise(self.scheduled(step), self.losses, torch.cat(images), labels, strength)

    def losses(self, images: Tensor, labels: Tensor, strength: Tensor) -> dict[str, Tensor]:
        """The source's images come first."""
        features = self.network.features(images)
        task = self.task_loss(self.network.head(features[: len(labels)]), labels)
        guesses = self.discriminator(reverse_gradient(features, strength))[:, 0]
        from_source = torch.arange(len(guesses), device=guesses.device) < len(labels)
        domain = functional.binary_cross_entropy_with_logits(guesses, from_source.float())
        return {"loss": task + domain, "task": task, "domain": domain}
