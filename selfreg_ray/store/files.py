"""Whole-file reads and writes on fsspec, atomic and retried."""

import atexit
import contextlib
import errno
import functools
import os
import re
import uuid
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import tenacity
from fsspec.implementations.local import LocalFileSystem

from selfreg_ray.errors import Denied, InputError, Outage
from selfreg_ray.notices import notify
from selfreg_ray.spec.load import locate

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
# A full disk, and a network disk that is away.
PASSING_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ENOTCONN)
_LASTING = (FileNotFoundError, FileExistsError, NotADirectoryError, InputError, Denied, Outage)
_NO_CREDENTIALS = ("NoCredentialsError", "ClientAuthenticationError", "RefreshError")


def open_url(url: str) -> tuple[Any, str]:
    """The file system of a URL or local path, and the path inside it."""
    protocol = url.partition("://")[0]
    if re.match(r"(az|abfs)://[^/]+/[^/]*[\[\]]", url):  # adlfs would take it for an address.
        raise InputError(f"{url}: a name with brackets needs a folder above it, such as runs/")
    try:
        # Other processes write to the same folders, so a remembered listing would be stale.
        options = {"use_listings_cache": False} if protocol in _EXTRAS else {}
        found: tuple[Any, str] = fsspec.core.url_to_fs(url, **options)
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
    if _EXTRAS.get(protocol) == "azure":
        _finalize_early()
    return found


@functools.cache
def _finalize_early() -> None:
    """adlfs closes its client at exit, and prints a traceback if fsspec's thread has stopped."""
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]


def is_local(fs: Any) -> bool:
    return isinstance(fs, LocalFileSystem)


def kind_of(fs: Any, path: str) -> str | None:
    """file, directory or None. fsspec's `exists` would also say no to a refusal or an outage."""
    if is_local(fs):
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None
    try:
        return "directory" if fs.info(path)["type"] == "directory" else "file"
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """Turns the many exceptions of the cloud clients into `Denied` and `Outage`."""
    try:
        yield
    except _LASTING:
        raise
    except Exception as error:
        if "://" not in url or url.startswith(("file://", "generated://")):
            if getattr(error, "errno", None) not in PASSING_ERRNOS:
                raise
        elif _is_refusal(error):
            reason = str(error).strip().partition("\n")[0]
            raise Denied(
                f"{url}: access is denied; check this machine's credentials and their rights "
                f"({reason})"
            ) from None
        raise Outage(f"{url}: {str(error) or type(error).__name__}") from None


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or type(error).__name__ in _NO_CREDENTIALS
        or str(error).startswith("Forbidden")  # gcsfs raises a plain OSError.
    )


class Folder:
    """Files under one URL. A reader sees a file's old content or its new one, never a part.

    With a `patience` in seconds, the folder must exist, and an outage is waited out for so long.
    Otherwise it fails at once, as a person at a prompt would want.
    """

    def __init__(self, url: str | os.PathLike[str], patience: float | None = None) -> None:
        self.url = locate(url).rstrip("/") or "/"
        self.fs, self.root = open_url(self.url)
        self.local = is_local(self.fs)
        self.patience = patience

    def path(self, name: str) -> str:
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise InputError(f"{self.url}: the path '{name}' leaves the folder")
        return f"{self.root}/{name}"

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._retry(lambda: self.fs.cat_file(self.path(name), start=start, end=end)))

    def read_many(self, names: list[str]) -> list[bytes]:
        """fsspec's own `cat` would read a name such as `lr[1]` as a pattern."""
        if self.local:
            return [self.read(name) for name in names]

        def at_once() -> list[bytes]:
            with ThreadPoolExecutor(16) as pool:
                return list(pool.map(self.fs.cat_file, map(self.path, names)))

        return self._retry(at_once)

    def kind(self, name: str = "") -> str | None:
        return self._retry(lambda: kind_of(self.fs, self.path(name).rstrip("/") or "/"))

    def exists(self, name: str) -> bool:
        return self.kind(name) is not None

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Every file below `folder`, relative to this one, with its size in bytes."""

        def listed() -> dict[str, int]:
            if not self.local:
                found = self.fs.find(self.path(folder), detail=True)
                return {path: info["size"] for path, info in found.items()}
            sizes = {}
            for parent, _, names in os.walk(self.path(folder)):
                for name in names:
                    path = os.path.join(parent, name)
                    with contextlib.suppress(FileNotFoundError):  # Its writer has moved on.
                        sizes[path] = os.path.getsize(path)
            return sizes

        start = len(self.root.rstrip("/")) + 1
        return {path[start:].lstrip("/"): n for path, n in sorted(self._retry(listed).items())}

    def names(self, folder: str = "") -> list[str]:
        return list(self.sizes(folder))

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
        def attempt() -> T:
            # Writing would make the folder again, beside a disk that is only unmounted.
            if self.patience is not None and self.local and not os.path.isdir(self.root):
                raise Outage(f"{self.url} is not there")
            with reaching(self.url):
                return action()

        def say(state: tenacity.RetryCallState) -> None:
            notify("waiting for the storage", str(state.outcome and state.outcome.exception()))

        if not self.patience:
            return attempt()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Outage),
            wait=tenacity.wait_exponential(multiplier=0.2, max=3),
            stop=tenacity.stop_after_delay(self.patience),
            before_sleep=say,
            reraise=True,
        )
        return retrying(attempt)


def _write_local(path: Path, content: bytes, exclusive: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:  # A hard link would do this in one step, but mounted buckets have none.
            path.touch(exist_ok=False)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
