"""A run's trials as an Optuna study."""

from collections.abc import Iterable, Mapping
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState

from selfreg_ray.spec.ranges import Choices, Dimension, canonical
from selfreg_ray.spec.space import dimension_of
from selfreg_ray.store.records import Manifest, Record

_STATES = {
    "complete": TrialState.COMPLETE,
    "failed": TrialState.FAIL,
    "pending": TrialState.RUNNING,
    "running": TrialState.RUNNING,
}


def as_choice(value: Any) -> Any:
    """Optuna's choices are scalars, so lists and mappings are given to it as JSON."""
    return canonical(value) if isinstance(value, list | dict) else value


def distribution(dimension: Dimension) -> distributions.BaseDistribution:
    if isinstance(dimension, Choices):
        return distributions.CategoricalDistribution(list(map(as_choice, dimension.choices)))
    low, high, log = dimension.low, dimension.nearest(dimension.high), dimension.log
    if dimension.integer:
        return distributions.IntDistribution(int(low), int(high), log, int(dimension.step or 1))
    return distributions.FloatDistribution(low, high, log, dimension.step)


def suggest(trial: optuna.Trial, name: str, dimension: Dimension) -> Any:
    given: Any = distribution(dimension)
    if isinstance(dimension, Choices):
        return dimension.choices[
            given.choices.index(trial.suggest_categorical(name, given.choices))
        ]
    ask = trial.suggest_int if dimension.integer else trial.suggest_float
    return dimension.nearest(ask(name, given.low, given.high, step=given.step, log=given.log))


def new_study(
    manifest: Manifest, sampler: optuna.samplers.BaseSampler | None = None
) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    directions: list[Any] = [
        "maximize" if o.mode == "max" else "minimize" for o in manifest.objectives
    ]
    return optuna.create_study(study_name=manifest.name, directions=directions, sampler=sampler)


def study_of(manifest: Manifest, trials: Iterable[Record]) -> optuna.Study:
    study = new_study(manifest)
    study.add_trials(frozen(trial, manifest.space) for trial in trials)
    return study


def frozen(
    trial: Record, space: Mapping[str, dict[str, Any]], state: TrialState | None = None
) -> FrozenTrial:
    """A paused trial counts as pruned, and one that went wrong as breaking a constraint."""
    state = state or _STATES.get(trial.state, TrialState.PRUNED)
    curve, best = {}, None
    for epoch in trial.history if len(trial.objectives) == 1 else ():
        best = epoch if epoch.is_best else best
        if best:
            curve[epoch.number + 1] = best.metrics[trial.objectives[0].name] or 0.0
    values = [trial.metrics.get(objective.name) or 0.0 for objective in trial.objectives]
    dimensions: dict[str, Any] = {name: dimension_of(space[name]) for name in trial.params}
    made = optuna.trial.create_trial(
        state=state,
        values=values if state == TrialState.COMPLETE else None,
        params={name: as_choice(value) for name, value in trial.params.items()},
        distributions={name: distribution(dimension) for name, dimension in dimensions.items()},
        user_attrs={"id": trial.id},
        intermediate_values=curve,
    )
    made.set_constraint("guard", float(trial.state in ("diverged", "rejected", "failed")))
    return made
