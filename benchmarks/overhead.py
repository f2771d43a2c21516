"""What the platform costs around trials that cost almost nothing."""

import io
import os
import time

import psutil

import selfreg_ray
from benchmarks.baselines import documented
from benchmarks.common import module, show, spread, timed
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.runtime.cluster import connected
from selfreg_ray.spec.load import load_spec
from tests.servers import S3
from tests.support import CNN, tiny


def _spec(trials, **search):
    spec = tiny("source_only", {"trials": trials, **search}, data={"test": None})
    rates = {name: {"low": 1e-4, "high": 0.1, "log": True} for name in ("lr", "weight_decay")}
    return spec | {"params": {**CNN, **rates, "epochs": 3, "epoch_steps": 2, "batch_size": 8}}


def _machine_seconds():
    """Ray does not wait for its processes, so the whole, otherwise idle, machine is counted."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def tiny_trials(repeats):
    spec = _spec(8, prune=False)
    sides = {
        "cpu_seconds": lambda: selfreg_ray.search(spec, quiet=True),
        "documented_cpu_seconds": lambda: documented.search(
            prepare(load_spec(spec), "spec"), 8, os.path.abspath("documented")
        ),
    }
    spent = {name: [] for name in sides}
    for _ in range(repeats):
        for name, search in sides.items():
            with connected(None, None, io.StringIO()):
                time.sleep(3)  # Ray's own start is left out on both sides.
                before = _machine_seconds()
                search()
                spent[name].append(_machine_seconds() - before)
    show(
        "tiny-trials", ratio=spread([b / a for a, b in zip(*spent.values(), strict=True)]), **spent
    )


def warm_trial(repeats):
    """From one trial's start to the next's, with one actor."""
    means = []
    for _ in range(repeats):
        trials = selfreg_ray.search(_spec(60, prune=False, parallel=1), quiet=True).trials
        means.append((trials[-1].created - trials[9].created) / 50)
    show("warm-trial", seconds=spread(means))


def many_trials(repeats):
    # Six steps learn nothing, and the policy would have little to do if most trials were rejected.
    driver, options = {}, {"quiet": True, "overrides": {"params.reject_chance": False}}
    for count in (200, 2000):
        with connected(None, None, io.StringIO()):
            selfreg_ray.search(_spec(1), **options)
            before = time.process_time()
            seconds, run = timed(selfreg_ray.search, _spec(count), **options)
            driver[count] = (time.process_time() - before) / count
        show(
            "many-trials",
            trials=len(run.trials),
            seconds=seconds,
            driver_seconds_a_trial=driver[count],
        )
    show("many-trials", ratio=driver[2000] / driver[200])
    with S3() as s3:
        s3.fs.pipe(
            {
                f"{s3.url}/run/{n}": run.folder.read(n)
                for n in run.folder.names()
                if n.endswith(".json")
            }
        )
        for place, url in (("disk", run.url), ("s3", f"{s3.url}/run")):
            times = [module("selfreg_ray", "status", url)[0] for _ in range(repeats)]
            show("status", place=place, seconds=spread(times))


def start(repeats):
    show("help", seconds=spread([module("selfreg_ray", "--help")[0] for _ in range(5 * repeats)]))
