"""One HTML page that says what a search found. It holds its scripts and pictures."""

import base64
import contextlib
import datetime
import json
import os
import re
import warnings
from collections.abc import Iterator
from importlib import resources

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from selfreg_ray.errors import Damaged, InputError
from selfreg_ray.results import audit, tables, verdict
from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.spec.load import load_spec, locate
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Record
from selfreg_ray.views import events, mistakes, plots

FIRST_ROWS, MOST_ROWS = 8, 300
# What the rows of the built-in methods' pictures are.
_CAPTIONS = {
    "held_out": "Source images that were held out for scoring.",
    "restyled": "The first row has held-out images. Below are their styles, or restyled copies.",
    "input_output_difference": "From the top: inputs, translations, and in white what changed.",
    "global_crops": "Each row has the two large crops of one image.",
    "stage_N_crops": "Each row has one image, and then its small crops at this stage.",
    "first_chosen": "The first images that were chosen for labelling.",
}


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
    notes, pictures, analysis = run.warnings(), {}, None
    sections: list[plots.Section] = []

    @contextlib.contextmanager
    def leaving_out(what: str) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            notes.append(f"{what} left out: {error}.")

    with leaving_out("The samples are"):
        pictures = events.read_pictures(run.folder, shown) if shown else {}
    with leaving_out("The mistakes are"):
        analysis = mistakes.read_analysis(run)
    with leaving_out("The plot of features is"), warnings.catch_warnings(action="ignore"):
        for section in plots.sections(run):
            sections.append(section)
    tested = analysis and analysis.confusion
    board = tables.leaderboard(manifest, run.trials, MOST_ROWS)
    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters["as_dict"] = lambda figure: json.loads(figure.to_json())
    environment.filters["breakable"] = lambda text: Markup("_<wbr>").join(text.split("_"))
    return environment.from_string(source).render(
        run=run,
        headline=_headline(run),
        figures=_figures(run),
        verdict=verdict.sentences(manifest) or [_without_winner(run)],
        best=best and {name: tables.cell(value) for name, value in best.params.items()},
        notes=list(filter(None, [*notes, manifest.ended, *manifest.notes])),
        comparisons=tables.comparisons(manifest),
        leaders=tables.leaderboard(manifest, run.trials, FIRST_ROWS),
        board=board if len(board.rows) > FIRST_ROWS + 1 else None,
        stopped=tables.stopped(run.trials)[:20],
        audit=audit.sentence(manifest),
        analysis=analysis,
        by_class=analysis and tested and tables.by_class(analysis.classes, tested),
        confusion=analysis and tested and mistakes.confusion(analysis),
        shares=analysis and analysis.target_counts and mistakes.target_shares(analysis),
        sections=sections,
        shown=shown,
        pictures=[
            (name, _caption(name), base64.b64encode(png).decode()) for name, png in pictures.items()
        ],
        compute=_compute(run),
        spec=shown and _spec_of(run, shown).model_dump_json(indent=2, exclude_defaults=True),
        searched=manifest.spec.model_dump_json(indent=2, exclude_defaults=True),
        plotly=get_plotlyjs(),
    )


def _headline(run: StoredRun) -> str | None:
    manifest = run.manifest
    if not manifest.winner or not run.best:
        return None
    if manifest.winning_baseline:
        return f"The baseline {manifest.winning_baseline} won"
    return f"{run.best.method.rpartition(':')[2]} won, with trial {manifest.winner}"


def _figures(run: StoredRun) -> list[tuple[str, str]]:
    """The few numbers that the page opens on, each with what it is."""
    manifest, best = run.manifest, run.best
    if not manifest.winner or not best:
        return []
    objective, test = manifest.objectives[0].name, manifest.test_metric
    found = []
    if test and (value := (best.test or {}).get(test.name)) is not None:
        shown = f"{value:.1%}" if test.name.endswith("accuracy") else tables.score(value)
        found.append((shown, f"test {test.name}"))
    found.append((tables.score(best.score), objective))
    for gain in manifest.gains:
        on_test = manifest.test if gain.test is not None else None
        if test and gain.test is not None:
            in_points = test.name.endswith("accuracy")
            shown = f"{100 * gain.test:+.1f} points" if in_points else f"{gain.test:+.4f}"
            what = f"test {test.name}"
        else:
            shown, what = f"{gain.objective:+.4f}", objective
        comparison = on_test or manifest.confirmation
        if not comparison or comparison.margin is None:
            sure = "from one seed, so it may be luck"
        elif abs(gain.objective if gain.test is None else gain.test) > comparison.margin:
            sure = "more than the seeds' noise"
        else:
            sure = "within the seeds' noise"
        found.append((shown, f"{what} against {gain.baseline}: {sure}"))
    return found


def _caption(tag: str) -> str:
    return _CAPTIONS.get(re.sub(r"\d+", "N", tag), "")


def _spec_of(run: StoredRun, record: Record) -> Spec:
    """A spec that holds the record's exact values, so that it needs nothing of the run."""
    spec = run.manifest.spec
    if run.manifest.recipe:
        return load_spec(spec, run.manifest.recipe)
    searched = run.manifest.space.keys() - record.params.keys()
    given = spec.params.keys() & record.settings.keys() - searched
    params = {name: record.settings[name] for name in sorted(given)}
    changes = {"method": record.method, "params": params, "constraints": [], "search.first": []}
    return load_spec(spec, changes)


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
    names = {"stage": "Shared stages", "trial": "Trials", "baseline_trial": "Baselines' trials"}
    names |= {"confirmation": "Confirmation", "baseline": "Baselines", "final": "Final training"}
    for kind, name in names.items():
        if found := [record for record in run.records.values() if record.kind == kind]:
            rows.append(row(name, len(found), sum(record.seconds for record in found)))
    stopped = [trial for trial in run.trials if trial.finished and trial.position]
    stopped = [trial for trial in stopped if trial.epochs < trial.planned_epochs]
    whole = {t.method: t.seconds - t.setup_seconds for t in run.trials if t.state == "complete"}
    unrun = sum(max(whole.get(t.method, 0) - t.seconds, 0) for t in stopped)
    rows.append(row("Saved by stopping early (estimate)", len(stopped), unrun))
    uses = [stage for record in run.records.values() for stage in {*record.stages.values()}]
    uses = [stage for stage in uses if stage in run.records]
    again = [run.records[stage].seconds for stage in uses]
    once = [run.records[stage].seconds for stage in set(uses)]
    rows.append(row("Saved by sharing stages", len(again) - len(once), sum(again) - sum(once)))
    rows.append(row("On the clock", len(run.records), run.manifest.seconds))
    return tables.Table("Compute spent and saved", ["", "trainings", "time"], rows)
