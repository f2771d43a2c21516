"""How soon a whole command reaches the score at which the Expert's search ends.

Both sides search the same ranges from the same first point, on two cores, from a cold start and an
empty cache. Stages are trained beforehand for both. Expert's score is its best after any epoch.
"""

import contextlib
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import time

import selfreg_ray
from benchmarks.common import module, show, spec_file
from benchmarks.searches import grid_spec, trained_stages
from selfreg_ray.spec.load import load_spec

EXPERT_TRIALS = 16


def _log(low, high):
    return {"low": low, "high": high, "log": True}


# What replaces the grids of `searches.CASES`.
SPACES = {
    "selfreg": {
        "lambda_reg": _log(0.01, 10),
        "lr": _log(3e-3, 0.3),
        "lambda_s": 10,
        "epoch_steps": 12,
    },
    "dino": {
        "crop_schedule": "plain",
        "lr": _log(2e-4, 5e-2),
        "teacher_temperature": {"low": 0.02, "high": 0.08},
        "teacher_momentum": 0.9,
        "batch_size": 64,
        "local_crops": 2,
        "backbone_args": {"width": 8, "stride": 1},
    },
    "fixbi": {
        "lambda_sd": {"low": 0.55, "high": 0.9},
        "kappa": {"low": 0.5, "high": 2.5},
        "lr": _log(1e-3, 0.1),
        "guess_from": "plain",
        "warmup": 0.25,
        "epoch_steps": 12,
    },
    "cyclegan": {
        "lambda_cyc": _log(0.5, 20),
        "lr": _log(1e-4, 1e-2),
        "width": 8,
        "depth": 2,
        "blocks": 1,
        "discriminator_width": 16,
        "batch_size": 2,
        "epoch_steps": 20,
    },
}
# On CIFAR-10, so short a DINO learns nothing, and both sides would only race through noise.
_DIGITS = {"source": "generated://digits", "image_size": 16, "load_size": 32, "holdout": 0.2}
DATA = {"dino": {"data": _DIGITS}}
# A CycleGAN that does nothing has the best background, so it is scored by its translations.
OBJECTIVES = {"cyclegan": "kid"}


def _seconds_to(target, words, folder, most, environment):
    """Runs our search until an epoch scores as well as `target`. Infinite if none does in time."""
    line, began = [sys.executable, "-m", "selfreg_ray", *map(str, words)], time.time()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, env=os.environ | environment, **quiet) as search:
        times = []
        while not times and time.time() < began + most and search.poll() is None:
            time.sleep(2)
            with contextlib.suppress(selfreg_ray.InputError):
                run = selfreg_ray.open_run(folder)
                objective = run.manifest.objectives[0]
                wanted = objective.gain({objective.name: target})
                epochs = [epoch for trial in run.trials for epoch in trial.history]
                times = [epoch.time for epoch in epochs if objective.gain(epoch.metrics) >= wanted]
        assert not search.poll(), f"the search ended with status {search.poll()}"
        search.send_signal(signal.SIGTERM)
    return min(times, default=math.inf) - began


def time_to_quality(name, repeats):
    """With two seeds more than `repeats`. Our search is given up after as long as Expert took."""
    grid, rows = grid_spec(name), []
    params = load_spec(grid).params | SPACES[name] | {"epochs": 8}
    for seed in range(repeats + 2):
        search = {"trials": EXPERT_TRIALS, "confirm": 0, "objective": OBJECTIVES.get(name, [])}
        changes = {"params": params, "search": search | {"seed": seed}}
        spec = spec_file(f"seed-{seed}", grid, changes | DATA.get(name, {}))
        stages = trained_stages(spec, [])
        cold = {"SELFREG_CACHE": os.path.abspath(f"expert-cache-{seed}")}
        theirs, output = module("benchmarks.baselines.expert", spec, stages, 0, env=cold)
        target = json.loads(output.splitlines()[-1])["best"]
        words = ["search", spec, "--from", stages, "--name", seed, "--trials", 1000]
        cold = {"SELFREG_CACHE": os.path.abspath(f"cache-{seed}")}
        ours = _seconds_to(target, words, f"runs/{seed}", theirs, cold)
        rows.append(theirs / ours)
        show(f"quality-{name}", seed=seed, score=target, expert_seconds=theirs, seconds=ours)
    show(f"quality-{name}", median_ratio=statistics.median(rows), ratios=rows)
