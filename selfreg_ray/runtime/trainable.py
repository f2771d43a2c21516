"""A job as a Tune Trainable. Its actor is reused, so torch and the data are loaded once."""

from typing import Any

from ray import tune

from selfreg_ray.planning.ledger import store
from selfreg_ray.runtime.hosts import InPlace, OnTrain
from selfreg_ray.store.files import Folder
from selfreg_ray.training.job import Job


class Trial(tune.Trainable):
    _host: InPlace | OnTrain | None = None

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        job: Job = config["job"]
        if job.on_train:
            # The workers hold the CPUs. Were their driver to hold one, trials could deadlock.
            return tune.PlacementGroupFactory([{"node:__internal_head__": 0.001}])
        return tune.PlacementGroupFactory([{"CPU": job.resources.cpus, "GPU": job.gpus}])

    def step(self) -> dict[str, Any]:
        job: Job = self.config["job"]
        if self._host is None:
            self._host = OnTrain(job) if job.on_train else InPlace(job)
            self._run = Folder(job.run, patient=True)
        report = self._host.next_report()
        store(self._run, job.record, report)
        if report.state:
            self.cleanup()
        return {"report": report}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        return True

    def cleanup(self) -> None:
        if self._host:
            self._host.close()
        self._host = None
