"""Builds Ray Train's TorchTrainer for a trial."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from selfreg_ray.methods.workers import Workers
from selfreg_ray.runtime import private
from selfreg_ray.runtime.nodes import away_from, bundle
from selfreg_ray.training.job import Job
from selfreg_ray.training.setup import local_device, open_data


def torch_trainer(
    loop: Callable[[dict[str, Any]], None],
    config: dict[str, Any],
    job: Job,
    run: RunConfig | None,
) -> TorchTrainer:
    resources, gpus = job.resources, job.gpus
    per_worker = bundle(resources, gpus) | {"memory": job.mark}
    return TorchTrainer(
        loop,
        train_loop_config=config,
        scaling_config=ScalingConfig(  # type: ignore[call-arg]
            num_workers=resources.workers,
            use_gpu=gpus > 0,
            resources_per_worker=per_worker,
            label_selector=away_from(job.avoid) or None,
        ),
        torch_config=_Config(job=job),
        run_config=run,
    )


def train_workers(gpus: float) -> Workers:
    """Called on a worker of Ray Train."""
    return Workers.of_process_group(local_device(gpus))


class _Backend(private.torch_backend()):  # type: ignore[misc]
    """Workers of one node meet through a file: torch's TCP store listens on every interface."""

    folder: str | None = None

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # A cold node may decode for longer than its peers would wait in their first exchange.
        nodes = worker_group.execute(_prepared_node, backend_config.job)
        wanted = worker_group.get_resources_per_worker().get("GPU")
        backend = "nccl" if wanted and all(has_cuda for _, has_cuda in nodes) else "gloo"
        if len({node for node, _ in nodes}) > 1:
            super().on_start(worker_group, TorchConfig(backend))
            return
        self.folder = worker_group.execute_single(0, _temporary_folder)
        start, count = worker_group.execute_single_async, len(nodes)
        ray.get([start(rank, _join, backend, self.folder, rank, count) for rank in range(count)])

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config)
        if self.folder:
            worker_group.execute_single(0, shutil.rmtree, self.folder, ignore_errors=True)


def _join(backend: str, folder: str, rank: int, count: int) -> None:
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count)


def _temporary_folder() -> str:
    return tempfile.mkdtemp(dir=private.session_folder())


def _prepared_node(job: Job) -> tuple[str, bool]:
    with contextlib.suppress(Exception):  # The loop meets the same error, and reports it.
        open_data(job)
    return ray.get_runtime_context().get_node_id(), torch.cuda.is_available()


@dataclass
class _Config(TorchConfig):
    job: Job | None = None

    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend
