"""Draws configurations that are valid and have not been tried."""

import functools
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import optuna
from optuna.exceptions import ExperimentalWarning
from optuna.trial import TrialState

from selfreg_ray.planning.predictor import Predictor
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results.study import as_choice, frozen, new_study, suggest
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.spec.space import Params, Space
from selfreg_ray.store.records import Manifest, Record

CANDIDATES, OPTIMISM = 1000, 1.5
_REUSE_AFTER, _MOST_REUSE = 30, 8
# TPE favours what scored well, so in a small space it soon offers only repeats.
_SAMPLER_TRIES = 8
# A quarter of the trials, within these bounds, are drawn at random before TPE takes over.
_RANDOM_TRIALS = (4, 10)
# With Optuna's 24, TPE keeps to its first good region.
_TPE_CANDIDATES = 6
_GRID_LIMIT = 20_000


class PredictingSampler(optuna.samplers.BaseSampler):
    """Takes the random candidate whose end is predicted best, with a bonus for what is unknown."""

    def __init__(
        self, predictor: Predictor, space: Space, is_new: Callable[[Params], bool], seed: int
    ) -> None:
        self._predictor, self._space, self._is_new = predictor, space, is_new
        self._rng = np.random.default_rng(seed)
        self._chosen: Params = {}
        self._ranked: Iterator[np.ndarray] = iter(())
        self._ranked_until = 0

    def before_trial(self, study: optuna.Study, trial: optuna.trial.FrozenTrial) -> None:
        predictor = self._predictor
        # Late in a long search one more score changes little, so a ranking serves for several.
        if trial.number >= self._ranked_until:
            draws = predictor.encoding.draws(CANDIDATES, self._rng)
            informed = predictor.is_informed
            self._ranked = predictor.best_first(draws, OPTIMISM) if informed else iter(draws)
            self._ranked_until = trial.number + min(1 + trial.number // _REUSE_AFTER, _MOST_REUSE)
        for draw in self._ranked:
            self._chosen = predictor.encoding.values(draw)
            if self._is_new(self._space.draw(lambda name, _: self._chosen[name])):
                break

    def infer_relative_search_space(self, study: Any, trial: Any) -> dict[str, Any]:
        return {}

    def sample_relative(self, study: Any, trial: Any, search_space: Any) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: Any, trial: Any, param_name: str, param_distribution: Any
    ) -> Any:
        return as_choice(self._chosen[param_name])


class Sampler:
    def __init__(
        self, search: PreparedSearch, manifest: Manifest, trials: list[Record], predictor: Predictor
    ) -> None:
        limits = search.spec.search
        self._search, self._manifest = search, manifest
        self._seen = {canonical(trial.params) for trial in trials}
        self._leads = [*search.starts, *search.own_first, *(hint.params for hint in manifest.hints)]
        # A resumed search must not repeat the draws that it began with.
        seed = (limits.seed + 7919 * len(trials)) % 2**32
        several = len(search.objectives) > 1
        self._kind = "tpe" if limits.sampler == "auto" and several else limits.sampler
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
        if self._kind == "auto":
            sampler = PredictingSampler(predictor, search.space, self._is_new, seed)
        elif self._kind == "tpe":
            sampler = _tpe(seed, limits.trials)
        self._study = new_study(manifest, sampler)
        self._asked: dict[str, optuna.Trial] = {}

    def draw(self) -> Params | None:
        """None when the space is used up."""
        params = next(filter(self._is_new, itertools.chain(self._leads, self._offers())), None)
        if params is not None:
            self._seen.add(canonical(params))
        return params

    def tell(self, trial: Record) -> None:
        """Only TPE learns through the study. A trial is told again each time it has gone on."""
        if self._kind == "tpe" and trial.state not in ("pending", "running"):
            if asked := self._asked.pop(canonical(trial.params), None):
                self._study.tell(asked, state=TrialState.FAIL)
            # TPE passes over failed trials. Told as pruned, they mark their region as infeasible.
            state = TrialState.PRUNED if trial.state == "failed" else None
            self._study.add_trial(frozen(trial, self._manifest.space, state))

    def _is_new(self, params: Params) -> bool:
        return canonical(params) not in self._seen and not self._search.space.problem(params)

    def _offers(self) -> Iterator[Params]:
        space = self._search.space
        if self._kind == "grid":
            while self._grid:
                yield self._grid.pop()
            return
        for _ in range(_SAMPLER_TRIES if self._kind != "auto" else 1):
            trial = self._study.ask()
            params = space.draw(functools.partial(suggest, trial))
            if self._kind == "tpe" and self._is_new(params):
                # While it runs, TPE keeps other slots away from it.
                self._asked[canonical(params)] = trial
            else:
                self._study.tell(trial, state=TrialState.FAIL)
            yield params
        rng = random.Random(f"{self._search.spec.search.seed} {len(self._seen)}")
        if (unseen := space.unseen(self._seen, rng)) is not None:
            yield unseen

    @functools.cached_property
    def _grid(self) -> list[Params]:
        """Shuffled, so that a search which ends early has seen all parts of the space."""
        limits = self._search.spec.search
        points = self._search.space.grid(min(limits.trials - 1, _GRID_LIMIT))
        grid = list(itertools.islice(points, 5 * _GRID_LIMIT))
        return random.Random(limits.seed).sample(grid, len(grid))


def _tpe(seed: int, trials: int) -> optuna.samplers.TPESampler:
    # Grouping models conditional parameters together with those that they appear with.
    with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
        return optuna.samplers.TPESampler(
            seed=seed,
            n_startup_trials=min(max(trials // 4, _RANDOM_TRIALS[0]), _RANDOM_TRIALS[1]),
            n_ei_candidates=_TPE_CANDIDATES,
            group=True,
            multivariate=True,
        )
