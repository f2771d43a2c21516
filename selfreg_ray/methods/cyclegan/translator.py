"""The model that CycleGAN produces: a generator for each direction."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.methods import (
    Images,
    Model,
    centre_crop,
    in_tiles,
    inference_batch,
    needs_tiles,
    sample_crops,
)
from selfreg_ray.methods.cyclegan import metrics
from selfreg_ray.methods.cyclegan.layers import fixed_statistics
from selfreg_ray.methods.cyclegan.networks import Generator


class Translator(Model):
    """`forward` turns source images into target images, at the size that it was trained on."""

    output = "translated"
    test_mode = "max"
    keeps_size = True

    def __init__(
        self, *, generator: str, residual: bool, width: int, depth: int, blocks: int, **sizes: int
    ) -> None:
        shape = {"residual": residual, "width": width, "depth": depth, "blocks": blocks}
        super().__init__(generator=generator, **shape, **sizes)
        self.depth = depth
        self.to_target = Generator(generator, residual, width, depth, blocks)
        self.to_source = Generator(generator, residual, width, depth, blocks)

    def translate(self, images: Tensor, reverse: bool = False) -> Tensor:
        return ((self.to_source if reverse else self.to_target)(2 * images - 1) + 1) / 2

    def forward(self, images: Tensor) -> Tensor:
        return self.translate(self.prepare(images))

    def graphs(self) -> dict[str, tuple[nn.Module, list[str]]]:
        return {"model": (self, ["images"]), "reverse": (_Reverse(self), ["images"])}

    def predict(self, images: Tensor, reverse: bool = False) -> list[dict[str, object]]:
        """At the images' own size. The tiles of a large one share their norms' statistics."""
        unit, translate = 2**self.depth, partial(self._at_any_size, reverse=reverse)
        if not needs_tiles(images):
            return [{"image": image} for image in translate(images)]
        rows: list[dict[str, object]] = []
        for image in images.split(1):
            with fixed_statistics(self):
                translate(sample_crops(image, unit))
                rows.append({"image": in_tiles(translate, image, unit)[0]})
        return rows

    def _at_any_size(self, images: Tensor, reverse: bool) -> Tensor:
        """The images are padded to a size that the generator can halve."""
        (height, width), unit = images.shape[2:], 2**self.depth
        below, right = (max(-side % unit, 2 * unit - side) for side in (height, width))
        padded = functional.pad(images, (0, right, 0, below), mode="replicate")
        return self.translate(padded, reverse)[..., :height, :width]

    def evaluate(self, images: Images, reference: Images | None) -> dict[str, float]:
        """The background's preservation or, without masks, the whole image's."""
        rows, size = [], inference_batch(self.load_size)
        for indices in np.split(np.arange(len(images)), range(size, len(images), size)):
            before = self.prepare(images.take(indices, self.device))
            with torch.no_grad():
                difference = metrics.delta_e(before, self.translate(before))
            masks = torch.zeros_like(difference, dtype=torch.bool)
            if images.masks:
                masks = centre_crop(images.take_masks(indices, self.device), self.image_size)
            rows.append(metrics.preservation(difference, masks))
        return metrics.summarise(torch.cat(rows), "background" if images.masks else "unchanged")


class _Reverse(nn.Module):
    def __init__(self, translator: Translator) -> None:
        super().__init__()
        self.translator = translator

    def forward(self, images: Tensor) -> Tensor:
        return self.translator.translate(self.translator.prepare(images), reverse=True)
