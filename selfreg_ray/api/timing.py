"""Times a few real steps of a training, in this process."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import torch

from selfreg_ray.methods.workers import Workers
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.checkpoint import dump_model, dump_state
from selfreg_ray.training.loop import Loop
from selfreg_ray.training.setup import local_device, peak_gpu_memory

STEPS = 12
# No further step is timed once this has passed, but at least two are.
PATIENCE_SECONDS = 3


@dataclass(frozen=True)
class Timing:
    setup: float
    # All epochs with their scoring: alone, and after another trial has left what the two share.
    first: float
    later: float
    # One call of `evaluate`.
    scoring: float
    memory_bytes: int
    gpu_share: float
    weights_bytes: int
    checkpoint_bytes: int


def time_training(search: PreparedSearch, record: Record, folder: RunFolder, gpus: float) -> Timing:
    """Leaves the barely trained model in `folder`, where records that need it as a stage look."""
    device = local_device(gpus)

    def timed(action: Callable[..., object], *arguments: object) -> float:
        start = time.perf_counter()
        action(*arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    job = search.job(record, folder.url, record.stages, gpus)
    Loop(job, Workers(device))  # A worker's first trial also imports, downloads and decodes.
    start = time.perf_counter()
    loop = Loop(job, Workers(device))
    setup = time.perf_counter() - start
    loop.step(0)
    first, later = [], []
    # Later steps may cost more, as after FixBi's warm-up. The golden ratio spreads any number.
    for number in range(1, STEPS + 1):
        index = int(number * 0.618034 % 1 * loop.total_steps)
        first.append(timed(loop.step, index))
        later.append(timed(loop.step, index))
        if number > 1 and sum(first + later) > PATIENCE_SECONDS:
            break
    with torch.no_grad():
        scoring = timed(loop.method.eval().evaluate, 0)
        if scoring < PATIENCE_SECONDS:  # The first call may have imported a library.
            scoring = timed(loop.method.evaluate, 0)
    start = time.perf_counter()
    weights, checkpoint = dump_model(loop.method.export()), dump_state(loop.method)
    folder.write(record.id, weights)
    saving = time.perf_counter() - start
    ends = record.planned_epochs * scoring
    ends += saving * (1 if loop.method.keeps_last else record.planned_epochs)
    steps = loop.total_steps / search.spec.resources.workers
    return Timing(
        setup=setup,
        first=steps * statistics.fmean(first) + ends,
        later=steps * statistics.fmean(later) + ends,
        scoring=scoring,
        memory_bytes=psutil.Process().memory_info().rss,
        gpu_share=peak_gpu_memory(device),
        weights_bytes=len(weights),
        checkpoint_bytes=len(checkpoint),
    )
