"""One configuration, without a search: for `selfreg train` and `selfreg_ray.trainer`."""

import atexit
import contextlib
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from selfreg_ray.api.run import Run
from selfreg_ray.errors import InputError
from selfreg_ray.methods import own_code
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.inheritance import require_same_method
from selfreg_ray.planning.preparation import alone, own_backbones, prepare, search_space
from selfreg_ray.runtime.cluster import connected
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.spec.joint import METHOD
from selfreg_ray.spec.load import SpecLike, load_spec, spec_label
from selfreg_ray.spec.schema import Spec

if TYPE_CHECKING:
    from ray.train import RunConfig
    from ray.train.torch import TorchTrainer


def single_spec(
    given: SpecLike, overrides: Mapping[str, Any], earlier: Run | None, trial: str | None
) -> Spec:
    """Fixes each searched parameter at its default, or at a run's winning value."""
    spec = load_spec(given, overrides)
    try:
        space = search_space(spec, list(map(load_method, spec.methods)))
    except InputError as error:
        raise InputError(f"{spec_label(given)}: {error}") from None
    if trial and not earlier:
        raise InputError("--trial names a trial of the run that --from gives")
    methods = dict(zip(spec.method_names, spec.methods, strict=True))
    method, params = spec.methods[0], space.values(space.defaults())
    if earlier:
        require_same_method(earlier, spec)
        record = earlier.trial(trial)
        name = own_code.short(record.method)
        if name not in methods and (record.kind == "trial" or own_code.is_own(record.method)):
            raise InputError(f"--from: that trial's method, {name}, is not among the spec's")
        method = methods.get(name, name)
        start = next((p for p in space.starts() if p.get(METHOD, name) == name), None)
        if record.kind == "trial" and start is not None:
            params = space.values(start) | record.params
        else:  # A baseline's settings do not follow from the spec's values alone.
            params = dict(record.settings)
        fixed = spec.params.keys() - space.searched.keys()
        params |= {name: spec.params[name] for name in fixed if f"params.{name}" in overrides}
        for name in set(own_backbones(params)).difference(own_backbones(spec.params)):
            raise InputError(f"--from: that trial's backbone, {name}, is not among the spec's")
    once = {"search.trials": 1, "search.confirm": 0, "search.budget": None}
    changes = alone(spec, method, load_method(method), params) | once
    return load_spec(spec, changes | {"resources.engine": "train"})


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
    connection = session.enter_context(connected(address, prepared.spec, io.StringIO()))
    atexit.register(session.close)
    from selfreg_ray.runtime.standalone import train_jobs
    from selfreg_ray.runtime.torch_trainer import torch_trainer

    records = prepared.trial_records(prepared.starts[0], "0000")
    capacity = Capacity(prepared.spec.resources, cluster_nodes(), connection.may_grow)
    gpus = capacity.gpu_fraction(records[-1])
    jobs = [prepared.job(record, "", {}, gpus) for record in records]
    return torch_trainer(train_jobs, {"jobs": jobs}, jobs[-1], run_config)
