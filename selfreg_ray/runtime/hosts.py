"""The two places where the loop runs: in the trial's own actor, or on Ray Train's workers.

Either way it trains on while the last report is stored and looked at, and at most one report waits.
"""

import asyncio
import contextlib
import math
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from selfreg_ray.errors import SickNode
from selfreg_ray.notices import Notice, listening
from selfreg_ray.runtime import private
from selfreg_ray.runtime.nodes import NODE_ID
from selfreg_ray.runtime.processes import here
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Failed, Report

_POLL_SECONDS = 0.05
_NOTICE_SECONDS = 2


class _Stopped(BaseException):
    """Ends a job in the midst of its set-up. No handler of a method's own may catch it."""


def _run(job: Job, send: Callable[[Report], None], stop: Callable[[], bool], group: bool) -> None:
    """With `group`, this is one of Ray Train's workers, whose process group has been formed."""
    sent, stepping = time.monotonic(), False

    def pass_on(notice: Notice) -> None:
        nonlocal sent, stepping
        if not group and stop():
            raise _Stopped
        first = not notice.topic and not stepping
        if first or time.monotonic() - sent > _NOTICE_SECONDS:
            send(notice)
            sent, stepping = time.monotonic(), stepping or first

    try:
        # Tune gives up on an actor that is slow to start, so torch is imported only now.
        from selfreg_ray.methods.workers import Workers
        from selfreg_ray.training.setup import local_device
        from selfreg_ray.training.work import work

        device = local_device(job.gpus)
    except (Exception, SystemExit) as error:
        reason = str(error) if isinstance(error, SickNode) else f"{type(error).__name__}: {error}"
        send(Failed("node", reason, Failed.of(error).details, fatal=True))
        return
    with contextlib.suppress(_Stopped), listening(pass_on):
        for report in work(job, (Workers.of_process_group if group else Workers)(device), stop):
            send(report)
            sent = time.monotonic()


class InPlace:
    def __init__(self, job: Job) -> None:
        self._reports: queue.Queue[Report] = queue.Queue(1)
        self._reports.put(here())
        self._stop = threading.Event()
        arguments = job, self._reports.put, self._stop.is_set, False
        self._thread = threading.Thread(target=_run, args=arguments, daemon=True)
        self._thread.start()

    def next_report(self) -> Report:
        while self._thread.is_alive() or not self._reports.empty():
            with contextlib.suppress(queue.Empty):
                return self._reports.get(timeout=1)
        return Failed("configuration", "its training ended without a result", fatal=True)

    def close(self, seconds: float = math.inf) -> None:
        self._stop.set()
        deadline = time.monotonic() + seconds
        while self._thread.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                self._reports.get_nowait()
            self._thread.join(0.002)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()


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
        beside = {NODE_ID: ray.get_runtime_context().get_node_id()}
        self._mailbox: Any = ray.remote(num_cpus=0, label_selector=beside)(_Mailbox).remote()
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
        return Failed("process", self._error)

    def close(self, seconds: float = math.inf) -> None:
        with contextlib.suppress(ray.exceptions.RayActorError):
            ray.get(self._mailbox.stop.remote())
        self._thread.join(None if seconds == math.inf else seconds)
        ray.kill(self._mailbox)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def _fit(self, job: Job) -> None:
        scratch = tempfile.mkdtemp(prefix="selfreg-train-", dir=private.session_folder())
        try:
            from ray.train import FailureConfig, RunConfig

            from selfreg_ray.runtime.torch_trainer import torch_trainer

            config = {"job": job, "mailbox": self._mailbox}
            # Ray Train would restart evicted workers from the checkpoint that the job began with.
            failures = FailureConfig(max_failures=0, max_preemption_failures=0)  # type: ignore[call-arg]
            run = RunConfig(name="trial", storage_path=scratch, failure_config=failures)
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
    import ray.train

    job, mailbox = config["job"], config["mailbox"]
    leads = ray.train.get_context().get_world_rank() == 0

    def send(report: Report) -> None:
        if isinstance(report, Failed) and not leads:
            ray.get(mailbox.put.remote(here()))  # So that a fault is laid at this node's door.
        if leads or isinstance(report, Failed):
            ray.get(mailbox.put.remote(report))
        if isinstance(report, Failed):
            # Raising makes Ray Train end the other workers, which would wait for this one.
            raise RuntimeError(report.reason)

    send(here())
    _run(job, send, lambda: leads and bool(ray.get(mailbox.stopped.remote())), group=True)
