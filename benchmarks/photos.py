"""Pretrained backbones on real photos, beside the probe. No search reads a target label."""

import csv
import io
import itertools
import statistics
import subprocess
import sys
import urllib.request
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

import selfreg_ray
from benchmarks.common import module, show
from selfreg_ray.data.roles import Role, open_roles
from selfreg_ray.methods.backbones import BackboneSettings
from selfreg_ray.methods.fixed import fixed_part
from selfreg_ray.methods.neighbours import unit_features
from selfreg_ray.spec.schema import Data

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
DOMAINS = {"office31": ("amazon", "webcam", "dslr"), "pacs": ("photo", "cartoon", "art_painting")}
# Other ways to choose among the same trials' kept models.
RULES = {
    "bnm": lambda m: m["bnm"],
}


def features(source, target):
    """DINOv2-S's features at length 1, with their labels, of the source and of the target."""
    data = Data(source=str(Path(source).absolute()), test=str(Path(target).absolute()))
    sets = open_roles(data, dict.fromkeys(("source", "test"), Role(labels="required")))
    trunk = fixed_part(BackboneSettings(backbone=DINOV2), 1, 224, torch.device("cpu")).trunk
    return [
        (unit_features(trunk.attach(images)).numpy(), images.labels) for images in sets.values()
    ]


def probe_accuracy(source, target):
    """scikit-learn's default logistic regression on those features, of all the source."""
    known, asked = features(source, target)
    return LogisticRegression(max_iter=1000).fit(*known).score(*asked)


def _search(name, source, target, *more):
    """`selfreg init fixbi`'s spec as a user would run it. Returns the seconds and the run."""
    if not Path("spec.yaml").exists():
        Path("spec.yaml").write_text(module("selfreg_ray", "init", "fixbi")[1])
    values = {"data.source": source, "data.target": target, "data.test": target}
    values |= {"params.backbone": DINOV2, "params.freeze": 1}
    flags = [f"--set={key}={value}" for key, value in values.items()]
    seconds, _ = module("selfreg_ray", "search", "spec.yaml", "--name", name, *flags, *more)
    return seconds, selfreg_ray.open_run(f"runs/{name}")


def _pair(name, source, target):
    seconds, run = _search(name, source, target)
    scored = [trial for trial in run.trials if trial.test]
    best = max(trial.test["accuracy"] for trial in scored)
    row = {
        "accuracy": run.best.test["accuracy"],
        "probe": probe_accuracy(source, target),
        "defaults": run.trials[0].test["accuracy"],
        "cost": run.manifest.audit.cost,
        **{
            f"cost_by_{rule}": best - max(scored, key=lambda t: score(t.metrics)).test["accuracy"]
            for rule, score in RULES.items()
        },
        "trial_seconds": run.best.seconds,
        "seconds": seconds,
    }
    show(name, **row)
    return row


def pairs(name, repeats):
    """The first pair starts from an empty cache, and the others find what it has left."""
    rows = [
        _pair(f"{source}-{target}", f"data/{name}/{source}", f"data/{name}/{target}")
        for source, target in itertools.permutations(DOMAINS[name], 2)
    ]
    mean = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
    show(
        name,
        **mean,
        fewer_errors=1 - (1 - mean["accuracy"]) / (1 - mean["probe"]),
        worst_cost=max(row["cost"] for row in rows),
        seconds_in_all=len(rows) * mean["seconds"],
    )
    if name == "office31":
        sets = "data/office31/amazon", "data/office31/webcam"
        show("40-trials-cached", seconds=_search("forty", *sets, "--trials", 40)[0])
        _main_job("runs/amazon-dslr", "data/office31/dslr")
    else:
        _missing_classes("data/pacs/art_painting", "data/pacs/cartoon")


def _missing_classes(source, target):
    for folder in sorted(Path(target).iterdir())[::2]:
        Path("half").mkdir(exist_ok=True)
        Path("half", folder.name).symlink_to(folder.resolve())
    _pair("half-of-the-classes", source, "half")


def _main_job(run, photos):
    """After the search: TensorBoard, the export, and `predict` on the JPEG files themselves."""
    line = [sys.executable, "-m", "selfreg_ray", "board", run]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as board:
        with urllib.request.urlopen(board.stdout.readline().strip()) as page:
            served = page.status == 200
        board.terminate()
    module("selfreg_ray", "export", run, "--to", "model")
    seconds, table = module("selfreg_ray", "predict", "model", photos)
    rows = list(csv.DictReader(io.StringIO(table)))
    right = statistics.fmean(Path(row["path"]).parent.name == row["label"] for row in rows)
    searched = selfreg_ray.open_run(run).best.test["accuracy"]
    show("main-job", board=served, predicted=right, searched=searched, predict_seconds=seconds)


def fine_tuning(repeats):
    """Three epochs with every other setting at its default, at the 128 pixels of these copies."""
    for backbone in ("convnext_tiny.in12k_ft_in1k", "resnet50.tv_in1k", DINOV2):
        spec = {
            "method": "source_only",
            "data": {"source": "data/pacs/photo", "image_size": 128},
            "params": {"backbone": backbone, "epochs": 3},
            "search": {"trials": 1},
        }
        trial = selfreg_ray.search(spec, quiet=True).best
        held_out = [epoch.metrics["source_accuracy"] for epoch in trial.history]
        show(backbone, held_out=held_out, seconds=trial.seconds)
