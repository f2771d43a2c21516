"""Keeps count of what has gone wrong around the trials: lost processes, outages and sick nodes."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from selfreg_ray.store.records import Record
from selfreg_ray.training.reports import Failed, Started

# Tries that a training gets at one step, after which the fault is taken for its own.
TRIES = {"crash": 2, "process": 6}
# Failures in a row on one node, while another trains, after which the node is suspected.
STREAK = 3
SUSPECTED_SECONDS = 600
_LONGEST_PAUSE = 15


@dataclass
class _Node:
    host: str
    # When a job last got on there, and those that have failed since, each with its time.
    worked: float = -math.inf
    streak: list[tuple[str, float]] = field(default_factory=list)
    avoided_until: float = 0
    reason: str = ""


class Troubles:
    def __init__(self) -> None:
        self._nodes: dict[str, _Node] = {}
        self._losses: Counter[tuple[str, int, str]] = Counter()
        # For each record that the surroundings have stopped: how often, until when, and why.
        self._paused: dict[str, tuple[int, float, str]] = {}
        self._cleared: dict[str, str] = {}

    @property
    def avoided(self) -> tuple[str, ...]:
        now = time.monotonic()
        return tuple(name for name, node in self._nodes.items() if node.avoided_until > now)

    @property
    def has_worked(self) -> bool:
        return any(node.worked > -math.inf for node in self._nodes.values())

    @property
    def sickness(self) -> str | None:
        nodes = (self._nodes[name] for name in self.avoided)
        return next((f"the node {node.host} cannot train: {node.reason}" for node in nodes), None)

    @property
    def outage(self) -> str | None:
        return next((reason for _, _, reason in self._paused.values()), None)

    def may_start(self, record: Record) -> bool:
        return record.id not in self._paused or time.monotonic() >= self._paused[record.id][1]

    def worked(self, record: Record, place: Started | None) -> None:
        self._paused.pop(record.id, None)
        if place:
            node = self._node(place)
            node.worked, node.streak = time.monotonic(), []

    def forget(self, record: Record) -> None:
        self._paused.pop(record.id, None)

    def excuses(self, record: Record, failed: Failed, place: Started | None) -> bool:
        """Whether the job should run again, because this need not be its own fault."""
        if failed.cause == "node" and place:
            node = self._node(place)
            node.avoided_until, node.reason = math.inf, failed.reason
        elif failed.cause in ("surroundings", "node"):
            times = self._paused.get(record.id, (0,))[0] + 1
            until = time.monotonic() + min(2 ** (times - 1), _LONGEST_PAUSE)
            self._paused[record.id] = times, until, failed.reason
        elif failed.cause in TRIES:
            self._losses[record.id, record.step, failed.cause] += 1
            return self._losses[record.id, record.step, failed.cause] < TRIES[failed.cause]
        return failed.cause in ("surroundings", "node")

    def suspect(self, record: Record, failed: Failed, place: Started | None) -> list[str]:
        """The records to run again, if this failure shows that the node is to blame for them."""
        if not place or failed.cause in ("input", "node", "stored"):
            return []
        node, now = self._node(place), time.monotonic()
        if self._cleared.get(record.id, place.node) != place.node:
            # It fails elsewhere too, so the node that was blamed for it is sound.
            self._nodes[self._cleared[record.id]].avoided_until = 0
            return []
        node.streak.append((record.id, now))
        others = [other for other in self._nodes.values() if other is not node]
        # An error inside CUDA, on a node that has yet to train at all, is suspicious by itself.
        telling = 1 if failed.fatal and node.worked == -math.inf else STREAK
        if len(node.streak) < telling or not others:
            return []
        # An outage stops every node, so another must have worked since this one's failures began.
        since = node.streak[-2][1] if failed.cause == "surroundings" else -math.inf
        if not any(other.worked > since and not other.streak for other in others):
            return []
        node.avoided_until, node.reason = now + SUSPECTED_SECONDS, failed.reason
        names = [name for name in dict(node.streak) if name not in self._cleared]
        self._cleared |= dict.fromkeys(names, place.node)
        node.streak = []
        return names

    def _node(self, place: Started) -> _Node:
        return self._nodes.setdefault(place.node, _Node(place.host))
