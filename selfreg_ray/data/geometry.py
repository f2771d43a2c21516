"""Crops, flips and warps for a whole batch, with parameters drawn for each image.

Images are float N,C,H,W. Resizing and blurring are separable, so each is two batched products
with a matrix an image; that also gives exact antialiasing.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.data.draws import Draws


def centre_crop(images: Tensor, size: int) -> Tensor:
    """The middle of each image: from N,C,H,W to N,C,size,size."""
    top, left = ((side - size) // 2 for side in images.shape[-2:])
    return images[..., top : top + size, left : left + size]


def random_crop(images: Tensor, size: int, draws: Draws) -> Tensor:
    """A square at a random place in each image: from N,C,H,W to N,C,size,size."""
    count, _, height, width = images.shape
    if height == width == size:
        return images
    top, left = draws.integers(count, height - size + 1), draws.integers(count, width - size + 1)
    windows = images.permute(0, 2, 3, 1).unfold(1, size, 1).unfold(2, size, 1)
    windows = windows.permute(0, 1, 2, 4, 5, 3)
    return windows[torch.arange(count, device=images.device), top, left].permute(0, 3, 1, 2)


def random_flip(images: Tensor, draws: Draws) -> Tensor:
    """Mirrors each of N,C,H,W left to right with a chance of one half.

    >>> import torch
    >>> images = torch.rand(8, 3, 4, 4)
    >>> flipped = random_flip(images, Draws(0, images.device))
    >>> torch.allclose(flipped.mean(3), images.mean(3))
    True
    """
    return torch.where(draws.chance(len(images), 0.5), images.flip(3), images)


def random_affine(
    images: Tensor, draws: Draws, degrees: float, shift: float, zoom: tuple[float, float]
) -> Tensor:
    """Turns by up to `degrees`, moves by up to `shift` of a side, and scales within `zoom`."""
    count = len(images)
    angle = draws.uniform(count, low=-degrees, high=degrees).deg2rad()
    scale = draws.uniform(count, low=-math.log(zoom[1]), high=-math.log(zoom[0])).exp()
    x, y = draws.uniform(count, 2, low=-2 * shift, high=2 * shift).unbind(1)
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrix = torch.stack([cos, -sin, x, sin, cos, y], 1).view(count, 2, 3)
    with torch.autocast(images.device.type, enabled=False):
        grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
        warped = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return warped.contiguous(memory_format=torch.channels_last)


def crop_boxes(
    draws: Draws, count: int, views: int, side: int, area: tuple[float, float]
) -> Tensor:
    """Top, left, height and width, shaped count,views,4, as RandomResizedCrop draws them.

    The first of ten attempts that fits is taken, or else the whole image.
    """
    pixels = draws.uniform(count, views, 10, low=area[0], high=area[1]) * side**2
    aspect = draws.uniform(count, views, 10, low=math.log(3 / 4), high=math.log(4 / 3)).exp()
    sizes = torch.stack([pixels / aspect, pixels * aspect], 3).sqrt().round()
    fits = ((sizes > 0) & (sizes <= side)).all(3, keepdim=True)
    first = fits & (fits.cumsum(2) == 1)
    size = torch.where(fits.any(2), (sizes * first).sum(2), side)
    corner = (draws.uniform(count, views, 2) * (side - size + 1)).floor().minimum(side - size)
    return torch.cat([corner, size], 2)


def resized_crops(images: Tensor, boxes: Tensor, size: int, mirror: Tensor) -> Tensor:
    """The boxes of each image at `size`, shaped N,views,C,size,size, by antialiased bicubic.

    `mirror` is N,views, and true where a view is flipped left to right.
    """
    count, channels, side, _ = images.shape
    views = boxes.shape[1]
    rows = _resampling(boxes[..., 0], boxes[..., 2], side, size, None)
    columns = _resampling(boxes[..., 1], boxes[..., 3], side, size, mirror)
    with torch.autocast(images.device.type, enabled=False):
        tall = rows.flatten(1, 2) @ images.permute(0, 2, 1, 3).reshape(count, side, -1)
        crops = tall.view(count, views, size * channels, side) @ columns.transpose(2, 3)
    return crops.view(count, views, size, channels, size).transpose(2, 3).contiguous().clamp_(0, 1)


def _resampling(
    start: Tensor, length: Tensor, side: int, size: int, mirror: Tensor | None
) -> Tensor:
    """Pillow's bicubic weights from `side` pixels to `size`, shaped N,views,size,side."""
    start, length = start[..., None, None], length[..., None, None]
    source = torch.arange(side, device=start.device) + 0.5 - start
    target = (torch.arange(size, device=start.device) + 0.5)[:, None]
    if mirror is not None:
        target = torch.where(mirror[..., None, None], size - target, target)
    step = length / size
    stretch = step.clamp(min=1)
    # Pixels outside the box are moved out of the kernel's reach.
    source = torch.where((source > 0) & (source < length), source / stretch, 1e4)
    distance = (source - target * step / stretch).abs_()
    # Keys' cubic (a = -0.5) up to a factor: two cubics that vanish beyond 1 and beyond 2.
    far = distance.sub_(2).clamp_(max=0)
    near = far + 1
    weights = far.square_().mul_(near)
    weights.addcmul_(near.clamp_(max=0).square(), near + 0.5, value=-4)
    return weights.div_(weights.sum(3, keepdim=True))


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blurs each image by its own `sigma`, in pixels. Edges weigh only the pixels that exist."""
    count, channels, side, _ = images.shape
    places = torch.arange(side, device=images.device)
    squares = (places[:, None] - places).square().float()
    # The floor keeps far weights out of the subnormal range, where CPUs are slow.
    weights = (squares * (-0.5 / sigma.square())[:, None, None]).clamp_(min=-30).exp_()
    weights /= weights.sum(2, keepdim=True)
    with torch.autocast(images.device.type, enabled=False):
        wide = images.reshape(count, channels * side, side) @ weights.transpose(1, 2)
        return weights[:, None] @ wide.view(count, channels, side, side)
