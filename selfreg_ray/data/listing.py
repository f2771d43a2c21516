"""What a reader finds, before any image is decoded."""

import dataclasses
import os
import posixpath
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from selfreg_ray.errors import InputError
from selfreg_ray.store.files import is_local

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")


@dataclass(frozen=True)
class Listing:
    """Either files on `fs`, or the rows of `arrays`. Each list has one entry for each image."""

    names: list[str]
    fs: Any = None
    # Changes whenever the file does, on this file system. Part of the cache's key.
    stamps: list[str] | None = None
    arrays: np.ndarray | None = None
    labels: list[str] | None = None
    captions: list[str] | None = None
    masks: "Listing | None" = None
    # Found while listing, and reported together with the files that fail to decode.
    faults: list[str] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def select(self, rows: Sequence[int]) -> "Listing":
        lists = {
            name: [values[row] for row in rows]
            for name in ("names", "stamps", "labels", "captions")
            if (values := getattr(self, name)) is not None
        }
        return dataclasses.replace(
            self,
            arrays=None if self.arrays is None else self.arrays[list(rows)],
            masks=self.masks and self.masks.select(rows),
            **lists,
        )


def normal(name: str) -> str:
    """macOS and Linux store accents and Hangul in different Unicode forms."""
    return unicodedata.normalize("NFC", name)


def natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def stem(path: str) -> str:
    return normal(posixpath.splitext(posixpath.basename(path))[0])


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def some(items: Sequence[str], most: int = 20) -> str:
    """An indented list for a message."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])


def stamp(fs: Any, path: str) -> str:
    """Changes whenever the file does."""
    return local_stamp(path) if is_local(fs) else _remote_stamp(fs.info(path))


def _remote_stamp(info: dict[str, Any]) -> str:
    keys = ("size", "mtime", "created", "ETag", "etag", "generation", "LastModified")
    return " ".join(str(info.get(key)) for key in keys)


@dataclass(frozen=True)
class Tree:
    """The files and folders below `root`, by relative path, without what systems leave behind."""

    fs: Any
    root: str
    files: dict[str, str]
    folders: list[str]

    @classmethod
    def scan(cls, fs: Any, root: str) -> "Tree":
        root = root.rstrip("/")
        if not fs.isdir(root):
            raise InputError(f"no such folder: {root}")
        if is_local(fs):
            found = _walk_local(root, ())
        else:
            found = {path: _remote_stamp(info) for path, info in fs.find(root, detail=True).items()}
        entries = {
            relative: info
            for path, info in sorted(found.items())
            if not any(map(_is_junk, (relative := path[len(root) + 1 :]).split("/")))
        }
        files = {path: info for path, info in entries.items() if info is not None}
        return cls(fs, root, files, [path for path in entries if path not in files])

    @property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image(path)]

    def below(self, folder: str) -> "Tree":
        prefix = f"{folder}/"
        return Tree(
            self.fs,
            f"{self.root}/{folder}",
            {p.removeprefix(prefix): s for p, s in self.files.items() if p.startswith(prefix)},
            [p.removeprefix(prefix) for p in self.folders if p.startswith(prefix)],
        )

    def listing(self, paths: list[str], labels: list[str] | None = None) -> Listing:
        names = [f"{self.root}/{path}" for path in paths]
        return Listing(names, self.fs, [self.files[path] for path in paths], labels=labels)


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def local_stamp(path: str | os.DirEntry[str]) -> str:
    """Of the file that a link leads to. Copying a file's dates does not restore its ctime."""
    try:
        found = os.stat(path)
    except OSError:  # A broken link, which decoding will name.
        return ""
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def _walk_local(folder: str, parents: tuple[int, ...]) -> dict[str, str | None]:
    """fsspec's `find` does not follow links to folders, which is how data sets are often laid."""
    found: dict[str, str | None] = {}
    for entry in os.scandir(folder or "/"):
        if _is_junk(entry.name):
            continue
        found[entry.path] = None if entry.is_dir() else local_stamp(entry)
        if entry.is_dir() and (inode := entry.stat().st_ino) not in parents:
            found |= _walk_local(entry.path, (*parents, inode))
    return found
