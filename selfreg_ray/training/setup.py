"""Turns a job into a method on a device, with its data and stages at hand."""

import os
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError

from selfreg_ray.data.images import Images
from selfreg_ray.data.overlap import without_overlap
from selfreg_ray.data.roles import changes, fingerprint, open_roles
from selfreg_ray.errors import InputError, Outage, SickNode
from selfreg_ray.methods import Context, Method, own_code
from selfreg_ray.methods.context import place
from selfreg_ray.methods.registry import load_method
from selfreg_ray.methods.workers import Workers
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.settings import explain
from selfreg_ray.store import exchange
from selfreg_ray.training.checkpoint import restore_model, restore_state, store_trunk
from selfreg_ray.training.job import Job

_opened: dict[object, dict[str, Images]] = {}


def local_device(gpus: float) -> torch.device:
    """Test clusters, whose nodes declare cards that they lack, set SELFREG_PRETEND_GPUS."""
    if not gpus or (os.environ.get("SELFREG_PRETEND_GPUS") and not torch.cuda.is_available()):
        return torch.device("cpu")
    try:
        return torch.device("cuda", torch.cuda.current_device())
    except (RuntimeError, AssertionError) as error:
        raise SickNode(
            f"it declares a GPU that torch {torch.__version__} cannot use ({str(error).strip()}); "
            "mend its driver or image, or set resources.gpus to 0"
        ) from None


def autocast(device: torch.device) -> torch.autocast:
    """bfloat16 on cards that compute in it. Weights change within a step, so none is cached."""
    enabled = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled, cache_enabled=False)


def open_data(job: Job) -> dict[str, Images]:
    """A process lists and checks its data once, however many trials it runs."""
    for name, source in job.backbone_sources.items():
        own_code.allow_backbone(name, source)
    exchange.use(job.folder if job.on_cluster else None)
    roles = load_method(job.record.method, job.method_source).roles
    key = job.data.model_dump_json(), tuple(roles.items()), job.run, job.created
    if key not in _opened:
        # The driver has read the same data, so whatever is wrong here may pass.
        try:
            opened = open_roles(job.data, roles)
        except (InputError, FileNotFoundError) as error:
            raise Outage(str(error)) from None
        found = {role: fingerprint(images) for role, images in opened.items()}
        if changed := changes(job.fingerprints, found, strictly=False):
            raise Outage(f"this node sees other data than the run began with: {changed[0]}")
        _opened[key] = without_overlap(opened)[0]
        for old in list(_opened)[:-4]:
            del _opened[old]
    return _opened[key]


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
    run, data = job.folder, open_data(job)
    try:
        settings = method_type.settings_type(**record.settings)
        reference = method_type.settings_type(**job.reference)
    except ValidationError as error:  # They were valid on the driver, so a file must be away.
        raise Outage(explain(error, "params")) from None
    stages = {
        method_type.former_names.get(name, name): restore_model(
            run.read_cached(file, job.created), device, run, file
        )
        for name, file in job.stages.items()
    }
    context = Context(
        data=data,
        image_size=job.data.image_size,
        load_size=job.data.load_size or job.data.image_size,
        holdout=job.data.holdout,
        search_seed=job.search_seed,
        seed=record.seed,
        reference=reference,
        objectives=[objective.name for objective in record.objectives],
        stages=stages,
        workers=workers,
        final=record.kind == "final",
        has_rivals=job.has_rivals,
    )
    torch.manual_seed(derive_seed(record.seed, "weights"))
    method = place(method_type(settings, context), device)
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
        state = safetensors.torch.load(job.folder.read(job.record.checkpoint))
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
