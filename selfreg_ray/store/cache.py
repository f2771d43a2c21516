"""One bounded cache for each machine, of decoded images and of artifacts.

A process holds a shared lock on each entry that it uses. Only entries that nobody holds are
removed, and the kernel frees the locks of a process that was killed.
"""

import contextlib
import fcntl
import os
import shutil
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from selfreg_ray.errors import InputError

_DEFAULT_GIB = 50
_KINDS = ("images", "artifacts", "stages")
# Left free on the disk for the run itself.
_SPARE_SHARE = 0.5


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "selfreg_ray"
    return Path(os.environ.get("SELFREG_CACHE") or default).absolute()


def cache_limit() -> int:
    """Bytes that the cache may take on this machine."""
    text = os.environ.get("SELFREG_CACHE_GIB", str(_DEFAULT_GIB))
    try:
        return int(float(text) * 2**30)
    except ValueError:
        raise InputError(f"SELFREG_CACHE_GIB must be a number, not '{text}'") from None


def clear_cache() -> int:
    """Removes all that no running process uses, and returns its size in bytes."""
    with _locked(cache_folder()):
        return sum(size for entry, size in _entries().items() if _remove_unless_held(entry))


class Entry:
    """A folder in the cache, which stays for as long as this object does."""

    def __init__(self, kind: Literal["images", "artifacts"], key: str) -> None:
        self.path = cache_folder() / kind / key
        with _locked(cache_folder()):
            self.path.mkdir(parents=True, exist_ok=True)
            held = os.open(self.path, os.O_RDONLY)
            fcntl.flock(held, fcntl.LOCK_SH)
        weakref.finalize(self, os.close, held)
        os.utime(self.path)

    def building(self) -> contextlib.AbstractContextManager[None]:
        """Waits until no other process is building this entry."""
        return _locked(self.path / "lock")

    def reserve(self, name: str, size: int) -> bool:
        """Extends the file `name` to `size`, so that it counts in full while it is being written.

        What was used longest ago makes room. False if the entries in use leave none.
        """
        file = self.path / name
        with _locked(cache_folder()):
            growth = size - (file.stat().st_size if file.exists() else 0)
            if growth > 0 and not _make_room(growth):
                return False
            file.touch()
            os.truncate(file, max(size, file.stat().st_size))
        return True

    def put(self, name: str, content: bytes) -> None:
        """Keeps a file, after a checksum, if there is room."""
        with contextlib.suppress(OSError):
            if self.reserve(name, 4 + len(content)):
                with (self.path / name).open("r+b") as file:
                    file.writelines([checksum(content), content])
                    file.truncate()

    def get(self, name: str) -> bytes | None:
        """What `put` kept, unless it is gone, unfinished or damaged."""
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            stored, content = file.read(4), file.read()
            return content if stored == checksum(content) else None
        return None


def checksum(content: bytes | memoryview) -> bytes:
    """Four bytes, and never all zero, which is what an unwritten part of a file reads as."""
    return (zlib.crc32(content) | 1).to_bytes(4)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _entries() -> dict[Path, int]:
    """Each entry's size, the one that was used longest ago first."""
    found = [entry for kind in _KINDS for entry in (cache_folder() / kind).glob("*")]
    return {entry: _size(entry) for entry in sorted(found, key=os.path.getmtime)}


def _size(entry: Path) -> int:
    size = 0
    for file in entry.iterdir() if entry.is_dir() else [entry]:
        with contextlib.suppress(FileNotFoundError):  # Its builder may be replacing it.
            size += file.stat().st_size * file.is_file()
    return size


def _make_room(size: int) -> bool:
    entries = _entries()
    unused = {entry: taken for entry, taken in entries.items() if not _is_held(entry)}
    free = int(shutil.disk_usage(cache_folder()).free * _SPARE_SHARE)
    lacking = size - min(cache_limit() - sum(entries.values()), free)
    if lacking > sum(unused.values()):
        return False
    for entry, taken in unused.items():
        if lacking > 0 and _remove_unless_held(entry):
            lacking -= taken
    return True


def _is_held(entry: Path) -> bool:
    descriptor = os.open(entry, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _remove_unless_held(entry: Path) -> bool:
    if _is_held(entry):
        return False
    if entry.is_dir():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink()
    return True
