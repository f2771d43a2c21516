"""Times each command and API call for every method, and holds forecasts against searches."""

import json
import shutil

import selfreg_ray
from benchmarks.common import module, show, timed
from selfreg_ray.methods.registry import METHODS
from tests.support import drive, saved, tiny

_OFFICE = {"source": "data/office31/amazon", "test": "data/office31/webcam"}
_STYLING = {"contents": "data/coco/train2017", "styles": "data/paintings"}
_COCO = {
    "path": "data/coco/annotations/instances_train2017.json",
    "classes": ["car", "chair", "cup", "dining table", "person"],
    "multi_label": "rarest",
}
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


def every_command(repeats):
    """The large input goes through the command, and the small one through this warm process."""
    for method in METHODS:
        spec = tiny(method)
        seconds = {"check": timed(selfreg_ray.check, spec)[0]}
        seconds["search, without Ray"], run = timed(drive, spec, f"small-{method}")
        seconds["open_run"] = timed(selfreg_ray.open_run, run.url)[0]
        seconds["report"] = timed(run.report)[0]
        seconds["export"] = timed(run.export, "model")[0]
        seconds["load_model"], model = timed(selfreg_ray.load_model, "model")
        shutil.rmtree("model")
        show("api", method=method, **seconds)

        saved(tiny(method, data=LARGE[method] | {"image_size": 64}))
        making = ["--to", f"out-{method}"] * model.module.keeps_size
        making += ["--style", "data/weizmann_horse_db/horse/horse001.jpg"] * (method == "adain")
        test = {
            "adain": None,
            "cyclegan": "data/weizmann_horse_db",
            "active": "data/coco/annotations/instances_train2017.json",
        }
        lines = [
            ["init", method],
            ["check", "spec.yaml"],
            ["search", "spec.yaml", "--name", method],
            ["status", f"runs/{method}"],
            ["report", f"runs/{method}"],
            ["export", f"runs/{method}", "--to", method],
            ["predict", method, "data/office31/webcam", *making],
        ]
        if labelled := test.get(method, "data/office31/webcam"):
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
