"""Real storage servers on loopback, for tests and benchmarks."""

import contextlib
import os
import socket
import subprocess
import sys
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
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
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
            self.enter_context(serving(command, port))
        self.relay = Relay(port)
        self.callback(self.relay.close)
        self.callback(os.environ.update, GUARDS)
        os.environ.update(GUARDS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.relay.port}")
        s3fs.S3FileSystem.clear_instance_cache()
        self.fs = s3fs.S3FileSystem(use_listings_cache=False)
        self.url = f"s3://test-{uuid.uuid4().hex[:12]}"
        self.fs.mkdir(self.url)
        return self


@contextlib.contextmanager
def serving(command, port, **more):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **quiet, **more) as server:
        try:
            wait_for(lambda: answers(port), what=command[0])
            yield
        finally:
            kill(family(server.pid))


@contextlib.contextmanager
def small_disk(folder, mebibytes):
    """Mounts a file system that can be filled. Raises `PermissionError` unless that is allowed."""
    Path(folder).mkdir(exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={mebibytes}m", "tmpfs", folder]
    if subprocess.run(command, capture_output=True).returncode:
        raise PermissionError("mounting a small disk needs root")
    folder = Path(folder).resolve()
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Returns the file that takes up the rest of the disk."""
    with contextlib.suppress(OSError), open(disk / "filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    return disk / "filler"
