"""The report's figures. Those about the search are Optuna's own."""

import html
from collections.abc import Iterator
from typing import Any

import numpy as np
import optuna
from optuna import visualization
from plotly import colors, subplots
from plotly import graph_objects as go

from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.results.study import study_of
from selfreg_ray.store.records import Record
from selfreg_ray.views.projector import read_embeddings

MOST_CURVES = 40
_SYMBOLS = ("circle", "x")


def figures(run: StoredRun) -> Iterator[tuple[str, go.Figure]]:
    """Each figure that this run has the data for, with its title."""
    if not ranked(run.trials):
        return
    yield from _search_figures(run)
    yield "Learning curves", _curves(run)
    if run.manifest.audit:
        yield "The objective against the test set", _audit(run)
    if features := _features(run):
        yield "Features by domain and class (t-SNE)", features


def _literal(value: Any) -> Any:
    """Plotly reads some HTML in its labels, so users' text is escaped before it gets there."""
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return html.escape(value, quote=False) if isinstance(value, str) else value


def _study(run: StoredRun, epochs: int | None = None) -> optuna.Study:
    """Optuna plots complete trials only, so here a stopped one counts, with its best score.

    With `epochs`, each trial has its best score after so many, and shorter ones are left out.
    """
    manifest = run.manifest.model_copy(update={"space": _literal(run.manifest.space)})
    trials = []
    for trial in run.trials:
        bests = [epoch.number for epoch in trial.history[:epochs] if epoch.is_best]
        counts = trial.usable and bests and trial.epochs >= (epochs or 0)
        changes = {"state": "complete", "best_epoch": bests[-1]} if counts else {"state": "pruned"}
        trials.append(trial.model_copy(update={"params": _literal(trial.params), **changes}))
    return study_of(manifest, trials)


def _common_epochs(usable: list[Record]) -> int | None:
    """The most epochs that two thirds of the trials have had, or None if all are complete."""
    if all(trial.state == "complete" for trial in usable):
        return None
    return sorted(trial.epochs for trial in usable)[len(usable) // 3]


def _search_figures(run: StoredRun) -> Iterator[tuple[str, go.Figure]]:
    study, usable = _study(run), ranked(run.trials)
    names = [_literal(objective.name) for objective in run.manifest.objectives]
    first: dict[str, Any] = {"target_name": names[0]}
    if len(names) > 1:
        first["target"] = lambda trial: trial.values[0]
        yield (
            "Pareto front",
            visualization.plot_pareto_front(
                study, target_names=names[:3], targets=lambda trial: trial.values[:3]
            ),
        )
    yield "Progress", visualization.plot_optimization_history(study, **first)
    # Settings are compared at one length of training, or they would stand in for that length.
    epochs = _common_epochs(usable)
    study, after = _study(run, epochs), f", at epoch {epochs}" * bool(epochs)
    usable = [run.records[t.user_attrs["id"]] for t in study.trials if t.state.name == "COMPLETE"]
    varied = [n for n in run.manifest.space if len({str(t.params.get(n)) for t in usable}) > 1]
    always = [name for name in varied if all(name in trial.params for trial in usable)]
    if len(always) > 1 and len({trial.score for trial in usable}) > 2:
        # Importance is measured towards small values of a target.
        sign = -1 if run.manifest.objectives[0].mode == "max" else 1
        towards_best: dict[str, Any] = first | {"target": lambda trial: sign * trial.values[0]}
        yield (
            f"Parameter importance{after}",
            visualization.plot_param_importances(study, params=always, **towards_best),
        )
    if varied:
        yield f"Slices{after}", visualization.plot_slice(study, params=varied, **first)
    if always:
        yield (
            f"Parallel coordinates{after}",
            visualization.plot_parallel_coordinate(study, always, **first),
        )


def _curves(run: StoredRun) -> go.Figure:
    name, figure = run.manifest.objectives[0].name, go.Figure()
    for trial in ranked(run.trials)[:MOST_CURVES]:
        figure.add_scatter(
            y=[epoch.metrics.get(name) for epoch in trial.history],
            name=trial.id,
            mode="lines+markers",
            line_width=4 if trial.id == run.manifest.winner else 1,
            marker_size=4,
        )
    return figure.update_layout(xaxis_title="epoch", yaxis_title=_literal(name))


def _audit(run: StoredRun) -> go.Figure:
    manifest = run.manifest
    assert manifest.test_metric
    scored = [trial for trial in run.trials if trial.test]
    figure = go.Figure()
    figure.add_scatter(
        x=[trial.score for trial in scored],
        y=[(trial.test or {}).get(manifest.test_metric.name) for trial in scored],
        text=[trial.id + " (winner)" * (trial.id == manifest.winner) for trial in scored],
        mode="markers+text",
        textposition="top center",
    )
    return figure.update_layout(
        xaxis_title=_literal(manifest.objectives[0].name),
        yaxis_title=_literal(f"test {manifest.test_metric.name}"),
    )


def _features(run: StoredRun) -> go.Figure | None:
    """The winner's beside the baseline's: a colour for each class, a symbol for each domain."""
    from sklearn.manifold import TSNE

    models = {f"winner, trial {run.manifest.winner}": run.manifest.winner}
    models |= {r.group or "": r.id for r in reversed(run.records.values()) if r.kind == "baseline"}
    found = {title: read_embeddings(run.folder, name) for title, name in models.items() if name}
    panels = {k: v for k, v in found.items() if v and len(v[1]) > 3 and v[0].std(0).any()}
    if not panels:
        return None
    figure = subplots.make_subplots(cols=len(panels), subplot_titles=_literal(list(panels)))
    palette = colors.qualitative.Dark24
    for column, (features, rows) in enumerate(panels.values(), 1):
        embedding = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init="random", random_state=0)
        points = embedding.fit_transform(np.nan_to_num(features))
        domains, classes = np.array(rows).T
        numbers = np.unique(classes, return_inverse=True)[1]
        for domain, symbol in zip(dict.fromkeys(domains.tolist()), _SYMBOLS, strict=False):
            own = domains == domain
            shades = [palette[number % len(palette)] for number in numbers[own]]
            figure.add_scatter(
                x=points[own, 0].tolist(),
                y=points[own, 1].tolist(),
                text=_literal(classes[own].tolist()),
                name=domain,
                legendgroup=domain,
                showlegend=column == 1,
                mode="markers",
                marker={"color": shades, "symbol": symbol, "size": 6},
                row=1,
                col=column,
            )
    return figure.update_xaxes(visible=False).update_yaxes(visible=False)
