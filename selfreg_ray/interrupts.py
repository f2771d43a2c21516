"""Makes Ctrl-C, SIGTERM and a closed terminal end a command, whatever it is waiting for."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator

# How long a command may take to end in order. A run survives its driver's sudden end too.
GRACE_SECONDS = 7
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# While a command runs, when it began, by `time.monotonic`.
command_began: float | None = None


@contextlib.contextmanager
def ending_promptly() -> Iterator[None]:
    """Python handles a signal only between two calls into a library, so a thread keeps the time."""
    global command_began
    command_began = time.monotonic()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # Under nohup it is ignored, and stays so.
            signal.signal(number, signal.default_int_handler)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    before = signal.set_wakeup_fd(writer)
    threading.Thread(target=_watch, args=(reader,), daemon=True).start()
    try:
        yield
    finally:
        command_began = None
        signal.set_wakeup_fd(before)
        os.close(writer)


def _watch(reader: int) -> None:
    with open(reader, "rb", buffering=0) as signals:
        while received := signals.read(1):
            if received[0] in _SIGNALS:
                threading.Event().wait(GRACE_SECONDS)
                with contextlib.suppress(OSError):
                    os.write(2, b"selfreg: interrupted; `selfreg resume` goes on with a run\n")
                os._exit(1)
