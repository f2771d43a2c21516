"""A frozen VGG-shaped encoder, and the decoder that mirrors it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.methods import Model, Normalise, fixed_seed, in_tiles, needs_tiles, sample_crops
from selfreg_ray.methods.adain.losses import Statistics, adain, statistics

# Convolutions at each resolution.
_REPEATS = {"vgg16": (2, 2, 3, 3), "vgg19": (2, 2, 4, 4), "random": (1, 1, 1, 1)}


class Pooling(NamedTuple):
    """Where a pooling's maxima were. Of equal values, the first in reading order counts."""

    indices: Tensor
    size: tuple[int, int]


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")


class Encoder(nn.Module):
    """Cut after the first ReLU of level `depth`. Layers are numbered as VGG's `features` are."""

    def __init__(self, name: str, depth: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        self.taps = []
        channels = 3
        for level, repeats in enumerate(_REPEATS[name][:depth]):
            if level:
                layers.append(nn.MaxPool2d(2, ceil_mode=True, return_indices=True))
            self.taps.append(len(layers) + 1)
            for _ in range(repeats if level < depth - 1 else 1):
                layers += [_convolution(channels, width << level), nn.ReLU(inplace=True)]
                nn.init.kaiming_normal_(layers[-2].get_parameter("weight"))
                nn.init.zeros_(layers[-2].get_parameter("bias"))
                channels = width << level
        self.features = nn.ModuleList(layers)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[list[Tensor], list[Pooling]]:
        """The first ReLU's output at each level, and each pooling's record."""
        levels, poolings = [], []
        for number, layer in enumerate(self.features):
            if isinstance(layer, nn.MaxPool2d):
                size = (images.shape[2], images.shape[3])
                images, indices = layer(images)
                poolings.append(Pooling(indices, size))
            else:
                images = layer(images)
            if number in self.taps:
                levels.append(images)
        return levels, poolings


class Decoder(nn.Module):
    def __init__(self, encoder: Encoder, unpool: bool) -> None:
        super().__init__()
        self.unpool = unpool
        layers: list[nn.Module] = []
        for layer in reversed(encoder.features):
            if isinstance(layer, nn.Conv2d):
                layers += [_convolution(layer.out_channels, layer.in_channels), nn.ReLU()]
            elif isinstance(layer, nn.MaxPool2d):
                layers.append(nn.MaxUnpool2d(2))
        self.layers = nn.ModuleList(layers[:-1])

    def forward(self, features: Tensor, poolings: list[Pooling]) -> Tensor:
        poolings = list(poolings)
        for layer in self.layers:
            if not isinstance(layer, nn.MaxUnpool2d):
                features = layer(features)
                continue
            indices, (height, width) = poolings.pop()
            if self.unpool:
                features = layer(features, indices, (height, width))
            else:
                features = functional.interpolate(features, scale_factor=2)[..., :height, :width]
        return features


class Stylizer(Model):
    """`forward` takes images and, for each, a style picture."""

    output = "restyled"
    keeps_size = True

    def __init__(self, *, encoder: str, depth: int, width: int, unpool: bool, **sizes: int) -> None:
        super().__init__(encoder=encoder, depth=depth, width=width, unpool=unpool, **sizes)
        self.depth, self.normalise = depth, Normalise()
        # Every trial gets the same random encoder, so that their losses are on one scale.
        with fixed_seed():
            self.encoder = Encoder(encoder, depth, width if encoder == "random" else 64)
        self.decoder = Decoder(self.encoder, unpool)

    def encode(self, images: Tensor) -> tuple[list[Tensor], list[Pooling]]:
        return self.encoder(self.normalise(images))

    def decode(self, features: Tensor, poolings: list[Pooling]) -> Tensor:
        """RGB that may leave 0..1."""
        return self.normalise.undo(self.decoder(features, poolings))

    def style_of(self, pictures: Tensor) -> list[Statistics]:
        return [statistics(level) for level in self.encode(pictures)[0]]

    def restyle(self, images: Tensor, style: Statistics, alpha: float = 1.0) -> Tensor:
        levels, poolings = self.encode(images)
        return self.decode(adain(levels[-1], style, alpha), poolings).clamp(0, 1)

    def forward(self, images: Tensor, styles: Tensor) -> Tensor:
        return self.restyle(self.prepare(images), self.style_of(self.prepare(styles))[-1])

    def graphs(self) -> dict[str, tuple[nn.Module, list[str]]]:
        return {"model": (self, ["images", "styles"])}

    def predict(self, images: Tensor, style: Tensor) -> list[dict[str, object]]:  # type: ignore[override]
        wanted = self.style_of(self.prepare(style))[-1]
        if needs_tiles(images):
            return [{"image": self._in_tiles(image, wanted)[0]} for image in images.split(1)]
        return [{"image": image} for image in self.restyle(images, wanted)]

    def _in_tiles(self, image: Tensor, style: Statistics) -> Tensor:
        unit = 2 ** (self.depth - 1)
        crops = sample_crops(image, unit).split(1)
        own = statistics(torch.cat([self.encode(crop)[0][-1] for crop in crops], 2))

        def restyled(tile: Tensor) -> Tensor:
            levels, poolings = self.encode(tile)
            return self.decode(adain(levels[-1], style, own=own), poolings).clamp(0, 1)

        return in_tiles(restyled, image, unit)
