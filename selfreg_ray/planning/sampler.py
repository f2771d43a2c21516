"""Draws configurations that are valid and have not been tried."""

import functools
import random

import optuna
from optuna.trial import TrialState

from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results.study import Study, suggest
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.spec.space import Params
from selfreg_ray.store.records import Manifest, Record

# TPE favours what scored well, so in a small space it soon offers only repeats.
_SAMPLER_TRIES = 8
# An earlier search's best are trained again, so that they can win this one.
REPEATED_HINTS = 3


class Sampler(Study):
    # TPE passes over failed trials. Told as pruned, they mark their region as infeasible.
    failed_state = TrialState.PRUNED

    def __init__(self, search: PreparedSearch, manifest: Manifest, trials: list[Record]) -> None:
        reference = search.reference
        super().__init__(manifest, trials, reference.epochs - search.method.grace(reference))
        self._search = search
        self._seen = {canonical(trial.params) for trial in trials}
        self._leads = [search.first, *(hint.params for hint in manifest.hints[:REPEATED_HINTS])]
        for hint in manifest.hints[REPEATED_HINTS:]:
            if hint.metrics and canonical(hint.params) not in self._seen:
                scores = [hint.metrics[objective.name] or 0.0 for objective in search.objectives]
                told = self.ask(hint.params)
                told.set_constraint("guard", 0)
                self.optuna.tell(told, scores)

    def draw(self) -> tuple[Params, optuna.Trial] | None:
        """None when the space is used up."""
        drawn = self._draw()
        if drawn:
            self._seen.add(canonical(drawn[0]))
        return drawn

    def _draw(self) -> tuple[Params, optuna.Trial] | None:
        space = self._search.space
        for params in self._leads:
            if canonical(params) not in self._seen:
                return params, self.ask(params)
        for _ in range(_SAMPLER_TRIES):
            trial = self.ask()
            params = space.draw(functools.partial(suggest, trial))
            if canonical(params) not in self._seen and not space.problem(params):
                return params, trial
            self.optuna.tell(trial, state=TrialState.FAIL)
        rng = random.Random(f"{self._search.spec.search.seed} {len(self._seen)}")
        unseen = space.unseen(self._seen, rng)
        return None if unseen is None else (unseen, self.ask(unseen))
