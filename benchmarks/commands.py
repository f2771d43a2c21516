"""Times each command and API call for every method, and holds forecasts against searches."""

import io
import json

import selfreg_ray
from benchmarks.common import module, show, timed
from selfreg_ray.methods.registry import METHODS
from selfreg_ray.runtime.cluster import connected
from tests.support import saved, tiny

_OFFICE = {"source": "data/office31/amazon", "test": "data/office31/webcam"}
_STYLING = {"contents": "data/coco/train2017", "styles": "data/paintings"}
_COCO = {
    "path": "data/coco/annotations/instances_train2017.json",
    "classes": ["car", "chair", "cup", "dining table", "person"],
    "multi_label": "rarest",
}
_WEBCAM, _STYLE = _OFFICE["test"], "data/weizmann_horse_db/horse/horse001.jpg"
_LABELLED = {"adain": None, "cyclegan": "data/weizmann_horse_db", "active": _COCO["path"]}
# Real photos at 64 pixels, in place of 120 generated images at 16.
LARGE = {
    "adain": _STYLING,
    "selfreg": _OFFICE | _STYLING,
    "source_only": _OFFICE,
    "dann": _OFFICE | {"target": "data/office31/webcam"},
    "fixbi": _OFFICE | {"target": "data/office31/webcam"},
    "dino": _OFFICE,
    "cyclegan": {
        "source": "data/office31/amazon",
        "target": "data/coco/train2017",
        "test": "data/weizmann_horse_db",
    },
    "active": {"source": _COCO, "test": None},
}


def _calls(method, size, spec, images, labelled):
    """In this warm process, on a Ray that is running."""
    name, seconds = f"{method}-{size}", {}

    def call(title, function, *arguments, **keywords):
        seconds[title], result = timed(function, *arguments, **keywords)
        return result

    call("check", selfreg_ray.check, spec)
    run = call("search", selfreg_ray.search, spec, name=name, quiet=True)
    call("resume", selfreg_ray.resume, run.url, trials=2, quiet=True)
    call("train", selfreg_ray.train, spec, quiet=True)
    run = call("open_run", selfreg_ray.open_run, run.url)
    call("report", run.report)
    call("export", run.export, name)
    model = call("load_model", selfreg_ray.load_model, name)
    out = f"out-{name}" if model.module.keeps_size else None
    call("predict", model.predict, images, out, _STYLE if method == "adain" else None)
    if labelled:
        call("evaluate", model.evaluate, labelled)
    show("api", method=method, input=size, **seconds)


def _specs(method):
    """The small and the large spec. Each has two configurations, so that `resume` has work."""
    sizes = {"batch_size": {"choices": [8, 4]}}
    return tiny(method, **sizes), tiny(method, data=LARGE[method] | {"image_size": 64}, **sizes)


def every_call(repeats):
    with connected(None, None, io.StringIO()):
        for method in METHODS:
            (small, large), labelled = _specs(method), _LABELLED.get(method, _WEBCAM)
            test = (small["data"].get("test") or {}).get("path")
            _calls(method, "small", small, _STYLE, test)
            _calls(method, "large", large, _WEBCAM, labelled)


def every_command(repeats):
    """On the large input. Each starts Python, and `search` starts Ray."""
    for method in METHODS:
        saved(_specs(method)[1])
        making = ["--to", f"out-{method}"] * (method in ("adain", "cyclegan"))
        making += ["--style", _STYLE] * (method == "adain")
        lines = [
            ["init", method],
            ["check", "spec.yaml"],
            ["search", "spec.yaml", "--name", method],
            ["status", f"runs/{method}"],
            ["report", f"runs/{method}"],
            ["export", f"runs/{method}", "--to", method],
            ["predict", method, _WEBCAM, *making],
        ]
        if labelled := _LABELLED.get(method, _WEBCAM):
            lines.append(["evaluate", method, labelled])
        show(
            "command", method=method, **{line[0]: module("selfreg_ray", *line)[0] for line in lines}
        )


def forecast(repeats):
    for name in (
        "quickstart",
        *(f"quickstart-{m}" for m in ("fixbi", "dino", "cyclegan", "adain", "active")),
    ):
        expected = json.loads(module("selfreg_ray", "check", name, "--json")[1])["seconds"]
        taken = module("selfreg_ray", "search", name)[0]
        show("forecast", spec=name, forecast=expected, seconds=taken, error=expected / taken - 1)
