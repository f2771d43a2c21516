"""What a run stores as JSON: a manifest, and one record for each training."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from selfreg_ray.spec.schema import Spec

FORMAT_VERSION = 2

# None stands for NaN and infinity, which JSON cannot hold.
Metrics = dict[str, float | None]
OUT_OF_TIME = "the time budget ran out"
State = Literal[
    "pending", "running", "paused", "complete", "pruned", "diverged", "rejected", "failed"
]


def finite(metrics: dict[str, Any]) -> Metrics:
    return {name: float(v) if math.isfinite(v) else None for name, v in metrics.items()}


class Objective(BaseModel):
    name: str
    mode: Literal["max", "min"]

    def gain(self, metrics: Metrics) -> float:
        """The value with its sign set so that more is better."""
        value = metrics.get(self.name)
        if value is None:
            return -math.inf
        return value if self.mode == "max" else -value


def dominates(one: Metrics, other: Metrics, objectives: Sequence[Objective]) -> bool:
    """No worse in any objective, and better in at least one."""
    pairs = [(objective.gain(one), objective.gain(other)) for objective in objectives]
    return all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


class Epoch(BaseModel):
    number: int
    metrics: Metrics
    losses: Metrics = {}
    # Why this epoch may not be chosen, if it breaks one of the method's guards.
    breach: str | None = None
    # Whether it was the best so far when it ended.
    is_best: bool = False
    time: float


class Look(BaseModel):
    """Scores from within an epoch. They decide whether a trial goes on, and keep no weights."""

    # In epochs.
    position: float
    # The share of the epoch that was trained. Too few steps make it more than `position`.
    trained: float = 0
    metrics: Metrics
    breach: str | None = None


class Record(BaseModel):
    """One training. Its checkpoints count only once they are named here."""

    id: str
    # A baseline trial tunes a baseline, and a final one trains the winner on all labelled images.
    kind: Literal["trial", "stage", "baseline_trial", "confirmation", "baseline", "final"]
    # Confirmation runs name the trial that they repeat; baselines name what they are.
    group: str | None = None
    round: int = 0
    method: str
    params: dict[str, Any] = {}
    settings: dict[str, Any]
    seed: int
    objectives: list[Objective]
    # The name that the method knows a shared stage by, to that stage's record.
    stages: dict[str, str] = {}
    # For a stage, a digest of all that decides its result.
    key: str | None = None
    # Epochs that must pass before the trial may be stopped early.
    grace: int = 0
    state: State = "pending"
    reason: str | None = None
    history: list[Epoch] = []
    looks: list[Look] = []
    # The position, in epochs, at which it is next to pause. None is its end.
    until: float | None = None
    best_epoch: int | None = None
    # The model at `best_epoch`, and everything needed to go on from `step`.
    weights: str | None = None
    checkpoint: str | None = None
    step: int = 0
    created: float
    seconds: float = 0
    # The part of `seconds` that went to setting up, and to features that other trials share.
    setup_seconds: float = 0
    restarts: int = 0
    # Peak memory, as a share of the card's.
    gpu_memory: float = 0
    test: Metrics | None = None

    @property
    def finished(self) -> bool:
        return self.state not in ("pending", "running", "paused")

    @property
    def usable(self) -> bool:
        return self.best_epoch is not None and self.state not in ("diverged", "rejected", "failed")

    @property
    def epochs(self) -> int:
        return len(self.history)

    @property
    def position(self) -> float:
        """How many epochs it has been scored after."""
        return max(self.epochs, self.looks[-1].position if self.looks else 0)

    @property
    def trained(self) -> float:
        """The epochs that it took to reach its `position`."""
        return max(self.position, self.looks[-1].trained if self.looks else 0)

    @property
    def planned_epochs(self) -> int:
        return int(self.settings["epochs"])

    @property
    def metrics(self) -> Metrics:
        return {} if self.best_epoch is None else self.history[self.best_epoch].metrics

    @property
    def score(self) -> float | None:
        return self.metrics.get(self.objectives[0].name)

    @property
    def gain(self) -> float:
        return self.objectives[0].gain(self.metrics)


class Fingerprint(BaseModel):
    """What a set of images held when the run began."""

    count: int
    images: str
    annotations: str | None = None


class Contender(BaseModel):
    """A finalist or the baseline, with one score for each fresh seed."""

    name: str
    is_baseline: bool
    scores: list[float | None]
    fault: str | None = None

    @property
    def mean(self) -> float | None:
        found = [score for score in self.scores if score is not None]
        return sum(found) / len(found) if len(found) == len(self.scores) else None


class Comparison(BaseModel):
    metric: Objective
    contenders: list[Contender]
    # Whether all seeds of a contender started from one trained stage.
    shares_stages: bool = False
    # Half the width of the 95% interval around each difference. One seed gives none.
    margin: float | None


class Audit(BaseModel):
    trials: int
    rank_correlation: float | None
    # The trial that the test set would have chosen, and how far the winner is behind it.
    oracle: str
    cost: float


class Gain(BaseModel):
    """The winner's scores less a baseline's, signed so that more is better."""

    baseline: str
    objective: float
    test: float | None


class Doubt(BaseModel):
    """A target image that the winner is unsure of."""

    label: str
    probability: float
    # A small JPEG file, in base 64.
    picture: str


class Analysis(BaseModel):
    """Where a classifier goes wrong. Lists are in the order of `classes`."""

    classes: list[str]
    # On the test set, for each true class, how many images got each class.
    confusion: list[list[int]] | None = None
    # How many target images got each class, and those that it is least sure of.
    target_counts: list[int] | None = None
    doubts: list[Doubt] = []


class Hint(BaseModel):
    """One of the best trials of a search that this one started from."""

    params: dict[str, Any]


class Observation(BaseModel):
    """How a trial of an earlier search ranked there, at some point of its training."""

    params: dict[str, Any]
    # From 0 at the first rung to 1 at the end, and from 0 for the worst score to 1 for the best.
    time: float
    rank: float


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    spec: Spec
    # The searched parameters, with each range typed as its setting is.
    space: dict[str, dict[str, Any]]
    objectives: list[Objective]
    test_metric: Objective | None = None
    data: dict[str, Fingerprint]
    # How many test images are scored: those that no other set holds.
    test_images: int | None = None
    versions: dict[str, str]
    hints: list[Hint] = []
    prior: list[Observation] = []
    state: Literal["running", "finished", "failed"] = "running"
    phase: Literal["search", "baselines", "confirmation", "test"] = "search"
    error: str | None = None
    # Facts that qualify the result; every output repeats them.
    notes: list[str] = []
    # The trial that holds the paper's values, if the space includes a valid point near them.
    defaults: str | None = None
    # Trials that had begun when this was written, by which a reader sees that records are missing.
    trials: int = 0
    # The ids of trials whose records the user has accepted as lost.
    given_up: list[str] = []
    # Digests of the user's own code and files of weights, by what the spec calls them.
    code: dict[str, str] = {}
    # For classes that are only numbers, the folder that held the source's images of each.
    class_folders: dict[str, str] = {}
    # Counts extensions, so that each is confirmed on seeds that have chosen nothing yet.
    round: int = 0
    # What this round confirms: trials' ids, and the most seeds that each gets.
    finalists: list[str] = []
    seeds: int = 0
    # Each baseline's name, with the id of its best own trial if it has had any.
    baselines: dict[str, str | None] = {}
    # The id of the record that won, and the name of the baseline if it is one's.
    winner: str | None = None
    winning_baseline: str | None = None
    # The record that is exported in the winner's place, and the trials that it averages, if any.
    final: str | None = None
    averaged: list[str] = []
    gains: list[Gain] = []
    # The overrides that turn the spec into one that trains the winner alone.
    recipe: dict[str, Any] = {}
    confirmation: Comparison | None = None
    test: Comparison | None = None
    audit: Audit | None = None
    # Why the search drew fewer trials than it was allowed.
    ended: str | None = None
    created: float
    seconds: float = 0

    @property
    def winning_contender(self) -> str:
        """The winner's name in the comparisons."""
        return self.winning_baseline or self.winner or ""

    @property
    def result(self) -> str | None:
        """The id of the record whose model is exported."""
        return self.final or self.winner
