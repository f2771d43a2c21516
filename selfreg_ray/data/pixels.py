"""Decodes a listing once, into a memory-mapped array that all the trials of a node share.

On a cluster the driver decodes, and the other nodes fetch its array in parts.
"""

import errno
import hashlib
import itertools
import os
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from selfreg_ray.data import decode, depth
from selfreg_ray.data.decode import DIGEST_BYTES, decode_all
from selfreg_ray.data.listing import Listing, some
from selfreg_ray.errors import InputError, Outage
from selfreg_ray.notices import notify
from selfreg_ray.seeds import code_version, digest
from selfreg_ray.store import exchange
from selfreg_ray.store.cache import Entry

# For each image: a digest of its file, and a quick and a long one of its decoded pixels.
_INDEX = np.dtype([("digest", f"S{DIGEST_BYTES}"), ("checksum", "<u4"), ("look", "S8")])
# Opening an entry checks all of it up to this size, and an even sample of a larger one.
_CHECKED_BYTES = 2**28
_PART_BYTES, _PARTS_AT_ONCE = 2**24, 4


class Pixels:
    """A listing's images at one size. Those too large for the cache are decoded when asked for."""

    def __init__(self, listing: Listing, size: int, masks: bool = False) -> None:
        self.listing, self._masks = listing, masks
        self.shape = (len(listing), size, size, 1 if masks else 3)
        self.nbytes = int(np.prod(self.shape))
        self._ahead: dict[bytes, Future[np.ndarray]] = {}
        self._loader = ThreadPoolExecutor(1)
        self._key = digest(code_version(decode, depth), listing.version(), self.shape)
        self._entry = Entry("images", self._key)
        with self._entry.building():
            try:
                self._index, self.array = self._open()
            except (OSError, ValueError):
                (self._entry.path / "index").unlink(missing_ok=True)
                self._index, self.array = self._fetch() or self._build()
                self._entry.put("index", self._index.tobytes())
        self.digests, self.checksums = self._index["digest"], self._index["checksum"]
        # Equal for two images that a network cannot tell apart, however each is stored.
        self.looks = self._index["look"].copy().view("<u8")
        _fail_on(listing.faults)

    @property
    def parts(self) -> list["Pixels"]:
        """The sets that this one is joined from, or itself alone."""
        return [self]

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.array is not None:
            return self.array[rows]
        ready = self._ahead.pop(rows.tobytes(), None)
        return ready.result() if ready else self._decode(rows)

    def prefetch(self, rows: np.ndarray) -> None:
        if self.array is None:
            self._ahead = dict(list(self._ahead.items())[-4:])
            self._ahead[rows.tobytes()] = self._loader.submit(self._decode, rows)

    def publish(self) -> None:
        """Puts the array where the cluster's other nodes look for it, unless it is there."""
        if exchange.fetch(self._key, "index"):
            return
        if self.array is not None:

            def send(start: int) -> bool:
                # Read from the file: through the map, all of it would stay in this process.
                part = np.fromfile(
                    self._file, np.uint8, min(_PART_BYTES, self.nbytes - start), offset=start
                )
                exchange.publish(self._key, start, part.tobytes())
                return True

            self._each_part(send, "storing the decoded images for other nodes")
        exchange.publish(self._key, "index", self._index.tobytes())

    def _each_part(self, work: Callable[[int], bool], topic: str) -> bool:
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            for starts in itertools.batched(range(0, self.nbytes, _PART_BYTES), 4 * _PARTS_AT_ONCE):
                notify(topic, f"{starts[0] / self.nbytes:.0%}")
                if not all(list(pool.map(work, starts))):
                    return False
        return True

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        found = []
        for image in decode_all(self.listing.select(rows.tolist()), self.shape[1], self._masks):
            if isinstance(image, str):  # It could be read when the set was opened.
                raise Outage(image)
            found.append(image.pixels)
        return np.stack(found)

    @property
    def _file(self) -> Path:
        return self._entry.path / "pixels"

    def _open(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Raises `ValueError` or `OSError` if the entry is unfinished or damaged."""
        index = np.frombuffer(self._entry.get("index") or b"", _INDEX)
        if len(index) != self.shape[0]:
            raise ValueError("damaged")
        # If there is room now for pixels that had none, this leaves a file that fails the check.
        if not self._entry.reserve("pixels", self.nbytes):
            return index, None
        array, checksums = self._map(), index["checksum"]
        for row in range(0, len(index), self.nbytes // _CHECKED_BYTES + 1):
            if zlib.crc32(array[row].data) != checksums[row]:
                raise ValueError("damaged")
        return index, array

    def _map(self) -> np.ndarray:
        return np.asarray(np.memmap(self._file, np.uint8, "r", shape=self.shape))

    def _fetch(self) -> tuple[np.ndarray, np.ndarray | None] | None:
        """What the driver has published. If that is the index alone, the files are streamed."""
        if not (index := exchange.fetch(self._key, "index")):
            return None
        if kept := self._entry.reserve("pixels", self.nbytes):
            with self._file.open("r+b", buffering=0) as file:

                def copy(start: int) -> bool:
                    content = exchange.fetch(self._key, start)
                    return bool(content and write_at(file.fileno(), content, start))

                kept = self._each_part(copy, "fetching the decoded images")
        if not kept:
            self._file.unlink(missing_ok=True)
        return np.frombuffer(index, _INDEX), self._map() if kept else None

    def _build(self) -> tuple[np.ndarray, np.ndarray | None]:
        count, kept = self.shape[0], self._entry.reserve("pixels", self.nbytes)
        index, faults, extents = np.zeros(count, _INDEX), [], set()
        with open(self._file if kept else os.devnull, "r+b", buffering=0) as file:
            for row, image in enumerate(decode_all(self.listing, self.shape[1], self._masks)):
                if row % 256 == 255:
                    notify("decoding images", f"{row + 1:,} of {count:,}")
                if isinstance(image, str):
                    faults.append(image)
                    continue
                raw = image.pixels.tobytes()
                index[row] = image.digest, zlib.crc32(raw), hashlib.sha256(raw).digest()[:8]
                extents.add(image.extent)
                kept = kept and write_at(file.fileno(), raw, row * len(raw))
        if faults or not kept:
            self._file.unlink(missing_ok=True)
        if faults:
            _fail_on(self.listing.faults + faults)
        depth.require_usual_range(filter(None, extents))
        return index, self._map() if kept else None


def write_at(descriptor: int, content: bytes, offset: int) -> bool:
    """False on a full disk, where writing through a memory map would kill the process."""
    try:
        return os.pwrite(descriptor, content, offset) == len(content)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False


def _fail_on(faults: list[str]) -> None:
    if faults:
        raise InputError(f"mend or remove these first:{some(faults, 100)}")
