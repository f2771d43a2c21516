"""The part of the report that shows where a classifier goes wrong."""

import numpy as np
from pydantic import ValidationError

from selfreg_ray.errors import Damaged
from selfreg_ray.results.run import StoredRun
from selfreg_ray.store.records import Analysis
from selfreg_ray.views.plots import LINE, Plot, Section, new_figure, short_labels

# A matrix of more classes cannot be read on a phone.
MOST_CONFUSED, MOST_BARS = 12, 40


def read_analysis(run: StoredRun) -> Analysis | None:
    name = f"analysis/{run.manifest.result}.json"
    if not run.folder.exists(name):
        return None
    try:
        return Analysis.model_validate_json(run.folder.read(name))
    except ValidationError:
        raise Damaged(f"{run.url}/{name} is damaged") from None


def confusion(analysis: Analysis) -> Section:
    counts = np.array(analysis.confusion)
    wrong = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    shown = np.sort(np.argsort(-wrong, kind="stable")[:MOST_CONFUSED])
    labels = short_labels([analysis.classes[number] for number in shown])
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    figure = new_figure("taken for", "true class", 150 + 24 * len(shown))
    figure.add_heatmap(
        z=shares[np.ix_(shown, shown)].tolist(),
        x=labels,
        y=labels,
        text=[[str(count or "") for count in row] for row in counts[np.ix_(shown, shown)]],
        texttemplate="%{text}",
        textfont_size=10,
        colorscale=[[0, "#ffffff"], [0.05, "#d5e3f3"], [1, LINE]],
        zmin=0,
        zmax=1,
        showscale=False,
        hovertemplate="%{y} taken for %{x}: %{text}<extra></extra>",
    )
    axis = {"type": "category", "showgrid": False, "dtick": 1}
    figure.update_xaxes(tickangle=-90, **axis).update_yaxes(autorange="reversed", **axis)
    note = "Each cell counts test images, and is darker the more of its row's it has."
    if len(shown) < len(counts):
        note += f" These are the {len(shown)} of {len(counts)} classes with the most mistakes."
    return Section("Confusion on the test set", [Plot(figure)], note)


def target_shares(analysis: Analysis) -> Section:
    counts = np.array(analysis.target_counts)
    order = np.argsort(-counts, kind="stable")
    note = "A class that is far more or less frequent than you expect points to mistakes."
    if len(order) > MOST_BARS:
        order = np.concatenate([order[: MOST_BARS // 2], order[-MOST_BARS // 2 :]])
        note += f" These are the {MOST_BARS // 2} most and least frequent classes."
    figure = new_figure("share of the target's images", height=70 + 18 * len(order))
    figure.add_bar(
        x=(counts[order] / counts.sum()).tolist(),
        y=short_labels([analysis.classes[number] for number in order]),
        orientation="h",
        marker_color=LINE,
    )
    figure.update_xaxes(tickformat="~%", nticks=5)
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1)
    return Section("Predicted classes on the target", [Plot(figure)], note)
