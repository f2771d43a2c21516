"""Stored files that are missing or cut cost only what they held."""

import shutil
from pathlib import Path

import pytest

import selfreg_ray
from selfreg_ray import InputError
from tests.support import SCRIPTED, Killed, drive, same, scripted, tiny, weights

X = {"low": 0, "high": 1}


def contents(folder="run"):
    return {
        file: file.read_bytes()
        for file in Path(folder).rglob("*")
        if file.is_file() and file.parent.name != "lease"
    }


@pytest.mark.parametrize("absent", ["records", "checkpoints", "records/0001.json"])
def test_a_half_copied_run_is_refused_and_left_as_it_is(absent):
    drive(scripted({"trials": 3}, x=X))
    Path("run/index.json").unlink()
    shutil.move(f"run/{absent}", "not-yet")
    before = contents()
    with pytest.raises(InputError, match=f"(?s)is not whole.*{absent}"):
        selfreg_ray.resume("run", trials=5, method=SCRIPTED)
    assert contents() == before


def test_only_our_own_leftovers_are_removed():
    drive(scripted())
    own = [Path("run/checkpoints", name) for name in ("notes.txt", "0000/my-copy.safetensors")]
    leftover = Path("run/checkpoints/0000/step-99.safetensors")
    for file in (*own, leftover):
        file.write_text("x")
    drive(scripted())
    assert [file.exists() for file in (*own, leftover)] == [True, True, False]


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:99])]
)
def test_a_trial_with_a_damaged_checkpoint_trains_again_to_the_same_result(harm):
    spec = tiny("source_only")
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.epochs == 2)
    harm(Path("run", selfreg_ray.open_run("run").trials[0].checkpoint))
    mended, straight = drive(spec), drive(spec, "straight")
    assert same(weights(mended), weights(straight))
    for found, expected in zip(mended.best.history, straight.best.history, strict=True):
        assert (found.metrics, found.losses) == (expected.metrics, expected.losses)


def test_a_late_failure_keeps_the_best_weights_so_far():
    scores = {"choices": [[0.1, 0.2, 0.3], [0.5, 0.9, "not a number"]]}
    run = drive(scripted({"trials": 2, "prune": False, "keep": 1}, scores=scores))
    assert [trial.state for trial in run.trials] == ["complete", "failed"]
    model = selfreg_ray.load_model(run.export("model", "1"))
    assert float(model.module.networks[0].head.bias[0]) == pytest.approx(0.9)
