"""Decodes a listing once for each node, into a memory-mapped array that all trials share."""

import os
import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from selfreg_ray.data.decode import DIGEST_BYTES, DecodeError, in_parallel, read_image, read_mask
from selfreg_ray.data.listing import Listing, some
from selfreg_ray.errors import InputError
from selfreg_ray.seeds import digest
from selfreg_ray.store.files import cache_folder

_LAYOUT = 1
_DEFAULT_GIB = 50


def cache_limit() -> int:
    """Bytes that decoded images may take on this node."""
    text = os.environ.get("SELFREG_CACHE_GIB", str(_DEFAULT_GIB))
    try:
        return int(float(text) * 2**30)
    except ValueError:
        raise InputError(f"SELFREG_CACHE_GIB must be a number, not '{text}'") from None


def clear_cache() -> int:
    """Removes all that this node has cached, and returns its size in bytes."""
    folders = [cache_folder() / name for name in ("images", "stages")]
    size = sum(_size(folder) for folder in folders)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return size


class Pixels:
    """A listing's images at one size. Those too large for the cache are decoded when asked for."""

    def __init__(self, listing: Listing, size: int, masks: bool = False) -> None:
        self.listing, self._read = listing, read_mask if masks else read_image
        self.shape = (len(listing), size, size, 1 if masks else 3)
        self.nbytes = int(np.prod(self.shape))
        self._ahead: dict[bytes, Future[np.ndarray]] = {}
        self._loader = ThreadPoolExecutor(1)
        content = listing.stamps if listing.arrays is None else _array_digest(listing.arrays)
        entry = cache_folder() / "images" / digest(_LAYOUT, listing.names, content, self.shape)
        entry.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            try:
                self.digests, self.array = self._open(entry)
            except (OSError, ValueError, EOFError):
                self._build(entry)
                self.digests, self.array = self._open(entry)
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

        return np.stack(list(in_parallel(self.listing, one, rows.tolist())))

    def _open(self, entry: Path) -> tuple[np.ndarray, np.ndarray | None]:
        digests = np.load(entry / "digests.npy")
        array = None
        if (entry / "pixels.npy").exists() or self._fits(entry):
            array = np.asarray(np.load(entry / "pixels.npy", mmap_mode="r"))
        if (entry / "check").read_text() != _check(digests, array):
            raise ValueError("damaged")
        os.utime(entry)
        return digests, array

    def _fits(self, entry: Path) -> bool:
        return self.nbytes <= min(cache_limit(), shutil.disk_usage(entry).free // 2)

    def _build(self, entry: Path) -> None:
        def one(row: int) -> tuple[np.ndarray, bytes] | DecodeError:
            try:
                return self._read(self.listing, row, self.shape[1])
            except DecodeError as error:
                return error

        for stale in entry.iterdir():
            stale.unlink()
        array = None
        if self._fits(entry):
            make_room(entry, cache_limit() - self.nbytes)
            array = np.lib.format.open_memmap(entry / "pixels.npy", "w+", np.uint8, self.shape)
        digests = np.zeros(len(self.listing), f"S{DIGEST_BYTES}")
        faults = []
        for row, result in enumerate(in_parallel(self.listing, one, range(len(digests)))):
            if isinstance(result, DecodeError):
                faults.append(str(result))
                continue
            digests[row] = result[1]
            if array is not None:
                array[row] = result[0]
        if faults:
            shutil.rmtree(entry)
            _fail_on(self.listing.faults + faults)
        if array is not None:
            array.flush()
        np.save(entry / "digests.npy", digests)
        (entry / "check").write_text(_check(digests, array))


def _fail_on(faults: list[str]) -> None:
    if faults:
        raise InputError(f"mend or remove these first:{some(faults, 100)}")


def _array_digest(array: np.ndarray) -> str:
    return f"{array.shape} {zlib.crc32(np.ascontiguousarray(array).data)}"


def _check(digests: np.ndarray, array: np.ndarray | None) -> str:
    """Covers all of a small entry, and 256 MiB spread evenly over a larger one."""
    sample = [] if array is None else [array[:: array.nbytes // 2**28 + 1]]
    return " ".join(map(_array_digest, [digests.view(np.uint8), *sample]))


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def make_room(keep: Path, room: int) -> None:
    """Removes the entries that were used longest ago. A trial that has one mapped keeps it."""
    entries = [e for e in keep.parent.iterdir() if e != keep and (e / "check").exists()]
    for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime, reverse=True):
        room -= _size(entry)
        if room < 0:
            shutil.rmtree(entry, ignore_errors=True)
