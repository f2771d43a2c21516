"""What every method in the registry must do."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import selfreg_ray
from selfreg_ray.methods.registry import METHODS
from selfreg_ray.methods.template import template
from selfreg_ray.spec.load import parse_yaml
from selfreg_ray.spec.space import Space
from selfreg_ray.training.checkpoint import restore_model
from selfreg_ray.training.work import work
from selfreg_ray.views import events
from tests.support import CPU, Killed, built, drive, picture, same, tiny, weights

pytestmark = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    runs = {}

    def run(method):
        if method not in runs:
            runs[method] = drive(tiny(method), tmp_path_factory.mktemp(method) / "run")
        return runs[method]

    return run


def test_trains_scores_and_leaves_only_its_weights(method, trained):
    run = trained(method)
    trial = run.best
    assert (run.state, trial.state, trial.epochs) == ("finished", "complete", 4)
    assert math.isfinite(trial.score)
    assert trial.checkpoint is None
    assert set(run.folder.names("checkpoints")) == {r.weights for r in run.records.values()}
    assert any(".at-" in name for name in run.folder.names(f"{events.FOLDER}/0000"))
    assert bool(trial.test) == ("test" in run.manifest.data)


@pytest.mark.parametrize("step", [2, 6])
def test_resumes_exactly(method, trained, step):
    """From within an epoch and from its end. The last epoch shows any state that was lost."""
    spec = tiny(method, {"checkpoint_every": 1e-9})
    step = min(step, 2) if method == "active" else step
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.kind == "trial" and record.step == step)
    assert selfreg_ray.open_run("run").state == "interrupted"
    last = {}

    def keeping_checkpoints(name):
        def worker(job, workers, stop):
            for report in work(job, workers, stop):
                if not job.scoring:
                    last[name] = report.files.get(report.checkpoint, last.get(name))
                yield report

        return worker

    resumed = drive(spec, worker=keeping_checkpoints("resumed"))
    straight = drive(spec, "straight", worker=keeping_checkpoints("straight"))
    assert last["resumed"] == last["straight"] is not None
    assert same(weights(resumed), weights(straight))
    assert same(weights(resumed), weights(trained(method)))
    assert [e.metrics for e in resumed.best.history] == [e.metrics for e in straight.best.history]


def test_exports_in_every_format(method, trained):
    import onnxruntime

    run = trained(method)
    run.export("model", formats=["safetensors", "onnx", "pt2"])
    checkpoint = restore_model(run.folder.read(run.best.weights), CPU)
    images = [torch.rand(7, 3, 21, 30)] * len(checkpoint.graphs()["model"][1])
    session = onnxruntime.InferenceSession("model/model.onnx")
    feed = {
        given.name: batch.numpy() for given, batch in zip(session.get_inputs(), images, strict=True)
    }
    for found in (
        selfreg_ray.load_model("model", device="cpu")(*images),
        torch.from_numpy(session.run(None, feed)[0]),
        torch.export.load("model/model.pt2").module()(*images),
    ):
        torch.testing.assert_close(found, checkpoint(*images), atol=1e-4, rtol=0)
    config = json.loads(Path("model/config.json").read_text())
    assert config["provenance"]["score"] == run.best.score
    assert config["provenance"]["data"]["source" if method != "adain" else "styles"]["count"] == 120
    assert "## Settings" in Path("model/README.md").read_text()


def test_predicts_images_of_any_size(method, trained):
    model = selfreg_ray.load_model(trained(method).export("model"))
    picture("in/a.png", 0, side=23)
    picture("in/b.jpg", 1, side=40)
    options = {"to": "out"} if model.module.keeps_size else {}
    rows = model.predict("in", **options, **({"style": "in/a.png"} if method == "adain" else {}))
    assert [Path(row["path"]).name for row in rows] == ["a.png", "b.jpg"]
    if options:
        assert [Image.open(row["output"]).size for row in rows] == [(23, 23), (40, 40)]
    elif model.classes:
        assert all(row["label"] in model.classes and 0 < row["probability"] <= 1 for row in rows)
    else:
        assert np.isfinite([row["features"] for row in rows]).all()


def test_baseline_reports_the_same_objective(method):
    run = drive(tiny(method, {"confirm": 1, "confirm_seeds": 2}))
    baselines = [record for record in run.records.values() if record.kind == "baseline"]
    assert len(baselines) == (0 if method in ("adain", "source_only", "probe", "dann") else 2)
    assert all(math.isfinite(record.score) for record in baselines)


def test_never_gives_the_test_set_to_training(method):
    data = built(tiny(method)).method.context.data
    assert "test" not in data
    assert not hasattr(data.get("target"), "labels")


@pytest.mark.parametrize("has_gpu", [False, True])
def test_init_prints_a_valid_spec_that_starts_from_pretrained_weights(method, has_gpu):
    from selfreg_ray.methods.registry import load_method

    settings, spec = load_method(method).settings_type, parse_yaml(template(method, has_gpu))
    space = Space(settings, spec["params"], [])
    first = space.settings(space.defaults())
    load_method(method).check(first, spec["data"]["image_size"])
    assert space.searched
    assert getattr(first, "starts_trained", True)
    assert all(field.description for field in settings.model_fields.values())
