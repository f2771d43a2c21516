"""DINO's multi-crop augmentation, for a whole batch on its own device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from selfreg_ray.methods import (
    Draws,
    colour_jitter,
    crop_boxes,
    draw_jitter,
    gaussian_blur,
    grey,
    resized_crops,
)

GLOBAL_AREA = (0.4, 1.0)
JITTER = (0.4, 0.4, 0.2, 0.1)
# A CPU makes so many pixels at once, which then stay in its cache from one change to the next.
CACHED_PIXELS = 2**17


def make_views(
    images: Tensor,
    draws: Draws,
    size: int,
    area: tuple[float, float],
    blur: Sequence[float],
    solarise: Sequence[float],
    blur_scale: float = 1.0,
) -> Tensor:
    """Views shaped N,views,3,size,size. `blur` and `solarise` hold each view's probability."""
    count, views = len(images), len(blur)
    boxes = crop_boxes(draws, count, views, images.shape[-1], area)
    mirror = draws.uniform(count, views) < 0.5
    amounts, order = draw_jitter(draws, count * views, JITTER, chance=0.8)
    greyed = draws.chance(count * views, 0.2).float()
    sigma = draws.uniform(count, views, low=0.1, high=2.0) * blur_scale
    sigma = torch.where(_chosen(draws, count, blur), sigma, 1e-3).flatten()
    above = torch.where(_chosen(draws, count, solarise), 0.5, 2.0) if any(solarise) else None
    at_once = max(CACHED_PIXELS // (views * size**2), 1) if images.is_cpu else count
    made = []
    for first in range(0, count, at_once):
        part, each = slice(first, first + at_once), slice(first * views, (first + at_once) * views)
        crops = resized_crops(images[part], boxes[part], size, mirror[part])
        crops = colour_jitter(crops.flatten(0, 1), amounts[each], order)
        crops = gaussian_blur(crops.lerp_(grey(crops), greyed[each]), sigma[each])
        if above is not None:
            crops = torch.where(crops >= above[part].view(-1, 1, 1, 1), 1 - crops, crops)
        made.append(crops)
    return torch.cat(made).unflatten(0, (count, views))


def _chosen(draws: Draws, count: int, probabilities: Sequence[float]) -> Tensor:
    columns = draws.uniform(count, len(probabilities)).unbind(1)
    return torch.stack([c < p for c, p in zip(columns, probabilities, strict=True)], 1)


class MultiCrop:
    """Blur radii are DINO's at 224 pixels, and shrink with smaller images."""

    def __init__(self, global_size: int, local_size: int, local_crops: int) -> None:
        self._sizes, self._count = (global_size, local_size), local_crops
        self._blur_scale = min(global_size / 224, 1)

    def global_views(self, images: Tensor, draws: Draws) -> Tensor:
        size, blur, solarise = self._sizes[0], (1.0, 0.1), (0.0, 0.2)
        return make_views(images, draws, size, GLOBAL_AREA, blur, solarise, self._blur_scale)

    def local_views(self, images: Tensor, draws: Draws, area: tuple[float, float]) -> Tensor:
        blur, solarise = [0.5] * self._count, [0.0] * self._count
        return make_views(images, draws, self._sizes[1], area, blur, solarise, self._blur_scale)
