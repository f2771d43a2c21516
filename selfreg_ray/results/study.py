"""Keeps an Optuna study in step with the records: for sampling, for ASHA and for users."""

import itertools
import math
import warnings
from collections.abc import Iterable
from typing import Any

import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from selfreg_ray.spec.ranges import Choices, Dimension, canonical
from selfreg_ray.spec.space import Params, dimension_of
from selfreg_ray.store.records import Manifest, Record

# ASHA keeps the best third at each rung. The first rung is a twelfth of the way through.
REDUCTION = 3
FIRST_RUNG = 1 / 12
# A quarter of the trials, within these bounds, are drawn before TPE takes over.
RANDOM_TRIALS = (4, 10)
# With Optuna's 24, TPE keeps to its first good region.
CANDIDATES = 6


def rungs(epochs: int) -> list[int]:
    """After how many of `epochs` a trial is judged."""
    first = max(1, math.ceil(epochs * FIRST_RUNG))
    steps = (first * REDUCTION**level for level in itertools.count())
    return list(itertools.takewhile(lambda rung: rung < epochs, steps))


def _choice(value: Any) -> Any:
    """Optuna's choices are scalars, so lists and mappings are given to it as JSON."""
    return canonical(value) if isinstance(value, list | dict) else value


def suggest(trial: optuna.Trial, name: str, dimension: Dimension) -> Any:
    if isinstance(dimension, Choices):
        options = [_choice(value) for value in dimension.choices]
        return dimension.choices[options.index(trial.suggest_categorical(name, options))]
    low, high, log = dimension.low, dimension.nearest(dimension.high), dimension.log
    if dimension.integer:
        return trial.suggest_int(name, int(low), int(high), step=int(dimension.step or 1), log=log)
    return dimension.nearest(trial.suggest_float(name, low, high, step=dimension.step, log=log))


class Study:
    failed_state = TrialState.FAIL

    def __init__(self, manifest: Manifest, trials: Iterable[Record], epochs: int = 1) -> None:
        """`epochs` is how many of a typical trial's come after its grace period."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        trials, search = list(trials), manifest.spec.search
        # A resumed search must not repeat the draws that it began with.
        seed = (search.seed + 7919 * len(trials)) % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if search.sampler == "tpe":
            # Grouping models conditional parameters together with those that they appear with.
            with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
                sampler = optuna.samplers.TPESampler(
                    seed=seed,
                    n_startup_trials=min(
                        max(search.trials // 4, RANDOM_TRIALS[0]), RANDOM_TRIALS[1]
                    ),
                    n_ei_candidates=CANDIDATES,
                    group=True,
                    multivariate=True,
                )
        self.optuna = optuna.create_study(
            study_name=manifest.name,
            directions=["maximize" if o.mode == "max" else "minimize" for o in manifest.objectives],
            sampler=sampler,
            pruner=optuna.pruners.SuccessiveHalvingPruner(
                min_resource=min(rungs(epochs), default=1), reduction_factor=REDUCTION
            ),
        )
        self._space = {name: dimension_of(value) for name, value in manifest.space.items()}
        self._open: dict[str, optuna.Trial] = {}
        for record in trials:
            self._replay(record)

    def ask(self, params: Params | None = None) -> optuna.Trial:
        """A new trial, which holds `params` if they are given."""
        if params is None:
            return self.optuna.ask()
        self.optuna.enqueue_trial({name: _choice(value) for name, value in params.items()})
        trial = self.optuna.ask()
        for name in params:
            suggest(trial, name, self._space[name])  # type: ignore[arg-type]
        return trial

    def begin(self, record: Record, trial: optuna.Trial) -> None:
        trial.set_user_attr("id", record.id)
        self._open[record.id] = trial

    def falls_behind(self, record: Record, epochs: int) -> bool:
        """Tells ASHA the best score of the first `epochs`, and returns its judgement."""
        if len(record.objectives) > 1 or epochs <= record.grace:
            return False
        objective, trial = record.objectives[0], self._open[record.id]
        allowed = [epoch.metrics for epoch in record.history[:epochs] if not epoch.breach]
        gain = max(map(objective.gain, allowed), default=-math.inf)
        trial.report(gain if objective.mode == "max" else -gain, epochs - record.grace)
        return epochs < record.planned_epochs and trial.should_prune()

    def end(self, record: Record) -> None:
        trial = self._open.pop(record.id)
        trial.set_constraint("guard", float(record.state in ("diverged", "rejected", "failed")))
        if record.state == "complete":
            self.optuna.tell(trial, [record.metrics[o.name] or 0.0 for o in record.objectives])
        else:
            state = self.failed_state if record.state == "failed" else TrialState.PRUNED
            self.optuna.tell(trial, state=state)

    def _replay(self, record: Record) -> None:
        self.begin(record, self.ask(record.params))
        for epochs in range(1, record.epochs + 1):
            self.falls_behind(record, epochs)
        if record.finished:
            self.end(record)
