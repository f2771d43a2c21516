"""How the nodes of a cluster pass each other shared work: in parts, through the run's folder."""

import contextlib

from selfreg_ray.store.cache import checksum
from selfreg_ray.store.files import Folder
from selfreg_ray.store.run import EXCHANGE

_run: list[Folder] = []


def use(run: Folder | None) -> None:
    """From now on this process exchanges through `run`, or not at all."""
    _run[:] = [run] if run else []


def fetch(key: str, part: int | str) -> bytes | None:
    for run in _run:
        with contextlib.suppress(FileNotFoundError):
            stored = run.read(f"{EXCHANGE}/{key}/{part}")
            return stored[4:] if stored[:4] == checksum(stored[4:]) else None
    return None


def publish(key: str, part: int | str, content: bytes) -> None:
    for run in _run:
        run.write(f"{EXCHANGE}/{key}/{part}", checksum(content) + content)
