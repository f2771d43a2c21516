"""These need a CUDA card. Only the one in which trials share a card needs Ray."""

import pytest
import torch

import selfreg_ray
from selfreg_ray.methods import Step
from selfreg_ray.methods.registry import METHODS
from selfreg_ray.methods.workers import Workers
from tests.support import Killed, built, drive, scripted, tiny

pytestmark = pytest.mark.gpu
CARD = {"gpus": 1}


@pytest.mark.parametrize("method", METHODS)
def test_trains_resumes_and_exports_for_a_cpu(method):
    spec = tiny(method, resources=CARD)
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.kind == "trial" and record.epochs == 2)
    run = drive(spec)
    assert (run.best.state, run.best.epochs) == ("complete", 4)
    assert run.best.gpu_memory > 0
    run.export("model", formats=["onnx", "pt2"])
    card, cpu = (selfreg_ray.load_model("model", device=device) for device in ("cuda", "cpu"))
    images = [torch.rand(4, 3, 16, 16)] * len(cpu.module.graphs()["model"][1])
    if method != "active":  # Its votes jump at a boundary.
        torch.testing.assert_close(card(*images).cpu(), cpu(*images), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"active", "probe"}))
def test_a_step_never_waits_for_the_card(method):
    loop = built(tiny(method, resources=CARD))
    for index in range(10):
        loop.step(index)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop.step(10)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert next(loop.method.parameters()).is_cuda


@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"active", "probe"}))
def test_replayed_steps_train_as_eager_ones(method, monkeypatch):
    from selfreg_ray.training import loop

    monkeypatch.setattr(loop, "autocast", lambda _: torch.autocast("cuda", enabled=False))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    spec = tiny(method, resources=CARD, epoch_steps=5, epochs=2)
    eager, replayed = built(spec, "run"), built(spec, "run")
    eager.replays = None
    losses = [[report.epoch.losses for report in one] for one in (eager, replayed)]
    assert replayed.replays
    for found, expected in zip(*losses, strict=True):
        assert found == pytest.approx(expected, rel=0.02, abs=2e-3)


def test_learns_in_bfloat16():
    spec = tiny(
        "source_only",
        resources=CARD,
        data={"source": "generated://digits"},
        lr=0.1,
        flip=False,
        epoch_steps=100,
        batch_size=64,
        backbone_args={"width": 16, "stride": 1},
    )
    assert drive(spec).best.metrics["source_accuracy"] > 0.9


def test_trials_share_a_card_and_one_that_outgrows_its_share_gets_more():
    spec = scripted(
        {"trials": 3, "prune": False}, {"gpus": "auto"}, x={"low": 0, "high": 1}, grab=0.3
    )
    run = selfreg_ray.search(spec)
    assert [trial.state for trial in run.trials] == ["complete"] * 3
    assert run.trials[1].restarts > 0
    assert run.trials[1].gpu_memory > 0.3


def test_two_updates_with_one_optimizer_replay_their_own_passes():
    weight, replays = torch.zeros(1, device="cuda", requires_grad=True), {}
    optimizer = torch.optim.SGD([weight], 1)
    for index in range(6):
        step = Step(index, 0, 0, 1, 0, Workers(weight.device), replays)
        step.minimise(optimizer, lambda: {"loss": weight.sum()})
        step.minimise(optimizer, lambda: {"loss": 10 * weight.sum()})
    assert float(weight.detach()) == -66
