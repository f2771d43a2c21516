"""The files below a folder."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from selfreg_ray.data.formats import is_image
from selfreg_ray.data.listing import Listing, normal
from selfreg_ray.errors import InputError
from selfreg_ray.store.files import is_local, kind_of


def stamp(fs: Any, path: str) -> str:
    """Changes whenever the file does."""
    return local_stamp(path) if is_local(fs) else remote_stamp(fs.info(path))


def remote_stamp(info: dict[str, Any]) -> str:
    keys = ("size", "mtime", "created", "ETag", "etag", "generation", "LastModified")
    return " ".join(str(info.get(key)) for key in keys)


def local_stamp(path: str | os.DirEntry[str]) -> str:
    """Of the file that a link leads to. Copying a file's dates does not restore its ctime."""
    try:
        found = os.stat(path)
    except OSError:  # A broken link, which decoding will name.
        return ""
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def url_of(fs: Any, path: str) -> str:
    return path if is_local(fs) else str(fs.unstrip_protocol(path))


def bare_name(path: str) -> str:
    """What is left of a file's name in a column of ids: no folder, suffix or leading zeros."""
    name = normal(path.replace("\\", "/").rpartition("/")[2])
    name = name.rpartition(".")[0] if is_image(name) else name
    return (name.lstrip("0") or "0") if name.isdigit() else name


@dataclass(frozen=True)
class Tree:
    """The files and folders below `root`, by relative path, without what systems leave behind."""

    fs: Any
    root: str
    files: dict[str, str]
    folders: list[str]

    @classmethod
    def scan(cls, fs: Any, root: str) -> Self:
        root = root.rstrip("/")
        if kind_of(fs, root or "/") != "directory":
            raise InputError(f"no such folder: {root}")
        if is_local(fs):
            found = _walk_local(root, ())
        else:
            found = {path: remote_stamp(info) for path, info in fs.find(root, detail=True).items()}
        entries = {
            relative: info
            for path, info in sorted(found.items())
            if not any(map(is_junk, (relative := path[len(root) + 1 :]).split("/")))
        }
        files = {path: info for path, info in entries.items() if info is not None}
        return cls(fs, root, files, [path for path in entries if path not in files])

    @property
    def url(self) -> str:
        return url_of(self.fs, self.root)

    @functools.cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if is_image(path)]

    @functools.cached_property
    def image_folders(self) -> list[str]:
        """The folders at the top that hold images, however deep."""
        return sorted({path.partition("/")[0] for path in self.images if "/" in path})

    @functools.cached_property
    def loose_images(self) -> list[str]:
        return [path for path in self.images if "/" not in path]

    @functools.cached_property
    def by_bare_name(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for path in self.images:
            found[bare_name(path)].append(path)
        return dict(found)

    def below(self, folder: str) -> Self:
        prefix = f"{folder}/"
        return type(self)(
            self.fs,
            f"{self.root}/{folder}",
            {p.removeprefix(prefix): s for p, s in self.files.items() if p.startswith(prefix)},
            [p.removeprefix(prefix) for p in self.folders if p.startswith(prefix)],
        )

    def only(self, wanted: Callable[[str], bool]) -> Self:
        files = {path: found for path, found in self.files.items() if wanted(path)}
        return dataclasses.replace(self, files=files, folders=list(filter(wanted, self.folders)))

    def listing(self, paths: list[str], **more: Any) -> Listing:
        names = [f"{self.root}/{path}" for path in paths]
        return Listing(names, self.fs, [self.files[path] for path in paths], **more)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__", "Thumbs.db")


def _walk_local(folder: str, parents: tuple[int, ...]) -> dict[str, str | None]:
    """fsspec's `find` does not follow links to folders, which is how data sets are often laid."""
    found: dict[str, str | None] = {}
    for entry in os.scandir(folder or "/"):
        if is_junk(entry.name):
            continue
        found[entry.path] = None if entry.is_dir() else local_stamp(entry)
        if entry.is_dir() and (inode := entry.stat().st_ino) not in parents:
            found |= _walk_local(entry.path, (*parents, inode))
    return found
