"""Starts a private Ray on this machine, or joins a cluster."""

import contextlib
import importlib
import io
import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import selfreg_ray
from selfreg_ray.errors import InputError
from selfreg_ray.methods.own_code import is_own
from selfreg_ray.planning.preparation import own_backbones
from selfreg_ray.runtime import private
from selfreg_ray.spec.schema import Spec

# Ray remembers a process's first token, so later searches in the same process reuse it.
_TOKEN = secrets.token_hex(32)
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Without the first, a node takes its routable address and listens on every interface.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    # There is no dashboard. Ray Train would look for its address for many seconds.
    "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:9",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": _TOKEN,
    # Workers that Ray starts ahead of time lack the runtime environment, and are never used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
WORKER_ENVIRONMENT = {
    # glibc would hand each freed activation back to the kernel, and fault it in a step later.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    # A task that checks a node holds no card, and must still see them.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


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


@dataclass(frozen=True)
class Connection:
    # Whether other nodes may join, and those that are there may leave.
    may_grow: bool
    # For temporary files. It is removed however the driver ends.
    folder: Path | None = None


_ours: list[Connection] = []


@contextlib.contextmanager
def connected(address: str | None, spec: Spec | None, log: io.StringIO) -> Iterator[Connection]:
    """Ray for the length of the block, with its messages in `log`.

    A Ray that the caller has started is used as it is, and left running.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        with chatter_to(log):
            yield _ours[-1] if _ours else Connection(may_grow=True)
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            environment(_QUIET | WORKER_ENVIRONMENT | ({} if address else _PRIVATE))
        )
        import ray

        stack.enter_context(chatter_to(log))
        folder = stack.enter_context(_watched_folder())
        stack.callback(ray.shutdown)
        options = {"log_to_driver": False, "configure_logging": False}
        on_termination = signal.getsignal(signal.SIGTERM)
        if address:
            _join(address, spec, options)
        else:
            _start(folder, options)
        if callable(on_termination) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)  # Ray has replaced the caller's.
        _ours.append(Connection(bool(address), folder))
        stack.callback(_ours.pop)
        yield _ours[-1]


@contextlib.contextmanager
def _watched_folder() -> Iterator[Path]:
    # The paths of Ray's sockets must be short.
    folder = tempfile.mkdtemp(prefix="selfreg-", dir="/tmp")
    line = [sys.executable, "-P", str(Path(__file__).with_name("watchdog.py"))]
    quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    # In a session of its own, it is spared the signals that a terminal sends to the driver's.
    with subprocess.Popen(
        [*line, str(os.getpid()), folder], stdin=subprocess.PIPE, start_new_session=True, **quiet
    ):
        yield Path(folder)


def _start(folder: Path, options: dict[str, Any]) -> None:
    import ray

    private.stay_on_loopback()
    # A head node asks the cloud metadata addresses where it runs, unless its home says so.
    (folder / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    home = str(Path.home())
    inherited = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
    with environment(inherited), private.without_services():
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
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else sys.maxsize
    return max(1, min(allowed, private.container_cpus()))


def _join(address: str, spec: Spec | None, options: dict[str, Any]) -> None:
    import ray

    if "://" in address:
        raise InputError(
            f"--address takes auto or HOST:PORT on a node of the cluster; to reach {address} "
            "from outside, use `selfreg submit`"
        )
    runtime: dict[str, Any] = {}
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # A submitted job has brought these.
        names = [*spec.methods, *own_backbones(spec.params)] if spec else []
        runtime = {"py_modules": shipped_modules(names), "env_vars": WORKER_ENVIRONMENT}
    try:
        ray.init(address=address, runtime_env=runtime, **options)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None


def shipped_modules(names: list[str]) -> list[str]:
    """What other nodes need a copy of: this package, and that of each `module:Name`."""
    modules = [selfreg_ray]
    for name in names:
        if is_own(name) and ".py:" not in name:
            modules.append(importlib.import_module(name.partition(":")[0].partition(".")[0]))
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
