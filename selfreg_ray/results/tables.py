"""A run's results as rows of text, for the terminal, the report and the model card."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any

from selfreg_ray.results import verdict
from selfreg_ray.results.ranking import pareto_front, ranked
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.store.records import Comparison, Manifest, Record


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def html(self, notes: Iterable[str] = ()) -> str:
        """For a notebook, with a paragraph for each note."""

        def line(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(text)}</{tag}>" for text in cells) + "</tr>"

        lines = [line("th", self.header), *(line("td", row) for row in self.rows)]
        table = f"<table><caption>{escape(self.title)}</caption>{''.join(lines)}</table>"
        return table + "".join(f"<p>{escape(note)}</p>" for note in notes)


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else canonical(value)


def score(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.4f}" if 0.01 <= abs(value) < 100 else f"{value:.4g}"


def progress(record: Record) -> str:
    return f"{round(record.position, 2):g}/{record.planned_epochs}"


def counts(trials: Iterable[Record]) -> str:
    found = Counter(trial.state for trial in trials)
    return ", ".join(f"{count} {state}" for state, count in sorted(found.items())) or "no trials"


def leaderboard(
    manifest: Manifest, trials: list[Record], most: int | None = None, width: float = math.inf
) -> Table:
    """The best `most` trials, with the winner and those in training wherever they rank.

    The last parameters are left out if the table would be wider than `width` characters.
    """
    order = ranked(trials) + [trial for trial in trials if not trial.usable]
    several = len(manifest.objectives) > 1
    marked = {t.id for t in pareto_front(trials)} if several else {manifest.winner or ""}
    shown = [
        trial
        for place, trial in enumerate(order)
        if most is None
        or place < most
        or trial.id in marked
        or trial.state in ("pending", "running")
    ]
    test = manifest.test_metric
    rows = [
        [
            trial.id + " *" * (trial.id in marked),
            trial.state,
            *(score(trial.metrics.get(objective.name)) for objective in manifest.objectives),
            progress(trial),
            *(cell(trial.params[name]) if name in trial.params else "" for name in manifest.space),
            *([score((trial.test or {}).get(test.name))] if test else []),
        ]
        for trial in shown
    ]
    header = ["trial", "state", *(objective.name for objective in manifest.objectives), "epochs"]
    header += [*manifest.space, *([f"test {test.name}"] if test else [])]
    mark = "; * is on the Pareto front" if several else "; * won" if manifest.winner else ""
    first, count = 3 + len(manifest.objectives), len(manifest.space)
    while (
        count and sum(max(map(len, cells)) + 2 for cells in zip(header, *rows, strict=True)) > width
    ):
        count -= 1
        for row in (header, *rows):
            del row[first + count]
    mark += "; status --csv has all parameters" * (count < len(manifest.space))
    return Table(f"Trials: {counts(trials)}{mark}", header, rows)


def comparisons(manifest: Manifest) -> list[Table]:
    """The finalists and the baseline on fresh seeds: by the objective, then on the test set."""
    titled = (("On fresh seeds", manifest.confirmation), ("On the test set", manifest.test))
    return [_comparison(manifest, title, found) for title, found in titled if found]


def _comparison(manifest: Manifest, title: str, comparison: Comparison) -> Table:
    gaps = {d.other.name: d for d in verdict.differences(comparison, manifest.winning_contender)}
    rows = []
    for contender in comparison.contenders:
        gap = gaps.get(contender.name)
        text = "" if not gap or gap.value is None else f"{gap.value:+.4f}"
        if gap and gap.interval:
            text += " ({:+.4f} to {:+.4f})".format(*gap.interval)
        name = verdict.label(contender, manifest)
        rows.append([name, score(contender.mean), text, gap.verdict if gap else "winner"])
    seeds = len(comparison.contenders[0].scores)
    interval = " (95% interval)" if comparison.margin is not None else ""
    return Table(
        f"{title}: {'one seed' if seeds == 1 else f'mean of {seeds} seeds'}",
        ["", comparison.metric.name, f"winner less this{interval}", ""],
        sorted(rows, key=lambda row: row[3] != "winner"),
    )


def stopped(trials: list[Record]) -> list[str]:
    """Why trials diverged, were rejected or failed, with each reason once."""
    reasons: dict[str, list[str]] = {}
    for trial in trials:
        if trial.state in ("diverged", "rejected", "failed"):
            reasons.setdefault(f"{trial.state}: {trial.reason}", []).append(trial.id)
    return [
        f"{', '.join(ids[:6])}{' and more' * (len(ids) > 6)} {reason}"
        for reason, ids in reasons.items()
    ]


def by_class(classes: list[str], confusion: list[list[int]]) -> Table:
    """The classes that have images, the worst first, each with its most frequent mistake."""
    found = []
    for own, row in enumerate(confusion):
        if images := sum(row):
            count, other = max((n, column) for column, n in enumerate(row) if column != own)
            mistake = f"{classes[other]} ({count})" if count else ""
            found.append((row[own] / images, classes[own], images, mistake))
    rows = [[name, f"{right:.1%}", str(n), mistake] for right, name, n, mistake in sorted(found)]
    return Table("Accuracy by class", ["class", "right", "images", "most often taken for"], rows)
