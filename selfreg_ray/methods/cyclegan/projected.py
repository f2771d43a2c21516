"""A discriminator that sees a pretrained network's features (after Sauer et al., 2021)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.methods import BackboneSettings, InputError, frozen_backbone, place

# Coarser maps give gradients that draw noise.
STRIDES = range(4, 9)
HEAD_WIDTH = 64


class FeatureMaps:
    """Standardised on `sample`. Not a module, so its network stays frozen and unsaved."""

    def __init__(self, settings: BackboneSettings, sample: Tensor) -> None:
        side = sample.shape[2]
        self._network = place(frozen_backbone(settings, side), sample.device)
        self._levels: list[int] | None = None
        found = self._raw(sample) if hasattr(self._network.body, "forward_intermediates") else []
        last = {round(side / features.shape[2]): level for level, features in enumerate(found)}
        self._levels = [level for stride, level in last.items() if stride in STRIDES]
        if not self._levels:
            raise InputError(
                f"params.discriminator_backbone: {settings.backbone} has no fine feature maps; "
                "try resnet18.a1_in1k"
            )
        self.channels = [found[level].shape[1] for level in self._levels]
        self._moments = [torch.std_mean(found[i], (0, 2, 3), keepdim=True) for i in self._levels]

    def __call__(self, images: Tensor) -> list[Tensor]:
        maps = zip(self._raw(images), self._moments, strict=True)
        return [(features - mean) / (spread + 1e-3) for features, (spread, mean) in maps]

    def _raw(self, images: Tensor) -> list[Tensor]:
        return self._network.body.forward_intermediates(
            self._network.normalise((images + 1) / 2),
            indices=self._levels,
            stop_early=True,
            intermediates_only=True,
        )


class ProjectedDiscriminator(nn.Module):
    """A channel of logits from a small head on each feature map."""

    def __init__(self, maps: FeatureMaps) -> None:
        super().__init__()
        self.maps = maps
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(channels, HEAD_WIDTH, 3, padding=1),
                nn.LeakyReLU(0.2),
                nn.Conv2d(HEAD_WIDTH, 1, 3, padding=1),
            )
            for channels in maps.channels
        )

    def forward(self, images: Tensor) -> Tensor:
        logits = [head(f) for head, f in zip(self.heads, self.maps(images), strict=True)]
        side = logits[0].shape[2:]
        return torch.cat([functional.interpolate(logit, side) for logit in logits], 1)
