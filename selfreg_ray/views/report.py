"""One HTML page that says what a search found. It holds its scripts and pictures."""

import base64
import datetime
import json
import os
import shlex
import warnings
from importlib import resources

import jinja2
from plotly.offline import get_plotlyjs

from selfreg_ray.errors import Damaged, InputError
from selfreg_ray.results import audit, tables, verdict
from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.spec.load import locate
from selfreg_ray.store.files import Folder
from selfreg_ray.views import events, plots

MOST_ROWS = 200


def write_report(run: StoredRun, to: str | os.PathLike[str]) -> str:
    url = locate(to).rstrip("/")
    parent, _, name = url.rpartition("/")
    folder = Folder(parent or "/")
    if folder.kind(name) == "directory" or not name.lower().endswith((".html", ".htm")):
        raise InputError(f"--to {url}: name a file that ends in .html")
    folder.write(name, _page(run).encode())
    return url


def _page(run: StoredRun) -> str:
    manifest, best = run.manifest, run.best
    shown = best or next(iter(ranked(run.trials)), None)
    notes, pictures, figures = run.warnings(), {}, []
    try:
        pictures = events.read_pictures(run.folder, shown) if shown else {}
    except Damaged as error:
        notes.append(f"The samples are left out: {error}.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Optuna remarks on each custom target.
            for title, figure in plots.figures(run):
                figure.update_layout(title=None, template="plotly_white")
                figures.append((title, json.loads(figure.to_json())))
    except Damaged as error:
        notes.append(f"The plot of features is left out: {error}.")
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(source)
        .render(
            run=run,
            verdict=verdict.sentences(manifest) or [_without_winner(run)],
            best=best and {name: tables.cell(value) for name, value in best.params.items()},
            notes=list(filter(None, [*notes, manifest.ended, *manifest.notes])),
            tables=[
                *tables.comparisons(manifest),
                tables.leaderboard(manifest, run.trials, MOST_ROWS),
            ],
            stopped=tables.stopped(run.trials)[:20],
            audit=audit.sentence(manifest),
            figures=figures,
            shown=shown,
            pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
            compute=_compute(run),
            command=shown and _command(run, shown.id),
            spec=manifest.spec.model_dump_json(indent=2, exclude_defaults=True),
            plotly=get_plotlyjs(),
        )
    )


def _without_winner(run: StoredRun) -> str:
    if len(run.manifest.objectives) > 1 and run.front:
        front = ", ".join(trial.id for trial in run.front)
        return f"With several objectives the choice is yours. On the Pareto front: {front}."
    if run.best:
        return f"The search is {run.state}. Trial {run.best.id} leads so far, unconfirmed."
    return f"The search is {run.state}, and no trial is usable."


def _compute(run: StoredRun) -> tables.Table:
    def row(name: str, count: int, seconds: float) -> list[str]:
        return [name, str(count), str(datetime.timedelta(seconds=round(seconds)))]

    rows = []
    names = {"stage": "Shared stages", "trial": "Trials", "confirmation": "Confirmation"}
    for kind, name in (names | {"baseline": "Baseline"}).items():
        if found := [record for record in run.records.values() if record.kind == kind]:
            rows.append(row(name, len(found), sum(record.seconds for record in found)))
    stopped = [trial for trial in run.trials if trial.finished and trial.position]
    stopped = [trial for trial in stopped if trial.epochs < trial.planned_epochs]
    unrun = sum(t.seconds * (t.planned_epochs / t.position - 1) for t in stopped)
    rows.append(row("Saved by stopping early (estimate)", len(stopped), unrun))
    uses = [stage for record in run.records.values() for stage in {*record.stages.values()}]
    uses = [stage for stage in uses if stage in run.records]
    again = [run.records[stage].seconds for stage in uses]
    once = [run.records[stage].seconds for stage in set(uses)]
    rows.append(row("Saved by sharing stages", len(again) - len(once), sum(again) - sum(once)))
    rows.append(row("On the clock", len(run.records), run.manifest.seconds))
    return tables.Table("Compute spent and saved", ["", "trainings", "time"], rows)


def _command(run: StoredRun, trial: str) -> str:
    return shlex.join(["selfreg", "train", "spec.json", "--from", run.url, "--trial", trial])
