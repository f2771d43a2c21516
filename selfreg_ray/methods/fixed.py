"""The fixed part of a backbone, whose outputs are computed once for each set of images."""

import copy
import dataclasses
import functools
import hashlib
import inspect
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from selfreg_ray.data.draws import Draws
from selfreg_ray.data.geometry import centre_crop
from selfreg_ray.data.images import Features, Images, domains_of
from selfreg_ray.data.joined import Stacked
from selfreg_ray.data.shared import shared_array
from selfreg_ray.methods import cutting, own_code
from selfreg_ray.methods.backbones import Backbone, BackboneSettings, frozen_backbone, pooled
from selfreg_ray.methods.context import place
from selfreg_ray.methods.weights import content_digest
from selfreg_ray.seeds import derive_seed, digest, source_digest

# In place of a parameter's name, where the cut comes after all of them.
WHOLE = "all"
# A CPU is fastest on batches whose activations stay in its cache.
_CPU_PIXELS = 2**18


@dataclass(frozen=True)
class View:
    """A fixed change to each image. `key` is JSON, and covers all that decides the change.

    Views with the same `seed` get the same random numbers.
    """

    key: object
    change: Callable[[Tensor, Draws], Tensor]
    seed: int = 0


PLAIN = View("plain", lambda images, _: images)


class Trunk(nn.Module):
    """From RGB in 0..1 to values that always have four axes, as images do. It never trains.

    A whole backbone's features are scaled to a mean square of 1.
    """

    def __init__(self, backbone: Backbone, front: nn.Module | None, side: int) -> None:
        super().__init__()
        self.normalise, self.body = backbone.normalise, front or backbone.body
        self.whole, self.side, self._built_as = front is None, side, backbone.description
        super().train(False)
        self.requires_grad_(False)
        with torch.no_grad():
            self.shape = (
                (backbone.width,)
                if self.whole
                else tuple(self.body(torch.zeros(1, 3, side, side)).shape[1:])
            )
        self.row_shape = (*self.shape, 1, 1)[:3]

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, images: Tensor) -> Tensor:
        values = self.body(self.normalise(images))
        if self.whole:
            values = functional.normalize(pooled(values).float()) * math.sqrt(self.shape[0])
        return values.reshape(-1, *self.row_shape)

    @functools.cached_property
    def digest(self) -> str:
        """Of the weights and of the network that they are for."""
        found = hashlib.sha256(digest(self._built_as, self.side).encode())
        for name, tensor in sorted([*self.named_parameters(), *self.named_buffers()]):
            found.update(name.encode() + tensor.detach().cpu().numpy().tobytes())
        return found.hexdigest()[:32]

    def attach[S: Images](self, images: S, views: Sequence[View] = (PLAIN,)) -> S:
        """`images`, from which `take` now gives this part's outputs for each view."""
        places, domains = np.zeros(images.pixels.shape[0], np.int64), domains_of(images.pixels)
        first_row, computed = 0, list[Images]()
        for pixels in images.pixels.parts:
            rows = images.rows - first_row
            rows = rows[(rows >= 0) & (rows < pixels.shape[0])]
            if 2 * len(rows) > pixels.shape[0]:
                # Most of a set shares the features of all of it, whichever images it lacks.
                rows = np.argsort(pixels.digests, kind="stable")
            if len(rows):
                places[first_row + rows] = sum(map(len, computed)) + np.arange(len(rows))
                computed.append(Images(images.name, pixels, rows, None))
            first_row += pixels.shape[0]
        by_view = [[self._outputs(part, view) for part in computed] for view in views]
        arrays = [parts[0] if len(parts) == 1 else Stacked(parts) for parts in by_view]
        return images.with_features(Features(arrays, places, domains))

    def _outputs(self, images: Images, view: View) -> np.ndarray:
        device = self.normalise.mean.device

        @torch.no_grad()
        def compute(rows: np.ndarray) -> np.ndarray:
            draws = Draws(derive_seed("view", view.seed, int(rows[0])), device)
            changed = centre_crop(view.change(images.take(rows, device), draws), self.side)
            at_once = max(_CPU_PIXELS // self.side**2, 1) if changed.is_cpu else 256
            return torch.cat([self(part) for part in changed.split(at_once)]).cpu().numpy()

        key = digest(self.digest, images.content_key(), view.key, view.seed, _code())
        topic = f"computing the features of {images.name}"
        return shared_array(key, (len(images), *self.row_shape), compute, topic)


@functools.cache
def _code() -> list[str]:
    """The version of what turns pixels into features, beside the weights."""
    import timm

    parts = (Trunk.forward, Trunk._outputs, pooled, centre_crop)
    return [
        timm.__version__,
        *(source_digest(textwrap.dedent(inspect.getsource(p))) for p in parts),
    ]


class Rest(nn.Module):
    """The backbone after its trunk, from the trunk's outputs to one vector an image."""

    def __init__(self, body: nn.Module, shape: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.body, self.shape, self.width = body, shape, width

    def forward(self, values: Tensor) -> Tensor:
        return pooled(self.body(values.reshape(-1, *self.shape)))


@dataclass(frozen=True)
class Split:
    """A backbone in two parts. Networks share the trunk, and each takes a copy of the rest."""

    trunk: Trunk
    rest: Rest
    last_fixed: str

    @classmethod
    def of(cls, backbone: Backbone, last_fixed: str, side: int) -> Self:
        front, back = None, nn.Identity()
        if last_fixed != WHOLE:
            front, back = cutting.cut(backbone.body, last_fixed, side)  # type: ignore[assignment]
        trunk = Trunk(backbone, front, side)
        return cls(trunk, Rest(back, trunk.shape, backbone.width), last_fixed)

    def new_rest(self) -> Rest:
        return copy.deepcopy(self.rest).requires_grad_(True).train()


def fixed_part(settings: BackboneSettings, share: float, side: int, device: torch.device) -> Split:
    """The backbone as it starts, cut after that share of its blocks. A process keeps a few."""
    start = settings.model_dump_json(include={"backbone", "backbone_args", "pretrained", "weights"})
    own = own_code.is_own(settings.backbone) and own_code.backbone(settings.backbone)[1]
    version = own, settings.weights and content_digest(settings.weights)
    return _fixed_part(start, version, share, side, device)


@functools.lru_cache(maxsize=3)
def _fixed_part(
    start: str, version: object, share: float, side: int, device: torch.device
) -> Split:
    backbone = frozen_backbone(BackboneSettings.model_validate_json(start), side)
    with torch.random.fork_rng(devices=[]):  # A trial's weights must not depend on this cache.
        split = Split.of(
            backbone, WHOLE if share == 1 else cutting.last_fixed(backbone.body, share), side
        )
    return dataclasses.replace(split, trunk=place(split.trunk, device))
