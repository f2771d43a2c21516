"""How much of a background survives, and how close translations come to real images."""

import torch
from torch import Tensor

THRESHOLDS = range(11)
_XYZ_FROM_RGB = (
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
)
_D65 = (0.95047, 1.0, 1.08883)


def to_lab(images: Tensor) -> Tensor:
    """CIELAB of sRGB in 0..1, shaped N,3,H,W, after rounding to 8 bits."""
    rgb = (images * 255).round() / 255
    linear = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    matrix = images.new_tensor(_XYZ_FROM_RGB) / images.new_tensor(_D65)[:, None]
    xyz = torch.einsum("oc,nchw->nohw", matrix, linear)
    x, y, z = torch.where(xyz > 0.008856, xyz ** (1 / 3), 7.787 * xyz + 16 / 116).unbind(1)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def delta_e(before: Tensor, after: Tensor) -> Tensor:
    """CIE76, shaped N,H,W."""
    return (to_lab(before) - to_lab(after)).square().sum(1).sqrt()


def preservation(difference: Tensor, foreground: Tensor) -> Tensor:
    """For each image, the share of background within each threshold, then the foreground's mean.

    Dividing by the background alone keeps the object's size out of the score. An image without
    background, or without foreground, gives NaN there.
    """
    background = ~foreground
    within = [((difference <= limit) & background).sum((1, 2)) for limit in THRESHOLDS]
    shares = torch.stack(within, 1).to(difference.dtype) / background.sum((1, 2))[:, None]
    changed = (difference * foreground).sum((1, 2)) / foreground.sum((1, 2))
    return torch.cat([shares, changed[:, None]], 1)


def summarise(rows: Tensor, name: str) -> dict[str, float]:
    *curve, foreground = rows.nanmean(0).tolist()
    scores = {name: sum(curve) / len(curve)}
    scores |= {f"{name}_within_{limit:02d}": share for limit, share in enumerate(curve)}
    return scores | ({"foreground_change": foreground} if name == "background" else {})


def kid(one: Tensor, other: Tensor) -> float:
    """The kernel inception distance: the unbiased squared MMD under a cubic kernel."""
    one, other = one.double(), other.double()

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return float(within(one) + within(other) - 2 * kernel(one, other).mean())
