"""`selfreg check`: what a search will cost on this machine, before any of it is spent."""

import io
import itertools
import math
import os
import random
import statistics
import tempfile
from bisect import bisect
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import BaseModel

from selfreg_ray.api.progress import Progress, clock
from selfreg_ray.api.timing import Timing, time_training
from selfreg_ray.data.listing import some
from selfreg_ray.data.shared import estimating
from selfreg_ray.data.summary import SetSummary
from selfreg_ray.errors import InputError
from selfreg_ray.notices import listening
from selfreg_ray.planning import baselines
from selfreg_ray.planning.budget import CLOSING, design
from selfreg_ray.planning.capacity import Capacity, Node
from selfreg_ray.planning.policy import least_ended
from selfreg_ray.planning.preparation import PreparedSearch, prepare
from selfreg_ray.planning.rungs import REDUCTION, Rungs
from selfreg_ray.runtime.cluster import connected, local_cpus
from selfreg_ray.runtime.probes import NodeCheck, check_nodes
from selfreg_ray.spec.load import SpecLike, load_spec, locate, spec_label
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.spec.space import Params
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import RunFolder

TIMED_CONFIGURATIONS = 3
DRAWN_CONFIGURATIONS = 100
# Estimates of handing out one job, and of the start of Ray and its actors, of an actor that comes
# later, and of a TorchTrainer.
JOB_SECONDS = 0.08
START_SECONDS = 11
ACTOR_SECONDS = 5
TRAINER_SECONDS = 10


class Forecast(BaseModel):
    """What `check` returns. As text, it is what the command prints."""

    data: dict[str, SetSummary]
    images: dict[str, int]
    trials: int
    stages: int
    confirmations: int
    device: str
    parallel: int
    trial_seconds: float
    # The whole search on this machine: as expected, and if no trial is stopped early.
    seconds: float
    most_seconds: float
    memory_bytes: int
    gpu_share: float
    storage_bytes: int
    cache_bytes: int
    notes: list[str]
    # Where the sample images were written.
    sheet: str | None = None
    # With an address, each kind of node.
    nodes: list[NodeCheck] = []

    def __str__(self) -> str:
        def size(count: int) -> str:
            return f"{count / 2**30:.1f} GiB" if count > 2**30 else f"{count / 2**20:.1f} MiB"

        card = f", and {self.gpu_share:.0%} of a card" * bool(self.gpu_share)
        lines = [
            "The spec and its data are valid.",
            *(line for role, found in self.data.items() for line in found.lines(role)),
            *[f"Samples:  {self.sheet}"] * bool(self.sheet),
            f"Work:     trials {self.trials}, shared stages {self.stages}, "
            f"confirmation runs {self.confirmations}",
            f"A trial:  {clock(self.trial_seconds)} on {self.device}, {self.parallel} at once",
            f"Time:     about {clock(self.seconds)}, "
            f"or {clock(self.most_seconds)} if no trial is stopped early",
            f"Memory:   {size(self.memory_bytes)} a worker{card}",
            f"Storage:  up to {size(self.storage_bytes)}, "
            f"and {size(self.cache_bytes)} of decoded images on each node",
        ]
        for node in self.nodes:
            kind = f"{node.cpus:g} CPUs and {node.gpus:g} GPUs"
            lines.append(f"Node:     {node.host}, with {kind}, passed every check")
        return "\n".join([*lines, *self.notes])


def check(
    spec: SpecLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    storage: str | os.PathLike[str] = "runs",
    sheet: str | os.PathLike[str] | None = None,
) -> Forecast:
    """Raises `InputError` for all that `search` would, and writes no run.

    Only with an `address` does it use Ray: it then tries each kind of node of that cluster.
    `sheet` names a PNG file to write, with sample images of each class.
    """
    with listening(Progress(quiet=False).notice):
        search = prepare(load_spec(spec, overrides), spec_label(spec))
        nodes = _checked_nodes(search, address, Folder(storage)) if address else []
        with estimating() as features:
            forecast = _forecast(search, features)
    forecast.nodes = nodes
    if sheet:
        parent, _, name = locate(sheet).rpartition("/")
        try:
            Folder(parent or "/").write(name, search.sample_sheet())
            forecast.sheet = locate(sheet)
        except OSError as error:
            forecast.notes.append(f"The sample images could not be written: {error}")
    if nodes and search.spec.resources.gpus and not any(node.gpus for node in nodes):
        forecast.notes.append(
            "No node with a GPU came up. To insist on one, set resources.gpus: 1."
        )
    return forecast


def _checked_nodes(search: PreparedSearch, address: str, storage: Folder) -> list[NodeCheck]:
    with connected(address, search.spec, io.StringIO()):
        nodes = check_nodes(search, storage)
    problems = [f"{node.host}: {problem}" for node in nodes for problem in node.problems]
    if problems:
        raise InputError(f"the cluster is not ready:{some(problems)}")
    return nodes


def _forecast(search: PreparedSearch, features: dict[str, float]) -> Forecast:
    """Timing fills `features` with the seconds that each uncached array of features would take."""
    budget, resources, notes = search.spec.search, search.spec.resources, list(search.notes)
    cards = torch.cuda.device_count() if resources.gpus else 0
    drawn = [_records(search, params) for params in _configurations(search)]
    most = len(drawn) if len(drawn) < DRAWN_CONFIGURATIONS else budget.trials
    stages = {stage.id: stage for records in drawn for stage in records[:-1]}
    sampled = drawn[: max(TIMED_CONFIGURATIONS, len(search.methods))]
    timed, baseline = _time(search, sampled, min(cards, 1))
    own = [timed[records[-1].id] for records in sampled]
    try:
        capacity = Capacity(resources, [Node(local_cpus(), cards)])
        measured = drawn[0][-1].model_copy(update={"gpu_memory": max(t.gpu_share for t in own)})
        capacity.measure(measured)
        slots = min(capacity.slots(capacity.gpu_fraction(measured)), budget.parallel or most, most)
    except InputError:
        slots = 1
        notes.append("A trial does not fit on this machine, so the times are for one at a time.")

    start = min(timing.setup for timing in own) + TRAINER_SECONDS * resources.on_train + JOB_SECONDS
    full = statistics.fmean(timing.later for timing in own)
    unshared = statistics.fmean(timing.first for timing in own) - full
    a_stage = max((timed[name].first + start for name in stages if name in timed), default=0)
    fixed = START_SECONDS + math.ceil(len(stages) / slots) * a_stage
    fixed += sum(features.values()) / max(local_cpus() // resources.cpus, 1) * (not cards)
    # Slots that have no stage to train load torch only after the stages have ended.
    fixed += ACTOR_SECONDS * max(1 - len(stages) / slots, 0) * bool(stages)
    a_test = (start + own[0].scoring) * ("test" in search.fingerprints)
    confirming = min(budget.confirm_share, 1 - 1e-9)

    def expected(share: float, jobs: float) -> tuple[float, int, int]:
        """Seconds, trials and confirmation runs, if a trial trains that share in so many jobs."""

        def ending(trials: float) -> float:
            """Beside what the rungs let through: the leader, the defaults and the long shots."""
            return max(min(2, most), least_ended(trials)) * (1 - share)

        def fitting(allowed: float, a_trial: float, an_ending: float) -> int:
            """The most trials that fit, and at least one."""
            counts = range(1, most + 1)
            return max(
                bisect(counts, allowed, key=lambda n: n * a_trial + ending(n) * an_ending), 1
            )

        trials = most
        repeats = design(
            search, (most * share + ending(most)) * confirming / (1 - confirming), most
        ).trainings
        if budget.budget:
            repeats = min(repeats, design(search, confirming * budget.budget, most).trainings)
            trials = fitting(budget.budget - repeats, share, 1)
        each = jobs * start + share * full
        work = trials * each + ending(trials) * full + unshared * max(len(stages), 1)
        compared = min(repeats // 2, budget.confirm_seeds)
        tuning = baselines.costs(search)[baselines.LEAST_TRIALS] * bool(repeats)
        work += (compared + tuning * (not budget.budget)) * ((baseline or own[0]).later + unshared)
        work += (repeats - compared + search.refits) * full
        work += (min(trials, budget.keep + budget.audit) + repeats) * a_test
        # The last trial leaves the other slots idle for half of its length, on average.
        seconds = fixed + max((work + repeats * start) / slots + full * (slots > 1) / 2, full)
        if budget.time and seconds > budget.time:
            repeats = design(
                search, confirming * budget.time * slots / (start + full), most
            ).trainings
            left = (budget.time - fixed) * slots - repeats * (start + full)
            return budget.time * (1 - CLOSING[0]), fitting(left, each, full), repeats
        return seconds, trials, repeats

    share, jobs = _share_run(search)
    seconds, trials, repeats = expected(share, jobs)
    kept = min(trials, budget.keep + slots + budget.audit * ("test" in search.fingerprints))
    return Forecast(
        data=search.summaries(),
        images={role: found.count for role, found in search.fingerprints.items()},
        trials=trials,
        stages=len(stages),
        confirmations=repeats,
        device=torch.cuda.get_device_name() if cards else f"{resources.cpus} CPU",
        parallel=slots,
        trial_seconds=start + full + unshared,
        seconds=seconds,
        most_seconds=max(seconds, expected(1, 1)[0]),
        memory_bytes=max(timing.memory_bytes for timing in timed.values()),
        gpu_share=max(timing.gpu_share for timing in timed.values()),
        storage_bytes=(kept + repeats) * max(timing.weights_bytes for timing in own)
        + (2 * slots + min(trials, budget.paused) * (share < 1))
        * max(t.checkpoint_bytes + t.weights_bytes for t in own)
        + len(stages) * max((timed[s].weights_bytes for s in stages if s in timed), default=0),
        cache_bytes=sum(images.pixels.nbytes for images in search.data.values()),
        notes=notes,
    )


def _configurations(search: PreparedSearch) -> list[Params]:
    """The first trial's, and a sample of those that may follow."""
    found, rng = {canonical(params): params for params in search.starts}, random.Random(0)
    while len(found) < min(search.spec.search.trials, DRAWN_CONFIGURATIONS):
        if (params := search.space.unseen(set(found), rng)) is None:
            break
        found[canonical(params)] = params
    return list(found.values())


def _records(search: PreparedSearch, params: Params) -> list[Record]:
    return search.trial_records(params, f"trial-{abs(hash(canonical(params)))}")


def _time(
    search: PreparedSearch, trials: list[list[Record]], gpus: float
) -> tuple[dict[str, Timing], Timing | None]:
    """Each of the records by its id, and the baseline if the search will train one."""
    for other in search.baselines(search.starts[0])[: design(search, math.inf, 1).finalists]:
        base = search.records(other.settings, str(other.method), id="base", kind="baseline")
        trials = [*trials, base]
    threads = torch.get_num_threads()
    records = {record.id: record for records in trials for record in records}
    try:
        with tempfile.TemporaryDirectory(prefix="selfreg-check-") as folder:
            timed = {
                name: time_training(search, record, RunFolder(folder), gpus)
                for name, record in records.items()
            }
    finally:
        torch.set_num_threads(threads)
    return timed, timed.get("base")


def _share_run(search: PreparedSearch) -> tuple[float, float]:
    """The share of its epochs that a trial is expected to train, and in how many jobs."""
    if not search.spec.search.prune or len(search.objectives) > 1 or not search.space.searched:
        return 1, 1
    epochs, grace = search.reference.epochs, search.least_grace
    stops = sorted({0, *Rungs.of(search.spec).positions(epochs, grace), epochs})
    going = [REDUCTION**-rung for rung in range(len(stops) - 1)]
    lengths = [end - start for start, end in itertools.pairwise(stops)]
    return math.sumprod(going, lengths) / epochs, sum(going)
