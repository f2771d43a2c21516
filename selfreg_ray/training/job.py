"""What a worker is asked to do. Importing this loads no torch."""

import math
from dataclasses import dataclass
from typing import Any

from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.schema import Data, Resources
from selfreg_ray.store.records import Fingerprint, Record
from selfreg_ray.store.run import RunFolder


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
    patience: float
    has_rivals: bool = False
    # When the run was created, which tells it from an earlier one at the same place.
    created: float = 0
    # The time, by the clock, at which it must stop. With `must_score` it leaves a model even then.
    deadline: float = math.inf
    must_score: bool = False
    # Score the record's kept model on the test set, instead of training.
    scoring: bool = False
    # While scoring, also store features of the source and test images for plots.
    embedding: bool = False
    # While scoring, also store where a classifier goes wrong.
    analysis: bool = False
    # From 1 for a job that only sets up as another does, to take over part of its shared work.
    helper: int = 0
    # Nodes that it must not run on.
    avoid: tuple[str, ...] = ()
    # Other nodes may take part, so shared work is passed through the run's folder.
    on_cluster: bool = False

    @property
    def key(self) -> str:
        return self.record.id + f"+{self.helper}" * bool(self.helper)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run, self.patience)

    @property
    def on_train(self) -> bool:
        """A stage needs Ray Train only for several workers, and its start takes many seconds."""
        needless = (
            self.scoring
            or self.helper
            or (self.record.kind == "stage" and self.resources.workers == 1)
        )
        return self.resources.on_train and not needless

    @property
    def mark(self) -> float:
        """A tag for the placement group of its Ray Train workers, which Ray Train does not name.

        Each worker asks for this many bytes of memory. If the trial's actor dies, the group with
        that request is the one to remove.
        """
        return 1 + derive_seed(self.run, self.record.id) % 2**22
