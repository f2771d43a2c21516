"""A search on many small images in tar shards on an S3 server, which a second node joins."""

import io
import os
import tarfile
import time

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import show
from benchmarks.faults import steps_begun
from tests.clusters import Cluster
from tests.servers import S3, family, kill, wait_for
from tests.support import SELFREG, saved, scripted

SIDE, IMAGES_A_SHARD = 16, 10_000


def _shard(number):
    rng, content = np.random.default_rng(number), io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for row, pixels in enumerate(
            rng.integers(256, size=(IMAGES_A_SHARD, SIDE, SIDE), dtype="u1")
        ):
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG")
            for suffix, data in (("jpg", file.getvalue()), ("cls", b"%d" % (row % 10))):
                member = tarfile.TarInfo(f"{number:03}{row:05}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def _peak_mib(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) / 1024


def many_shards(repeats):
    """The driver's memory is its peak resident size, with the mapped cache that it has touched."""
    with S3() as s3, open("log", "w") as log:
        written = 0
        for count in (100_000, 1_000_000):
            for number in range(written, written := count // IMAGES_A_SHARD):
                s3.fs.pipe(f"{s3.url}/set/train-{number:03}.tar", _shard(number))
            steps = {"epochs": 50, "pause": 1, "diary": os.path.abspath("diary")}
            data, x = {"source": f"{s3.url}/set"}, {"low": 0, "high": 1}
            saved(scripted({"trials": 2, "prune": False}, data=data, x=x, **steps))
            with Cluster() as cluster:
                cluster.add_node()
                line = [*SELFREG, "search", "spec.yaml", "--storage", f"{s3.url}/runs"]
                line += ["--address", cluster.address]
                environment, began = os.environ | cluster.client, time.time()
                driver = psutil.Popen(line, env=environment, stdout=log, stderr=log)
                try:
                    first = wait_for(steps_begun, 1500)[0]
                    joined = time.time()
                    node = cluster.add_node()
                    second = wait_for(lambda x=first.x: [s for s in steps_begun() if s.x != x])[0]
                    assert second.pid in [process.pid for process in family(node)]
                    memory = _peak_mib(driver.pid)
                finally:
                    kill(family(driver.pid))
            os.remove("diary")
            show(
                "many-shards",
                images=count,
                seconds_to_first_step=first.time - began,
                second_node_seconds=second.time - joined,
                driver_mib=memory,
            )
