"""Runs and exports that earlier releases stored. The files were written by those releases."""

import json
import shutil
from pathlib import Path

import pytest

import selfreg_ray
from selfreg_ray import InputError
from tests.support import PROJECT, drive, scripted

LATER = PROJECT / "tests/format-1/later"


def test_a_later_format_is_refused():
    run = drive(scripted())
    run.folder.save_manifest(run.manifest.model_copy(update={"format_version": 3}))
    with pytest.raises(InputError, match="upgrade selfreg_ray"):
        selfreg_ray.open_run("run")


def test_format_version_1_opens_whole():
    stored = PROJECT / "tests/format-1"
    expected = json.loads((stored / "expected.json").read_text())
    run = selfreg_ray.open_run(stored / "run")
    status = run.status()
    assert {trial.pop("method") for trial in (status["best"], *status["trials"])} == {"selfreg"}
    assert {key: status[key] for key in expected["status"]} == expected["status"]
    assert "Learning curves" in Path(run.report()).read_text()
    for model in (stored / "model", run.export("model")):
        rows = selfreg_ray.load_model(model, device="cpu").predict("generated://digits")[:5]
        assert [row["label"] for row in rows] == [row["label"] for row in expected["predictions"]]
        probabilities = [row["probability"] for row in expected["predictions"]]
        assert [row["probability"] for row in rows] == pytest.approx(probabilities, abs=1e-4)


@pytest.mark.parametrize("state", ["finished", "interrupted"])
def test_a_run_of_format_1_opens_resumes_and_extends(state, without_ray):
    stored = json.loads((LATER / "expected.json").read_text())[state]
    run = selfreg_ray.open_run(shutil.copytree(LATER / state, "run"))
    assert (run.state, run.lost) == (state, [])
    for found, expected in zip(run.status()["trials"], stored, strict=True):
        assert found | expected == found
    resumed, extended = selfreg_ray.resume("run"), selfreg_ray.resume("run", trials=4)
    assert [(trial.state, trial.epochs) for trial in resumed.trials] == [("complete", 3)] * 2
    assert [(trial.state, trial.epochs) for trial in extended.trials] == [("complete", 3)] * 4
    for before, after in zip(run.trials, extended.trials, strict=False):
        assert after.history[: before.epochs] == before.history
    assert len({trial.stages["start"] for trial in extended.trials}) == 1
    assert len(selfreg_ray.load_model(extended.export("model")).classes) == 10
    assert "Learning curves" in Path(extended.report()).read_text()


@pytest.mark.parametrize("method", ["cyclegan", "selfreg"])
def test_a_checkpoint_of_format_1_resumes_although_its_parts_were_renamed(method, without_ray):
    before = selfreg_ray.open_run(shutil.copytree(LATER / method, "run")).trials[0]
    (after,) = selfreg_ray.resume("run").trials
    assert (before.epochs, after.epochs, after.state) == (2, 4, "complete")
    assert after.history[:2] == before.history


def test_an_svm_of_format_1_predicts_as_it_did():
    labels, probabilities = zip(
        *json.loads((LATER / "expected.json").read_text())["svm"], strict=True
    )
    rows = selfreg_ray.load_model(LATER / "svm", device="cpu").predict("generated://digits")[:40]
    assert tuple(row["label"] for row in rows) == labels
    assert [row["probability"] for row in rows] == pytest.approx(probabilities, abs=1e-4)


def test_format_version_2_opens_whole_and_its_paused_trials_go_on(without_ray):
    stored = PROJECT / "tests/format-2"
    expected = json.loads((stored / "expected.json").read_text())
    run = selfreg_ray.open_run(shutil.copytree(stored / "paused", "run"))
    for found, before in zip(run.status()["trials"], expected["trials"], strict=True):
        assert found | before == found
    assert "paused" in [trial.state for trial in run.trials]
    for model in (stored / "model", run.export("model")):
        rows = selfreg_ray.load_model(model, device="cpu").predict("generated://digits")[:5]
        assert [r["probability"] for r in rows] == pytest.approx(
            expected["probabilities"], abs=1e-4
        )
    resumed = selfreg_ray.resume("run")
    assert (len(resumed.trials), resumed.best.state) == (6, "complete")
