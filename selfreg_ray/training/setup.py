"""Turns a job into a method on a device, with its data and stages at hand."""

import functools
from typing import Any

import safetensors.torch
import torch

from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import Role, changes, fingerprint, open_roles
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Context, Method, own_code
from selfreg_ray.methods.context import place
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.workers import Workers
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.schema import Data
from selfreg_ray.store.records import Fingerprint
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.checkpoint import restore_model, restore_state, store_trunk
from selfreg_ray.training.job import Job


def local_device(gpus: float) -> torch.device:
    # A Ray node may declare GPUs that it does not have, as test clusters do.
    if gpus > 0 and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16 on cards that compute in it. Weights change within a step, so none is cached."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def open_data(job: Job) -> dict[str, Images]:
    """A process lists and checks its data once, however many trials it runs."""
    for name, source in job.backbone_sources.items():
        own_code.allow_backbone(name, source)
    roles = load_method(job.record.method, job.method_source).roles
    opened, fingerprints = _open(job.data.model_dump_json(), tuple(roles.items()))
    if changed := changes(job.fingerprints, fingerprints):
        raise InputError(f"this node sees other data than the run began with: {changed[0]}")
    return opened


@functools.lru_cache(maxsize=4)
def _open(
    data: str, roles: tuple[tuple[str, Role], ...]
) -> tuple[dict[str, Images], dict[str, Fingerprint]]:
    opened = open_roles(Data.model_validate_json(data), dict(roles))
    return opened, {role: fingerprint(images) for role, images in opened.items()}


def build(job: Job, workers: Workers) -> Method[Any]:
    """The job's method, before its first step."""
    record, device = job.record, workers.device
    torch.set_num_threads(job.resources.cpus)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        # A trial that outgrows its share of a card then fails alone, and is given more.
        torch.cuda.set_per_process_memory_fraction(float(job.gpus), device)
    method_type = load_method(record.method, job.method_source)
    run = RunFolder(job.run, patient=True)
    context = Context(
        data=open_data(job),
        image_size=job.data.image_size,
        load_size=job.data.load_size or job.data.image_size,
        holdout=job.data.holdout,
        search_seed=job.search_seed,
        seed=record.seed,
        reference=method_type.settings_type(**job.reference),
        objectives=[objective.name for objective in record.objectives],
        stages={k: restore_model(run.read_cached(v), device, run) for k, v in job.stages.items()},
        workers=workers,
    )
    torch.manual_seed(derive_seed(record.seed, "weights"))
    method = place(method_type(method_type.settings_type(**record.settings), context), device)
    if workers.rank == 0 and hasattr(method, "model"):
        store_trunk(method.model, run)
    return method


def resume(method: Method[Any], job: Job, workers: Workers) -> int:
    """Puts the method at the record's checkpoint, and returns the step to go on from.

    That is 0 if the file is lost or cut: the steps follow from the seed, and can be made again.
    """
    if not job.record.checkpoint:
        return 0
    try:
        state = safetensors.torch.load(RunFolder(job.run, patient=True).read(job.record.checkpoint))
    except (FileNotFoundError, safetensors.SafetensorError):
        state = None
    if not all(workers.gather_objects(state is not None)) or state is None:
        return 0
    restore_state(method, state)
    return job.record.step


def peak_gpu_memory(device: torch.device) -> float:
    """The share of the card that this trial has needed, its CUDA context included."""
    if device.type != "cuda":
        return 0
    total: int = torch.cuda.get_device_properties(device).total_memory
    return (torch.cuda.max_memory_reserved(device) + 2**30) / total
