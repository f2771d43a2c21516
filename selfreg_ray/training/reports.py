"""What a worker tells the driver. Importing this loads no torch."""

import errno
import traceback
from dataclasses import dataclass, field
from typing import Literal

from selfreg_ray.errors import Damaged, Denied, InputError, Outage, SickNode
from selfreg_ray.notices import Notice
from selfreg_ray.store.records import Epoch, Look, Metrics, Objective, Record, State

_SICK_CARD = ("uncorrectable ECC", "busy or unavailable", "No CUDA GPUs", "driver version")


@dataclass(frozen=True)
class Started:
    """The job has been placed. `log` is where its process writes why it crashed."""

    node: str
    host: str
    pid: int
    log: str


@dataclass(repr=False)
class Trained:
    """Progress since the last report. `epoch` is None for a checkpoint within an epoch."""

    step: int = 0
    seconds: float = 0
    epoch: Epoch | None = None
    look: Look | None = None
    # Paths in the run's folder. The report is passed on only once `files` are stored.
    weights: str | None = None
    checkpoint: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    # PNG files and histogram counts, by tag.
    pictures: dict[str, bytes | list[float]] = field(default_factory=dict)
    gpu_memory: float = 0
    setup_seconds: float = 0
    # Set in the last report.
    state: State | None = None
    reason: str | None = None

    def apply(self, record: Record) -> list[str]:
        """Moves the record on, and returns the files that it no longer names."""
        before = [record.weights, record.checkpoint]
        record.seconds += self.seconds
        record.setup_seconds += self.setup_seconds
        record.gpu_memory = max(record.gpu_memory, self.gpu_memory)
        if self.epoch:
            record.history.append(self.epoch)
        if self.look:
            record.looks.append(self.look)
        if self.epoch and self.epoch.is_best:
            record.best_epoch, record.weights = record.epochs - 1, self.weights
        record.step, record.checkpoint = self.step, self.checkpoint
        record.state, record.reason = self.state or "running", self.reason
        return [name for name in before if name and name not in (record.weights, record.checkpoint)]


@dataclass(repr=False)
class Scored:
    """A kept model's scores on the test set, if there is one."""

    test: Metrics | None = None
    metric: Objective | None = None
    files: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Helped:
    """The shared work that a helping job joined is done."""


# Whose fault a failure is, which decides what follows:
#   configuration, input  The trial fails. With `input`, the user has a setting or a file to mend.
#   memory                It goes on with more of the card if there is more, and fails otherwise.
#   crash                 A signal or a stall. It fails if that happens twice at one step.
#   process               Its process is gone, for a reason unknown. It gets several more tries.
#   surroundings, node    Never the trial's result. It waits, or goes to another node.
#   stored                One of our own files is damaged.
Cause = Literal[
    "configuration", "input", "memory", "crash", "process", "surroundings", "node", "stored"
]


@dataclass(frozen=True)
class Failed:
    cause: Cause
    reason: str
    details: str | None = None
    # The process may not be used for another job, as after an error inside CUDA.
    fatal: bool = False

    @classmethod
    def of(cls, error: BaseException, has_peers: bool = False) -> "Failed":
        """Goes by names where it can, since torch itself may be what failed to load."""
        kind, text = type(error).__name__, str(error).strip()[:2000]
        ours: dict[type, Cause] = {Damaged: "stored", InputError: "input", SickNode: "node"}
        ours |= {Outage: "surroundings", Denied: "surroundings"}
        for known, cause in ours.items():
            if isinstance(error, known):
                return cls(cause, text)
        details, reason = "".join(traceback.format_exception(error)), f"{kind}: {text}"
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.ESTALE):
            return cls("surroundings", reason)
        if kind == "OutOfMemoryError":
            return cls("memory", reason, details)
        # Gloo raises a plain RuntimeError when a peer has died.
        if has_peers and (kind.startswith("Dist") or "gloo" in text.lower()):
            return cls("process", reason, details)
        if any(words in text for words in _SICK_CARD):
            return cls("node", reason, details, fatal=True)
        in_cuda = kind == "AcceleratorError" or "CUDA error" in text or "CUDNN_STATUS" in text
        return cls("configuration", reason, details, fatal=in_cuda)


Report = Started | Notice | Trained | Scored | Helped | Failed


def is_last(report: Report) -> bool:
    if isinstance(report, Trained):
        return report.state is not None
    return isinstance(report, Scored | Helped | Failed)
