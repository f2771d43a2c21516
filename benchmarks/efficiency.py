"""How few epochs a search needs, by replaying learning curves that were really trained."""

import itertools
import json
import math
import random
import statistics
import types
from pathlib import Path

import numpy as np

from benchmarks.common import show
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.spec.load import load_spec
from selfreg_ray.store.records import Epoch
from selfreg_ray.training.reports import Trained
from tests.support import drive

CURVES = Path(__file__).with_name("curves")
SEEDS, RANDOM_TRIALS, EPOCHS = 30, 50, 12
_SMALL = {"backbone": "small_cnn", "backbone_args": {"width": 6, "stride": 1}}
# The spec whose data is used, fixed settings, and each log range with its number of points.
TABLES = {
    "active": (
        "quickstart-active",
        {"initial": 2, "round_size": 25, "folds": 3, "backbone": "small_cnn"},
        {"gamma": (1e-5, 1, 7), "penalty": (0.1, 1000, 7), "k": (1, 8, 4)},
    ),
    "adain": (
        "quickstart-adain",
        {
            "encoder": "random",
            "encoder_depth": 2,
            "encoder_width": 8,
            "style_crops": 128,
            "epoch_steps": 8,
        },
        {"lr": (3e-5, 0.1, 8), "lambda_s": (0.3, 300, 7), "batch_size": (4, 16, 3)},
    ),
    "selfreg": (
        "quickstart",
        {
            **_SMALL,
            "encoder": "random",
            "encoder_depth": 1,
            "texture": 0.5,
            "style_crops": 128,
            "decoder_steps": 300,
            "decoder_lr": 3e-3,
            "batch_size": 64,
            "epoch_steps": 8,
            "schedule": "cosine",
        },
        {"lr": (1e-3, 1, 7), "lambda_reg": (0.01, 30, 6), "weight_decay": (1e-4, 0.1, 4)},
    ),
    "dann": (
        "quickstart-fixbi",
        {
            **_SMALL,
            "bottleneck": 16,
            "discriminator_width": 32,
            "epoch_steps": 12,
            "min_class_share": 0,
        },
        {"lr": (1e-3, 1, 7), "lambda_domain": (0.03, 10, 6), "weight_decay": (1e-4, 0.1, 4)},
    ),
}


def _spec(name, searched, **search):
    base, fixed, _ = TABLES[name]
    params = fixed | searched | {"epochs": EPOCHS}
    changes = {
        "method": name,
        "params": params,
        "search": {"confirm": 0, **search},
        "data.test": None,
    }
    return load_spec(base, changes | {"resources.gpus": 0})


def _grid(name):
    def points(low, high, count):
        values = np.geomspace(low, high, count).tolist()
        return list(map(round, values)) if type(low) is type(high) is int else values

    return {key: points(*given) for key, given in TABLES[name][2].items()}


def record(repeats):
    """Trains every point of each table that has no file. A stored score is better if higher."""
    for name in TABLES:
        if (CURVES / f"{name}.json").exists():
            continue
        grid = _grid(name)
        choices = {key: {"choices": values} for key, values in grid.items()}
        run = drive(_spec(name, choices, trials=10_000, prune=False, sampler="random"), name)
        rows = {}
        for trial in run.trials:
            gains = [trial.objectives[0].gain(epoch.metrics) for epoch in trial.history]
            cell = " ".join(str(values.index(trial.params[key])) for key, values in grid.items())
            rows[cell] = [round(gain, 4) for gain in itertools.takewhile(math.isfinite, gains)]
        lines = [f'"{cell}": {json.dumps(rows[cell])}' for cell in sorted(rows)]
        (CURVES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


class Reached(Exception):
    pass


class Table:
    """Gives a configuration the curve of the nearest point, and counts the epochs read."""

    def __init__(self, name, poor):
        self.name, self.grid = name, _grid(name)
        self.curves = json.loads((CURVES / f"{name}.json").read_text())
        self.ranges = {k: {"low": v[0], "high": v[-1], "log": True} for k, v in self.grid.items()}
        self.space = prepare(_spec(name, self.ranges), name).space
        bests = [self._random_best(random.Random(seed)) for seed in range(1000)]
        self.target = statistics.median_low(bests)
        self.defaults = self.space.defaults()
        if poor:  # The point that nine in ten beat.
            cells = sorted(self.curves, key=lambda cell: max(self.curves[cell], default=-math.inf))
            places = map(int, cells[len(cells) // 10].split())
            self.defaults = {k: v[i] for (k, v), i in zip(self.grid.items(), places, strict=True)}

    def curve(self, params):
        places = (np.abs(np.log(np.divide(v, params[k]))).argmin() for k, v in self.grid.items())
        return self.curves[" ".join(map(str, places))]

    def drawn(self, rng):
        return self.space.draw(lambda _, dimension: dimension.sample(rng))

    def _random_best(self, rng):
        return max(
            max(self.curve(self.drawn(rng)), default=-math.inf) for _ in range(RANDOM_TRIALS)
        )

    def spend(self, gain):
        self.spent += 1
        if gain >= self.target or self.spent >= 2 * RANDOM_TRIALS * EPOCHS:
            raise Reached

    def epochs(self, search, seed):
        self.spent = 0
        try:
            search(self, seed)
        except Reached:
            return self.spent


def optuna_with_asha(table, seed):
    """Ray's own searcher and scheduler, which also start from the defaults."""
    import optuna
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {
        key: tune.lograndint(v[0], v[-1] + 1) if type(v[0]) is int else tune.loguniform(v[0], v[-1])
        for key, v in table.grid.items()
    }
    space = OptunaSearch.convert_search_space(space)
    searcher = OptunaSearch(space, "gain", "max", [table.defaults], seed=seed)
    scheduler = ASHAScheduler(metric="gain", mode="max", max_t=EPOCHS)
    for name in map(str, itertools.count()):
        trial, result = types.SimpleNamespace(trial_id=name), None
        scheduler.on_trial_add(None, trial)
        for epoch, gain in enumerate(table.curve(searcher.suggest(name)), 1):
            table.spend(gain)
            result = {"gain": gain, "training_iteration": epoch}
            searcher.on_trial_result(name, result)
            if scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                break
        searcher.on_trial_complete(name, result, error=result is None)


def product(table, seed):
    """The product's own plan, with a worker that reads the table."""

    def worker(job, workers, stop):
        record = job.record
        if record.kind == "stage":
            yield Trained(state="complete")
        objective, curve = record.objectives[0], table.curve(record.params)
        for number in range(record.epochs, len(curve)):
            table.spend(curve[number])
            metrics = {objective.name: curve[number] * (1 if objective.mode == "max" else -1)}
            best = curve[number] >= max(curve[: number + 1])
            epoch = Epoch(number=number, metrics=metrics, is_best=best, time=0)
            yield Trained(
                number + 1, epoch=epoch, state="complete" if number == EPOCHS - 1 else None
            )
        yield Trained(state="diverged")

    fields = load_method(table.name).settings_type.model_fields
    papers = {key: fields[key].default for key in table.defaults}
    for key, value in table.defaults.items():
        fields[key].default = value
    try:
        spec = _spec(table.name, table.ranges, trials=10_000, seed=seed)
        drive(spec, f"memory://{random.random()}", worker=worker)
    finally:
        for key, value in papers.items():
            fields[key].default = value


def replay(repeats):
    """Medians over the seeds, with quartiles for the product."""
    for name, poor in itertools.product(TABLES, (False, True)):
        table = Table(name, poor)
        sides = (product, optuna_with_asha)
        ours, optunas = ([table.epochs(side, seed) for seed in range(SEEDS)] for side in sides)
        median = statistics.median(ours)
        show(
            "efficiency",
            table=name,
            poor_defaults=poor,
            epochs=statistics.quantiles(ours),
            optuna_epochs=statistics.quantiles(optunas),
            against_random=RANDOM_TRIALS * EPOCHS / median,
            against_optuna=statistics.median(optunas) / median,
        )
