"""Small specs, and ways to run them: through the command, or in this process without Ray."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import selfreg_ray
from selfreg_ray.methods.workers import Workers
from selfreg_ray.planning.capacity import Capacity, Node
from selfreg_ray.planning.ledger import Ledger, store
from selfreg_ray.planning.plan import Plan
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.spec.load import load_spec
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.setup import local_device
from selfreg_ray.training.work import work

CPU = torch.device("cpu")
PROJECT = Path(__file__).parents[1]
GOLDEN = json.loads((PROJECT / "tests/golden.json").read_text())
SCRIPTED = f"{PROJECT}/tests/scripted.py:Scripted"
SELFREG = [sys.executable, "-m", "selfreg_ray"]

CNN = {"backbone": "small_cnn", "backbone_args": {"width": 4}}
# Without BatchNorm, whose statistics depend on how workers share a batch.
VIT = {
    "backbone": "vit_tiny_patch16_224",
    "pretrained": False,
    "backbone_args": {"patch_size": 4, "embed_dim": 12, "depth": 1, "num_heads": 2},
}
_SHORT = {"epochs": 4, "epoch_steps": 3, "batch_size": 8}
_ENCODER = {"encoder": "random", "encoder_depth": 2, "encoder_width": 4, "style_crops": 16}
# Twelve steps leave a classifier at chance.
_GUESSING = {**CNN, "reject_chance": False}
_ADAPTING = {**_GUESSING, "bottleneck": 8, "min_class_share": 0, "shift": 0.1}


def _sets(**names):
    return {role: {"path": f"generated://{name}", "limit": 120} for role, name in names.items()}


_DIGITS = _sets(source="digits", test="textured-digits")
_PICTURES = _sets(contents="pictures", styles="pictures")
_TINY = {
    "adain": (_PICTURES, _ENCODER),
    "selfreg": (_DIGITS | _PICTURES, {**_GUESSING, **_ENCODER, "decoder_steps": 8, "texture": 0.3}),
    "probe": (_DIGITS, _GUESSING),
    "source_only": (_DIGITS, {**_GUESSING, "flip": True, "rotate": 10, "jitter": 0.3, "tint": 0.3}),
    "dann": (_DIGITS | _sets(target="textured-digits"), {**_ADAPTING, "discriminator_width": 8}),
    "fixbi": (
        _DIGITS | _sets(target="textured-digits"),
        {**_ADAPTING, "dann_steps": 6, "dann_discriminator_width": 8, "max_source_drop": 1},
    ),
    "dino": (
        _sets(source="textured-digits", test="textured-digits"),
        {
            **CNN,
            "crop_schedule": [{"low": 0.3, "high": 0.4}, {"low": 0.1, "high": 0.2}],
            "local_crops": 2,
            "outputs": 16,
            "head_width": 16,
            "head_bottleneck": 8,
            "teacher_momentum": 0.5,
            "lr": 0.05,
        },
    ),
    "cyclegan": (
        _sets(source="plain-blobs", target="striped-blobs", test="plain-blobs"),
        {
            "width": 4,
            "depth": 2,
            "blocks": 1,
            "pool": 12,
            "lambda_id": 0.1,
            "discriminator_width": 4,
            "discriminator_depth": 2,
            "kid_backbone": "small_cnn",
            "max_kid_ratio": 1e9,
        },
    ),
    "active": (
        _sets(source="captioned-digits", test="digits"),
        {**CNN, "epoch_steps": 1, "initial": 1, "round_size": 15, "folds": 2, "gamma": 0.1},
    ),
    SCRIPTED: (_sets(source="digits"), {**CNN, "epochs": 3, "epoch_steps": 2}),
}


def tiny(method, search=None, resources=None, data=None, **params):
    """A spec that trains in about a second. By default it has one trial, and no confirmation."""
    sets, own = copy.deepcopy(_TINY[method])
    return {
        "method": method,
        "data": {**sets, "image_size": 16, "holdout": 0.25, **(data or {})},
        "params": _SHORT | own | params,
        "search": {"trials": 1, "confirm": 0, **(search or {})},
        "resources": {"gpus": 0, **(resources or {})},
    }


def scripted(search=None, resources=None, data=None, **params):
    return tiny(SCRIPTED, search, resources, data, **params)


def saved(spec, name="spec.yaml"):
    Path(name).write_text(json.dumps(spec))
    return name


class Killed(Exception):
    pass


def drive(spec, folder="run", overrides=None, kill_if=None, worker=work):
    """Starts the search in `folder`, or goes on with it. `kill_if(record)` imitates a crash."""
    search = prepare(load_spec(spec, overrides), "spec")
    run = RunFolder(folder)
    if not run.exists("run.json"):
        run.create(search.manifest(run.root.rpartition("/")[2]))
    with Lease(run, print) as lease:
        resources = search.spec.resources
        nodes = [Node(resources.cpus * resources.workers, torch.cuda.device_count())]
        plan = Plan(search, Ledger(run, lease), Capacity(resources, nodes), lambda record: None)
        plan.ready_folder()
        run_here(plan, kill_if, worker)
    return selfreg_ray.open_run(folder)


def run_here(plan, kill_if=None, worker=work):
    """Does what Ray Tune does with a plan, one job at a time."""
    while not plan.done:
        if not (job := plan.next_job()):
            plan.watch()
            time.sleep(0 if plan.done else 0.05)
            continue
        record = plan.ledger.records[job.record.id]
        for report in worker(job, Workers(local_device(job.gpus)), lambda: False):
            store(plan.ledger.folder, record, report)
            if not plan.report(record.id, report):
                break
            if kill_if and kill_if(record):
                raise Killed


def weights(run, trial="0000"):
    import safetensors.torch

    return safetensors.torch.load(run.folder.read(run.records[trial].weights))


def selfreg(*words, status=0, env=None):
    """Runs the command, and returns what it printed."""
    done = subprocess.run(
        [*SELFREG, *map(str, words)], capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def picture(path, seed, side=12):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def class_folders(root, classes="abc", each=4, seed=0):
    for name in classes:
        for number in range(each):
            picture(f"{root}/{name}/{number}.png", [seed, number, *name.encode()])
    return str(Path(root).resolve())


def write_generated(root, name, count, relabel=lambda labels: labels):
    """A generated set as class folders, or as one flat folder if `relabel` gives None."""
    from selfreg_ray.data.generated import generate

    listing = generate(name, "train")
    labels = relabel(listing.labels[:count]) or [""] * count
    for number, label in enumerate(labels):
        Path(root, label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(listing.arrays[number]).save(Path(root, label, f"{number}.png"))
    return str(Path(root).resolve())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def close(found, expected, tolerance=1e-9):
    found = torch.as_tensor(found, dtype=torch.float64).detach()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def built(spec, folder="run"):
    """The loop of the spec's first trial, before its first step, with its stages trained."""
    from selfreg_ray.training.loop import Loop

    loops = []

    def worker(job, workers, stop):
        if job.record.kind == "trial":
            loops.append(Loop(job, workers))
            raise Killed
        return work(job, workers, stop)

    try:
        drive(spec, folder, worker=worker)
    except Killed:
        return loops[0]


def state(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)
