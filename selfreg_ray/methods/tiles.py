"""Runs a network on a large image piece by piece, in memory that does not grow with the image."""

import math
from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

# An image with more pixels than this goes through in tiles.
WHOLE_PIXELS = 2**20
TILE = 448
# Each tile is given this much of its surroundings, so that no seam shows.
MARGIN = 96
_SAMPLE_SIDE = 128


def needs_tiles(images: Tensor) -> bool:
    """Whether images shaped N,C,H,W are too large to go through a network whole."""
    return images.shape[2] * images.shape[3] > WHOLE_PIXELS


def sample_crops(image: Tensor, unit: int) -> Tensor:
    """A batch of crops from all over one image, which stands in for it in statistics.

    `image` is 1,C,H,W, and `unit` is what the network needs the sides to be a multiple of.
    """
    side = max(_rounded_up(_SAMPLE_SIDE, unit), 2 * unit)
    sides = [min(side, length) for length in image.shape[2:]]
    count = max((TILE + 2 * MARGIN) // side, 1)
    tops, lefts = (
        [(length - own) * (2 * number + 1) // (2 * count) for number in range(count)]
        for length, own in zip(image.shape[2:], sides, strict=True)
    )
    crops = [image[..., y : y + sides[0], x : x + sides[1]] for y, x in product(tops, lefts)]
    return torch.cat(crops)


def in_tiles(function: Callable[[Tensor], Tensor], image: Tensor, unit: int) -> Tensor:
    """`function` of an image shaped 1,C,H,W, computed in overlapping tiles.

    `function` must keep sizes, and look only at nearby pixels. `unit` is what it needs the sides
    to be a multiple of.
    """
    tile, margin = _rounded_up(TILE, unit), _rounded_up(MARGIN, unit)
    result = torch.empty_like(image, dtype=torch.float16)  # That is ample for 8-bit pixels.
    for top, left in product(*(range(0, length, tile) for length in image.shape[2:])):
        y, x = min(top, margin), min(left, margin)
        piece = image[..., top - y : top + tile + margin, left - x : left + tile + margin]
        core = function(piece)[..., y : y + tile, x : x + tile]
        result[..., top : top + tile, left : left + tile] = core
    return result


def _rounded_up(length: int, unit: int) -> int:
    return math.ceil(length / unit) * unit
