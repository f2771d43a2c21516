"""Adaptive instance normalisation and its losses. Features are N,C,H,W."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Statistics(NamedTuple):
    """For each image and channel, shaped N,C,1,1."""

    mean: Tensor
    std: Tensor

    def rows(self, indices: Tensor) -> "Statistics":
        return Statistics(self.mean[indices], self.std[indices])


def statistics(features: Tensor) -> Statistics:
    features = features.to(torch.promote_types(features.dtype, torch.float32))
    mean = features.mean((2, 3), keepdim=True)
    # Two plain reductions are several times faster than `var` on channels-last features.
    squares = (features - mean).square().sum((2, 3), keepdim=True)
    places = features.shape[2] * features.shape[3]
    return Statistics(mean, (squares / (places - 1) + 1e-5).sqrt())


def adain(
    content: Tensor, style: Statistics, alpha: float = 1.0, own: Statistics | None = None
) -> Tensor:
    """`content` with the style's mean and deviation, or `alpha` of the way there.

    If `content` is a part of an image, `own` gives the statistics of the whole.
    """
    own = own or statistics(content)
    scale = style.std / own.std
    shift = style.mean - own.mean * scale
    return torch.addcmul(alpha * shift, content, alpha * scale + (1 - alpha))


def style_loss(layers: list[Statistics], targets: list[Statistics]) -> Tensor:
    """Squared errors, where the paper writes norms, as the AdaIN code that it builds on does."""
    errors = [
        functional.mse_loss(got.mean, wanted.mean) + functional.mse_loss(got.std, wanted.std)
        for got, wanted in zip(layers, targets, strict=True)
    ]
    return torch.stack(errors).sum()
