"""Keeps a run's folder true to what has happened."""

import os
import re
import time

from selfreg_ray.results.ranking import pareto_front, ranked
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.records import Manifest, Record
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.reports import Report, Scored, Trained
from selfreg_ray.views import events

# The index is rewritten when this many records, and a tenth of all, have finished since.
_UNINDEXED = 50
# A record is written whole, so a long one is written less often, to keep the cost linear.
_SHORT_HISTORY, _SECONDS_AN_EPOCH = 100, 0.02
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
    if isinstance(report, Trained | Scored):
        for name in list(report.files):
            run.write(name, report.files[name])
            del report.files[name]
    if isinstance(report, Trained):
        if report.epoch and report.pictures and record.kind != "confirmation":
            events.write_pictures(run, record, report.epoch, report.pictures)
        report.pictures = {}


class Ledger:
    """Opening one reads every record, and changes nothing."""

    def __init__(self, folder: RunFolder, lease: Lease, began: float | None = None) -> None:
        """`began` is when the command did, by `time.monotonic`."""
        self.folder, self._lease = folder, lease
        self.manifest: Manifest = folder.manifest()
        self.contents = folder.contents(self.manifest, every_file=True)
        self.records = self.contents.records
        self.trials = [record for record in self.records.values() if record.kind == "trial"]
        self._indexed = {record.id for record in self.records.values() if record.finished}
        self._unindexed = 0
        self._began = (began or time.monotonic()) - self.manifest.seconds
        self._with_weights = [trial for trial in self.trials if trial.finished and trial.weights]
        # When each unfinished record was last stored, and the files that it named then.
        self._stored: dict[str, tuple[float, set[str | None]]] = {}

    @property
    def elapsed(self) -> float:
        """Seconds that drivers have spent on this run."""
        return time.monotonic() - self._began

    @property
    def now(self) -> float:
        """The time by the clock, which workers on other nodes can hold a deadline against."""
        return time.time()

    def add(self, record: Record) -> None:
        """A trial is counted only once it is stored, or an interrupt would make it seem lost."""
        self.records[record.id] = record
        self.save(record)
        if record.kind == "trial":
            self.trials.append(record)

    def apply(self, record: Record, report: Trained) -> None:
        """The record is replaced first, so that it never names a file that is gone."""
        report.reason = report.reason and without_secrets(report.reason)
        stored, named = self._stored.get(record.id, (0.0, {record.weights, record.checkpoint}))
        superseded = set[str | None](report.apply(record))
        pause = min(record.epochs * _SECONDS_AN_EPOCH, self.manifest.spec.search.checkpoint_every)
        if report.state or record.epochs < _SHORT_HISTORY or time.monotonic() > stored + pause:
            self.save(record)
            superseded |= named - {record.weights, record.checkpoint}
        else:
            superseded -= named
        for name in filter(None, superseded):
            self.folder.remove(name)
        if record.finished and record.kind == "trial":
            self._with_weights.append(record)
            self._trim(
                audited=self.manifest.spec.search.audit if "test" in self.manifest.data else 0
            )
        if self.elapsed - self.manifest.seconds > 30:
            self.save_manifest()

    def reopen(self, record: Record, anew: bool = False) -> None:
        """It will train again, and end where it did. With `anew`, its scores are taken again."""
        record.state, record.reason = "pending", None
        if anew or (record.epochs and record.best_epoch is not None and not record.weights):
            record.history, record.best_epoch, record.weights = [], None, None
            record.step, record.checkpoint, record.looks = 0, None, []
        self._with_weights = [trial for trial in self._with_weights if trial is not record]
        self.save(record)

    def save(self, record: Record) -> None:
        self._lease.check()
        self.folder.save(record)
        self._stored[record.id] = time.monotonic(), {record.weights, record.checkpoint}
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
        gaps = set(self.manifest.given_up) - self.records.keys()
        self.manifest.seconds, self.manifest.trials = self.elapsed, len(self.trials) + len(gaps)
        self.folder.save_manifest(self.manifest)

    def log(self, name: str, text: str) -> None:
        self.folder.write(f"logs/{name}.txt", without_secrets(text).encode())

    def close(self) -> None:
        """Drops the weights that were kept only to be scored."""
        self._trim(audited=0)
        results = {self.manifest.winner, self.manifest.final}
        for record in self.records.values():
            only_compared = record.kind not in ("trial", "stage") and record.id not in results
            if only_compared and record.weights:
                self._drop_weights(record)
        self.folder.save_index(self.records.values())
        self.remove_unnamed()
        for name in self.folder.exchanged():
            self.folder.remove(name)

    def _trim(self, audited: int) -> None:
        search, held = self.manifest.spec.search, self._with_weights
        kept = (
            ranked(held)[: max(search.keep, search.confirm, search.average)] + self.trials[:audited]
        )
        if len(self.manifest.objectives) > 1:
            kept += pareto_front(held)
        # A trial that went wrong late cannot win, but its best epoch may be worth having.
        broken = sorted((t for t in held if not t.usable), key=lambda trial: -trial.gain)
        names = {trial.id for trial in kept + broken[: search.keep]}
        names |= {self.manifest.winner or "", self.manifest.defaults or ""}
        # The best of each method may yet win as a baseline, and can be exported in any case.
        names |= {*{trial.method: trial.id for trial in reversed(ranked(held))}.values()}
        for trial in held:
            if trial.weights and trial.id not in names:
                self._drop_weights(trial)
        self._with_weights = [trial for trial in held if trial.weights]

    def _drop_weights(self, record: Record) -> None:
        name, record.weights = record.weights, None
        self.save(record)
        self.folder.remove(name or "")

    def remove_unnamed(self) -> None:
        """A crash may have left checkpoints that no record came to name."""
        named = {name for r in self.records.values() for name in (r.weights, r.checkpoint)}
        for name in self.folder.checkpoints().keys() - named:
            self.folder.remove(name)
