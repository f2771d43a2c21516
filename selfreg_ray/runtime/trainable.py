"""A job as a Tune Trainable. Its actor is reused, so torch and the data are loaded once."""

import time
from typing import Any

from ray import tune

from selfreg_ray.errors import Denied, Outage
from selfreg_ray.notices import Notice
from selfreg_ray.planning.ledger import store
from selfreg_ray.runtime import private
from selfreg_ray.runtime.hosts import InPlace, OnTrain
from selfreg_ray.runtime.nodes import away_from, bundle
from selfreg_ray.store.files import Folder
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Failed, Report, is_last

# How long a job that was stopped may take to end, before its actor is given up.
_STOPPING_SECONDS = 60


class Trial(tune.Trainable):
    _host: InPlace | OnTrain | None = None
    _unstored: Report | None = None
    _spoilt = False

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        job: Job = config["job"]
        if job.on_train:
            # The workers hold the CPUs. Were their driver to hold one, trials could deadlock.
            return tune.PlacementGroupFactory([{private.HEAD: 0.001}])
        selector = {"bundle_label_selector": [away_from(job.avoid)]} if job.avoid else {}
        return tune.PlacementGroupFactory([bundle(job.resources, job.gpus)], "PACK", **selector)

    def step(self) -> dict[str, Any]:
        job: Job = self.config["job"]
        if self._spoilt:  # Tune reuses no actor that has raised.
            raise RuntimeError("this process must end")
        if self._host is None:
            self._host = OnTrain(job) if job.on_train else InPlace(job)
        report, self._unstored = self._unstored or self._host.next_report(), None
        try:
            if getattr(report, "files", None) or getattr(report, "pictures", None):
                store(Folder(job.run, patience=0), job.record, report)
        except Outage as error:
            self._unstored = report
            time.sleep(1)
            return {"report": Notice("waiting for the storage", str(error))}
        except Denied as error:
            report = Failed.of(error)
        self._spoilt = isinstance(report, Failed) and report.fatal
        if is_last(report):
            self._host.close(_STOPPING_SECONDS)
        return {"report": report}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        host, self._host, self._unstored = self._host, None, None
        if host:
            host.close(_STOPPING_SECONDS)
        return not (host and host.is_running)

    def cleanup(self) -> None:
        if self._host:
            self._host.close(_STOPPING_SECONDS if isinstance(self._host, OnTrain) else 1)
