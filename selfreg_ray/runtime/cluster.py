"""Starts a private Ray on this machine, or joins a cluster."""

import contextlib
import importlib
import io
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import selfreg_ray
from selfreg_ray.errors import InputError
from selfreg_ray.methods.registry import is_built_in

# Ray remembers a process's first token, so later searches in the same process reuse it.
_TOKEN = secrets.token_hex(32)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}
# Without the first, a node takes its routable address and listens on every interface.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
# glibc would hand each freed activation back to the kernel, and fault it in again a step later.
WORKER_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def connected(address: str | None, method: str, log: io.StringIO) -> Iterator[None]:
    """Ray for the length of the block, with its messages in `log`.

    A Ray that the caller has started is used as it is, and left running.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        with chatter_to(log):
            yield
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            environment(_QUIET | ({} if address else _PRIVATE | WORKER_ENVIRONMENT))
        )
        import ray

        stack.enter_context(chatter_to(log))
        # The paths of Ray's sockets must be short.
        folder = Path(tempfile.mkdtemp(prefix="selfreg-", dir="/tmp"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(ray.shutdown)
        options = {"log_to_driver": False, "configure_logging": False}
        on_termination = signal.getsignal(signal.SIGTERM)
        if address:
            _join(address, method, options)
        else:
            _start(folder, options)
        if callable(on_termination) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)  # Ray has replaced the caller's.
        yield


def _start(folder: Path, options: dict[str, Any]) -> None:
    import ray
    from ray._private import ray_constants

    # Ray reads this once, on import, which the caller may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # A head node asks the cloud metadata addresses where it runs, unless its home says so.
    (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    home = str(Path.home())
    inherited = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    with environment(inherited):
        ray.init(
            address="local",
            num_cpus=local_cpus(),
            include_dashboard=False,
            object_store_memory=2**30,
            _temp_dir=str(folder),
            runtime_env={"env_vars": {"HOME": home}},
            **options,
        )


def local_cpus() -> int:
    """Ray counts a container's CPUs, but not those that `taskset` or Slurm leave a process."""
    from ray._private.utils import get_num_cpus

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else sys.maxsize
    return max(1, min(allowed, int(get_num_cpus(override_docker_cpu_warning=True))))


def _join(address: str, method: str, options: dict[str, Any]) -> None:
    import ray

    if "://" in address:
        raise InputError(
            f"--address takes auto or HOST:PORT on a node of the cluster; to reach {address} "
            "from outside, use `selfreg submit`"
        )
    runtime: dict[str, Any] = {}
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # A submitted job has brought these.
        runtime = {"py_modules": shipped_modules(method), "env_vars": WORKER_ENVIRONMENT}
    try:
        ray.init(address=address, runtime_env=runtime, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None


def shipped_modules(method: str | None) -> list[str]:
    """What other nodes need a copy of: this package, and a `module:Class` method's."""
    modules = [selfreg_ray]
    if method and not is_built_in(method) and ".py:" not in method:
        modules.append(importlib.import_module(method.partition(":")[0].partition(".")[0]))
    places = [next(iter(getattr(m, "__path__", [])), None) or m.__file__ for m in modules]
    return list(dict.fromkeys(map(str, places)))


@contextlib.contextmanager
def chatter_to(log: io.StringIO) -> Iterator[None]:
    import ray.tune  # noqa: F401  (Importing installs the handlers that are replaced below.)

    handler = logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.air")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\.|optuna\.")
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
