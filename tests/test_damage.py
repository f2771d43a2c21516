"""Stored files that are missing or cut cost only what they held."""

import contextlib
import shutil
from pathlib import Path

import pytest
import safetensors.torch

import selfreg_ray
from selfreg_ray import InputError
from selfreg_ray.store.run import RunFolder
from tests.support import SCRIPTED, Killed, class_folders, drive, same, scripted, tiny, weights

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


@pytest.mark.usefixtures("without_ray")
def test_a_trial_that_is_interrupted_before_it_is_stored_is_not_missed(monkeypatch):
    save = RunFolder.save

    def interrupted(folder, record):
        if record.id == "0001":
            raise KeyboardInterrupt
        save(folder, record)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunFolder, "save", interrupted)
        selfreg_ray.search(scripted({"trials": 3}, x=X), name="run")
    assert len(selfreg_ray.resume("runs/run", method=SCRIPTED).trials) == 3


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


HARMS = {
    "removed": Path.unlink,
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
}


def with_every_kind_of_file():
    """A stage, a fixed backbone, kept features, confirmation, a baseline and a test set."""
    sets = {
        role: class_folders(role, seed=n) for n, role in enumerate(("source", "target", "test"))
    }
    search = {"trials": 2, "confirm": 1, "confirm_seeds": 1, "prune": False}
    short = {"epochs": 2, "epoch_steps": 1, "freeze": 1, "views": 1}
    return tiny("fixbi", search, data=sets, lr={"choices": [0.001, 0.1]}, **short)


def results(folder="run"):
    run = selfreg_ray.open_run(folder)
    return run.state, run.best.id, sorted((t.params["lr"], t.score, t.epochs) for t in run.trials)


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_each_file_of_a_run_may_be_damaged(state, harm, command, without_ray):
    def stop(record):
        return state == "interrupted" and record.id == "0001" and record.epochs == 1

    with contextlib.suppress(Killed):
        drive(with_every_kind_of_file(), kill_if=stop)
    shutil.copytree("run", "whole")
    status, names = command("status run"), [str(file)[4:] for file in contents()]
    command("export run --to expected")
    command("resume run")
    command("export run --to final")
    expected, lasting = results(), contents().keys() & {Path("run", name) for name in names}
    assert len(names) > 15

    for name in names:
        for folder in ("run", "model"):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree("whole", "run")
        HARMS[harm](Path("run", name))
        before = contents()

        printed = command("status run", None)[1]
        assert printed == status or name in printed, name
        code, printed = command("export run --to model", None)
        assert name in printed if code else same(exported("model"), exported("expected")), name
        code, printed = command("report run", None)
        assert not code or name in printed, name
        assert contents() == before

        code, printed = command("resume run", None)
        if code:
            assert name in printed
            assert contents() == before
            if name == "run.json":
                continue
            command("resume run --accept-loss")
        else:
            assert lasting - {Path("run", name)} <= contents().keys(), name
        assert results() == expected, name
        command("export run --to again")
        assert same(exported("again"), exported("final")), name
        shutil.rmtree("again")


def exported(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("method", ["fixbi", "selfreg"])
def test_each_file_of_the_cache_may_be_damaged(method, harm, without_ray, monkeypatch):
    """Each case has a cache at a place of its own, so that this process remembers nothing of it."""
    spec = with_every_kind_of_file() if method == "fixbi" else tiny(method, epochs=2, epoch_steps=1)
    monkeypatch.setenv("SELFREG_CACHE", "cache")
    with pytest.raises(Killed):
        drive(spec, "whole", kill_if=lambda record: record.kind == "trial")
    straight = drive(spec, "straight")
    names = [file.relative_to("cache") for file in Path("cache").rglob("*") if file.is_file()]
    assert len(names) > 8
    for number, name in enumerate(names):
        monkeypatch.setenv("SELFREG_CACHE", shutil.copytree("cache", f"cache-{number}"))
        HARMS[harm](Path(f"cache-{number}", name))
        resumed = selfreg_ray.resume(shutil.copytree("whole", f"resumed-{number}"))
        for run in (resumed, drive(spec, f"new-{number}")):
            assert same(weights(run), weights(straight)), name
            assert run.best.test == straight.best.test, name
