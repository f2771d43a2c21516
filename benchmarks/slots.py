"""How busy a search keeps a cluster's slots, with trials that only sleep."""

import os
import time

import psutil

from benchmarks.common import show
from benchmarks.faults import steps_begun
from tests.clusters import Cluster
from tests.support import SELFREG, saved, scripted

NODES, SLOTS, TRIALS, EPOCHS, EPOCH_SECONDS = 4, 32, 160, 3, 10


def busy_slots(repeats):
    """Counted from when every slot has begun a trial, until the last trial begins."""
    sleeping = {"epochs": EPOCHS, "epoch_steps": 1, "pause": EPOCH_SECONDS}
    search, diary = {"trials": TRIALS, "prune": False}, os.path.abspath("diary")
    saved(scripted(search, x={"low": 0, "high": 1}, diary=diary, **sleeping))
    with Cluster() as cluster, open("log", "w") as log:
        for _ in range(NODES):
            cluster.add_node(cpus=SLOTS // NODES)
        line = [*SELFREG, "search", "spec.yaml", "--address", cluster.address]
        driver = psutil.Popen(line, env=os.environ | cluster.client, stdout=log, stderr=log)
        began, spent = time.time(), []
        while driver.status() != psutil.STATUS_ZOMBIE:
            spent.append((time.time(), sum(driver.cpu_times()[:2])))
            time.sleep(0.5)
        assert driver.wait() == 0
    steps = steps_begun()
    first = sorted({step.pid: step.time for step in reversed(steps)}.values())[SLOTS - 1]
    last = max(step.time for step in steps if step.index == 0)
    busy = sum(max(min(s.time + EPOCH_SECONDS, last) - max(s.time, first), 0) for s in steps)
    within = [(at, seconds) for at, seconds in spent if first <= at <= last]
    show(
        "slots",
        busy=busy / SLOTS / (last - first),
        driver_cores=(within[-1][1] - within[0][1]) / (within[-1][0] - within[0][0]),
        seconds_counted=last - first,
        seconds_until_all_began=first - began,
    )
