"""Keeps a second driver out of a run, and tells readers whether the first is alive."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.store.files import Folder

RENEW_SECONDS = 10.0
EXPIRE_SECONDS = 45.0


class Holder(BaseModel):
    host: str
    # Containers may share a host name without sharing process numbers.
    process_space: str
    pid: int
    started: float
    renewed: float
    released: bool = False

    @property
    def here(self) -> bool:
        return self.process_space == _process_space()

    @property
    def alive(self) -> bool:
        if self.released:
            return False
        if not self.here:
            return time.time() - self.renewed < EXPIRE_SECONDS
        try:
            process = psutil.Process(self.pid)
            same = abs(process.create_time() - self.started) < 2
            return same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False


def _process_space() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


def _newest(folder: Folder) -> tuple[int, Holder | None]:
    """The latest term, and its holder unless that file is damaged."""
    terms = [int(Path(n).stem) for n in folder.names("lease") if Path(n).stem.isdigit()]
    for _ in range(2 if terms else 0):
        try:
            return max(terms), Holder.model_validate_json(folder.read(f"lease/{max(terms)}.json"))
        except (FileNotFoundError, ValidationError):
            time.sleep(0.1)  # A new term's file is empty for an instant.
    return max(terms, default=0), None


def is_held(folder: Folder) -> bool:
    holder = _newest(folder)[1]
    return holder is not None and holder.alive


class Lease:
    """Each driver creates the next numbered file, so of two that start together one fails."""

    def __init__(self, folder: Folder, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._at_once = Folder(folder.url, patience=0)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._lost = False
        self._holder = Holder(
            host=socket.gethostname(),
            process_space=_process_space(),
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            renewed=time.time(),
        )

    def __enter__(self) -> Self:
        term, holder = _newest(self._folder)
        if holder and not holder.here and holder.alive:
            self._say(f"Waiting up to {EXPIRE_SECONDS:.0f} s for the driver on {holder.host}")
            while holder.alive and _newest(self._folder) == (term, holder):
                time.sleep(1)
            term, holder = _newest(self._folder)
        busy = f"{self._folder.url} is in use by another driver"
        if holder and holder.alive:
            raise InputError(f"{busy}, process {holder.pid} on {holder.host}; stop that one first")
        self._term = term + 1
        try:
            self._write(self._folder, exclusive=True)
        except FileExistsError:
            raise InputError(busy) from None
        self._folder.remove(f"lease/{term}.json")
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        """The file stays, so that no term comes twice. If it cannot be marked, it expires."""
        self._released.set()
        self._renewer.join(2)
        with contextlib.suppress(OSError):
            if not self._lost and not self._superseded(self._at_once):
                self._write(self._at_once, released=True)

    def check(self) -> None:
        """Called before each write: a driver that slept past its lease must not write."""
        if time.time() - self._holder.renewed > EXPIRE_SECONDS:
            self._lost = self._superseded(self._folder)
        if self._lost:
            raise SearchError(f"another driver has taken over {self._folder.url}")

    def _superseded(self, folder: Folder) -> bool:
        term, holder = _newest(folder)
        other = holder is not None and holder.started != self._holder.started
        return term > self._term or (term == self._term and other)

    def _write(self, folder: Folder, exclusive: bool = False, released: bool = False) -> None:
        renewed = self._holder.model_copy(update={"renewed": time.time(), "released": released})
        folder.write(f"lease/{self._term}.json", renewed.model_dump_json().encode(), exclusive)
        self._holder = renewed

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS) and not self._lost:
            with contextlib.suppress(OSError):  # The next round makes up for a lost one.
                self._lost = self._superseded(self._at_once)
                if not self._lost and not self._released.is_set():
                    self._write(self._at_once)
