"""Faults of mixed kinds at seeded moments of searches on two nodes, and what they cost."""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil

import selfreg_ray
from benchmarks.common import show
from tests.clusters import Cluster
from tests.servers import S3, family, fill, kill, small_disk, wait_for
from tests.support import SCRIPTED, SELFREG, class_folders, drive, saved, scripted

FAULTS, TRIALS, STEP_SECONDS, INTERVAL, EPOCH_STEPS = 100, 16, 0.2, 1, 30


class Begun(NamedTuple):
    x: float
    index: int
    pid: int
    time: float


def steps_begun():
    lines = Path("diary").read_text().split("\n")[:-1] if Path("diary").exists() else []
    rows = map(str.split, lines)
    return [Begun(float(x), int(index), int(pid), float(at)) for x, _, index, pid, at in rows]


class Bench:
    """A cluster with one search at a time. Each of `KINDS` is a method that causes that fault."""

    KINDS = (
        *("kill_driver", "kill_actor", "kill_node", "terminate_driver", "terminate_node"),
        *("storage_outage", "data_outage", "full_disk", "stall_actor", "stall_driver"),
    )

    def __init__(self, s3, cluster, disk, log):
        self.s3, self.cluster, self.disk, self.log = s3, cluster, disk, log
        self.rng, self.numbers = random.Random(0), itertools.count()
        self.nodes = [self._new_node() for _ in range(2)]
        self.drivers, self.url = [], None

    def _new_node(self):
        """Its cache is too small for the set, whose files are so read at every step."""
        cache = f"{self.disk}/{next(self.numbers)}"
        return self.cluster.add_node(SELFREG_CACHE=cache, SELFREG_CACHE_GIB="0.00002")

    def start(self, *words):
        line = [*SELFREG, *words, "--address", self.cluster.address]
        streams = {"stdout": self.log, "stderr": self.log}
        self.drivers.append(subprocess.Popen(line, env=os.environ | self.cluster.client, **streams))

    @property
    def actor(self):
        return steps_begun()[-1].pid

    def kill_driver(self, how=signal.SIGKILL):
        self.drivers[-1].send_signal(how)
        self.drivers[-1].wait(10)
        self.start("resume", self.url, "--method", SCRIPTED)

    def terminate_driver(self):
        self.kill_driver(signal.SIGTERM)

    def kill_actor(self):
        kill(family(self.actor))

    def kill_node(self, notice=0):
        actor = self.actor
        node = next((n for n in self.nodes if actor in [p.pid for p in family(n)]), self.nodes[0])
        processes = family(node)
        if notice:
            os.kill(node, signal.SIGTERM)
            time.sleep(notice)
        kill(processes)
        self.nodes[self.nodes.index(node)] = self._new_node()

    def terminate_node(self):
        self.kill_node(notice=2)

    def storage_outage(self):
        self.s3.relay.down = True
        time.sleep(self.rng.uniform(2, 9))
        self.s3.relay.down = False

    def data_outage(self):
        os.rename("set", "away")
        time.sleep(self.rng.uniform(2, 9))
        os.rename("away", "set")

    def full_disk(self):
        """The nodes' caches are lost too, and a new process has to open the data meanwhile."""
        for file in self.disk.glob("*/images/*/index"):
            file.unlink()
        filler = fill(self.disk)
        self.kill_actor()
        time.sleep(self.rng.uniform(6, 12))
        filler.unlink()

    def stall_actor(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(self.actor).suspend()

    def stall_driver(self):
        self.drivers[-1].send_signal(signal.SIGSTOP)
        time.sleep(self.rng.uniform(2, 9))
        self.drivers[-1].send_signal(signal.SIGCONT)

    def is_training(self):
        """Waits until one process has trained past a checkpoint, or the search has ended."""
        since = time.time()

        def settled():
            recent = [step for step in steps_begun()[-60:] if step.time > since]
            own = [step for step in recent if step.pid == recent[-1].pid]
            return len(own) * STEP_SECONDS > 2 * INTERVAL or self.drivers[-1].poll() is not None

        wait_for(settled, 300, "training")
        return self.drivers[-1].poll() is None


def _note_finished(url, finished):
    for trial in selfreg_ray.open_run(url).trials:
        if trial.finished:
            finished.setdefault(trial.id, (trial, time.time()))


def _count_harm(url, spec, finished, harm):
    run, steps = selfreg_ray.open_run(url), steps_begun()
    harm["trials"] += len(run.trials)
    harm["lost"] += TRIALS - sum(trial.state == "complete" for trial in run.trials)
    for name, (trial, seen) in finished.items():
        again = any(step.x == trial.params["x"] and step.time > seen for step in steps)
        harm["run_again"] += again or run.records[name].history != trial.history
    for trial in run.trials:
        calm = {f"params.{k}": v for k, v in (trial.params | {"pause": 0, "diary": None}).items()}
        alone = drive(spec, f"calm/{run.name}-{trial.id}", calm).trials[0]
        harm["other_scores"] += [e.metrics for e in alone.history] != [
            e.metrics for e in trial.history
        ]
    harm["files_left"] += len(run.folder.names("shared"))
    Path("diary").unlink()


def _ours(processes):
    """Those that a search starts, as against a cluster's own."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            found += [process] * (line.startswith("ray::Trial") or "runtime/watchdog.py" in line)
    return found


def faults(repeats):
    steps = {"epochs": 3, "epoch_steps": EPOCH_STEPS, "pause": STEP_SECONDS}
    ranges = {"x": {"low": 0, "high": 1}, "lr": {"low": 1e-3, "high": 0.1, "log": True}}
    search = {"trials": TRIALS, "prune": False, "checkpoint_every": INTERVAL, "stall": 12}
    data = {"source": class_folders("set", each=20)}
    spec = scripted(search, data=data, diary=os.path.abspath("diary"), **ranges, **steps)
    caused, harm, folders, seen = Counter(), Counter(), set(), set()
    with S3() as s3, small_disk("disk", 8) as disk, Cluster() as cluster, open("log", "w") as log:
        bench = Bench(s3, cluster, disk, log)
        waiting = bench.rng.sample(Bench.KINDS * (FAULTS // len(Bench.KINDS)), FAULTS)
        try:
            while waiting:
                seed, finished = harm["searches"], {}
                harm["searches"] += 1
                spec["search"]["seed"], bench.url = seed, f"{s3.url}/{seed}"
                bench.start("search", saved(spec), "--storage", s3.url, "--name", str(seed))
                while waiting and bench.is_training():
                    _note_finished(bench.url, finished)
                    watchdogs = _ours(family(bench.drivers[-1].pid))
                    folders |= {process.cmdline()[-1] for process in watchdogs}
                    seen.update(watchdogs)
                    caused[kind := waiting.pop()] += 1
                    print(time.strftime("%X"), kind, file=log, flush=True)
                    getattr(bench, kind)()
                assert bench.drivers[-1].wait() == 0, Path("log").read_text()[-3000:]
                _count_harm(bench.url, spec, finished, harm)
            time.sleep(30)
            seen.update(process for node in bench.nodes for process in family(node))
            left = len(_ours(seen)), sum(map(os.path.exists, folders))
        finally:
            for driver in bench.drivers:
                driver.kill()
    show("faults", caused=caused, **harm, processes_left=left[0], folders_left=left[1])
