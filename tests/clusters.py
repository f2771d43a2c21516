"""Real Ray clusters on loopback, for tests and benchmarks."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.servers import GUARDS, answers, family, free_port, kill, wait_for

_FAKE = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_FAKE_HEAD = "f" * 51 + "00000"


def guarded_environment(home):
    """For a process that starts Ray by itself."""
    Path(home, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    guards = {name: value for name, value in GUARDS.items() if name != "AWS_ENDPOINT_URL"}
    return {
        **GUARDS,
        "HF_HOME": str(Path.home() / ".cache/huggingface"),
        **os.environ,
        **guards,
        "HOME": str(home),
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }


class Cluster(contextlib.ExitStack):
    """A head without CPUs, and worker nodes that each have a cache of their own."""

    def __enter__(self):
        super().__enter__()
        self.home = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        self.callback(shutil.rmtree, self.home, ignore_errors=True)
        environment = guarded_environment(self.home) | {
            "RAY_TMPDIR": self.home,
            "SELFREG_PRETEND_GPUS": "1",
        }
        self.token = environment["RAY_AUTH_TOKEN"]
        self.client = {name: environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        port = free_port()
        self.dashboard = f"http://127.0.0.1:{port}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = self.enter_context(
            subprocess.Popen(
                [sys.executable, "-m", __name__], env=environment, cwd=self.home, **pipes
            )
        )
        self.callback(lambda: kill(family(self._process.pid)))
        self.address = self._add(num_cpus=0, include_dashboard=True, dashboard_port=port)[0]
        return self

    def add_node(self, cpus=1, gpus=0, **variables):
        """Returns the process id of the node's raylet."""
        return self._add(num_cpus=cpus, num_gpus=gpus, variables=variables)[1]

    def _add(self, **arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        line = next(line for line in self._process.stdout if line.startswith("node "))
        return json.loads(line.removeprefix("node "))


class Autoscaled(contextlib.ExitStack):
    """A head without CPUs, under Ray's own autoscaler, which starts workers on this machine."""

    def __init__(self, most, **resources):
        super().__init__()
        self._types = {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"object_store_memory": 10**8, **resources},
                "node_config": {},
                "min_workers": 0,
                "max_workers": most,
            },
        }
        self._most = most

    def __enter__(self):
        super().__enter__()
        self.home = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        self.callback(shutil.rmtree, self.home, ignore_errors=True)
        port = free_port()
        self.address = f"127.0.0.1:{port}"
        Path(self.home, "cluster.yaml").write_text(json.dumps(self._launcher_file()))
        environment = guarded_environment(self.home) | {
            "RAY_TMPDIR": self.home,
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
            "SELFREG_PRETEND_GPUS": "1",
            "SELFREG_CACHE": f"{self.home}/cache",
        }
        self.client = {name: environment[name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")}
        line = ["ray", "start", "--head", "--block", "--num-cpus=0", f"--port={port}"]
        line += ["--include-dashboard=false", "--autoscaling-config=cluster.yaml"]
        line += [f"--object-store-memory={10**8}", "--min-worker-port=0", "--max-worker-port=0"]
        log = self.enter_context(open("autoscaler.txt", "w"))
        self._process = self.enter_context(
            subprocess.Popen(line, env=environment, cwd=self.home, stdout=log, stderr=log)
        )
        self.callback(lambda: kill(family(self._process.pid)))
        wait_for(lambda: answers(port) and self._raylets(), what="the head")
        return self

    def workers(self):
        return [p for p in self._raylets() if p.ppid() != self._process.pid]

    def _raylets(self):
        found = []
        for process in family(self._process.pid):
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.name() == "raylet" and process.status() != "zombie")
        return found

    def _launcher_file(self):
        provider = {"type": "external", "module": _FAKE, "head_node_id": _FAKE_HEAD}
        switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
        provider |= dict.fromkeys([*switches, "launch_multiple"], True)
        commands = ["initialization", "setup", "head_setup", "worker_setup"]
        commands += ["head_start_ray", "worker_start_ray"]
        return {
            "cluster_name": "test",
            "cluster_synced_files": [],
            "file_mounts_sync_continuously": False,
            "max_workers": self._most,
            "idle_timeout_minutes": 0.25,
            "upscaling_speed": 10,
            "provider": provider | {"gcs_address": self.address},
            "available_node_types": self._types,
            "head_node_type": "ray.head.default",
            **{name: {} for name in ("auth", "docker", "file_mounts")},
            **{f"{name}_commands": [] for name in commands},
        }


def _serve_nodes():
    from ray.cluster_utils import Cluster as RayCluster

    from selfreg_ray.runtime.cluster import environment

    cluster = RayCluster()
    for number, line in enumerate(sys.stdin):
        os.environ["SELFREG_CACHE"] = os.path.abspath(f"cache-{number}")
        # Nodes that shared a folder would replace the job's files under each other.
        own = (
            {"temp_dir": os.path.abspath(str(number))}
            if number
            else {"dashboard_host": "127.0.0.1"}
        )
        arguments = json.loads(line)
        with environment(arguments.pop("variables", {})):
            node = cluster.add_node(
                wait=False, dashboard_agent_listen_port=free_port(), **own, **arguments
            )
        raylet = node.all_processes["raylet"][0].process.pid
        print("node", json.dumps([cluster.address, raylet]), flush=True)


if __name__ == "__main__":
    _serve_nodes()
