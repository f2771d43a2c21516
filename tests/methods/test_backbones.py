"""Fixed parts, starting weights, a user's own backbone, and the defaults that follow them."""

import multiprocessing
import os
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

import selfreg_ray
from selfreg_ray import InputError, SearchError
from selfreg_ray.data.shared import shared_array
from selfreg_ray.methods import ClassifierSettings, cutting, neighbours, own_code
from selfreg_ray.methods.backbones import Backbone, BackboneSettings
from selfreg_ray.methods.fixbi import losses
from selfreg_ray.methods.fixed import Split, Trunk
from selfreg_ray.methods.logistic import fit_logistic
from selfreg_ray.spec.load import load_spec, shipped_specs
from tests.data.test_readers import opened
from tests.support import (
    CPU,
    PROJECT,
    VIT,
    Killed,
    built,
    close,
    drive,
    same,
    saved,
    state,
    tiny,
    weights,
)

DEEP_VIT = VIT | {"backbone_args": VIT["backbone_args"] | {"depth": 3}}
OWN = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, 6, 3), nn.ReLU())
"""


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("resnet10t", {}),
        ("convnext_atto", {}),
        ("mobilenetv3_small_050", {}),
        ("vit_tiny_patch16_224", {"img_size": 32, "depth": 4}),
        ("vit_small_patch16_dinov3", {"img_size": 32, "depth": 3}),
        ("small_cnn", {}),
    ],
)
@pytest.mark.parametrize("share", [0.3, 0.8])
def test_the_two_parts_of_a_backbone_compute_what_it_does(name, args, share):
    backbone, images = Backbone(name, args, None, 32).eval(), torch.rand(5, 3, 32, 32)
    expected, count = backbone(images), len(list(backbone.parameters()))
    split = Split.of(backbone, cutting.last_fixed(backbone.body, share), 32)
    close(split.new_rest().eval()(split.trunk(images)), expected, 1e-5)
    parts = [len(list(part.parameters())) for part in (split.trunk, split.rest)]
    assert min(parts) > 0
    assert sum(parts) == count


@pytest.mark.parametrize("method", ["source_only", "selfreg", "dann", "fixbi"])
@pytest.mark.parametrize("freeze", [0.6, 1])
def test_a_frozen_search_resumes_and_exports_what_it_scored(method, freeze):
    spec = tiny(method, **DEEP_VIT, freeze=freeze, shift=0.1, data={"load_size": 18})
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.kind == "trial" and record.epochs == 2)
    run = drive(spec)
    assert same(weights(run), weights(drive(spec, "straight")))
    assert not any(key.startswith("trunk") for key in weights(run))
    formats = ["onnx"] if method == "fixbi" else []
    model = selfreg_ray.load_model(run.export("model", formats=formats), device="cpu")
    images = opened("generated://textured-digits", size=18, split="test", limit=120)
    guesses = model(images.take(np.arange(len(images)), CPU)).argmax(1)
    assert (guesses.numpy() == images.labels).mean() == run.best.test["accuracy"]


def test_features_are_computed_once_for_all_trials_methods_and_searches(monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE", "cache")
    counts, forward = [], Trunk.forward
    monkeypatch.setattr(
        Trunk, "__call__", lambda self, x: counts.append(len(x)) or forward(self, x)
    )
    own = {"freeze": 1, "shift": 0, "lr": {"low": 0.01, "high": 0.1}}
    drive(tiny("fixbi", {"trials": 3}, **own))
    assert sum(counts) == 3 * 120  # The source, the target and the test set.
    drive(tiny("dann", {"trials": 2, "seed": 1}, **own), "later")
    assert sum(counts) == 3 * 120
    drive(tiny("dann", **own | {"flip": True}), "augmented")
    assert sum(counts) == 3 * 120 + 2 * 2 * 120


def _fill(cache, diary):
    def compute(rows):
        with open(diary, "a") as file:
            print(os.getpid(), rows[0], file=file)
        deadline = time.monotonic() + 60
        while len({line.split()[0] for line in Path(diary).read_text().splitlines()}) < 2:
            assert time.monotonic() < deadline
        return np.stack([rows, -rows], 1)

    os.environ["SELFREG_CACHE"] = cache
    assert shared_array("key", (200, 2), compute, "")[:, 1].tolist() == list(range(0, -200, -1))


def test_processes_share_the_work_of_one_array():
    arguments = os.path.abspath("cache"), os.path.abspath("diary")
    pair = [
        multiprocessing.get_context("spawn").Process(target=_fill, args=arguments) for _ in "ab"
    ]
    for process in pair:
        process.start()
    assert [process.join() or process.exitcode for process in pair] == [0, 0]
    starts = [int(line.split()[1]) for line in Path("diary").read_text().splitlines()]
    assert sorted(starts) == list(range(0, 200, 16))


def test_a_users_method_gets_pixels_and_leaves_the_fixed_part_alone():
    spec = tiny("source_only", freeze=0.5, rotate=0) | {
        "method": f"{PROJECT}/examples/mixup.py:Mixup"
    }
    loop = built(spec)
    model = loop.method.model
    fixed, trained = state(model.trunk), state(model.networks)
    loop.step(0)
    assert same(state(model.trunk), fixed)
    assert not same(state(model.networks), trained)


def test_defaults_follow_the_backbone_and_the_papers_recipes_keep_theirs():
    vit, resnet = (
        ClassifierSettings(backbone=name) for name in ("vit_tiny_patch16_224", "resnet18")
    )
    assert (vit.optimizer, resnet.batch_norm) == ("adamw", "fixed")
    assert vit.backbone_lr_scale < resnet.backbone_lr_scale < 1
    for plain in (ClassifierSettings(recipe="paper"), ClassifierSettings(backbone="small_cnn")):
        assert (plain.optimizer, plain.lr, plain.label_smoothing) == ("sgd", 0.01, 0)
    for name in shipped_specs():
        spec = load_spec(name)
        if spec.method in ("fixbi", "selfreg") and spec.params.get("backbone") != "small_cnn":
            assert spec.params["recipe"] == "paper", name


def test_fixed_statistics_stay_and_rare_classes_are_repeated():
    loop = built(tiny("source_only", batch_norm="fixed", class_balance=1, optimizer="adamw"))
    before = {k: v for k, v in state(loop.method).items() if "running" in k}
    loop.step(0)
    assert same({key: loop.method.state_dict()[key] for key in before}, before)
    assert len(set(np.bincount(loop.method.source.labels))) == 1


def test_a_trial_at_chance_is_rejected_with_a_likely_cause():
    with pytest.raises(SearchError, match=r"rejected: at chance on the source.*more steps"):
        drive(tiny("source_only", lr=1e-9, reject_chance=True))
    learning = {"lr": 0.1, "epoch_steps": 40, "flip": False, "reject_chance": True}
    assert drive(tiny("source_only", **learning), "learns").best.state == "complete"


def _vit(size=16, **args):
    shape = VIT["backbone_args"] | args
    return timm.create_model(VIT["backbone"], img_size=size, num_classes=3, **shape)


def _started_from(path):
    start = BackboneSettings(**VIT, weights=os.path.abspath(path))
    return Backbone(VIT["backbone"], VIT["backbone_args"] | {"img_size": 16}, start, 16).body


def test_weights_load_under_a_prefix_and_at_another_size():
    teacher, student = _vit(32), _vit(32)
    nested = {
        name: {f"module.backbone.{key}": value for key, value in network.state_dict().items()}
        for name, network in {"student": student, "teacher": teacher}.items()
    }
    torch.save(nested | {"epoch": 3}, "dino.pth")
    loaded = _started_from("dino.pth")
    teacher.set_input_size((16, 16))
    images = torch.rand(2, 3, 16, 16)
    close(loaded.forward_features(images), teacher.forward_features(images), 1e-5)


@pytest.mark.parametrize(
    ("args", "message"),
    [({"depth": 2}, r"blocks\.1.* left unused"), ({"embed_dim": 8}, "it has no cls_token")],
)
def test_the_weights_of_another_network_are_refused(args, message):
    safetensors.torch.save_file(_vit(**args).state_dict(), "other.safetensors")
    with pytest.raises(InputError, match=message):
        _started_from("other.safetensors")


def test_a_dino_run_or_its_export_starts_fixbi_with_neighbours():
    learnt = drive(tiny("dino", **VIT), "dino")
    for place in ("dino", learnt.export("dino-model")):
        assert same(state(_started_from(place)), weights(learnt))
    spec = tiny("fixbi", **VIT, weights="dino", freeze=1)
    spec["params"] = {k: v for k, v in spec["params"].items() if not k.startswith("dann_")}
    run = drive(spec)
    assert (run.best.objectives[0].name, run.best.stages) == ("neighbour_agreement", {})
    assert same(state(_started_from("run")), weights(learnt))
    with pytest.raises(InputError, match="set backbone to vit_tiny_patch16_224"):
        drive(tiny("source_only", weights="dino-model"), "other")


@pytest.mark.parametrize("freeze", [0, 0.5, 1])
def test_a_users_own_module_is_a_backbone_that_loads_only_when_named(freeze):
    Path("net.py").write_text(OWN)
    run = drive(tiny("source_only", backbone="net.py:Net", freeze=freeze))
    run.export("model", formats=["pt2"] if freeze == 0.5 else [])
    own_code._backbones.clear()
    with pytest.raises(InputError, match="name it: --backbone"):
        selfreg_ray.load_model("model")
    os.rename("net.py", "moved.py")
    assert selfreg_ray.load_model("model", backbone="moved.py:Net").classes == list("0123456789")


def test_local_crops_hold_a_whole_number_of_patches():
    from selfreg_ray.methods.dino.method import CurriculumDINO

    settings = CurriculumDINO.settings_type(backbone="vit_small_patch14_dinov2")
    assert settings.local_side(224) == 98
    with pytest.raises(ValueError, match="local_size"):
        CurriculumDINO.check(settings.model_copy(update={"local_size": 96}), 224)


def test_the_probe_is_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=200)
    features = rng.normal(size=(200, 12)) + rng.normal(size=(4, 12))[labels] + 2
    expected = LogisticRegression(tol=1e-8, max_iter=1000).fit(features, labels)
    weight, bias = fit_logistic(torch.tensor(features), torch.tensor(labels), 4)
    close(
        (torch.tensor(features) @ weight.T + bias).softmax(1),
        expected.predict_proba(features),
        1e-3,
    )


@given(st.integers(0, 1000))
def test_neighbour_agreement_matches_its_definition(seed):
    def around(rows, count):
        search = NearestNeighbors(n_neighbors=count, metric="cosine")
        return search.fit(rows - rows.mean(0)).kneighbors()[1][:30]

    rng = np.random.default_rng(seed)
    both, classes = rng.normal(size=(50, 4)) + 3, rng.integers(3, size=50)
    found = neighbours.nearest(torch.tensor(both[:30]), 10)
    assert found.tolist() == around(both[:30], 10).tolist()
    # The probe says class 1 everywhere. The first 30 rows are the target.
    logits, predicted = torch.eye(3)[[1] * 30], torch.tensor(classes[:30])
    labels = torch.tensor(classes[30:])
    known = neighbours.Neighbourhood(found, logits, 0, None, torch.tensor(both), labels)
    alike = np.mean([classes[i] == classes[j] for i in range(30) for j in found[i]])
    chance = np.mean(classes[:30, None] == classes[:30])
    joint = around(both, 5)
    right = np.mean((joint >= 30) & (classes[joint] == classes[:30, None]))
    total = alike - chance / 2 + 0.2 * np.mean(classes[:30] == 1) + 2 * right / (20 / 50)
    expected = max(total, 0) / (1.2 + 2 * np.mean(joint >= 30) / (20 / 50))
    close(known.scores(predicted)["neighbour_agreement"], expected, 1e-6)


def test_the_balanced_probe_is_scikit_learns():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(80, 3)), rng.choice(3, 80, p=[0.8, 0.1, 0.1])
    weight, _ = fit_logistic(torch.tensor(features), torch.tensor(labels), 3, balance=True)
    close(
        weight,
        LogisticRegression(class_weight="balanced", tol=1e-8).fit(features, labels).coef_,
        1e-3,
    )


@given(st.integers(0, 1000))
def test_balancing_evens_out_classes_as_far_as_it_is_asked_to(seed):
    generator = torch.Generator().manual_seed(seed)
    skewed = (torch.randn(60, 4, generator=generator) + torch.arange(4)).softmax(1)
    none, half, full = (losses.balanced(skewed, strength, 50) for strength in (0, 0.5, 1))
    close(none, skewed, 1e-6)
    close(full.mean(0), [0.25] * 4, 1e-3)
    assert full.mean(0).std() < half.mean(0).std() < none.mean(0).std()


@pytest.mark.parametrize(
    ("backbone", "changes", "setting"),
    [
        ("resnet10t", {"batch_size": 1}, "params.batch_size"),
        ("inception_v3", {}, "data.image_size"),
    ],
)
def test_check_names_the_setting_that_a_backbone_cannot_take(backbone, changes, setting, command):
    spec = tiny("source_only", backbone=backbone, backbone_args={}, pretrained=False, **changes)
    assert setting in command(f"check {saved(spec)}", status=2)


OWN_STAGE = """
from selfreg_ray.methods import Variant
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.source_only.method import SourceOnly

class Staged(SourceOnly):
    @classmethod
    def stages(cls, settings, reference):
        return [Variant("first", load_method({method!r}).settings_type(**{params!r}), {method!r})]

    def evaluate(self, epoch):
        assert self.context.stages["first"].image_size == 16
        return super().evaluate(epoch)
"""


@pytest.mark.parametrize("method", ["dino", "fixbi", "selfreg"])
def test_any_method_can_be_a_stage_with_data_of_its_own(method):
    stage = tiny(method)
    Path("own.py").write_text(OWN_STAGE.format(method=method, params=stage["params"]))
    run = drive(tiny("source_only", data=stage["data"]) | {"method": "own.py:Staged"})
    assert run.best.state == "complete"
    assert run.records[run.best.stages["first"]].method == method
