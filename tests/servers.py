"""Real S3 and Ray processes on loopback, for tests and benchmarks."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

import psutil

# With these, and a home that names a local provider, nothing looks beyond this machine.
GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ACCESS_KEY_ID": "dummy-access-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-that-must-not-be-stored",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=180, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{what} did not come within {seconds} s"
        time.sleep(0.05)
    return found


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def family(pid):
    """A process of ours and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Relay:
    """Forwards a port, so that an outage can be switched on without losing the server's data."""

    def __init__(self, port):
        self.down = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with contextlib.suppress(OSError):
            while (content := source.recv(2**16)) and not self.down:
                sink.sendall(content)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()


class S3(contextlib.ExitStack):
    """A new bucket, on moto or at SELFREG_TEST_S3, which is a server on loopback that takes the
    dummy keys. This process and its children use it until the block ends.
    """

    def __enter__(self):
        import s3fs

        super().__enter__()
        if given := os.environ.get("SELFREG_TEST_S3"):
            port = int(given.rstrip("/").rpartition(":")[2])
        else:
            port = free_port()
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self.callback(self.enter_context(subprocess.Popen(command, **quiet)).kill)
        wait_for(lambda: answers(port), what="the S3 server")
        self.relay = Relay(port)
        self.callback(self.relay.close)
        self.callback(os.environ.update, GUARDS)
        os.environ.update(GUARDS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.relay.port}")
        s3fs.S3FileSystem.clear_instance_cache()
        self.fs = s3fs.S3FileSystem(use_listings_cache=False)
        self.url = f"s3://test-{uuid.uuid4().hex[:12]}"
        self.fs.mkdir(self.url)
        return self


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
            subprocess.Popen([sys.executable, __file__], env=environment, cwd=self.home, **pipes)
        )
        self.callback(lambda: kill(family(self._process.pid)))
        self.address = self._add(num_cpus=0, include_dashboard=True, dashboard_port=port)[0]
        return self

    def add_node(self, cpus=1, gpus=0):
        """Returns the process id of the node's raylet."""
        return self._add(num_cpus=cpus, num_gpus=gpus)[1]

    def _add(self, **arguments):
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        line = next(line for line in self._process.stdout if line.startswith("node "))
        return json.loads(line.removeprefix("node "))


def _serve_nodes():
    from ray.cluster_utils import Cluster as RayCluster

    cluster = RayCluster()
    for number, line in enumerate(sys.stdin):
        os.environ["SELFREG_CACHE"] = os.path.abspath(f"cache-{number}")
        # Nodes that shared a folder would replace the job's files under each other.
        own = (
            {"temp_dir": os.path.abspath(str(number))}
            if number
            else {"dashboard_host": "127.0.0.1"}
        )
        node = cluster.add_node(
            wait=False, dashboard_agent_listen_port=free_port(), **own, **json.loads(line)
        )
        raylet = node.all_processes["raylet"][0].process.pid
        print("node", json.dumps([cluster.address, raylet]), flush=True)


if __name__ == "__main__":
    _serve_nodes()
