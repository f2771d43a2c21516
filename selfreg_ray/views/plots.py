"""The report's figures. Each is small enough for a phone, and has its key beside it as text."""

import html
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from plotly import colors
from plotly import graph_objects as go

from selfreg_ray.results import tables, verdict
from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.store.records import Record
from selfreg_ray.views.projector import read_embeddings

MOST_CURVES = 40
# Fewer different scores than this would give importances that are only noise.
LEAST_FOR_IMPORTANCE = 8
WINNER, OTHER, LINE = "#c2410c", "#8793a3", "#2f6fb3"
BASELINES = ("#15803d", "#7e22ce", "#0e7490")
PALETTE = colors.qualitative.Dark24
_LONGEST_LABEL = 18


@dataclass(frozen=True)
class Plot:
    figure: go.Figure
    caption: str = ""


@dataclass(frozen=True)
class Section:
    title: str
    plots: list[Plot]
    note: str = ""
    # What each colour or line means: a colour, a sign to show in it, and the text.
    key: list[tuple[str, str, str]] = field(default_factory=list)


def sections(run: StoredRun) -> Iterator[Section]:
    """Each group of figures that this run has the data for."""
    if not ranked(run.trials):
        return
    if len(run.manifest.objectives) > 1:
        yield _front(run)
    yield _curves(run)
    yield _progress(run)
    yield from _settings(run)
    if run.manifest.audit:
        yield _audit(run)
    yield from _features(run)


def literal(text: str) -> str:
    """Plotly reads some HTML in its labels, so users' text is escaped before it gets there."""
    return html.escape(text, quote=False)


def short_labels(texts: list[str]) -> list[str]:
    """Cut in the middle to fit an axis, and numbered where that makes two alike."""
    half = _LONGEST_LABEL // 2
    cut = [t if len(t) <= _LONGEST_LABEL else f"{t[:half]}…{t[-half + 1 :]}" for t in texts]
    return [literal(t if cut.count(t) == 1 else f"{t} {n + 1}") for n, t in enumerate(cut)]


def new_figure(x: str = "", y: str = "", height: int = 280) -> go.Figure:
    axis = {"automargin": True, "gridcolor": "#e6e9ee", "zeroline": False, "fixedrange": True}
    layout = {
        "template": "none",
        "height": height,
        "margin": {"t": 10, "r": 14, "b": 30, "l": 30},
        "showlegend": False,
        "font": {"size": 12, "family": "system-ui, sans-serif", "color": "#1c2430"},
        "xaxis": axis | {"title": {"text": literal(x), "standoff": 8}},
        "yaxis": axis | {"title": {"text": literal(y), "standoff": 8}},
    }
    return go.Figure(layout=layout)


def _dots(
    figure: go.Figure, run: StoredRun, trials: list[Record], x: list[Any], y: list[Any]
) -> go.Figure:
    """A dot for each trial. It is hollow if the trial was stopped, and the winner's is on top."""
    for on_top in (False, True):
        own = [n for n, t in enumerate(trials) if (t.id == run.manifest.winner) == on_top]
        symbols = ["circle" if trials[n].state == "complete" else "circle-open" for n in own]
        figure.add_scatter(
            x=[x[n] for n in own],
            y=[y[n] for n in own],
            text=[f"trial {trials[n].id}" for n in own],
            mode="markers",
            marker={
                "color": WINNER if on_top else LINE,
                "size": 11 if on_top else 7,
                "symbol": "diamond" if on_top else symbols,
            },
            hovertemplate="%{text}: %{x}, %{y}<extra></extra>",
        )
    return figure


def _key_to_dots(run: StoredRun, trials: list[Record]) -> list[tuple[str, str, str]]:
    states = {trial.state == "complete" for trial in trials}
    key = [(WINNER, "◆", "the winner")] * any(t.id == run.manifest.winner for t in trials)
    key += [(LINE, "●", "trained to its end")] * (True in states)
    return key + [(LINE, "○", "stopped early")] * (False in states)


def _front(run: StoredRun) -> Section:
    first, second = (objective.name for objective in run.manifest.objectives[:2])
    figure, front = new_figure(first, second), {trial.id for trial in run.front}
    trials = ranked(run.trials)
    figure.add_scatter(
        x=[trial.metrics[first] for trial in trials],
        y=[trial.metrics[second] for trial in trials],
        text=[trial.id for trial in trials],
        mode="markers",
        marker={"color": [WINNER if t.id in front else OTHER for t in trials], "size": 8},
    )
    key = [(WINNER, "●", "no trial is better in every objective"), (OTHER, "●", "other trials")]
    return Section("Pareto front", [Plot(figure)], key=key)


def _curves(run: StoredRun) -> Section:
    manifest = run.manifest
    name = manifest.objectives[0].name
    figure, key = new_figure("epoch", name, 320), [(OTHER, "─", "other trials")]
    marked = {manifest.defaults: ("the defaults", LINE, "solid")}
    repeats = verdict.repeats(manifest, run.records.values())
    baselines = {group: runs[0].id for group, runs in repeats.items() if runs[0].kind == "baseline"}
    colours = itertools.cycle(BASELINES)
    for (group, own), colour in zip(
        (manifest.baselines | baselines).items(), colours, strict=False
    ):
        marked[own] = (f"the baseline {group}", colour, "dash")
    marked.pop(manifest.winner, None)
    marked[manifest.winner] = (f"the winner, {verdict.winner_label(manifest)}", WINNER, "solid")

    def draw(record: Record, colour: str, dash: str, width: float) -> None:
        figure.add_scatter(
            x=list(range(1, record.epochs + 1)),
            y=[epoch.metrics.get(name) for epoch in record.history],
            name=record.id,
            mode="lines+markers",
            line={"color": colour, "dash": dash, "width": width},
            marker_size=9 if record.epochs == 1 and width > 1 else 3 * min(width, 1.5),
        )

    for trial in ranked(run.trials)[:MOST_CURVES]:
        if trial.id not in marked:
            draw(trial, OTHER, "solid", 1)
    for record_id, (text, colour, dash) in marked.items():
        if (record := run.records.get(record_id or "")) and record.history:
            draw(record, colour, dash, 3)
            key.insert(0, (colour, "━" if dash == "solid" else "╍", text))
    longest = max(trial.epochs for trial in run.trials)
    figure.update_xaxes(dtick=1 if longest <= 6 else None)
    return Section("Learning curves", [Plot(figure)], key=key)


def _progress(run: StoredRun) -> Section:
    objective = run.manifest.objectives[0]
    trials = [trial for trial in run.trials if trial.usable]
    numbers, scores = [int(trial.id) for trial in trials], [trial.score for trial in trials]
    best = np.maximum.accumulate([trial.gain for trial in trials])
    figure = new_figure("trial", objective.name)
    figure.add_scatter(
        x=numbers,
        y=(best if objective.mode == "max" else -best).tolist(),
        mode="lines",
        line={"color": OTHER, "shape": "hv"},
        hoverinfo="skip",
    )
    figure.update_xaxes(dtick=1 if numbers[-1] <= 6 else None)
    key = [*_key_to_dots(run, trials), (OTHER, "─", "the best so far")]
    return Section("Progress", [Plot(_dots(figure, run, trials, numbers, scores))], key=key)


def _settings(run: StoredRun) -> Iterator[Section]:
    """Settings are compared at one length of training, or they would stand in for that length."""
    manifest, usable = run.manifest, ranked(run.trials)
    shares = sorted(trial.epochs / trial.planned_epochs for trial in usable)
    # The longest share of their training that two thirds of the trials have had.
    share, objective = shares[len(shares) // 3], manifest.objectives[0]
    trials, scores = [], []
    for trial in usable:
        epochs = trial.history[: math.ceil(share * trial.planned_epochs - 1e-9)]
        bests = [epoch.metrics[objective.name] for epoch in epochs if epoch.is_best]
        if bests and trial.epochs >= share * trial.planned_epochs - 1e-9:
            trials.append(trial)
            scores.append(bests[-1] or 0.0)
    note = f"Each trial has its best score after {share:.0%} of its epochs." * (share < 1)
    varied = [
        n for n in manifest.space if len({str(t.params[n]) for t in trials if n in t.params}) > 1
    ]
    always = [name for name in varied if all(name in trial.params for trial in trials)]
    if len(always) > 1 and len(set(scores)) >= LEAST_FOR_IMPORTANCE:
        yield Section(
            "Parameter importance", [Plot(_importance(run, trials, scores, always))], note
        )
    if varied:
        plots = [Plot(_slice(run, trials, scores, name), name) for name in varied]
        title = f"{objective.name} by each parameter"
        yield Section(title, plots, note, _key_to_dots(run, trials))


def _importance(
    run: StoredRun, trials: list[Record], scores: list[float], names: list[str]
) -> go.Figure:
    import optuna

    from selfreg_ray.results.study import study_of

    study = study_of(run.manifest, [t.model_copy(update={"state": "complete"}) for t in trials])
    # Optuna measures importance towards small values of a target.
    sign = -1 if run.manifest.objectives[0].mode == "max" else 1
    found = optuna.importance.get_param_importances(
        study, params=names, target=lambda trial: sign * scores[trial.number]
    )
    figure = new_figure("share of the importance", height=70 + 26 * len(found))
    figure.add_bar(
        x=[*found.values()], y=[*map(literal, found)], orientation="h", marker_color=LINE
    )
    return figure.update_yaxes(autorange="reversed", showgrid=False)


def _slice(run: StoredRun, trials: list[Record], scores: list[float], name: str) -> go.Figure:
    given = run.manifest.space[name]
    own = [(t, score) for t, score in zip(trials, scores, strict=True) if name in t.params]
    having, found = [trial for trial, _ in own], [score for _, score in own]
    values = [trial.params[name] for trial in having]
    if "choices" not in given:
        figure = new_figure(height=200)
        if given["log"]:  # Plotly's own ticks crowd on a narrow log axis.
            ticks = [float(f"{v:.2g}") for v in np.geomspace(given["low"], given["high"], 4)]
            low, high = np.log10([given["low"], given["high"]])
            figure.update_xaxes(
                type="log", range=[low - (high - low) / 12, high + (high - low) / 12]
            )
            figure.update_xaxes(tickvals=ticks, ticktext=[f"{v:g}" for v in ticks])
        return _dots(figure, run, having, values, found)
    # Choices go down the side, where their names have room.
    choices = [choice for choice in given["choices"] if choice in values]
    figure = new_figure(height=max(200, 50 + 20 * len(choices)))
    figure.update_xaxes(nticks=4)
    labels, rows = short_labels([*map(tables.cell, choices)]), [*range(len(choices))]
    figure.update_yaxes(tickvals=rows, ticktext=labels, range=[len(choices) - 0.5, -0.5])
    return _dots(figure, run, having, found, [*map(choices.index, values)])


def _audit(run: StoredRun) -> Section:
    manifest = run.manifest
    assert manifest.test_metric
    name, trials = manifest.test_metric.name, [trial for trial in run.trials if trial.test]
    figure = new_figure(manifest.objectives[0].name, f"test {name}")
    tested = [(trial.test or {}).get(name) for trial in trials]
    plot = Plot(_dots(figure, run, trials, [trial.score for trial in trials], tested))
    return Section("The objective against the test set", [plot], key=_key_to_dots(run, trials))


def _features(run: StoredRun) -> Iterator[Section]:
    """The winner's beside a baseline's: a colour for each class, a symbol for each domain."""
    from sklearn.manifold import TSNE

    manifest = run.manifest
    models = {manifest.result or "": f"The winner, {verdict.winner_label(manifest)}"}
    for record in run.records.values():
        if record.kind == "baseline" and record.round == manifest.round:
            models.setdefault(record.id, f"The baseline {record.group}")
    found = [(title, read_embeddings(run.folder, name)) for name, title in models.items() if name]
    panels = {k: v for k, v in found if v and len(v[1]) > 3 and v[0].std(0).any()}
    if not panels:
        return
    every_row = np.concatenate([rows for _, rows in panels.values()])
    signs = dict(zip(dict.fromkeys(every_row[:, 0].tolist()), ("●", "✕"), strict=False))
    # With more classes than colours, colours tell the domains apart.
    column = int(len(set(every_row[:, 1])) <= len(PALETTE))
    shades = dict(zip(sorted(set(every_row[:, column].tolist())), PALETTE, strict=False))
    plots = []
    for title, (features, rows) in panels.items():
        tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0)
        points, figure = tsne.fit_transform(np.nan_to_num(features)), new_figure(height=320)
        figure.add_scatter(
            x=points[:, 0].tolist(),
            y=points[:, 1].tolist(),
            text=[literal(", ".join(row)) for row in rows],
            hoverinfo="text",
            mode="markers",
            marker={
                "color": [shades[row[column]] for row in rows],
                "symbol": ["circle" if signs[row[0]] == "●" else "x" for row in rows],
                "size": 6,
            },
        )
        plots.append(Plot(figure.update_xaxes(visible=False).update_yaxes(visible=False), title))
    key = [("#1c2430" if column else shades[name], sign, name) for name, sign in signs.items()]
    key += [(shade, "■", name) for name, shade in shades.items() if column]
    note = "Images with similar features lie close together. The domains should mix."
    yield Section("Features by domain and class (t-SNE)", plots, note, key)
