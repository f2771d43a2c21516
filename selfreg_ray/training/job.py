"""What a worker is asked to do, and what it reports back. Importing this loads no torch."""

from dataclasses import dataclass, field
from typing import Any

from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.schema import Data, Resources
from selfreg_ray.store.records import Epoch, Fingerprint, Metrics, Objective, Record, State


@dataclass(frozen=True, repr=False)
class Job:
    record: Record
    run: str
    # Holds the test set only if `scoring`.
    data: Data
    fingerprints: dict[str, Fingerprint]
    search_seed: int
    reference: dict[str, Any]
    # The name of each stage, to its weights in the run's folder.
    stages: dict[str, str]
    method_source: str | None
    # The text of each of the user's own backbones, or None for one that is imported.
    backbone_sources: dict[str, str | None]
    resources: Resources
    gpus: float
    checkpoint_every: float
    # Score the record's kept model on the test set, instead of training.
    scoring: bool = False
    # While scoring, also store features of the source and test images for plots.
    embedding: bool = False

    @property
    def on_train(self) -> bool:
        return self.resources.on_train and not self.scoring

    @property
    def mark(self) -> float:
        """A few bytes of memory that its workers reserve, by which the reservation is found."""
        return 1 + derive_seed(self.run, self.record.id) % 2**22


@dataclass(repr=False)
class Report:
    """Progress since the last report. `epoch` is None for a checkpoint within an epoch."""

    step: int = 0
    seconds: float = 0
    epoch: Epoch | None = None
    # Paths in the run's folder. The report is passed on only once `files` are stored.
    weights: str | None = None
    checkpoint: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    # PNG files and histogram counts, by tag.
    pictures: dict[str, bytes | list[float]] = field(default_factory=dict)
    gpu_memory: float = 0
    test: Metrics | None = None
    test_metric: Objective | None = None
    # Set in the last report.
    state: State | None = None
    reason: str | None = None
    # For a failure: the traceback, and whether another attempt may go better.
    details: str | None = None
    out_of_memory: bool = False
    interrupted: bool = False
    bad_input: bool = False

    def apply(self, record: Record) -> list[str]:
        """Moves the record on, and returns the files that it no longer names."""
        before = [record.weights, record.checkpoint]
        record.seconds += self.seconds
        record.gpu_memory = max(record.gpu_memory, self.gpu_memory)
        if self.epoch:
            record.history.append(self.epoch)
        if self.epoch and self.epoch.is_best:
            record.best_epoch, record.weights = record.epochs - 1, self.weights
        if self.state != "failed":
            record.step, record.checkpoint = self.step, self.checkpoint
        record.state, record.reason = self.state or "running", self.reason
        return [name for name in before if name and name not in (record.weights, record.checkpoint)]
