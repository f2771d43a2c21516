"""Layers that give what torch's own do, and train faster or more safely."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional


def bounded(images: Tensor) -> Tensor:
    """Clamps to -1..1. A plain clamp passes no gradient to a pixel outside, so it would stay
    there; this passes those that lead back in.
    """
    if not images.requires_grad:
        return images.clamp(-1, 1)
    inside = images.detach().clamp(-1, 1)
    excess, zero = images.detach() - inside, images - images.detach()
    zero.register_hook(lambda gradient: gradient * (gradient * excess >= 0))
    return inside + zero


class InstanceNorm(nn.GroupNorm):
    """Without parameters. Unlike torch's own, it keeps the channels-last layout."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, affine=False)
        # Within `fixed_statistics`, this holds the mean and variance of the first batch.
        self.moments: list[Tensor] | None = None

    def forward(self, features: Tensor) -> Tensor:
        if self.moments is not None:
            if not self.moments:
                mean = features.mean((0, 2, 3))
                self.moments += [mean, (features - mean[:, None, None]).square_().mean((0, 2, 3))]
            return functional.batch_norm(features, self.moments[0], self.moments[1], eps=self.eps)
        if not (self.training and features.is_cpu and features[0, 0].numel() > 256):
            return super().forward(features)
        # Group norm's backward pass is slow on large maps, and batch norm of one image equals it.
        each = [functional.batch_norm(one, None, None, training=True) for one in features.split(1)]
        return torch.cat(each)


@contextlib.contextmanager
def fixed_statistics(network: nn.Module) -> Iterator[None]:
    """Within the block, every call is normalised with the statistics of the first call's batch."""
    norms = [layer for layer in network.modules() if isinstance(layer, InstanceNorm)]
    for norm in norms:
        norm.moments = []
    try:
        yield
    finally:
        for norm in norms:
            norm.moments = None


class ToRGB(nn.Conv2d):
    """A 7 by 7 convolution to three channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 3, 7, padding=3, padding_mode="reflect")

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cpu or torch.compiler.is_exporting():
            return super().forward(features)
        # Three channels leave most of a vector register idle, so each kernel row gets three.
        by_row = self.weight.permute(2, 0, 1, 3).flatten(0, 1)[:, :, None]
        rows = functional.conv2d(functional.pad(features, [3] * 4, "reflect"), by_row).split(3, 1)
        height = features.shape[2]
        assert self.bias is not None
        shifted = (row[:, :, top : top + height] for top, row in enumerate(rows))
        return sum(shifted, self.bias[:, None, None])
