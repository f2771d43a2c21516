import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import normalize
from sklearn.svm import SVC

from selfreg_ray.methods.active import selection
from selfreg_ray.methods.active.heads import HEADS, head_tensors
from tests.support import GOLDEN, built, close, drive, tiny


def test_selection_matches_the_worked_example():
    given, expected = GOLDEN["privileged_selection"].values()
    unit, labels = normalize(sparse.csr_array(given["privileged"])), np.array(given["labels"])
    pool = np.ones(len(labels), bool)
    close(selection.scores(unit, labels, pool, 3), expected["scores_round_1"])
    assert selection.select_round(unit, labels, pool, 1) == expected["selected_round_1"]
    assert selection.select_round(unit, labels, pool, 1) == expected["selected_round_2"]


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(3, 50))
def test_selection_is_all_pairs_without_repeats_at_any_scale(seed, k, budget):
    rng = np.random.default_rng(seed)
    vectors, labels = rng.poisson(0.5, (30, 5)).astype(float), np.arange(30) % 3
    found = selection.scores(normalize(sparse.csr_array(vectors)), labels, np.ones(30, bool), 3)
    close(
        found,
        np.stack([cosine_similarity(vectors, vectors[labels == c]).mean(1) for c in range(3)], 1),
    )
    start = selection.initial_items(labels, 1, rng)
    order = selection.caption_order(vectors, labels, start, k, budget)
    assert len(order) == len(set(order)) == min(budget, 30)
    scaled = vectors * 2.0 ** rng.integers(-3, 4, (30, 1))
    assert selection.caption_order(scaled, labels, start, k, budget).tolist() == order.tolist()
    drawn = selection.random_like(order, 3, labels, rng)
    assert len(set(drawn)) == len(order)
    assert (drawn[:3] == start).all()
    assert (labels[drawn] == labels[order]).all()
    half, none = (selection.random_like(order, 3, labels, rng, share) for share in (0.5, 0))
    assert (len(set(half)), none.tolist()) == (len(order), order.tolist())
    assert (labels[half] == labels[order]).all()


def test_no_validation_image_is_selected():
    method = built(tiny("active", folds=5, round_size=500)).method
    for order, (training, held) in zip(method.orders, method.folds, strict=True):
        assert sorted(order) == sorted(training)
        assert not set(order) & set(held)


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("kind", HEADS)
def test_heads_predict_as_scikit_learn_does(kind, classes):
    features, labels = load_digits(n_class=classes, return_X_y=True)
    features = (features + np.random.default_rng(0).normal(0, 5, features.shape)).astype("f4")
    fitted = {
        "svm": SVC(gamma=2e-4),
        "forest": RandomForestClassifier(15, random_state=0),
        "naive_bayes": GaussianNB(),
    }[kind].fit(features[:150], labels[:150])
    logits = HEADS[kind](head_tensors(kind, fitted))(torch.from_numpy(features))
    assert (logits.argmax(1).numpy() == fitted.predict(features)).all()


@pytest.mark.parametrize("classifier", HEADS)
def test_export_lists_the_chosen_images_in_order_and_holds_no_pickle(classifier):
    spec = tiny("active", classifier=classifier)
    if classifier != "svm":
        del spec["params"]["gamma"]
    run = drive(spec)
    run.export("model", formats=["onnx"])
    rows = list(csv.DictReader(Path("model/selected.csv").read_text().splitlines()))
    assert [int(row["order"]) for row in rows] == list(range(10 + 4 * 15))
    assert len({row["path"] for row in rows}) == len(rows)
    assert [epoch.metrics["images"] for epoch in run.best.history] == [25, 40, 55, 60]
    files = {"README.md", "config.json", "model.onnx", "model.safetensors", "selected.csv"}
    assert {file.name for file in Path("model").iterdir()} == files


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_a_thousand_classes_take_room_for_their_pairs_and_no_more():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 1000
    features = (rng.normal(size=(1000, 16))[labels] + rng.normal(0, 0.3, (3000, 16))).astype("f4")
    fitted = SVC(gamma=0.05).fit(features, labels)
    tensors = head_tensors("svm", fitted)
    assert sum(tensor.nbytes for tensor in tensors.values()) < 20 * 2**20
    logits = HEADS["svm"](tensors)(torch.from_numpy(features[:20]))
    assert (logits.argmax(1).numpy() == fitted.predict(features[:20])).all()
