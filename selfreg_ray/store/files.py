"""Whole-file reads and writes on fsspec, atomic and retried."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from selfreg_ray.errors import InputError
from selfreg_ray.spec.load import locate

OUTAGE_SECONDS = 600
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_LASTING = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError)


def open_url(url: str) -> tuple[Any, str]:
    """The file system of a URL or local path, and the path inside it."""
    protocol = url.partition("://")[0]
    try:
        # Other processes write to the same folders, so a remembered listing would be stale.
        options = {"use_listings_cache": False} if protocol in _EXTRAS else {}
        return fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        if protocol not in _EXTRAS:
            raise InputError(f"{url}: {error}") from None
        extra = _EXTRAS[protocol]
        raise InputError(
            f"{protocol}:// needs the {extra} extra; in the project's folder run "
            f"pip install '.[{extra}]'"
        ) from None
    except ValueError as error:
        raise InputError(f"{url}: {error}") from None


def is_local(fs: Any) -> bool:
    return isinstance(fs, LocalFileSystem)


class Folder:
    """Files under one URL. A reader sees a file's old content or its new one, never a part.

    A `patient` folder waits out a storage outage; others fail at once, as a person at a prompt
    would want.
    """

    def __init__(self, url: str | os.PathLike[str], patient: bool = False) -> None:
        self.url = locate(url).rstrip("/") or "/"
        self.fs, self.root = open_url(self.url)
        self.local = is_local(self.fs)
        self.patient = patient

    def path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise InputError(f"{self.url}: the path '{name}' leaves the folder")
        return f"{self.root}/{name}"

    def read(self, name: str) -> bytes:
        return bytes(self._retry(lambda: self.fs.cat_file(self.path(name))))

    def read_many(self, names: list[str]) -> list[bytes]:
        if self.local or not names:
            return [self.read(name) for name in names]
        paths = [self.path(name) for name in names]
        found = self._retry(lambda: self.fs.cat(paths))
        return [found[path] for path in paths]

    def exists(self, name: str) -> bool:
        return bool(self._retry(lambda: self.fs.exists(self.path(name))))

    def names(self, folder: str = "") -> list[str]:
        """Every file below `folder`, relative to this one."""
        paths = self._retry(lambda: self.fs.find(self.path(folder)))
        return [path[len(self.root) + 1 :] for path in paths]

    def write(self, name: str, content: bytes, exclusive: bool = False) -> None:
        """With `exclusive`, raises `FileExistsError` rather than replace a file."""
        path = self.path(name)
        if self.local:
            self._retry(lambda: _write_local(Path(path), content, exclusive))
        else:
            mode = "create" if exclusive else "overwrite"
            self._retry(lambda: self.fs.pipe_file(path, content, mode=mode))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry(lambda: self.fs.rm_file(self.path(name)))

    def _retry[T](self, action: Callable[[], T]) -> T:
        if not self.patient:
            return action()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=tenacity.wait_exponential(multiplier=0.2, max=10),
            stop=tenacity.stop_after_delay(OUTAGE_SECONDS),
            reraise=True,
        )
        return retrying(action)

    def _may_pass(self, error: BaseException) -> bool:
        if self.local:
            return getattr(error, "errno", None) in (errno.ENOSPC, errno.EIO, errno.ESTALE)
        # Each cloud client has exception classes of its own for a lost connection.
        return isinstance(error, Exception) and not isinstance(error, (*_LASTING, InputError))


def _write_local(path: Path, content: bytes, exclusive: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (os.link if exclusive else os.replace)(partial, path)
    finally:
        partial.unlink(missing_ok=True)
