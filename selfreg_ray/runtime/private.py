"""Every use of a part of Ray that Ray does not promise to keep, for which its version is pinned."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

# The resource that only the head node has.
HEAD = "node:__internal_head__"


def stay_on_loopback() -> None:
    """Ray reads the variable for this once, on import, which the caller may have done already."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


@contextlib.contextmanager
def without_services() -> Iterator[None]:
    """Leaves out three processes that a private Ray has no use for, and that slow its start.

    They are the autoscaler, the forwarder of logs, and the dashboard's server. With the dashboard
    off, that server only gathers usage statistics.
    """
    from ray._private.node import Node

    unused = "start_monitor", "start_log_monitor", "start_api_server"
    with mock.patch.multiple(Node, **dict.fromkeys(unused, mock.DEFAULT)):
        yield


def actor_cache(controller: Any) -> Any:
    """Holds Tune's idle actors, up to a number for each kind of resources."""
    return controller._tune_controller._actor_cache


def container_cpus() -> int:
    from ray._private.utils import get_num_cpus

    return int(get_num_cpus(override_docker_cpu_warning=True))


def session_folder() -> str:
    """This node's folder of Ray's own temporary files."""
    from ray._private import worker

    return str(worker.global_worker.node.get_session_dir_path())


def torch_backend() -> Any:
    """The class that forms the process group of Ray Train's workers."""
    from ray.train.torch.config import _TorchBackend

    return _TorchBackend
