"""Finds out why a job's process is silent or gone, by asking its node."""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from selfreg_ray.notices import notify
from selfreg_ray.runtime.nodes import cluster_nodes, on_node
from selfreg_ray.training.reports import Failed, Started

if TYPE_CHECKING:  # Actors import this module, and must start without torch.
    from selfreg_ray.planning.plan import Plan

# A training that uses the CPU may be in one long call, so it gets this multiple of `search.stall`.
BUSY_FACTOR = 30
_NAMED_SECONDS = 30
_ANSWER_SECONDS = 10
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating-point exception": "SIGFPE",
}


def here() -> Started:
    """Called in the process that runs a job."""
    log = ""
    with contextlib.suppress(OSError):
        log = os.readlink("/proc/self/fd/2")
    node = ray.get_runtime_context().get_node_id()
    return Started(node, f"{ray.util.get_node_ip_address()} ({node[:8]})", os.getpid(), log)


def post_mortem(place: Started | None, error: str) -> Failed:
    """Ray reports a crash, a kill and the loss of a node alike."""
    error = " ".join(error.split())[-300:]
    if not place:
        return Failed("surroundings", f"a worker could not be started: {error}")
    gone = Failed("surroundings", f"the node {place.host} was lost")
    if place.node not in [node.id for node in cluster_nodes()]:
        return gone
    task = on_node(place.node, _last_words, place.log)
    try:
        words = ray.get(task, timeout=_ANSWER_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(task)
        return gone
    if found := re.search(r"Fatal Python error: (.*)|\*\*\* (SIG(?:SEGV|ABRT|BUS|ILL|FPE))", words):
        name = found[2] or _SIGNALS.get(found[1].strip(), found[1])
        return Failed("crash", f"its process crashed with {name}", words)
    reason = "its process was killed or exited each time, perhaps for lack of memory"
    return Failed("process", reason, error)


def _last_words(log: str) -> str:
    if not os.path.isfile(log):
        return ""
    with Path(log).open("rb") as file:
        file.seek(max(os.path.getsize(log) - 20_000, 0))
        return file.read().decode(errors="replace")


class Stalls:
    """Names the jobs that have gone silent, and ends those that stay so."""

    def __init__(self, plan: "Plan") -> None:
        self._plan, self._ticked = plan, time.monotonic()
        self._silence: dict[str, float] = {}
        # Jobs that are past their set-up, in which a download or a lock may rightly be slow.
        self._stepping: set[str] = set()
        self._asked: dict[str, Any] = {}
        # Why a job's process was ended.
        self.ended: dict[str, Failed] = {}

    def heard(self, key: str, stepping: bool) -> None:
        self._silence[key] = 0
        if stepping:
            self._stepping.add(key)

    def forget(self, key: str) -> Failed | None:
        self._silence.pop(key, None)
        self._stepping.discard(key)
        task = self._asked.pop(key, None)
        if task and ray.wait([task], timeout=2)[0]:  # It may be what has just ended the process.
            self._read(key, task)
        return self.ended.pop(key, None)

    def watch(self) -> None:
        # While the driver itself was held up, it could not have heard anything.
        now = time.monotonic()
        passed, self._ticked = min(now - self._ticked, 2), now
        limit = self._plan.search.spec.search.stall
        for key, place in self._plan.places.items():
            silence = self._silence[key] = self._silence.get(key, 0) + passed
            if silence > min(_NAMED_SECONDS, limit / 2):
                notify(f"training {key} is silent", f"no step has ended for {silence:.0f} s")
                self._plan.is_working()
            if key in self._asked and ray.wait([self._asked[key]], timeout=0)[0]:
                self._read(key, self._asked.pop(key))
            if silence > limit and key not in self._asked and key not in self.ended:
                overdue = silence > BUSY_FACTOR * limit
                if overdue or key in self._stepping:
                    self._asked[key] = on_node(place.node, _end_if_idle, place.pid, overdue)

    def _read(self, key: str, task: Any) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            if ray.get(task):
                limit = self._plan.search.spec.search.stall
                reason = f"it stalled: no step ended for over {limit:.0f} s (search.stall)"
                self.ended[key] = Failed("crash", reason)


def _end_if_idle(pid: int, even_if_busy: bool) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)

        def spent() -> float:
            family = [process, *process.children(recursive=True)]
            return sum(sum(member.cpu_times()[:4]) for member in family)

        before = spent()
        time.sleep(0 if even_if_busy else 3)
        # Ray's own threads take a few percent.
        if even_if_busy or spent() - before < 0.3:
            process.kill()
            return True
    return False
