"""Sets of decoded images. Labels live in a subclass, so code given `Images` has none to read."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from selfreg_ray.data.joined import JoinedPixels, Stacked
from selfreg_ray.data.pixels import Pixels
from selfreg_ray.errors import InputError
from selfreg_ray.seeds import derive_seed

MAX_HELD_OUT = 10_000
# A set up to this size is copied to the card once, and batches are gathered there.
RESIDENT_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Features:
    """What the fixed part of a backbone makes of a set's images, in one or more views."""

    views: Sequence[np.ndarray | Stacked]
    # For each row of the set's pixels, its row in the views.
    places: np.ndarray
    # For each row of the set's pixels, its domain; and what is added to each domain's features.
    domains: np.ndarray
    offsets: Tensor | None = None

    def take(self, rows: np.ndarray, device: torch.device) -> Tensor:
        places = self.places[rows]
        parts = [torch.from_numpy(v[places]).to(device, non_blocking=True) for v in self.views]
        if (offsets := self.offsets) is not None:
            if len(offsets) > 1:
                offsets = offsets[
                    torch.from_numpy(self.domains[rows]).to(device, non_blocking=True)
                ]
            parts = [part.add_(offsets) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


@dataclass(frozen=True, eq=False)
class Images:
    """A decoded set without labels. A method gets its batches through `Step.images`.

    The images are in the order of their files' digests, which no name, folder or label affects.

    Attributes:
        name: Its key in the spec, such as `data.source`.
        masks: The foreground masks, if the spec gives any.
    """

    name: str
    pixels: Pixels
    rows: np.ndarray
    masks: Pixels | None
    features: Features | None = dataclasses.field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray, device: torch.device) -> Tensor:
        """Float RGB in 0..1, shaped N,3,H,W and laid out channels last.

        With `features`, it is those instead, with the views joined along the second axis.
        """
        if self.features:
            return self.features.take(self.rows[indices], device)
        return _gather(self.pixels, self.rows[indices], device).float().div_(255)

    def take_masks(self, indices: np.ndarray, device: torch.device) -> Tensor:
        """True on the foreground, shaped N,H,W."""
        assert self.masks is not None
        return _gather(self.masks, self.rows[indices], device)[:, 0].bool()

    def prefetch(self, indices: np.ndarray) -> None:
        """Starts to decode these images in the background, if the set is not in the cache."""
        self.pixels.prefetch(self.rows[indices])

    @property
    def streamed(self) -> bool:
        """Whether `take` has to decode files."""
        return self.pixels.array is None and not self.features

    @property
    def looks(self) -> np.ndarray:
        """A number for each image, which is the same for its copies."""
        return self.pixels.looks[self.rows]

    @property
    def domains(self) -> np.ndarray:
        """For each image, the number of the set that it was joined from."""
        return domains_of(self.pixels)[self.rows]

    def originals(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the images that repeat no earlier one, and each image's among those."""
        _, first, group = np.unique(self.looks, return_index=True, return_inverse=True)
        kept = np.sort(first)
        return kept, np.searchsorted(kept, first)[group]

    def with_features(self, features: Features | None) -> Self:
        """The same set, from which `take` gives those features, or with None the pixels."""
        return dataclasses.replace(self, features=features)

    def content_key(self) -> str:
        """Depends on the decoded pixels and their order alone."""
        parts = (self.pixels.digests[self.rows], self.pixels.checksums[self.rows])
        content = b"".join(part.tobytes() for part in parts)
        return f"{self.pixels.shape[1]} {hashlib.sha256(content).hexdigest()}"

    def subset(self, indices: np.ndarray) -> Self:
        """The images at these indices, which may repeat."""
        return dataclasses.replace(self, rows=self.rows[indices])

    def sample(self, count: int) -> Self:
        """At most `count` images. Digest order makes the first ones a random sample."""
        return self.subset(np.arange(min(count, len(self))))

    def split(self, share: float, seed: int) -> tuple[Self, Self]:
        """The images to train on and those held out, each class in proportion.

        All the copies of an image are on one side.
        """
        held = self.held(share, seed)
        if not held.any():
            raise InputError(f"{self.name}: too few images to hold any out for scoring")
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def held(self, share: float, seed: int) -> np.ndarray:
        """True for the images that `split` holds out."""
        kept, original = self.originals()
        return holdout(self._strata()[kept], min(share, MAX_HELD_OUT / len(self)), seed)[original]

    def _strata(self) -> np.ndarray:
        return np.zeros(len(self), np.int64)


@dataclass(frozen=True, eq=False)
class LabelledImages(Images):
    """A set with labels.

    Attributes:
        labels: The number of each image's class.
        classes: Their names, the same for every set of a search.
        captions: A text for each image, if the set has such.
    """

    labels: np.ndarray
    classes: list[str]
    captions: np.ndarray | None

    @property
    def names(self) -> list[str]:
        """Each image's path."""
        return [self.pixels.listing.names[row] for row in self.rows]

    def subset(self, indices: np.ndarray) -> Self:
        captions = None if self.captions is None else self.captions[indices]
        return dataclasses.replace(
            self, rows=self.rows[indices], labels=self.labels[indices], captions=captions
        )

    def balanced(self, strength: float) -> Self:
        """With the images of rarer classes repeated. At strength 1 all classes are as large."""
        members = [np.flatnonzero(self.labels == label) for label in np.unique(self.labels)]
        most = max(map(len, members))
        sizes = [round(len(rows) * (most / len(rows)) ** strength) for rows in members]
        return self.subset(np.sort(np.concatenate(list(map(np.resize, members, sizes)))))

    def _strata(self) -> np.ndarray:
        return self.labels


def domains_of(pixels: Pixels) -> np.ndarray:
    sizes = [part.shape[0] for part in pixels.parts]
    return np.arange(len(sizes)).repeat(sizes)


def joined[S: Images](sets: Sequence[S]) -> S:
    """The images of the first set, then those of the second, and so on. Classes must be equal."""
    if len(sets) == 1:
        return sets[0]
    starts = np.cumsum([0, *(images.pixels.shape[0] for images in sets)])
    rows = np.concatenate([s.rows + start for s, start in zip(sets, starts, strict=False)])
    masks = [images.masks for images in sets if images.masks]
    fields: dict[str, Any] = {
        "pixels": JoinedPixels([images.pixels for images in sets]),
        "rows": rows,
        "masks": JoinedPixels(masks) if len(masks) == len(sets) else None,
    }
    for name in ("labels", "captions") if isinstance(sets[0], LabelledImages) else ():
        arrays = [getattr(images, name) for images in sets]
        fields[name] = None if any(a is None for a in arrays) else np.concatenate(arrays)
    return dataclasses.replace(sets[0], **fields)


def holdout(strata: np.ndarray, share: float, seed: int) -> np.ndarray:
    """True for held-out items. A class of two or more is on both sides; a class of one trains."""
    order = np.random.default_rng(derive_seed(seed, "holdout")).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    held = np.zeros(len(strata), bool)
    for members in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
        held[members[: min(max(round(share * len(members)), 1), len(members) - 1)]] = True
    return held


def _gather(pixels: Pixels, rows: np.ndarray, device: torch.device) -> Tensor:
    if device.type == "cuda" and pixels.array is not None and pixels.nbytes <= RESIDENT_BYTES:
        batch = _resident(pixels, device)[torch.from_numpy(rows).to(device, non_blocking=True)]
    else:
        batch = torch.from_numpy(pixels.take(rows)).to(device, non_blocking=True)
    return batch.permute(0, 3, 1, 2)


@functools.lru_cache(maxsize=8)
def _resident(pixels: Pixels, device: torch.device) -> Tensor:
    return torch.tensor(np.asarray(pixels.array), device=device)
