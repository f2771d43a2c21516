"""The Expert: Tune with reused actors, OptunaSearch, ASHA, a DataLoader, and autocast on a card.

Usage: python -m benchmarks.baselines.expert SPEC RUN_WITH_STAGES LOADER_WORKERS

It prints its trials' mean last score, and the best of all their scores. With `prune: false` it
trains every combination of the spec's choices to its end. Otherwise it searches the spec's space.
"""

import copy
import io
import itertools
import json
import os
import statistics
import sys
from importlib import import_module

import numpy as np

from selfreg_ray import open_run
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.runtime.cluster import connected
from selfreg_ray.spec.load import load_spec
from selfreg_ray.spec.ranges import Choices


class Training:
    """One configuration, an epoch at a time."""

    def __init__(self, job, loader_workers):
        from selfreg_ray.methods.workers import Workers
        from selfreg_ray.training.setup import build, local_device

        self.workers = Workers(local_device(job.gpus))
        self.method = method = build(job, self.workers)
        settings = method.settings
        self.steps = settings.epoch_steps or method.epoch_size // settings.batch_size
        self.total = self.steps * settings.epochs
        train = import_module(f"benchmarks.baselines.{job.record.method}").train
        self.trainer = train(method, self.total, loader_workers)
        next(self.trainer)

    def epoch(self, number):
        import torch

        from selfreg_ray.methods import Step
        from selfreg_ray.training.setup import autocast

        size = self.method.train().settings.batch_size
        for index in range(number * self.steps, (number + 1) * self.steps):
            with autocast(self.workers.device):
                self.trainer.send(Step(index, number, index / self.total, size, 0, self.workers))
        with torch.no_grad():
            return self.method.eval().evaluate(number).metrics


def main(spec, stages, loader_workers):
    search, earlier = prepare(load_spec(spec), spec), open_run(stages)
    resources, limits = search.spec.resources, search.spec.search
    objective, epochs, searched = (
        search.objectives[0],
        search.reference.epochs,
        search.space.searched,
    )
    points = search.starts
    if not limits.prune:
        rows = itertools.product(*(dimension.choices for dimension in searched.values()))
        points = [dict(zip(searched, row, strict=True)) for row in rows]
    # Only choices decide which stages a trial needs, so each combination of them has a pattern.
    chosen = {name: d.choices for name, d in searched.items() if isinstance(d, Choices)}
    patterns = {}
    for row in itertools.product(*chosen.values()):
        record = search.trial_records(points[0] | dict(zip(chosen, row, strict=True)), "trial")[-1]
        weights = {name: earlier.records[stage].weights for name, stage in record.stages.items()}
        patterns[row] = search.job(record, earlier.url, weights, resources.gpus)

    def job_of(point):
        job = copy.deepcopy(patterns[tuple(point[name] for name in chosen)])
        job.record.settings.update(point)
        return job

    with connected(None, None, io.StringIO()):
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler
        from ray.tune.search.optuna import OptunaSearch

        class Trial(tune.Trainable):
            def step(self):
                if not self.iteration:
                    self.training = Training(job_of(self.config), int(loader_workers))
                return self.training.epoch(self.iteration)

            def reset_config(self, new_config):
                return True

            def save_checkpoint(self, folder):
                import torch

                method = self.training.method
                optimizers = [v for v in vars(method).values() if hasattr(v, "param_groups")]
                states = [part.state_dict() for part in (method, *optimizers)]
                torch.save(states, os.path.join(folder, "state.pt"))

        space = {name: tune.choice(values) for name, values in chosen.items()}
        for name in searched.keys() - chosen.keys():
            draw = tune.loguniform if searched[name].log else tune.uniform
            space[name] = draw(searched[name].low, searched[name].high)
        results = tune.Tuner(
            tune.with_resources(Trial, {"cpu": resources.cpus, "gpu": resources.gpus}),
            param_space=dict(sorted(space.items())),
            tune_config=tune.TuneConfig(
                metric=objective.name,
                mode=objective.mode,
                search_alg=OptunaSearch(points_to_evaluate=points, seed=limits.seed),
                scheduler=ASHAScheduler(max_t=epochs, grace_period=1 if limits.prune else epochs),
                num_samples=limits.trials,
                max_concurrent_trials=search.spec.search.parallel,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=os.path.abspath("expert"),
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(2, objective.name, objective.mode, 1),
            ),
        ).fit()
        assert not results.errors, results.errors[0]
        last = [result.metrics[objective.name] for result in results]
        every = [score for result in results for score in result.metrics_dataframe[objective.name]]
    best = (np.nanmax if objective.mode == "max" else np.nanmin)(every)
    print(json.dumps({"mean_last": statistics.fmean(last), "best": float(best)}))


if __name__ == "__main__":
    os.environ["TUNE_MAX_PENDING_TRIALS_PG"] = "64"
    main(*sys.argv[1:])
