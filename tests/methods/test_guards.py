"""Trials that game their objective are rejected, and labels of the target cannot steer a search."""

import random

import pytest
import torch

from selfreg_ray import SearchError, open_run
from selfreg_ray.methods.cyclegan.method import CycleGAN
from selfreg_ray.methods.dino.method import CurriculumDINO
from selfreg_ray.methods.fixbi.method import FixBi
from tests.support import drive, tiny, write_generated


def zero(module):
    for parameter in module.parameters():
        parameter.data.zero_()


def one_class(method):
    for network in method.model.networks:
        zero(network.head)


def forgetful(method):
    method.start_accuracy = 2


@pytest.mark.parametrize(
    ("name", "cls", "spoil", "params", "reason"),
    [
        ("dino", CurriculumDINO, lambda m: zero(m.model), {}, "the same features"),
        ("fixbi", FixBi, one_class, {"min_class_share": 0.1}, "predicts 1.0 of 10 classes"),
        ("fixbi", FixBi, forgetful, {}, "source accuracy fell"),
        ("cyclegan", CycleGAN, lambda m: zero(m.model), {}, "KID is 1.00 of the inputs'"),
        ("cyclegan", CycleGAN, lambda m: zero(m.model), {"residual": False}, "does not translate"),
    ],
)
def test_a_degenerate_model_is_rejected_with_the_reason(
    name, cls, spoil, params, reason, monkeypatch
):
    evaluate = cls.evaluate
    monkeypatch.setattr(cls, "evaluate", lambda self, epoch: spoil(self) or evaluate(self, epoch))
    spec = tiny(name, **params)
    spec["params"].pop("max_kid_ratio", None)
    if name == "fixbi":
        spec["params"]["dann_steps"] = 100
    with pytest.raises(SearchError, match=reason):
        drive(spec)
    run = open_run("run")
    assert (run.trials[0].state, run.best) == ("rejected", None)


def test_a_collapsed_trial_never_ranks_above_a_sound_one(monkeypatch):
    evaluate = CurriculumDINO.evaluate

    def collapsing_late(self, epoch):
        if self.settings.clip == 3 and epoch == 2:
            zero(self.model)
        found = evaluate(self, epoch)
        found.metrics["knn_accuracy"] += self.settings.clip == 3
        return found

    monkeypatch.setattr(CurriculumDINO, "evaluate", collapsing_late)
    run = drive(tiny("dino", {"trials": 2, "prune": False}, clip={"choices": [3, 1]}))
    assert [(t.state, t.epochs) for t in run.trials] == [("rejected", 3), ("complete", 4)]
    assert run.best.id == "0001"


@pytest.mark.parametrize("method", ["selfreg", "fixbi", "dino"])
def test_labels_of_target_and_test_change_nothing(method):
    def shuffled(labels):
        return random.Random(0).sample(labels, len(labels))

    outcomes, tests = [], []
    for name, relabel in {"true": list, "shuffled": shuffled, "none": lambda _: None}.items():
        images = write_generated(name, "textured-digits", 60, relabel)
        data = {"test": None if name == "none" else images}
        data |= {"target": images} if method == "fixbi" else {}
        search = {"trials": 7, "confirm": 1, "confirm_seeds": 2}
        torch.manual_seed(len(name))
        run = drive(
            tiny(method, search, data=data, lr={"low": 1e-3, "high": 0.1, "log": True}),
            f"{name}-run",
        )
        outcomes.append(([(t.params, t.state, t.epochs, t.score) for t in run.trials], run.best.id))
        tests.append(run.best.test)
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert tests[0]
    assert tests[2] is None
