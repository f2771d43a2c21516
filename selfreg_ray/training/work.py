"""Runs a job to its end, and turns whatever goes wrong into a report."""

from collections.abc import Callable, Iterator

from selfreg_ray.methods.workers import Workers
from selfreg_ray.training.job import Job
from selfreg_ray.training.loop import Loop
from selfreg_ray.training.reports import Failed, Helped, Report
from selfreg_ray.training.scoring import score
from selfreg_ray.training.setup import build


def work(job: Job, workers: Workers, stop: Callable[[], bool]) -> Iterator[Report]:
    try:
        if job.helper:
            (score if job.scoring else build)(job, workers)
            yield Helped()
        elif job.scoring:
            yield score(job, workers)
        else:
            yield from Loop(job, workers, stop)
    except (Exception, SystemExit) as error:
        yield Failed.of(error, workers.count > 1)
