"""One configuration, without a search: for `selfreg train` and `selfreg_ray.trainer`."""

import atexit
import contextlib
import dataclasses
import io
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.methods.registry import load_method
from selfreg_ray.results.run import Run
from selfreg_ray.spec.load import SpecLike, load_spec, spec_label
from selfreg_ray.spec.ranges import holds
from selfreg_ray.spec.schema import Spec
from selfreg_ray.spec.settings import declared
from selfreg_ray.spec.space import Space
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.job import Job
from selfreg_ray.training.loop import Loop
from selfreg_ray.tuning.capacity import Capacity, cluster_nodes
from selfreg_ray.tuning.cluster import connected
from selfreg_ray.tuning.inheritance import require_same_method
from selfreg_ray.tuning.preparation import prepare

if TYPE_CHECKING:
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer


def single_spec(
    given: SpecLike, overrides: Mapping[str, Any], earlier: Run | None, trial: str | None
) -> Spec:
    """Fixes each searched parameter at its default, or at a run's winning value."""
    spec = load_spec(given, overrides)
    settings = load_method(spec.method).settings_type
    try:
        space = Space(settings, spec.params, spec.constraints)
    except InputError as error:
        raise InputError(f"{spec_label(given)}: {error}") from None
    params = space.fixed | space.defaults()
    if earlier:
        require_same_method(earlier, spec.method)
        flagged = {name: params[name] for name in space.fixed if f"params.{name}" in overrides}
        params |= earlier.trial(trial).params | flagged
    elif trial:
        raise InputError("--trial names a trial of the run that --from gives")
    values = {name: field.default for name, field in settings.model_fields.items()} | params
    fields = settings.model_fields
    params = {k: v for k, v in params.items() if holds(declared(fields[k], "when"), values)}
    alone = {"search.trials": 1, "search.confirm": 0, "resources.engine": "train"}
    return load_spec(spec, {"params": params, **alone})


def trainer(
    spec: SpecLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    run_config: "RunConfig | None" = None,
) -> "TorchTrainer":
    """The spec's defaults as a Ray Train trainer, whose checkpoints `load_model` opens.

    Unless the caller has started Ray, this starts or joins it, until the process ends.
    """
    prepared = prepare(single_spec(spec, overrides or {}, None, None), spec_label(spec))
    session = contextlib.ExitStack()
    session.enter_context(connected(address, prepared.spec.method, io.StringIO()))
    atexit.register(session.close)
    from selfreg_ray.tuning.torch_trainer import torch_trainer

    records = prepared.records(prepared.reference, id="0000", kind="trial")
    gpus = Capacity(prepared.spec.resources, cluster_nodes()).share(records[-1])
    jobs = [prepared.job(record, "", {}, gpus) for record in records]
    return torch_trainer(_train, {"jobs": jobs}, jobs[-1], run_config)


def _train(config: dict[str, list[Job]]) -> None:
    """Each worker keeps a run's folder of its own, and that of the first is the checkpoint."""
    import ray.train

    from selfreg_ray.tuning.torch_trainer import train_workers

    workers = train_workers(config["jobs"][0].gpus)
    with tempfile.TemporaryDirectory(prefix="selfreg-") as folder:
        if earlier := ray.train.get_checkpoint():
            earlier.to_directory(folder)
        run = RunFolder(folder)
        records = run.records()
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
