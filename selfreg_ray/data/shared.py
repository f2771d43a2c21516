"""Arrays that every trial would compute alike, computed once and kept in the cache."""

import contextlib
import errno
import fcntl
import math
import os
import random
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from selfreg_ray.data.pixels import write_at
from selfreg_ray.errors import InputError
from selfreg_ray.notices import notify
from selfreg_ray.store import exchange
from selfreg_ray.store.cache import Entry, cache_folder, cache_limit, checksum

_CHECK_BYTES = 4
_LEAST_SHARD, _MOST_SHARDS = 16, 1024
_OPEN_ARRAYS = 64
# Of a longer training only the first batches are kept, which are those that most trials reach.
_MOST_BATCH_BYTES = 2**32
_BATCH_BYTES_AT_ONCE = 2**26

_open: dict[tuple[object, str], tuple[Entry, np.ndarray]] = {}
_estimates: list[dict[str, float]] = []
_stand_ins: dict[str, np.ndarray] = {}
_seconds = 0.0


class NoRoom(InputError):
    """The cache cannot hold an array."""


def seconds_spent() -> float:
    """How long this process has computed or awaited shared arrays, which later trials will not."""
    return _seconds


@contextlib.contextmanager
def estimating() -> Iterator[dict[str, float]]:
    """Within the block, one shard stands in for an unfinished array. Yields the seconds saved."""
    _estimates.append({})
    try:
        yield _estimates[-1]
    finally:
        _estimates.pop()
        _stand_ins.clear()


def shared_array(
    key: str, shape: tuple[int, ...], compute: Callable[[np.ndarray], Any], topic: str
) -> np.ndarray:
    """The float32 array whose rows `compute(rows)` gives. `key` must cover all that decides it.

    Processes that ask at the same time each compute some of its shards.
    """
    global _seconds
    place, start = (cache_folder(), key), time.monotonic()
    if place not in _open:
        shards = _Shards(key, shape, compute, topic)
        if _estimates and shards.missing:
            if key not in _stand_ins:
                _stand_ins[key] = shards.stand_in(_estimates[-1])
            return _stand_ins[key]
        _open[place] = shards.entry, shards.fill()
        _seconds += time.monotonic() - start
        for old in list(_open)[:-_OPEN_ARRAYS]:
            del _open[old]
    return _open[place][1]


class _Shards:
    """One file of rows, and one of a checksum for each shard, whose bytes also serve as locks."""

    def __init__(
        self, key: str, shape: tuple[int, ...], compute: Callable[[np.ndarray], Any], topic: str
    ) -> None:
        self.entry, self._key, self._shape = Entry("artifacts", key), key, shape
        self._compute, self._topic = compute, topic
        self._rows = max(_LEAST_SHARD, math.ceil(shape[0] / _MOST_SHARDS))
        self._row_bytes = 4 * math.prod(shape[1:])
        self._count = math.ceil(shape[0] / self._rows)
        sizes = {"rows": shape[0] * self._row_bytes, "checks": self._count * _CHECK_BYTES}
        if not all(self.entry.reserve(name, size) for name, size in sizes.items()):
            raise NoRoom(
                f"{topic} needs {sizes['rows'] / 2**30:.1f} GiB more than the cache has room for; "
                "raise SELFREG_CACHE_GIB, or set params.views to null to keep none"
            )
        self._data, self._checks = (_opened(self, self.entry, name) for name in sizes)
        self.missing = [shard for shard in range(self._count) if not self._is_whole(shard)]

    def fill(self) -> np.ndarray:
        # Nodes share no lock, so each goes in an order of its own, and they seldom collide.
        random.SystemRandom().shuffle(self.missing)
        busy = [shard for shard in self.missing if not self._make(shard, fcntl.LOCK_NB)]
        for shard in busy:
            self._make(shard, 0)
        return np.asarray(np.memmap(self.entry.path / "rows", np.float32, "r", shape=self._shape))

    def stand_in(self, seconds: dict[str, float]) -> np.ndarray:
        start = time.perf_counter()
        rows = self._computed(0)
        share = len(self.missing) / self._count
        seconds[self._key] = (time.perf_counter() - start) / len(rows) * self._shape[0] * share
        return rows[np.arange(self._shape[0]) % len(rows)]

    def _make(self, shard: int, flags: int) -> bool:
        """False if another process is at it."""
        place = _CHECK_BYTES, shard * _CHECK_BYTES
        try:
            fcntl.lockf(self._checks, fcntl.LOCK_EX | flags, *place)
        except (BlockingIOError, PermissionError):
            return False
        try:
            if not self._is_whole(shard):
                self._announce()
                if not (content := exchange.fetch(self._key, shard)):
                    content = self._computed(shard).tobytes()
                    exchange.publish(self._key, shard, content)
                start = shard * self._rows * self._row_bytes
                if not write_at(self._data, content, start):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.entry.path))
                os.pwrite(self._checks, checksum(content), place[1])
        finally:
            fcntl.lockf(self._checks, fcntl.LOCK_UN, *place)
        return True

    def _announce(self) -> None:
        checks = np.frombuffer(os.pread(self._checks, self._count * _CHECK_BYTES, 0), np.uint32)
        done = min(np.count_nonzero(checks) * self._rows, self._shape[0])
        notify(self._topic, f"{done:,} of {self._shape[0]:,}", divisible=True)

    def _is_whole(self, shard: int) -> bool:
        stored = os.pread(self._checks, _CHECK_BYTES, shard * _CHECK_BYTES)
        size = self._rows * self._row_bytes
        return any(stored) and stored == checksum(os.pread(self._data, size, shard * size))

    def _computed(self, shard: int) -> np.ndarray:
        rows = np.arange(shard * self._rows, min((shard + 1) * self._rows, self._shape[0]))
        return np.ascontiguousarray(self._compute(rows), np.float32)


class SharedBatches:
    """Images with a slot for each step, filled as trials come to it. `key` must cover their making.

    A slot starts with a checksum, so trials need no lock, and a torn or damaged one is redone.
    Images are rounded to 8 bits whether they are computed or read, so sharing changes no result.
    """

    def __init__(self, key: str) -> None:
        """Trials that give the same `key` share their batches."""
        self._entry = Entry("artifacts", key)
        self._file = _opened(self, self._entry, "batches")
        self._most = min(_MOST_BATCH_BYTES, cache_limit() // 8)

    def get(self, index: int, like: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Step `index`'s images, which have the shape of `like`."""
        if like.is_cuda:  # A card computes them faster than it could be sent them.
            return compute()
        size = _CHECK_BYTES + like.numel()
        slot = bytearray(size)
        content = memoryview(slot)[_CHECK_BYTES:]
        pixels = torch.frombuffer(content, dtype=torch.uint8).view(like.permute(0, 2, 3, 1).shape)
        os.preadv(self._file, [slot], index * size)
        if slot[:_CHECK_BYTES] != checksum(content):
            pixels.copy_(compute().mul(255).round_().permute(0, 2, 3, 1))
            slot[:_CHECK_BYTES] = checksum(content)
            if self._reaches((index + 1) * size):
                write_at(self._file, bytes(slot), index * size)
        return pixels.permute(0, 3, 1, 2).float().div_(255)

    def _reaches(self, end: int) -> bool:
        if end <= os.fstat(self._file).st_size:
            return True
        wanted = min(end + _BATCH_BYTES_AT_ONCE, self._most)
        if end > wanted or not self._entry.reserve("batches", wanted):
            self._most = 0
        return bool(self._most)


def _opened(owner: object, entry: Entry, name: str) -> int:
    descriptor = os.open(entry.path / name, os.O_RDWR | os.O_CREAT, 0o600)
    weakref.finalize(owner, os.close, descriptor)
    return descriptor
