"""How long a search has left, from the trials that have ended."""

import math
import statistics
from collections.abc import Iterable

from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.store.records import Record


class Budget:
    def __init__(self, ledger: Ledger, confirmations: int) -> None:
        self._ledger, self._confirmations = ledger, confirmations
        self._spent: list[float] = []
        self._full: list[float] = []
        for trial in ledger.trials:
            if trial.finished:
                self.count(trial)

    def count(self, trial: Record) -> None:
        self._spent.append(trial.seconds)
        if trial.state == "complete":
            self._full.append(trial.seconds)

    @property
    def has_complete_trial(self) -> bool:
        return bool(self._full)

    def for_trials(self, slots: int) -> float:
        """Seconds until trials must give way to confirmation."""
        limit = self._ledger.manifest.spec.search.time
        return limit - self._ledger.elapsed - self._confirmation(slots) if limit else math.inf

    def estimate(self, unfinished: Iterable[Record], slots: int) -> float | None:
        """Seconds until the end, once a trial has run to its own."""
        if not self._full:
            return None
        manifest, full = self._ledger.manifest, statistics.fmean(self._full)
        work = sum(max(full - record.seconds, 0) for record in unfinished)
        if manifest.phase != "search":
            return work / slots
        if not manifest.ended:
            undrawn = manifest.spec.search.trials - len(self._ledger.trials)
            work += undrawn * statistics.fmean(self._spent)
        return min(work / slots, max(self.for_trials(slots), 0)) + self._confirmation(slots)

    def _confirmation(self, slots: int) -> float:
        return statistics.fmean(self._full or [0]) * math.ceil(self._confirmations / slots)
