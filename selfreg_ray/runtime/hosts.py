"""The two places where the loop runs: in the trial's own actor, or on Ray Train's workers.

Either way it trains on while the last report is stored and judged, and at most one report waits.
"""

import asyncio
import contextlib
import queue
import shutil
import tempfile
import threading
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from selfreg_ray.training.job import Job, Report

_POLL_SECONDS = 0.05


class InPlace:
    def __init__(self, job: Job) -> None:
        self._reports: queue.Queue[Report] = queue.Queue(1)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(job,), daemon=True)
        self._thread.start()

    def next_report(self) -> Report:
        return self._reports.get()

    def close(self) -> None:
        self._stop.set()
        while self._thread.is_alive():
            with contextlib.suppress(queue.Empty):
                self._reports.get_nowait()
            self._thread.join(0.002)

    def _run(self, job: Job) -> None:
        # Tune gives up on an actor that is slow to start, so torch is imported only now.
        from selfreg_ray.methods.workers import Workers
        from selfreg_ray.training.setup import local_device
        from selfreg_ray.training.work import work

        for report in work(job, Workers(local_device(job.gpus)), self._stop.is_set):
            self._reports.put(report)


class _Mailbox:
    """Dies with the trial's actor, and so ends workers whose trial is gone."""

    def __init__(self) -> None:
        self._reports: asyncio.Queue[Report] = asyncio.Queue(1)
        self._stopped = False

    async def put(self, report: Report) -> None:
        if not self._stopped:
            await self._reports.put(report)

    async def get(self) -> Report:
        return await self._reports.get()

    async def stop(self) -> None:
        self._stopped = True
        while not self._reports.empty():
            self._reports.get_nowait()
            await asyncio.sleep(0)

    async def stopped(self) -> bool:
        return self._stopped


class OnTrain:
    """Ray Train does not free a killed trainer's workers, so they are asked to stop."""

    def __init__(self, job: Job) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=here)(_Mailbox).remote()
        self._error = "its workers ended without a result"
        self._thread = threading.Thread(target=self._fit, args=(job,), daemon=True)
        self._thread.start()

    def next_report(self) -> Report:
        pending = self._mailbox.get.remote()
        while self._thread.is_alive():
            if ray.wait([pending], timeout=_POLL_SECONDS)[0]:
                break
        if ray.wait([pending], timeout=1)[0]:
            return ray.get(pending)
        return Report(state="failed", reason=self._error, interrupted=True)

    def close(self) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(self._mailbox.stop.remote())
        self._thread.join()
        ray.kill(self._mailbox)

    def _fit(self, job: Job) -> None:
        from ray.train import RunConfig

        from selfreg_ray.runtime.torch_trainer import torch_trainer

        scratch = tempfile.mkdtemp(prefix="selfreg-train-")
        try:
            config = {"job": job, "mailbox": self._mailbox}
            run = RunConfig(name="trial", storage_path=scratch)
            torch_trainer(_report_to_mailbox, config, job, run).fit()
        except Exception as error:
            self._error = str(error)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def free_workers(job: Job) -> None:
    """After a trial's actor has died. Ray Train does this itself only where the dashboard runs."""
    for name, group in ray.util.placement_group_table().items():
        if group["state"] != "REMOVED" and group["bundles"][0].get("memory") == job.mark:
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))


def _report_to_mailbox(config: dict[str, Any]) -> None:
    from selfreg_ray.runtime.torch_trainer import train_workers
    from selfreg_ray.training.work import work

    job, mailbox = config["job"], config["mailbox"]
    workers = train_workers(job.gpus)

    def stop() -> bool:
        return workers.rank == 0 and bool(ray.get(mailbox.stopped.remote()))

    for report in work(job, workers, stop):
        if workers.rank == 0 or report.state == "failed":
            ray.get(mailbox.put.remote(report))
        if report.state == "failed":
            # Raising makes Ray Train end the other workers, which would wait for this one.
            raise RuntimeError(report.reason)
