"""Lets slow work say what it is doing, to whoever shows this process's progress."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """`topic` stays the same for as long as one wait lasts, while `detail` may change.

    It starts with "waiting" if no work is being done meanwhile.
    """

    topic: str
    detail: str = ""
    # Other processes that set up the same job would take over a part of this work.
    divisible: bool = False


_listeners: list[Callable[[Notice], None]] = []


def notify(topic: str, detail: str = "", divisible: bool = False) -> None:
    """The listener may raise, to stop the work."""
    for listener in _listeners[-1:]:
        listener(Notice(topic, detail, divisible))


def pulse() -> None:
    """Says only that the work is getting on."""
    notify("")


@contextlib.contextmanager
def listening(listener: Callable[[Notice], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
