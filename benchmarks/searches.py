"""The product against the Expert: whole searches, and the training loop without Ray."""

import contextlib
import json
import math
import os
import shutil
import statistics
from pathlib import Path

import torch

import selfreg_ray
from benchmarks.baselines.expert import Training
from benchmarks.common import module, show, spec_file, spread, timed
from selfreg_ray.methods.workers import Workers
from selfreg_ray.spec.load import load_spec
from selfreg_ray.training.loop import Loop
from selfreg_ray.training.reports import Trained
from selfreg_ray.training.setup import local_device
from selfreg_ray.training.work import work
from tests.support import drive

ON_CARD = torch.cuda.is_available()
# `scripts/gpu-kit` puts the first layers of VGG-16 here.
PACKED_ENCODER = "data/vgg16-start.safetensors"


def _choices(*values):
    return {"choices": list(values)}


_RESTYLING = {
    "lambda_reg": _choices(0.1, 1),
    "lr": _choices(0.05, 0.1),
    "lambda_s": _choices(1, 10),
    "texture": 0,
    "tint": 0,
    "decoder_steps": 200,
}
# A shipped spec, the settings that replace its own, and the epochs on a CPU and on a card.
CASES = {
    "selfreg": (
        "selfreg-mnist-m-cpu",
        _RESTYLING
        | {"encoder": "vgg16", "encoder_depth": 2, "decoder_lr": 5e-4, "epoch_steps": 40},
        (3, 40),
    ),
    "selfreg-shallow": ("selfreg-mnist-m-cpu", _RESTYLING, (3, 24)),
    "dino": (
        "dino-cifar10",
        {
            "crop_schedule": _choices("plain", "small"),
            "lr": _choices(1e-3, 2e-3, 3e-3, 4e-3),
            "backbone_args": {"width": 16},
            "local_crops": 8,
            "outputs": 256,
            "head_width": 256,
            "head_bottleneck": 64,
        },
        (2, 10),
    ),
    "fixbi": (
        "fixbi-mnist-m",
        {
            "lambda_sd": _choices(0.7, 0.9),
            "kappa": _choices(1, 2),
            "lr": _choices(1e-3, 3e-3),
            "guess_from": "augmented",
            "dann_steps": 500,
            "warmup": 0.5,
            "max_source_drop": 1,
            "min_class_share": 0,
        },
        (6, 12),
    ),
    "cyclegan": (
        "cyclegan-horse2zebra-small",
        {
            "generator": "omega",
            "residual": True,
            "lambda_cyc": _choices(5, 10, 15, 20),
            "lr": _choices(2e-4, 4e-4),
            "batch_size": 4,
            "discriminator_backbone": None,
            "discriminator_width": 32,
            "discriminator_depth": 2,
            "kid_backbone": "resnet18.a1_in1k",
            "max_kid_ratio": 1e9,
            "epoch_steps": 100 if ON_CARD else 15,
        },
        (2, 2),
    ),
}


def grid_spec(name):
    base, params, epochs = CASES[name]
    fixed = {
        k: v for k, v in load_spec(base).params.items() if not (isinstance(v, dict) and "low" in v)
    }
    params = fixed | params | {"epochs": epochs[ON_CARD]}
    if Path(PACKED_ENCODER).exists():  # Nothing can be downloaded.
        params |= {"encoder_weights": PACKED_ENCODER} if name == "selfreg" else {}
        params |= {"kid_backbone": "small_cnn"} if name == "cyclegan" else {}
    trials = math.prod(
        len(v["choices"]) for v in params.values() if isinstance(v, dict) and "choices" in v
    )
    overrides = {
        "params": params,
        "search": {"trials": trials, "prune": False, "confirm": 0},
        "resources": {"cpus": 2, "gpus": 1 / 8} if ON_CARD else {"gpus": 0},
        "data.test": None,
    }
    return spec_file(
        name, base, overrides | ({"data.validation.limit": 32} if name == "cyclegan" else {})
    )


def trained_stages(spec, jobs):
    """Trains what both sides get beforehand, and notes the jobs of the trials."""

    def worker(job, workers, stop):
        if job.record.kind == "stage":
            return work(job, workers, stop)
        jobs.append(job)
        return [Trained(state="diverged", reason="only the stages are trained here")]

    with contextlib.suppress(selfreg_ray.SearchError):
        drive(spec, f"{spec}-stages", {"resources.gpus": float(ON_CARD)}, worker=worker)
    return f"{spec}-stages"


def compare(name, repeats):
    """Each side's whole command, from a cold start and an empty cache, in turns."""
    spec = grid_spec(name)
    stages, ours, theirs = trained_stages(spec, []), [], []
    for repeat in range(repeats):
        cold = {"SELFREG_CACHE": os.path.abspath(f"cache-{repeat}")}
        words = ["search", spec, "--from", stages, "--name", repeat]
        ours.append(module("selfreg_ray", *words, env=cold)[0])
        shutil.rmtree(cold["SELFREG_CACHE"])
        seconds, output = module("benchmarks.baselines.expert", spec, stages, 2 * ON_CARD, env=cold)
        theirs.append(seconds)
    trials = selfreg_ray.open_run("runs/0").trials
    objective = trials[0].objectives[0].name
    show(
        f"search-{name}",
        ratio=spread([b / a for a, b in zip(ours, theirs, strict=True)]),
        seconds=ours,
        expert_seconds=theirs,
        mean_last_score=statistics.fmean(t.history[-1].metrics[objective] for t in trials),
        expert_mean_last_score=json.loads(output.splitlines()[-1])["mean_last"],
    )


def loops(repeats):
    """One trial that has the machine to itself, an epoch at a time after its first."""
    for name in CASES:
        jobs = []
        trained_stages(grid_spec(name), jobs)
        jobs[0].record.settings.update(epochs=repeats + 1, epoch_steps=60 if ON_CARD else 10)
        epochs = iter(Loop(jobs[0], Workers(local_device(jobs[0].gpus))))
        ours = [timed(next, epochs)[0] for _ in range(repeats + 1)][1:]
        expert = Training(jobs[0], 8 * ON_CARD)
        theirs = [timed(expert.epoch, number)[0] for number in range(repeats + 1)][1:]
        ratios = [b / a for a, b in zip(ours, theirs, strict=True)]
        show(f"loop-{name}", ratio=spread(ratios), seconds=ours, expert_seconds=theirs)
