"""Colour changes for a whole batch of float RGB in 0..1, with parameters drawn for each image."""

import torch
from torch import Tensor

from selfreg_ray.data.draws import Draws
from selfreg_ray.data.geometry import gaussian_blur


def grey(images: Tensor) -> Tensor:
    """The brightness of RGB images: from N,3,H,W to N,1,H,W."""
    red, green, blue = images.split(1, 1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def random_invert(images: Tensor, draws: Draws, probability: float) -> Tensor:
    """Makes each of N,3,H,W its negative with that probability."""
    return torch.where(draws.chance(len(images), probability), 1 - images, images)


def random_tint(images: Tensor, draws: Draws, strength: float) -> Tensor:
    """Maps each channel onto a random part of 0..1, which gives even grey images a colour."""
    lost = draws.uniform(len(images), 3, 1, 1, high=strength)
    return torch.addcmul(lost * draws.uniform(len(images), 3, 1, 1), images, 1 - lost)


def match_contrast(images: Tensor, others: Tensor) -> Tensor:
    """Each image with the mean colour and the contrast of its partner in `others`."""

    def parts(batch: Tensor) -> tuple[Tensor, Tensor]:
        mean = batch.mean((2, 3), keepdim=True)
        return mean, (batch - mean).square().mean((1, 2, 3), keepdim=True).sqrt()

    (mean, contrast), (wanted_mean, wanted) = parts(images), parts(others)
    return torch.addcmul(wanted_mean, images - mean, wanted / contrast.clamp(min=1e-3))


def shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    """Turns the HSV hue by `shift` turns, shaped N,1,1,1, without leaving RGB."""
    red, green, blue = images.split(1, 1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    chroma = high - low
    # Hue in sixths of a turn, from -3 to 3: its distance from red, on green's or blue's side.
    distance = (green - blue).abs_().add_(high - red).add_(green.minimum(blue) - low, alpha=2)
    hue = distance.div_(chroma.clamp(min=1e-12)).copysign_(green - blue).add_(6 * shift)
    offsets = torch.arange(3, -2, -2, device=images.device).view(3, 1, 1)
    turned = hue + offsets
    away = turned.sub_((turned / 6).floor_(), alpha=6).sub_(3).abs_()
    return torch.addcmul(high, chroma, away.sub_(1).clamp_(0, 1), value=-1)


def draw_jitter(
    draws: Draws, count: int, strengths: tuple[float, float, float, float], chance: float = 1.0
) -> tuple[Tensor, list[tuple[int, float]]]:
    """Four amounts for each image, and for the batch the order of the four, with strengths."""
    applied = draws.chance(count, chance)
    amounts = draws.uniform(count, 4, 1, 1, low=-1, high=1) * applied
    return amounts, [(kind, strengths[kind]) for kind in draws.host.sample(range(4), 4)]


def colour_jitter(images: Tensor, amounts: Tensor, order: list[tuple[int, float]]) -> Tensor:
    """Brightness, contrast, saturation and hue, as torchvision's ColorJitter changes them."""
    for kind, strength in order:
        amount = amounts[:, kind : kind + 1] * strength
        if kind == 0:
            images = (images * (1 + amount)).clamp_(0, 1)
        elif kind == 3:
            images = shift_hue(images, amount)
        else:
            neutral = grey(images.mean((2, 3), keepdim=True) if kind == 1 else images)
            images = (images * (1 + amount)).sub_(neutral * amount).clamp_(0, 1)
    return images


def corrupt(images: Tensor, draws: Draws) -> Tensor:
    """A mild, fixed mix of tint, lost contrast, blur and noise, to score robustness with."""
    count, _, side, _ = images.shape
    blurred = gaussian_blur(images, draws.uniform(count, low=0.1, high=max(side / 32, 0.2)))
    noise = draws.normal(count, *images.shape[1:]) * draws.uniform(count, 1, 1, 1, high=0.1)
    return (random_tint(blurred, draws, 0.6) + noise).clamp_(0, 1)
