"""Every use of a part of Ray that Ray does not promise to keep, for which its version is pinned."""

from typing import Any

# The resource that only the head node has.
HEAD = "node:__internal_head__"


def stay_on_loopback() -> None:
    """Ray reads the variable for this once, on import, which the caller may have done already."""
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False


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
