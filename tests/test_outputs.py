"""The commands that read a run or an export."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from selfreg_ray import InputError, SearchError
from selfreg_ray.exports import graphs
from selfreg_ray.views.board import Mirror
from tests.support import Killed, class_folders, drive, picture, saved, scripted, tiny

HOSTILE = ["<script>alert(1)</script>", "=1+1", "../x"]


@pytest.fixture
def run():
    data = {"source": class_folders("source"), "test": class_folders("test", seed=1)}
    return drive(tiny("source_only", {"trials": 2}, data=data, lr={"choices": [0.01, 0.1]}))


def test_status_json_keeps_its_contract(run, command):
    status = json.loads(command("status run --json"))
    assert [status[key] for key in ("name", "method", "state")] == [
        "run",
        "source_only",
        "finished",
    ]
    assert status["objective"] == {"name": "robust_accuracy", "mode": "max"}
    assert status["best"] in status["trials"]
    assert {"id", "state", "params", "score", "best_epoch", "epochs", "metrics"} <= status[
        "best"
    ].keys()
    rows = list(csv.DictReader(command("status run --csv").splitlines()))
    assert [float(row["score"]) for row in rows] == [trial["score"] for trial in status["trials"]]
    assert "\x1b" not in command("status run")


@pytest.mark.parametrize("words", [["status", "run"], ["--help"], ["--version"]])
def test_reading_imports_neither_ray_nor_torch(run, words):
    line = [sys.executable, "-X", "importtime", "-m", "selfreg_ray", *words]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"ray", "torch", "optuna"}


def test_export_predict_and_evaluate_agree(run, command):
    command("export run --to model")
    rows = json.loads(command("predict model test --json"))
    right = [Path(row["path"]).parent.name == row["label"] for row in rows]
    accuracy = json.loads(command("evaluate model test --json"))["accuracy"]
    assert sum(right) / 12 == accuracy == run.best.test["accuracy"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("search quikstart", "did you mean 'quickstart'"),
        ("search spec.yaml --set params.epochs", "write KEY=VALUE"),
        ("search spec.yaml --set epochs=3", "params.epochs"),
        ("search spec.yaml --set data.source=nowhere", "no such file or folder"),
        ("search spec.yaml --set data.source=source/a", "put each class in a folder"),
        ("search spec.yaml --set data.source=archive.zip", "Unpack archives first"),
        ("search spec.yaml --trials 0", "greater than or equal to 1"),
        ("search spec.yaml --storage . --name run", "resume it, or give another --name"),
        ("search spec.yaml --name ../x", "without /"),
        ("search spec.yaml --storage spec.yaml", "name a folder"),
        ("search run", "selfreg resume"),
        ("check spec.yaml --set params.weights=archive.zip", "not a file of tensors"),
        ("init fixby", "did you mean 'fixbi'"),
        ("status .", "is not a run"),
        ("resume spec.yaml", "is not a run"),
        ("resume run --trials 1", "2 have begun"),
        ("resume run --trials 9 --set params.epochs=9", "may change only"),
        ("export run --to source", "export to a new folder"),
        ("export run --to model --trial 7", "no trial 0007"),
        ("export run --to model --format onxx", "did you mean 'onnx'"),
        ("predict run test", "export it first"),
        ("report run --to source", "ends in .html"),
        ("submit spec.yaml --address 127.0.0.1:6379", "URL of Ray's dashboard"),
        ("submit --address http://127.0.0.1:9", "give one of SPEC"),
    ],
)
def test_a_likely_mistake_gets_advice_and_status_2(run, command, line, advice):
    saved(tiny("source_only"))
    Path("archive.zip").write_bytes(b"PK")
    assert advice in command(line, status=2)
    assert not Path("runs").exists()


def test_a_failed_export_leaves_nothing(run, monkeypatch):
    monkeypatch.setattr(graphs, "_session", lambda *_: lambda images: torch.ones(len(images), 3))
    with pytest.raises(SearchError, match=r"model\.onnx differs from the checkpoint"):
        run.export("out/model", formats=["onnx"])
    assert not list(Path("out").iterdir())


def test_users_text_stays_text(command):
    for number, name in enumerate(HOSTILE * 3):
        picture(f"images/{number}.png", number)
        with open("list.csv", "a") as file:
            print(f"images/{number}.png,{name}", file=file)
    data = {"source": "list.csv", "test": "list.csv"}
    spec = scripted({"trials": 3}, data=data, anything={"choices": HOSTILE})
    run = drive(spec, "<b>run")
    run.export("model")
    page, card = Path(run.report()).read_text(), Path("model/README.md").read_text()
    assert "<script>alert" not in page + card
    assert "<b>run" not in page + card
    assert "&lt;script&gt;alert(1)" in page
    cells = {
        cell for row in csv.reader(command("status '<b>run' --csv").splitlines()) for cell in row
    }
    assert {"'=1+1", "../x"} <= cells
    assert {path.name for path in Path().iterdir()} == {
        "images",
        "list.csv",
        "<b>run",
        "model",
        "report.html",
    }


def test_a_resumed_trial_has_one_curve_with_each_step_once():
    spec, board = scripted(epochs=5), Path("board")
    board.mkdir()
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.epochs == 2)
    mirror = Mirror(["run"], board)
    mirror.update()
    drive(spec)
    mirror.update()
    for folder in ("run/tensorboard/0000", "board/(winner) 0000 (defaults)"):
        curves = EventAccumulator(folder, purge_orphaned_data=False).Reload()
        assert [event.step for event in curves.Scalars("score/gain")] == list(range(5))


def test_an_own_model_class_is_loaded_only_when_named():
    from selfreg_ray.methods.registry import model_type

    with pytest.raises(InputError, match=r"name it: --method FILE\.py:Class"):
        model_type("own.Unknown")
