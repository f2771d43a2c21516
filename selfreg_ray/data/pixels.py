"""Decodes a listing once for each node, into a memory-mapped array that all trials share."""

import errno
import os
import zlib
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from selfreg_ray.data import decode
from selfreg_ray.data.decode import DIGEST_BYTES, DecodeError, in_parallel, read_image, read_mask
from selfreg_ray.data.listing import Listing, some
from selfreg_ray.errors import InputError, Outage
from selfreg_ray.notices import notify
from selfreg_ray.seeds import code_version, digest
from selfreg_ray.store.cache import Entry

# For each image, a digest of its file and a checksum of its decoded pixels.
_INDEX = np.dtype([("digest", f"S{DIGEST_BYTES}"), ("checksum", "<u4")])
# Opening an entry checks all of it up to this size, and an even sample of a larger one.
_CHECKED_BYTES = 2**28


class Pixels:
    """A listing's images at one size. Those too large for the cache are decoded when asked for."""

    def __init__(self, listing: Listing, size: int, masks: bool = False) -> None:
        self.listing, self._read = listing, read_mask if masks else read_image
        self.shape = (len(listing), size, size, 1 if masks else 3)
        self.nbytes = int(np.prod(self.shape))
        self._ahead: dict[bytes, Future[np.ndarray]] = {}
        self._loader = ThreadPoolExecutor(1)
        content = listing.stamps if listing.arrays is None else _checksum(listing.arrays)
        key = digest(code_version(decode), listing.names, content, self.shape)
        self._entry = Entry("images", key)
        with self._entry.building():
            try:
                index, self.array = self._open()
            except (OSError, ValueError):
                index, self.array = self._build()
        self.digests, self.checksums = index["digest"], index["checksum"]
        _fail_on(listing.faults)

    def take(self, rows: np.ndarray) -> np.ndarray:
        if self.array is not None:
            return self.array[rows]
        ready = self._ahead.pop(rows.tobytes(), None)
        return ready.result() if ready else self._decode(rows)

    def prefetch(self, rows: np.ndarray) -> None:
        if self.array is None:
            self._ahead = dict(list(self._ahead.items())[-4:])
            self._ahead[rows.tobytes()] = self._loader.submit(self._decode, rows)

    def _decode(self, rows: np.ndarray) -> np.ndarray:
        def one(row: int) -> np.ndarray:
            return self._read(self.listing, row, self.shape[1])[0]

        try:
            return np.stack(list(in_parallel(self.listing, one, rows.tolist())))
        except DecodeError as error:  # It could be read when the set was opened.
            raise Outage(str(error)) from None

    def _open(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Raises `ValueError` or `OSError` if the entry is unfinished or damaged."""
        index = np.frombuffer(self._entry.get("index") or b"", _INDEX)
        if len(index) != self.shape[0]:
            raise ValueError("damaged")
        # If there is room now for pixels that had none, this leaves a file that fails the check.
        if not self._entry.reserve("pixels", self.nbytes):
            return index, None
        array = self._map()
        for row in range(0, len(index), self.nbytes // _CHECKED_BYTES + 1):
            if _checksum(array[row]) != index["checksum"][row]:
                raise ValueError("damaged")
        return index, array

    def _map(self) -> np.ndarray:
        return np.asarray(np.memmap(self._entry.path / "pixels", np.uint8, "r", shape=self.shape))

    def _build(self) -> tuple[np.ndarray, np.ndarray | None]:
        def one(row: int) -> tuple[np.ndarray, bytes] | DecodeError:
            try:
                return self._read(self.listing, row, self.shape[1])
            except DecodeError as error:
                return error

        pixels, count = self._entry.path / "pixels", self.shape[0]
        (self._entry.path / "index").unlink(missing_ok=True)
        kept = self._entry.reserve("pixels", self.nbytes)
        index, faults = np.zeros(count, _INDEX), []
        with open(pixels if kept else os.devnull, "r+b", buffering=0) as file:
            for row, result in enumerate(in_parallel(self.listing, one, range(count))):
                if row % 256 == 255:
                    notify("decoding images", f"{row + 1:,} of {count:,}")
                if isinstance(result, DecodeError):
                    faults.append(str(result))
                    continue
                index[row] = result[1], _checksum(result[0])
                kept = kept and write_at(file.fileno(), result[0].tobytes(), row * result[0].size)
        if faults or not kept:
            pixels.unlink(missing_ok=True)
        if faults:
            _fail_on(self.listing.faults + faults)
        self._entry.put("index", index.tobytes())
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


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)
