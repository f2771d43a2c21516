import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from selfreg_ray.methods import validators
from selfreg_ray.methods.dann.method import reversal_strength, reverse_gradient
from selfreg_ray.methods.fixbi import losses
from selfreg_ray.methods.fixbi.settings import FixBiSettings
from tests.support import GOLDEN, built, close, drive, same, state, tensor, tiny

PEERS = (("sd", "td"), ("td", "sd"))


def thresholded(logits, kappa):
    confidence, labels = logits.softmax(1).max(1)
    return labels, confidence >= losses.adaptive_threshold(confidence, kappa)


def test_threshold_matches_the_worked_examples():
    given, expected = GOLDEN["fixbi_threshold"].values()
    for case, wanted in zip(given["cases"], expected["cases"], strict=True):
        logits = tensor(case["logits"])
        close(losses.adaptive_threshold(logits.softmax(1).amax(1), case["kappa"]), wanted["tau"])
        assert thresholded(logits, case["kappa"])[1].tolist() == wanted["confident"]


@pytest.mark.parametrize(("own", "peer"), PEERS)
def test_losses_match_the_worked_examples(own, peer):
    given, expected = GOLDEN["fixbi_fixed_mixup"].values()
    logits, peers = (tensor(given[f"target_logits_{name}"]) for name in (own, peer))
    mixed, labels = tensor(given[f"mixed_logits_{own}"]), torch.tensor(given["source_labels"])
    close(
        losses.fixed_mixup(mixed, labels, logits.argmax(1), given[f"lambda_{own}"]), expected[own]
    )
    close(
        losses.matching(logits, *thresholded(peers, 1)),
        GOLDEN["fixbi_bidirectional_matching"]["expected"][own],
    )
    labels, confident = thresholded(logits, 1)
    found = losses.self_penalization(logits, labels, ~confident, tensor(5))
    close(found, GOLDEN["fixbi_self_penalization"]["expected"][own])
    given, expected = GOLDEN["fixbi_consistency"].values()
    close(losses.consistency(*map(tensor, given.values())), expected["loss"])


@given(st.integers(0, 1000), st.floats(0.5, 2.5), st.sampled_from([1, 30, 1e4]))
def test_losses_are_finite_and_not_negative_however_saturated(seed, kappa, scale):
    one, other = scale * torch.randn(2, 16, 5, generator=torch.Generator().manual_seed(seed))
    one.requires_grad_()
    labels, confident = thresholded(one, kappa)
    assert (~confident).float().mean() <= 1 / (1 + kappa**2)
    everyone, temperature = torch.ones(16, dtype=torch.bool), torch.tensor(1.0)
    found = torch.stack(
        [
            losses.fixed_mixup(one, other.argmax(1), labels, 0.7),
            losses.matching(one, *thresholded(other, kappa)),
            losses.self_penalization(one, labels, everyone, temperature),
            losses.consistency(one, other),
        ]
    )
    found.sum().backward()
    assert (found >= 0).all()
    assert found.isfinite().all()
    assert one.grad.isfinite().all()
    assert losses.matching(one, labels, ~everyone) == 0
    assert losses.self_penalization(one, labels, ~everyone, temperature) == 0
    assert losses.consistency(one, one) == 0


def test_both_networks_start_from_dann_and_both_change():
    loop = built(tiny("fixbi"))
    start = state(loop.method.context.stages["start"].networks[0])
    assert all(same(state(network), start) for network in loop.method.model.networks)
    loop.step(0)
    for network in loop.method.model.networks:
        assert not torch.equal(network.head.weight, start["head.weight"])


def test_matching_sends_no_gradient_to_the_teacher():
    own, peer = (torch.randn(8, 3, requires_grad=True) for _ in range(2))
    losses.matching(own, *thresholded(peer, 1)).backward()
    assert own.grad.any()
    assert peer.grad is None


def test_warm_up_decides_which_losses_act():
    history = drive(tiny("fixbi", kappa=0.5)).best.history
    active = [
        {k for k in ("matching", "penalization", "consistency") if e.losses[k]} for e in history
    ]
    assert active == [{"penalization"}] * 2 + [{"matching", "consistency"}] * 2
    assert {"threshold_sd", "confident_share_td", "temperature_sd"} <= history[0].losses.keys()
    assert history[1].losses["temperature_sd"] > 5


@pytest.mark.parametrize("name", ["mixup", "matching", "penalization", "consistency"])
def test_each_loss_can_be_switched_off(name):
    history = drive(
        tiny("fixbi", threshold="fixed", tau=0.15, **{f"lambda_{name}": 0})
    ).best.history
    assert [epoch.losses[name] for epoch in history] == [0] * 4
    close(history[0].losses["threshold_sd"], 0.15, 1e-6)


def test_dann_is_shared_and_no_trial_stops_before_matching():
    run = drive(tiny("fixbi", {"trials": 8}, lr={"low": 1e-3, "high": 0.1, "log": True}))
    assert sum(record.kind == "stage" for record in run.records.values()) == 1
    assert min(trial.epochs for trial in run.trials) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lambda_td": 0.8}, "must be below lambda_sd"),
        ({"batch_size": 4, "kappa": 2}, "kappa must be below 1.50"),
    ],
)
def test_refuses_settings_that_cannot_work(settings, message):
    with pytest.raises(ValidationError, match=message):
        FixBiSettings(**settings)


def test_validators_tell_collapse_from_confidence():
    spread, collapsed = torch.eye(5).repeat(40, 1), torch.eye(5)[[0] * 200]
    close([validators.bnm(spread), validators.bnm(collapsed)], [1, 1 / math.sqrt(5)], 1e-6)
    close([validators.information(p) for p in (spread, collapsed)], [math.log(5), 0], 1e-6)
    close([validators.class_ami(p, spread) for p in (spread, collapsed)], [1, 0], 1e-6)


def test_gradient_reversal():
    features = torch.randn(3, requires_grad=True)
    reversed_ = reverse_gradient(features, 0.25)
    reversed_.sum().backward()
    assert torch.equal(reversed_, features)
    assert features.grad.tolist() == [-0.25] * 3
    close(reversal_strength(1500 / 20_000), 2 / (1 + math.exp(-1.5)) - 1)
