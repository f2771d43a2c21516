"""A fixed bank of style crops, encoded once instead of at every step."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from selfreg_ray.methods import Draws, Images, digest, random_crop
from selfreg_ray.methods.adain.losses import Statistics
from selfreg_ray.methods.adain.networks import Stylizer


class StyleBank:
    """`count` crops, spread evenly over the pictures. `levels` holds their statistics."""

    @torch.no_grad()
    def __init__(
        self, stylizer: Stylizer, pictures: Images, count: int, keep_pixels: bool = True
    ) -> None:
        size, device = stylizer.image_size, stylizer.device
        batch = int(np.clip(2**19 // size**2, 1, 128))
        crops, encoded = [], []
        for start in range(0, count, batch):
            indices = np.arange(start, min(start + batch, count)) % len(pictures)
            images = random_crop(pictures.take(indices, device), size, Draws(start, device))
            encoded.append(stylizer.style_of(images))
            if keep_pixels:
                crops.append(images.mul(255).round().byte().permute(0, 2, 3, 1))
        self.count, self.key = count, _key(stylizer, pictures, count, keep_pixels)
        self._crops = torch.cat(crops) if crops else None
        self.levels = [
            Statistics(*map(torch.cat, zip(*level, strict=True)))
            for level in zip(*encoded, strict=True)
        ]

    def pixels(self, chosen: Tensor) -> Tensor:
        assert self._crops is not None
        return self._crops[chosen].permute(0, 3, 1, 2) / 255


_LAST_USED: dict[str, StyleBank] = {}


def kept_bank(stylizer: Stylizer, pictures: Images, count: int, keep_pixels: bool) -> StyleBank:
    """A process keeps its last two, one to train and one to score with, for its next trial."""
    if stylizer.device.type != "cpu":  # A card makes one at once, and has no memory to spare.
        return StyleBank(stylizer, pictures, count, keep_pixels)
    key = _key(stylizer, pictures, count, keep_pixels)
    kept = _LAST_USED.pop(key, None)
    _LAST_USED[key] = kept or StyleBank(stylizer, pictures, count, keep_pixels)
    for old in list(_LAST_USED)[:-2]:
        del _LAST_USED[old]
    return _LAST_USED[key]


def weights_digest(module: nn.Module) -> list[str]:
    return [hashlib.sha256(t.cpu().numpy().tobytes()).hexdigest() for t in module.parameters()]


def _key(stylizer: Stylizer, pictures: Images, count: int, keep_pixels: bool) -> str:
    """The decoder has no part in a bank."""
    return digest(
        weights_digest(stylizer.encoder),
        pictures.content_key(),
        [count, keep_pixels, stylizer.image_size, str(stylizer.device)],
    )
