"""The three generators and the patch discriminator. Images here are in -1..1."""

from typing import Literal

import torch
from torch import Tensor, nn

from selfreg_ray.methods.cyclegan.layers import InstanceNorm, ToRGB, bounded


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    edge: Literal["reflect", "zeros"] = "reflect" if stride == 1 else "zeros"
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False, padding_mode=edge)
    return nn.Sequential(layer, InstanceNorm(outputs), nn.ReLU())


def _enlargement(inputs: int, outputs: int) -> nn.Sequential:
    layer = nn.ConvTranspose2d(inputs, outputs, 3, 2, padding=1, output_padding=1, bias=False)
    return nn.Sequential(layer, InstanceNorm(outputs), nn.ReLU())


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_convolution(channels, channels), *_convolution(channels, channels)[:2]
        )

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)


def _blocks(channels: int, count: int) -> nn.Sequential:
    return nn.Sequential(*(_Residual(channels) for _ in range(count)))


class OmegaNet(nn.Module):
    """A U-net whose every skip, and bottleneck, passes through residual blocks."""

    def __init__(self, width: int, depth: int, blocks: int) -> None:
        super().__init__()
        widths = [width * min(2**level, 8) for level in range(depth + 1)]
        self.stem = _convolution(3, width, 7)
        self.down = nn.ModuleList(
            _convolution(widths[i], widths[i + 1], 3, 2) for i in range(depth)
        )
        self.skips = nn.ModuleList(_blocks(channels, blocks) for channels in widths)
        joined = [2 * channels for channels in widths[:-1]] + widths[-1:]
        self.up = nn.ModuleList(_enlargement(joined[i + 1], widths[i]) for i in range(depth))
        self.output = ToRGB(joined[0])

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.stem(images)]
        for down in self.down:
            levels.append(down(levels[-1]))
        levels = [skip(level) for skip, level in zip(self.skips, levels, strict=True)]
        features = levels.pop()
        for up in reversed(self.up):
            features = torch.cat([up(features), levels.pop()], 1)
        return self.output(features)


class ResNet(nn.Sequential):
    def __init__(self, width: int, depth: int, blocks: int) -> None:
        widths = [width << level for level in range(depth + 1)]
        super().__init__(
            _convolution(3, width, 7),
            *(_convolution(widths[i], widths[i + 1], 3, 2) for i in range(depth)),
            _blocks(widths[-1], blocks),
            *(_enlargement(widths[i + 1], widths[i]) for i in reversed(range(depth))),
            ToRGB(width),
        )

    @property
    def output(self) -> nn.Module:
        return self[-1]


class UNet(nn.Module):
    """pix2pix's, with neither norm at its outermost level nor at its one-pixel bottleneck."""

    def __init__(self, width: int, depth: int, blocks: int) -> None:
        super().__init__()
        widths = [3] + [width * min(2**level, 8) for level in range(depth)]
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        for level in range(depth):
            outer, inner, last = widths[level], widths[level + 1], level == depth - 1
            down = [nn.LeakyReLU(0.2)] * bool(level) + [nn.Conv2d(outer, inner, 4, 2, 1)]
            self.down.append(
                nn.Sequential(*down, *[InstanceNorm(inner)] * (bool(level) and not last))
            )
            up = nn.ConvTranspose2d(inner if last else 2 * inner, outer, 4, 2, 1)
            self.up.append(nn.Sequential(nn.ReLU(), up, *[InstanceNorm(outer)] * bool(level)))

    @property
    def output(self) -> nn.Module:
        """The transposed convolution of the outermost level."""
        return self.up.get_submodule("0.1")

    def forward(self, images: Tensor) -> Tensor:
        levels = [images]
        for down in self.down:
            levels.append(down(levels[-1]))
        features = self.up[-1](levels.pop())
        for up in reversed(self.up[:-1]):
            features = up(torch.cat([features, levels.pop()], 1))
        return features


BODIES = {"omega": OmegaNet, "resnet": ResNet, "unet": UNet}


def _initialise(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


class Generator(nn.Module):
    def __init__(self, kind: str, residual: bool, width: int, depth: int, blocks: int) -> None:
        super().__init__()
        self.body, self.residual = BODIES[kind](width, depth, blocks), residual
        _initialise(self)
        if residual:  # From a random change, it often settles on inverting the colours.
            nn.init.zeros_(self.output_weight)

    @property
    def output_weight(self) -> Tensor:
        return self.body.get_parameter("output.weight")

    def forward(self, images: Tensor) -> Tensor:
        change = self.body(images).float().tanh()
        # Twice the change lets black become white; tanh(x + h) would distort untouched pixels.
        return bounded(images + 2 * change) if self.residual else change


class Discriminator(nn.Sequential):
    """With three halvings, each of its outputs is about a 70 by 70 patch."""

    def __init__(self, width: int, halvings: int) -> None:
        layers: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        widths = [width * min(2**level, 8) for level in range(halvings + 1)]
        for level in range(1, halvings + 1):
            stride = 2 if level < halvings else 1
            layers += [nn.Conv2d(widths[level - 1], widths[level], 4, stride, 1, bias=False)]
            layers += [InstanceNorm(widths[level]), nn.LeakyReLU(0.2)]
        super().__init__(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        _initialise(self)
