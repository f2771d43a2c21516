import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import selfreg_ray
from selfreg_ray.methods.dino import probes
from selfreg_ray.methods.dino.curriculum import NAMED, Curriculum, boundaries
from selfreg_ray.methods.dino.losses import dino_loss, teacher_probabilities
from selfreg_ray.methods.dino.settings import DINOSettings
from tests.support import GOLDEN, VIT, built, close, drive, same, state, tensor, tiny, weights


def test_loss_matches_the_worked_example():
    given, expected = GOLDEN["dino_loss"].values()
    student, teacher = (tensor(given[side]).transpose(0, 1) for side in ("student", "teacher"))
    targets = teacher_probabilities(teacher, tensor(given["centre"]), 0.04)
    close(targets.transpose(0, 1), expected["teacher_probabilities"])
    close(dino_loss(student, targets, 0.1), expected["loss"])
    close(teacher_probabilities(teacher + 3, tensor(given["centre"]) + 3, 0.04), targets)
    close(dino_loss(torch.zeros_like(student), targets, 0.1), math.log(5))


def test_centre_moves_as_in_the_worked_example():
    given, expected = GOLDEN["dino_loss"].values()
    loop = built(tiny("dino", outputs=5, batch_size=2))
    loop.method.centre.copy_(tensor(given["centre"]))
    loop.method.teacher_head.forward = lambda _: tensor(given["teacher"]).transpose(0, 1)
    loop.step(0)
    close(loop.method.centre, expected["new_centre"], 1e-7)


@given(st.integers(0, 100), st.integers(1, 8))
def test_loss_equals_the_sum_over_pairs(seed, local):
    generator = torch.Generator().manual_seed(seed)
    student = torch.randn(3, 2 + local, 6, generator=generator).double()
    targets = torch.randn(3, 2, 6, generator=generator).double().softmax(2)
    pairs = [
        torch.nn.functional.cross_entropy(student[:, view] / 0.1, targets[:, seen])
        for seen, view in itertools.product(range(2), range(2 + local))
        if seen != view
    ]
    close(dino_loss(student, targets, 0.1), torch.stack(pairs).mean())


def test_stages_match_the_worked_examples():
    given, expected = GOLDEN["curriculum_stage"].values()
    for case, wanted in zip(given["cases"], expected["cases"], strict=True):
        total = case["total_epochs"]
        assert boundaries(given["stage_weights"], total) == wanted["boundaries"]
        if total == 4:
            with pytest.raises(ValidationError, match="stage 2 of crop_schedule is empty"):
                DINOSettings(epochs=total)
        else:
            curriculum = Curriculum.given(NAMED["paper_0.2"], total)
            assert [list(curriculum.area(e)) for e in case["epochs"]] == wanted["local_scale"]


FOUR_AREAS = st.lists(st.floats(0.001, 0.4), min_size=4, max_size=4)


@given(
    FOUR_AREAS,
    FOUR_AREAS,
    st.lists(st.floats(0.01, 100), min_size=4, max_size=4),
    st.integers(4, 400),
)
def test_every_draw_is_a_valid_schedule(lows, highs, shares, epochs):
    curriculum = Curriculum.mended(lows, highs, shares, epochs)
    assert {curriculum.stage(epoch) for epoch in range(epochs)} == {0, 1, 2, 3}
    assert all(0 < low < high <= 0.4 for low, high in curriculum.areas)
    for bounds in zip(*curriculum.areas, strict=True):
        assert list(bounds) == sorted(bounds, reverse=True)


def test_the_searched_schedule_starts_as_the_papers():
    assert DINOSettings(crop_schedule="searched").curriculum() == DINOSettings().curriculum()


def test_a_constant_curriculum_is_plain_dino():
    constant = drive(tiny("dino", crop_schedule=[{"low": 0.05, "high": 0.4}] * 2), "constant")
    plain = drive(tiny("dino", crop_schedule="plain"), "plain")
    assert same(weights(constant), weights(plain))
    assert constant.best.history[-1].losses == plain.best.history[-1].losses
    assert drive(tiny("dino")).best.history[-1].losses != plain.best.history[-1].losses


def test_the_teacher_only_averages_the_student():
    loop = built(tiny("dino", warmup=0))
    method = loop.method
    before, prototypes = state(method.model.backbone), method.student_head.prototypes.clone()
    loop.step(0)
    for name, student in method.student.named_parameters():
        teacher = method.model.backbone.get_parameter(name)
        assert not teacher.requires_grad
        assert not torch.equal(student, before[name])
        close(teacher, (before[name] + student) / 2, 1e-6)
    assert torch.equal(method.student_head.prototypes, prototypes)


@pytest.mark.parametrize("network", [VIT, {"backbone": "test_resnet", "backbone_args": {}}])
def test_timm_loads_the_export(network):
    import timm

    model = selfreg_ray.load_model(drive(tiny("dino", **network)).export("model"), device="cpu")
    config = model.config["model"]
    loaded = timm.create_model(
        config["backbone"],
        num_classes=0,
        checkpoint_path="model/model.safetensors",
        **config["backbone_args"],
    )
    mean, std = (
        torch.tensor(model.config["preprocessing"][k]).view(3, 1, 1) for k in ("mean", "std")
    )
    images = torch.rand(2, 3, 16, 16)
    torch.testing.assert_close(loaded.eval()((images - mean) / std), model(images))
    assert {"knn_accuracy", "linear_accuracy"} <= model.evaluate("generated://digits").keys()


def test_without_labels_the_objective_is_rankme():
    from selfreg_ray.planning.preparation import prepare
    from selfreg_ray.spec.load import load_spec

    spec = tiny("dino", data={"source": "generated://pictures", "test": None})
    assert prepare(load_spec(spec), "spec").objectives[0].name == "rankme"
    close(probes.rankme(torch.eye(6).repeat(3, 1)), 6)
    close(probes.rankme(torch.ones(9, 6)), 1, 1e-6)


def test_probes_agree_with_scikit_learn():
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.preprocessing import StandardScaler

    features, labels = load_digits(return_X_y=True)
    features = features + np.random.default_rng(0).normal(0, 6, features.shape)
    known, asked = features[:500], features[500:]
    arguments = tensor(known), labels[:500], tensor(asked), labels[500:]
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    close(probes.knn_accuracy(*arguments), knn.fit(known, labels[:500]).score(asked, labels[500:]))
    scale = StandardScaler().fit(known).transform
    linear = LogisticRegression().fit(scale(known), labels[:500])
    close(probes.linear_accuracy(*arguments), linear.score(scale(asked), labels[500:]), 0.01)
