"""`selfreg auto`, `compare`, and what is shown of a classifier's mistakes."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import confusion_matrix

import selfreg_ray
from selfreg_ray.planning import sizing
from selfreg_ray.planning.sizing import Machine, Sets
from selfreg_ray.spec.load import load_spec
from tests.support import class_folders, drive, same, saved, tiny, weights, write_generated

LAPTOP, CARD = Machine(2, 0, 0.002, 0.18), Machine(16, 1, 0.002, 0)
OFFICE = Sets([dict.fromkeys(map(str, range(31)), 90)], target=800)
# A network that needs no download, and counts as pretrained.
SMALL = {
    "params.backbone": "small_cnn",
    "params.backbone_args": {"width": 8, "stride": 1},
    "params.epochs": 2,
    "params.epoch_steps": 4,
    "params.reject_chance": False,
    "data.image_size": 16,
    "search.trials": 7,
    "search.parallel": 1,
}


def test_more_time_or_a_card_buys_a_larger_backbone_and_then_fine_tuning():
    def choice(machine, minutes):
        found = sizing.best_sizing(OFFICE, machine, 60 * minutes)
        tunes = found.allows_fine_tuning(OFFICE, machine, 60 * minutes)
        return found.backbone.title, found.size, found.per_class, tunes

    assert choice(LAPTOP, 1)[1] < 224
    assert choice(LAPTOP, 5) == ("small", 224, 25, False)
    assert choice(LAPTOP, 10) == ("small", 224, None, False)
    assert choice(LAPTOP, 60) == ("base", 224, None, False)
    assert choice(CARD, 10) == ("large", 224, None, False)
    assert choice(CARD, 720) == ("large", 224, None, True)


@given(st.integers(2, 300), st.integers(1, 5000), st.integers(0, 10**6), st.floats(30, 10**5))
def test_the_features_fit_into_the_time_unless_nothing_does(classes, each, target, seconds):
    sets = Sets([dict.fromkeys(map(str, range(classes)), each)], target)
    found, longer = (sizing.best_sizing(sets, LAPTOP, t) for t in (seconds, 2 * seconds))
    assert found.seconds(sets, LAPTOP) < 0.75 * seconds or found.size == 70
    assert longer.backbone.work(longer.size) >= found.backbone.work(found.size)


def test_a_dry_run_prints_an_ordinary_spec_with_its_reasons(command):
    class_folders("null"), class_folders("b: #2", seed=1), class_folders("target", seed=2)
    text = command("auto null 'b: #2' --target target --time 3m --set search.seed=4 --dry-run")
    assert not Path("runs").exists()
    assert text.startswith("# DINOv2-")
    Path("spec.yaml").write_text(text)
    spec = load_spec("spec.yaml")
    assert spec.methods == ["probe", "source_only", "dann", "fixbi"]
    assert [Path(source.path).name for source in spec.data.source] == ["null", "b: #2"]
    assert (spec.search.time, spec.search.seed) == (180, 4)
    assert selfreg_ray.auto("null", dry_run=True).spec.methods == ["probe"]
    assert selfreg_ray.auto(["null", "target"], dry_run=True).spec.methods[1:] == ["source_only"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("auto source/a", "put each class in a folder"),
        ("auto source --target nowhere", "target: no such file or folder"),
        ("auto source --time soon", "write a time as 90s"),
        ("auto source --labelled source/a", "put each class in a folder"),
        ("auto source --name source --storage .", "give another --name"),
        ("compare source", "is not a run"),
    ],
)
def test_a_mistake_gets_advice_and_leaves_no_run(command, line, advice):
    class_folders("source")
    assert advice in command(line, status=2)
    assert not Path("runs").exists()


def test_the_targets_folder_names_change_no_trial_and_not_the_winner(without_ray):
    source = write_generated("source", "digits", 150)
    start = drive(tiny("source_only", backbone_args=SMALL["params.backbone_args"])).export("start")
    relabel = {
        "true": lambda labels: labels,
        "shuffled": lambda labels: random.Random(0).sample(labels, len(labels)),
        "absent": lambda labels: None,
    }
    first, *others = (
        selfreg_ray.auto(
            source,
            target=write_generated(name, "textured-digits", 80, change),
            overrides=SMALL | {"params.weights": start},
            quiet=True,
        )
        for name, change in relabel.items()
    )

    def story(run):
        return [(t.params, t.state, [epoch.metrics for epoch in t.history]) for t in run.trials]

    assert first.manifest.objectives[0].name == "neighbour_agreement"
    assert {trial.method for trial in first.trials} == {"probe", "source_only", "dann", "fixbi"}
    assert load_spec(f"{first.url}/spec.yaml") == first.manifest.spec
    for run in others:
        assert (story(run), run.best.id) == (story(first), first.best.id)
        assert same(weights(run, run.best.id), weights(first, first.best.id))


def test_evaluate_gives_each_class_and_scikit_learns_confusion_matrix(command):
    folder = write_generated("images", "digits", 60)
    drive(tiny("probe", data={"test": folder})).export("model")
    scores = json.loads(command("evaluate model images --json"))
    rows = json.loads(command("predict model images --json"))
    true, taken = [Path(row["path"]).parent.name for row in rows], [row["label"] for row in rows]
    expected = confusion_matrix(true, taken, labels=scores["classes"])
    assert scores["confusion"] == expected.tolist()
    assert list(scores["per_class"].values()) == (expected.diagonal() / expected.sum(1)).tolist()
    assert "most often taken for" in command("evaluate model images")


def test_compare_puts_winners_side_by_side_with_intervals(command):
    confirmed = {"trials": 2, "confirm": 2, "confirm_seeds": 3, "prune": False}
    first = drive(tiny("source_only", confirmed, lr={"choices": [0.05, 0.1]}), "a/run")
    drive(saved(tiny("dann")), "b/run")
    found = json.loads(command("compare a/run b/run --json"))
    assert [entry["run"] for entry in found["runs"]] == ["a/run", "b/run"]
    assert found["objective"] == "source_accuracy"
    repeats = [
        r.metrics["source_accuracy"] for r in first.records.values() if r.group == first.best.id
    ]
    one, other = found["runs"]
    interval = stats.ttest_1samp(repeats, 0).confidence_interval()
    np.testing.assert_allclose(one["objective"]["interval"], interval)
    assert other["objective"]["interval"] is None
    low, high = one["test"]["interval"]
    assert low < first.best.test["accuracy"] < high
    assert "b/run was not searched for source_accuracy" in command("compare a/run b/run")
