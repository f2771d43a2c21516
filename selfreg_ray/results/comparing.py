"""The winners of several runs, side by side."""

import math
import os
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

from selfreg_ray.errors import InputError
from selfreg_ray.results import verdict
from selfreg_ray.results.run import StoredRun
from selfreg_ray.results.tables import Table, score
from selfreg_ray.store.records import Record


class Estimate(BaseModel):
    """A score, with its 95% interval where there is one."""

    value: float
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        ends = " ({} to {})".format(*map(score, self.interval)) if self.interval else ""
        return score(self.value) + ends


class Entry(BaseModel):
    run: str
    winner: str
    method: str
    objective: Estimate | None
    test: Estimate | None
    seconds: float


class RunComparison(BaseModel):
    """An entry for each run, in the order given, and notes on what does not compare."""

    objective: str | None
    test_metric: str | None
    runs: list[Entry]
    notes: list[str]

    def table(self) -> Table:
        header = ["run", "winner", "method", self.objective or "objective"]
        header += [f"test {self.test_metric}"] if self.test_metric else []
        rows = [
            [e.run, e.winner, e.method, str(e.objective or ""), str(e.test or "")][: len(header)]
            for e in self.runs
        ]
        return Table("Winners, with 95% intervals", header, rows)

    def _repr_html_(self) -> str:
        return self.table().html(self.notes)


def compare(runs: Sequence[str | os.PathLike[str] | StoredRun]) -> RunComparison:
    """Puts the runs' winners side by side, on one objective and on the test set.

    Args:
        runs: Runs, or their folders or URLs. One that has not finished gives its leader.

    Returns:
        The scores. An objective's interval is over the fresh seeds of confirmation. A test
        accuracy is the exported model's, and its interval is over the test images.

    Raises:
        InputError: One of them is not a run, or has no single best trial.
    """
    opened = [run if isinstance(run, StoredRun) else StoredRun(run) for run in runs]
    if not opened:
        raise InputError("name the runs to compare")
    best = [run.trial() for run in opened]
    # The first run's objective if all have scored it, and else another's, or any that they share.
    wanted = [o.name for run in opened for o in run.manifest.objectives] + list(best[0].metrics)
    objective = next((n for n in wanted if all(b.metrics.get(n) is not None for b in best)), None)
    test = next((run.manifest.test_metric.name for run in opened if run.manifest.test_metric), None)
    entries = [
        Entry(
            run=name,
            winner=verdict.winner_label(run.manifest) if run.manifest.winner else f"trial {b.id}",
            method=b.method.rpartition(":")[2],
            objective=_over_seeds(run, b, objective) if objective else None,
            test=_on_test_set(run, b, test) if test else None,
            seconds=round(run.manifest.seconds, 1),
        )
        for name, run, b in zip(distinct_names(opened), opened, best, strict=True)
    ]
    notes = _notes(opened, entries, objective)
    return RunComparison(objective=objective, test_metric=test, runs=entries, notes=notes)


def distinct_names(runs: Sequence[StoredRun]) -> list[str]:
    """Their folders' names, with as many folders above as tell them apart."""
    paths = [run.url.split("/") for run in runs]

    def name(path: list[str]) -> str:
        others = [other for other in paths if other != path]
        depths = (n for n in range(1, len(path)) if all(o[-n:] != path[-n:] for o in others))
        return "/".join(path[-next(depths, len(path)) :])

    return list(map(name, paths))


def _over_seeds(run: StoredRun, best: Record, name: str) -> Estimate:
    from scipy import stats

    groups = verdict.repeats(run.manifest, run.records.values())
    found = [record.metrics.get(name) for record in groups.get(run.manifest.winning_contender, [])]
    scores = [value for value in found if value is not None] or [best.metrics[name] or 0]
    mean, seeds = statistics.fmean(scores), len(scores)
    if seeds == 1:
        return Estimate(value=mean)
    half = stats.t.ppf(0.975, seeds - 1) * statistics.stdev(scores) / math.sqrt(seeds)
    return Estimate(value=mean, interval=(mean - half, mean + half))


def _on_test_set(run: StoredRun, best: Record, name: str) -> Estimate | None:
    from scipy import stats

    if (value := (best.test or {}).get(name)) is None:
        return None
    if not name.endswith("accuracy"):
        return Estimate(value=value)
    count = run.manifest.test_images or run.manifest.data["test"].count
    interval = stats.binomtest(round(value * count), count).proportion_ci(method="wilson")
    return Estimate(value=value, interval=(interval.low, interval.high))


def _notes(runs: list[StoredRun], entries: list[Entry], objective: str | None) -> list[str]:
    notes = [
        f"{entry.run} is {run.state}, so it shows its leader so far."
        for run, entry in zip(runs, entries, strict=True)
        if not run.manifest.winner
    ]
    for run, entry in zip(runs, entries, strict=True):
        if objective and objective not in [o.name for o in run.manifest.objectives]:
            notes.append(f"{entry.run} was not searched for {objective}.")
    if not objective:
        notes.append("These runs share no score on held-out data.")
    if len({_scoring(run) for run in runs}) > 1:
        notes.append(
            "These runs differ in their data, hold-out or backbone, so their objectives may not "
            "compare."
        )
    if len({run.manifest.data["test"].images for run in runs if "test" in run.manifest.data}) > 1:
        notes.append("These runs have different test sets, so their test scores do not compare.")
    return notes


def _scoring(run: StoredRun) -> str:
    """What an objective's value depends on, beside the model that is scored."""
    spec = run.manifest.spec
    sets = {role: found.images for role, found in run.manifest.data.items() if role != "test"}
    backbone = run.trials[0].settings.get("backbone"), spec.data.image_size
    return repr([sorted(sets.items()), spec.data.holdout, spec.search.seed, backbone])
