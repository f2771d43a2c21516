"""Times each command and API call, and holds forecasts against searches."""

import io
import json
import subprocess
import sys
import urllib.request

import selfreg_ray
from benchmarks.common import module, show, timed
from selfreg_ray.runtime.cluster import connected
from tests.clusters import Cluster
from tests.support import saved, tiny

_OFFICE = {"source": "data/office31/amazon", "test": "data/office31/webcam"}
_WEBCAM, _STYLE = _OFFICE["test"], "data/weizmann_horse_db/horse/horse001.jpg"
_LABELLED = {"cyclegan": "data/weizmann_horse_db"}
# A classifier and a model that makes images, with real photos at 64 pixels as the large input.
LARGE = {
    "fixbi": _OFFICE | {"target": "data/office31/webcam"},
    "cyclegan": {
        "source": "data/office31/amazon",
        "target": "data/coco/train2017",
        "test": "data/weizmann_horse_db",
    },
}


def _calls(method, size, spec, images, labelled):
    """In this warm process, on a Ray that is running."""
    name, seconds = f"{method}-{size}", {}

    def call(title, function, *arguments, **keywords):
        seconds[title], result = timed(function, *arguments, **keywords)
        return result

    if method == "fixbi":
        call("auto", selfreg_ray.auto, spec["data"]["source"], dry_run=True)
    call("check", selfreg_ray.check, spec)
    run = call("search", selfreg_ray.search, spec, name=name, quiet=True)
    call("resume", selfreg_ray.resume, run.url, trials=2, quiet=True)
    call("train", selfreg_ray.train, spec, quiet=True)
    run = call("open_run", selfreg_ray.open_run, run.url)
    call("report", run.report)
    call("compare", selfreg_ray.compare, [run, run.url])
    call("export", run.export, name)
    call("onnx", run.export, f"{name}-onnx", formats=["onnx"])
    model = call("load_model", selfreg_ray.load_model, name)
    out = f"out-{name}" if model.module.keeps_size else None
    call("predict", model.predict, images, out)
    if labelled:
        call("evaluate", model.evaluate, labelled)
    show("api", method=method, input=size, **seconds)


def _specs(method):
    """The small and the large spec. Each has two configurations, so that `resume` has work."""
    sizes = {"batch_size": {"choices": [8, 4]}}
    return tiny(method, **sizes), tiny(method, data=LARGE[method] | {"image_size": 64}, **sizes)


def every_call(repeats):
    with connected(None, None, io.StringIO()):
        for method in LARGE:
            (small, large), labelled = _specs(method), _LABELLED.get(method, _WEBCAM)
            test = (small["data"].get("test") or {}).get("path")
            _calls(method, "small", small, _STYLE, test)
            _calls(method, "large", large, _WEBCAM, labelled)


def _board(run):
    """Until the page answers."""
    line = [sys.executable, "-m", "selfreg_ray", "board", run, "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as board:
        urllib.request.urlopen(board.stdout.readline().strip()).close()
        board.terminate()


def every_command(repeats):
    """For FixBi, which has a stage and a target. Each starts Python, and some start Ray."""
    for size, spec in zip(("small", "large"), _specs("fixbi"), strict=True):
        saved(spec)
        run, sets = f"runs/{size}", [json.dumps(spec["data"][key]) for key in ("source", "test")]
        source, test = (text.strip('"') for text in sets)
        lines = {
            "init": ["fixbi"],
            "auto": [source, "--target", test, "--dry-run"],
            "check": ["spec.yaml"],
            "search": ["spec.yaml", "--name", size],
            "resume": [run, "--trials", 2],
            "train": ["spec.yaml"],
            "status": [run],
            "compare": [run, run],
            "report": [run],
            "export": [run, "--to", size],
            "onnx": [run, "--to", f"{size}-onnx", "--format", "onnx"],
            "predict": [size, test],
            "evaluate": [size, test],
        }
        seconds = {
            name: module("selfreg_ray", name.replace("onnx", "export"), *words)[0]
            for name, words in lines.items()
        }
        seconds["board"] = timed(_board, run)[0]
        with Cluster() as cluster:
            words = ["spec.yaml", "--address", cluster.dashboard, "--detach"]
            seconds["submit"] = module("selfreg_ray", "submit", *words, env=cluster.client)[0]
        show("command", input=size, **seconds)


def time_limits(repeats):
    """Whole commands against `search.time`, with short and long epochs, slots and a stage."""
    cases = {
        "short-epochs-stage-two-slots": ("quickstart", {}),
        "short-epochs-one-slot": ("quickstart-fixbi", {"search.parallel": 1}),
        "long-epochs-two-slots": ("quickstart-dino", {"params.epoch_steps": 2000}),
    }
    for name, (spec, changes) in cases.items():
        changes |= {"search.time": 60, "search.budget": None}
        flags = [f"--set={key}={json.dumps(value)}" for key, value in changes.items()]
        show("time-limit", case=name, used=module("selfreg_ray", "search", spec, *flags)[0] / 60)


def forecast(repeats):
    for name in (
        "quickstart",
        *(f"quickstart-{m}" for m in ("fixbi", "dino", "cyclegan", "adain", "active")),
    ):
        expected = json.loads(module("selfreg_ray", "check", name, "--json")[1])["seconds"]
        taken = module("selfreg_ray", "search", name)[0]
        show("forecast", spec=name, forecast=expected, seconds=taken, error=expected / taken - 1)
