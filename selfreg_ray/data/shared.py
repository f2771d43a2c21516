"""Costly batches that every trial on a node would compute alike, computed once."""

import os
import shutil
import zlib
from collections.abc import Callable

import torch
from torch import Tensor

from selfreg_ray.data.cache import cache_limit, make_room
from selfreg_ray.store.files import cache_folder

# Of a longer training only the first steps are kept, which are those that most trials reach.
MOST_BYTES = 2**32
_CHECK_BYTES = 4


class SharedBatches:
    """One file with a slot for each step. `key` must cover all that decides the images.

    A slot starts with a checksum, so trials need no lock, and a torn or damaged one is redone.
    Images are rounded to 8 bits whether they are computed or read, so sharing changes no result.
    """

    def __init__(self, key: str) -> None:
        self._entry = cache_folder() / "images" / key
        self._entry.mkdir(parents=True, exist_ok=True)
        self._room = min(MOST_BYTES, cache_limit() // 8, shutil.disk_usage(self._entry).free // 8)
        make_room(self._entry, cache_limit() - self._room)
        (self._entry / "check").touch()
        os.utime(self._entry)
        self._file = os.open(self._entry / "batches", os.O_RDWR | os.O_CREAT, 0o600)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            os.close(self._file)

    def get(self, index: int, like: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """Step `index`'s images, which have the shape of `like`."""
        if like.is_cuda:  # A card computes them faster than it could be sent them.
            return compute()
        size = _CHECK_BYTES + like.numel()
        slot = bytearray(size)
        content = memoryview(slot)[_CHECK_BYTES:]
        pixels = torch.frombuffer(content, dtype=torch.uint8).view(like.permute(0, 2, 3, 1).shape)
        os.preadv(self._file, [slot], index * size)
        if slot[:_CHECK_BYTES] != _checksum(content):
            pixels.copy_(compute().mul(255).round_().permute(0, 2, 3, 1))
            slot[:_CHECK_BYTES] = _checksum(content)
            if (index + 1) * size <= self._room:
                os.pwrite(self._file, slot, index * size)
        return pixels.permute(0, 3, 1, 2).float().div_(255)


def _checksum(content: memoryview) -> bytes:
    """Never zero, which is what an unwritten slot reads as."""
    return (zlib.crc32(content) | 1).to_bytes(_CHECK_BYTES)
