"""One configuration, without a search: for `selfreg train` and `selfreg_ray.trainer`."""

import atexit
import contextlib
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from selfreg_ray.api.run import Run
from selfreg_ray.errors import InputError
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.inheritance import require_same_method
from selfreg_ray.planning.preparation import own_backbones, prepare
from selfreg_ray.runtime.cluster import connected
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.spec.load import SpecLike, load_spec, spec_label
from selfreg_ray.spec.ranges import holds
from selfreg_ray.spec.schema import Spec
from selfreg_ray.spec.settings import declared
from selfreg_ray.spec.space import Space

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
        for name in set(own_backbones(params)).difference(own_backbones(spec.params)):
            raise InputError(f"--from: that trial's backbone, {name}, is not among the spec's")
    elif trial:
        raise InputError("--trial names a trial of the run that --from gives")
    values = settings.defaults(params) | params
    fields = settings.model_fields
    params = {k: v for k, v in params.items() if holds(declared(fields[k], "when"), values)}
    alone = {
        "search.trials": 1,
        "search.confirm": 0,
        "search.first": [],
        "search.budget": None,
        "resources.engine": "train",
    }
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
    connection = session.enter_context(connected(address, prepared.spec, io.StringIO()))
    atexit.register(session.close)
    from selfreg_ray.runtime.standalone import train_jobs
    from selfreg_ray.runtime.torch_trainer import torch_trainer

    records = prepared.records(prepared.reference, id="0000", kind="trial")
    capacity = Capacity(prepared.spec.resources, cluster_nodes(), connection.may_grow)
    gpus = capacity.share(records[-1])
    jobs = [prepared.job(record, "", {}, gpus) for record in records]
    return torch_trainer(train_jobs, {"jobs": jobs}, jobs[-1], run_config)
