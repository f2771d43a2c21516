"""Runs a job to its end, and turns whatever goes wrong into a report."""

import traceback
from collections.abc import Callable, Iterator

import torch

from selfreg_ray.errors import InputError
from selfreg_ray.methods.workers import Workers
from selfreg_ray.training.job import Job, Report
from selfreg_ray.training.loop import Loop
from selfreg_ray.training.scoring import score


def work(job: Job, workers: Workers, stop: Callable[[], bool]) -> Iterator[Report]:
    try:
        if job.scoring:
            yield score(job, workers.device)
        else:
            yield from Loop(job, workers, stop)
    except Exception as error:
        yield failure(error, workers.count > 1)


def failure(error: BaseException, has_peers: bool = False) -> Report:
    bad_input = isinstance(error, InputError)
    message = str(error).strip() if bad_input else f"{type(error).__name__}: {error}"
    return Report(
        state="failed",
        reason=message[:2000],
        details=None if bad_input else "".join(traceback.format_exception(error)),
        bad_input=bad_input,
        out_of_memory=isinstance(error, torch.OutOfMemoryError),
        # Gloo raises a plain RuntimeError when a peer has died.
        interrupted=has_peers
        and (isinstance(error, torch.distributed.DistError) or "gloo" in str(error).lower()),
    )
