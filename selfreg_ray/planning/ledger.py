"""Keeps a run's folder true to what has happened."""

import os
import re
import time

from selfreg_ray.data.listing import some
from selfreg_ray.errors import InputError
from selfreg_ray.results.ranking import pareto_front, ranked
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.records import Manifest, Record
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.job import Report
from selfreg_ray.views import events

# The index is rewritten when this many records, and a tenth of all, have finished since.
_UNINDEXED = 50
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|CREDENTIAL|_KEY|CONNECTION_STRING|_SAS", re.I)


def without_secrets(text: str) -> str:
    """Errors of cloud clients may quote keys from the environment, or signed URLs."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, f"[{name}]")
    return re.sub(
        r"(?i)([?&][\w-]*(?:sig|signature|token|credential)=)[^&\s'\"]+", r"\1[...]", text
    )


def store(run: Folder, record: Record, report: Report) -> None:
    """Called where the trial runs. Its files count only once the driver's record names them."""
    for name, content in report.files.items():
        run.write(name, content)
    if report.epoch and report.pictures and not record.group:
        events.write_pictures(run, record, report.epoch, report.pictures)
    report.files, report.pictures = {}, {}


class Ledger:
    def __init__(self, folder: RunFolder, lease: Lease) -> None:
        self.folder, self._lease = folder, lease
        self.manifest: Manifest = folder.manifest()
        self.records = folder.records()
        if missing := folder.missing(self.manifest, self.records):
            raise InputError(
                f"{folder.url} is not whole, as when a copy has not finished, so nothing in it was "
                f"changed. It lacks:{some(missing)}"
            )
        self.trials = [record for record in self.records.values() if record.kind == "trial"]
        self._indexed = {record.id for record in self.records.values() if record.finished}
        self._unindexed = 0
        self._began = time.monotonic() - self.manifest.seconds
        self._with_weights = [trial for trial in self.trials if trial.finished and trial.weights]
        self._remove_unnamed()

    @property
    def elapsed(self) -> float:
        """Seconds that drivers have spent on this run."""
        return time.monotonic() - self._began

    def add(self, record: Record) -> None:
        self.records[record.id] = record
        if record.kind == "trial":
            self.trials.append(record)
        self.save(record)

    def apply(self, record: Record, report: Report) -> None:
        """The record is replaced first, so that it never names a file that is gone."""
        report.reason = report.reason and without_secrets(report.reason)
        if report.details:
            self.log(record.id, report.details)
        superseded = report.apply(record)
        self.save(record)
        for name in superseded:
            self.folder.remove(name)
        if record.finished and record.kind == "trial":
            self._with_weights.append(record)
            self._trim(
                audited=self.manifest.spec.search.audit if "test" in self.manifest.data else 0
            )
        if self.elapsed - self.manifest.seconds > 30:
            self.save_manifest()

    def save(self, record: Record) -> None:
        self._lease.check()
        self.folder.save(record)
        if record.history or record.kind == "trial":
            events.write_curves(self.folder, self.manifest, record)
        self._unindexed += record.finished
        due = self._unindexed >= max(_UNINDEXED, len(self._indexed) // 10)
        if due or record.id in self._indexed:
            self.folder.save_index(self.records.values())
            self._indexed = {r.id for r in self.records.values() if r.finished}
            self._unindexed = 0

    def save_manifest(self) -> None:
        self._lease.check()
        self.manifest.seconds, self.manifest.trials = self.elapsed, len(self.trials)
        self.folder.save_manifest(self.manifest)

    def log(self, name: str, text: str) -> None:
        self.folder.write(f"logs/{name}.txt", without_secrets(text).encode())

    def close(self) -> None:
        """Drops the weights that were kept only to be scored."""
        self._trim(audited=0)
        for record in self.records.values():
            if record.group and record.weights:
                self._drop_weights(record)
        self.folder.save_index(self.records.values())
        self._remove_unnamed()

    def _trim(self, audited: int) -> None:
        search, held = self.manifest.spec.search, self._with_weights
        kept = ranked(held)[: max(search.keep, search.confirm)] + self.trials[:audited]
        if len(self.manifest.objectives) > 1:
            kept += pareto_front(held)
        # A trial that went wrong late cannot win, but its best epoch may be worth having.
        broken = sorted((t for t in held if not t.usable), key=lambda trial: -trial.gain)
        names = {trial.id for trial in kept + broken[: search.keep]}
        names |= {self.manifest.winner or "", self.manifest.defaults or ""}
        for trial in held:
            if trial.weights and trial.id not in names:
                self._drop_weights(trial)
        self._with_weights = [trial for trial in held if trial.weights]

    def _drop_weights(self, record: Record) -> None:
        name, record.weights = record.weights, None
        self.save(record)
        self.folder.remove(name or "")

    def _remove_unnamed(self) -> None:
        """A crash may have left checkpoints that no record came to name."""
        named = {name for r in self.records.values() for name in (r.weights, r.checkpoint)}
        for name in self.folder.checkpoints().keys() - named:
            self.folder.remove(name)
