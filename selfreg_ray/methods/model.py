"""What a trial produces: a network that holds its own preprocessing and can be rebuilt."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.data.geometry import centre_crop
from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import Role
from selfreg_ray.errors import InputError
from selfreg_ray.methods.context import infer
from selfreg_ray.methods.workers import Workers

MODEL_TYPES: dict[str, type["Model"]] = {}


class Model(nn.Module):
    """What a trial produces. `forward` takes float RGB in 0..1, shaped N,3,H,W, of any size.

    A subclass passes its constructor's arguments, as JSON values, to this one. They are stored
    with the weights as `config`, and the same constructor rebuilds the model from them.

    >>> import torch
    >>> class Brightness(Model):
    ...     def forward(self, images):
    ...         return self.prepare(images).mean((1, 2, 3))
    >>> Brightness(image_size=8, load_size=10)(torch.ones(2, 3, 30, 40)).shape
    torch.Size([2])
    """

    # The name of the graph's output.
    output: ClassVar[str] = "output"
    # What `evaluate` needs, and which way its first score is better. None if it has no score.
    test_role: ClassVar[Role] = Role()
    test_mode: ClassVar[Literal["max", "min"] | None] = None
    # Whether `predict` works on each image at the size that it has.
    keeps_size: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        MODEL_TYPES[cls.type_name()] = cls

    @classmethod
    def type_name(cls) -> str:
        """What a stored model calls its class."""
        return cls.__name__ if cls.__module__.startswith("selfreg_ray.") else f"own.{cls.__name__}"

    @classmethod
    def upgraded(
        cls, config: dict[str, object], tensors: dict[str, Tensor]
    ) -> tuple[dict[str, object], dict[str, Tensor]]:
        """What an earlier version of this class stored, as this version needs it."""
        return config, tensors

    def __init__(self, *, image_size: int, load_size: int, **config: object) -> None:
        """Images are resized to `load_size`, and then cropped to `image_size`."""
        super().__init__()
        self.image_size, self.load_size = image_size, load_size
        self.config: dict[str, object] = {
            "image_size": image_size,
            "load_size": load_size,
            **config,
        }

    @property
    def device(self) -> torch.device:
        """Where its weights are."""
        return next(itertools.chain(self.parameters(), self.buffers())).device

    def prepare(self, images: Tensor) -> Tensor:
        """Resizes N,3,H,W to `load_size`, as decoding does, and takes the centre `image_size`."""
        size = (self.load_size, self.load_size)
        if torch.compiler.is_exporting() or images.shape[-2:] != size:
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        return centre_crop(images, self.image_size)

    def weights(self) -> nn.Module:
        """The module whose state is stored."""
        return self

    def graphs(self) -> dict[str, tuple[nn.Module, list[str]]]:
        """The file name of each portable graph, its module, and the names of its image inputs."""
        return {"model": (self, ["images"])}

    def files(self) -> dict[str, bytes]:
        """Further files for an export, by their names."""
        return {}

    def embed(self, images: Tensor) -> Tensor | None:
        """Features shaped N,width to plot domains and classes by, if the model has such."""
        return None

    def embeddings(self, images: Images, count: int) -> Tensor | None:
        """`embed` of the first `count` images."""
        if self.embed(images.take(np.arange(1), self.device)) is None:
            return None
        embed: Any = self.embed
        return infer(lambda batch, _: embed(batch), images.sample(count), Workers(self.device))

    def predict(self, images: Tensor) -> list[dict[str, object]]:
        """One row for each image. A tensor under the key `image` is written to a file."""
        return [{self.output: row} for row in self(images).tolist()]

    def evaluate(self, images: Images, reference: Images | None) -> Mapping[str, object]:
        """Scores on `images`. `reference` is the labelled training set, where one is at hand."""
        raise InputError(f"a {self.type_name()} model has no score to compute")

    def outputs(self, images: Images) -> Tensor:
        """`forward` of every image of the set, on the CPU."""
        return infer(lambda batch, _: self(batch), images, Workers(self.device))
