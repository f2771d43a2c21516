"""The loop of `selfreg_ray.trainer`, which reports to Ray Train and not to a search."""

import dataclasses
import shutil
import tempfile
from pathlib import Path

import ray.train

from selfreg_ray.errors import SearchError
from selfreg_ray.runtime.torch_trainer import train_workers
from selfreg_ray.store.run import RunFolder, record_file
from selfreg_ray.training.job import Job
from selfreg_ray.training.loop import Loop


def train_jobs(config: dict[str, list[Job]]) -> None:
    """Each worker keeps a run's folder of its own, and that of the first is the checkpoint."""
    workers = train_workers(config["jobs"][0].gpus)
    with tempfile.TemporaryDirectory(prefix="selfreg-") as folder:
        if earlier := ray.train.get_checkpoint():
            earlier.to_directory(folder)
        run, names = RunFolder(folder), [job.record.id for job in config["jobs"]]
        records = {name: run.record(name) for name in names if run.exists(record_file(name))}
        for job in config["jobs"]:
            record = records.setdefault(job.record.id, job.record)
            stages = {name: records[stage].weights or "" for name, stage in record.stages.items()}
            job = dataclasses.replace(job, record=record.model_copy(), run=folder, stages=stages)
            for own in () if record.finished else Loop(job, workers):
                if not own.epoch and not own.state:
                    continue  # Workers agree on the ends of epochs, and not on the time.
                report = workers.gather_objects(own)[0]
                for name, content in report.files.items():
                    run.write(name, content)
                for name in report.apply(record):
                    run.remove(name)
                run.save(record)
                if record.kind == "trial" and record.weights:
                    shutil.copy(Path(folder, record.weights), Path(folder, "model.safetensors"))
                metrics = {"training": record.id, "epoch": record.epochs - 1, "score": record.score}
                checkpoint = (
                    ray.train.Checkpoint.from_directory(folder) if workers.rank == 0 else None
                )
                ray.train.report(
                    metrics | (report.epoch.metrics if report.epoch else {}), checkpoint
                )
            if record.state != "complete":
                raise SearchError(f"{record.id} {record.state}: {record.reason}")
