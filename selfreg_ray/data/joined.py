"""Several decoded sets as one, without a copy. Each stays in the cache by itself."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from selfreg_ray.data.listing import Listing
from selfreg_ray.data.pixels import Pixels


class Stacked:
    """Arrays that are read as if they were joined along their first axis."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays, self._starts = arrays, np.cumsum([0, *map(len, arrays)])
        self.shape = (int(self._starts[-1]), *arrays[0].shape[1:])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape[1:]), self._arrays[0].dtype)
        for array, (inside, own_rows) in zip(
            self._arrays, _parted(rows, self._starts), strict=True
        ):
            found[inside] = array[own_rows]
        return found

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return np.concatenate(self._arrays)


def _parted(rows: np.ndarray, starts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each part: which of `rows` lie in it, and their numbers there."""
    for start, end in itertools.pairwise(starts):
        inside = (start <= rows) & (rows < end)
        yield inside, rows[inside] - start


class JoinedPixels(Pixels):
    """The rows of the first part, then those of the second, and so on."""

    def __init__(self, sets: Sequence[Pixels]) -> None:
        self._parts = [part for pixels in sets for part in pixels.parts]
        self._starts = np.cumsum([0, *(part.shape[0] for part in self._parts)])
        self.shape = (int(self._starts[-1]), *sets[0].shape[1:])
        self.nbytes = sum(pixels.nbytes for pixels in sets)
        self.listing = _joined_listing([part.listing for part in self._parts])
        self.digests = np.concatenate([pixels.digests for pixels in sets])
        self.checksums = np.concatenate([pixels.checksums for pixels in sets])
        self.looks = np.concatenate([pixels.looks for pixels in sets])
        arrays = [part.array for part in self._parts if part.array is not None]
        self.array = Stacked(arrays) if len(arrays) == len(self._parts) else None  # type: ignore[assignment]

    @property
    def parts(self) -> list[Pixels]:
        return self._parts

    def take(self, rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for part, (inside, own_rows) in zip(self._parts, _parted(rows, self._starts), strict=True):
            if len(own_rows):
                found[inside] = part.take(own_rows)
        return found

    def prefetch(self, rows: np.ndarray) -> None:
        for part, (_, own_rows) in zip(self._parts, _parted(rows, self._starts), strict=True):
            if len(own_rows):
                part.prefetch(own_rows)


def _joined_listing(listings: list[Listing]) -> Listing:
    """What is shown of the sets. Their files are read through their own listings."""
    layouts = dict.fromkeys(listing.layout for listing in listings)
    joined = Listing(
        names=[name for listing in listings for name in listing.names],
        layout=f"{len(listings)} domains in {' and '.join(layouts)}",
        class_folders=max((listing.class_folders for listing in listings), key=len),
    )
    for listing in listings:
        for reason, names in listing.skipped.items():
            joined = joined.skipping(reason, names)
    return joined
