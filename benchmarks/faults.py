"""Kills drivers, actors and nodes at seeded random moments, and checks what was lost."""

import os
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

import safetensors.torch

import selfreg_ray
from benchmarks.common import show
from tests.servers import Cluster, family, kill, wait_for
from tests.support import SCRIPTED, SELFREG, saved, scripted

KILLS, STEP_SECONDS, INTERVAL, EPOCH_STEPS = 30, 0.1, 1, 25


def _steps():
    """The configuration, step, process and time of each step that has begun."""
    lines = Path("diary").read_text().split("\n")[:-1] if Path("diary").exists() else []
    return [
        (float(x), int(step), int(pid), float(at)) for x, _, step, pid, at in map(str.split, lines)
    ]


def _check(finished):
    """Every file that a record names loads, and no finished trial has changed."""
    run = selfreg_ray.open_run("runs/spec")
    for trial in run.trials:
        for name in filter(None, (trial.weights, trial.checkpoint)):
            try:
                safetensors.torch.load(run.folder.read(name))
            except FileNotFoundError:
                assert run.folder.record(trial.id) != trial, f"{name} is named and missing"
        if trial.finished:
            finished.setdefault(trial.id, (trial.params["x"], trial.history, time.time()))
    for name, (x, history, seen) in finished.items():
        assert run.records[name].history == history
        assert not [step for step in _steps() if step[0] == x and step[3] > seen]
    return run


def faults(repeats):
    rng, finished = random.Random(0), {}
    search = {"trials": 1000, "prune": False, "checkpoint_every": INTERVAL}
    steps = {"epochs": 2, "epoch_steps": EPOCH_STEPS, "pause": STEP_SECONDS}
    saved(scripted(search, x={"low": 0, "high": 1}, diary=os.path.abspath("diary"), **steps))
    with Cluster() as cluster, open("log", "w") as log:

        def start(*words):
            line = [*SELFREG, *words, "--address", cluster.address]
            return subprocess.Popen(line, env=os.environ | cluster.client, stdout=log, stderr=log)

        nodes = [cluster.add_node() for _ in range(2)]
        driver = start("search", "spec.yaml")
        victims = rng.sample(["driver", "actor", "node"] * (KILLS // 3), KILLS)
        try:
            for victim in victims:
                since = time.time() + 1
                wait_for(lambda since=since: (found := _steps()) and found[-1][3] > since)
                time.sleep(rng.uniform(0, 4))
                actor = _steps()[-1][2]
                if victim == "driver":
                    driver.kill()
                    driver.wait()
                    _check(finished)
                    driver = start("resume", "runs/spec", "--method", SCRIPTED)
                elif victim == "actor":
                    kill(family(actor))
                else:
                    node = next((n for n in nodes if actor in [p.pid for p in family(n)]), nodes[0])
                    kill(family(node))
                    nodes[nodes.index(node)] = cluster.add_node()
                _check(finished)
            begun = len(_check(finished).trials)
            wait_for(
                lambda: all(t.finished for t in selfreg_ray.open_run("runs/spec").trials[:begun])
            )
        finally:
            driver.kill()
    trials, last, redone = _check(finished).trials[:begun], {}, []
    for x, step, _, _ in _steps():
        if step <= last.get(x, -1):
            redone.append(last[x] - step + 1)
        last[x] = step
    show(
        "faults",
        kills=Counter(victims),
        trials=Counter(trial.state for trial in trials),
        restarts_with_steps_redone=len(redone),
        most_steps_redone=max(redone),
        steps_an_interval=round(INTERVAL / STEP_SECONDS),
    )
