"""How few epochs a search needs, by replaying learning curves that were really trained.

One rule holds for both sides. Each starts from the middle of the space, and a configuration gets
the curve of the nearest recorded one that the search has not had yet. The target is the median best
of 50 random trainings. A search that has not met it in as many epochs is charged that many.
"""

import collections
import itertools
import json
import os
import statistics
import types

import numpy as np

from benchmarks import curves
from benchmarks.common import show
from tests.simulator import Simulation, method

RANDOM_TRIALS = 50
# The policy's constants were tried on these, so they are left out of the means.
TUNED_ON = ("lcbench/3945", "lcbench/168329", "taskset/patch32_GRU128_bs128")
# The size of each earlier search that serves as a prior, in full trainings.
EARLIER_BUDGET = 10


class Task:
    def __init__(self, name, ranges, configurations, scores, planned, grace=0):
        """`ranges` maps a name to low, high and whether it is a log range, or to its choices."""
        self.name, self.ranges, self.scores, self.planned = name, ranges, scores, planned
        self.names = [f"p_{name}" for name in ranges]
        self.points = self._shares(np.array(configurations, float))
        bests = np.array([max(curve, default=-np.inf) for curve in scores])
        draws = np.random.default_rng(0).choice(bests, (2001, RANDOM_TRIALS))
        self.target = float(np.median(draws.max(1)))
        self.limit = round(RANDOM_TRIALS * statistics.fmean(planned))
        self.space, self.middle = {}, {}
        for name, given in zip(self.names, ranges.values(), strict=True):
            if isinstance(given, list):
                self.space[name], self.middle[name] = {"choices": given}, given[0]
            else:
                low, high, log = given
                self.space[name] = {"low": low, "high": high, "log": log}
                self.middle[name] = (low * high) ** 0.5 if log else (low + high) / 2
        self.taken = {}
        self.method = method(
            self.middle, lambda given: self.planned[self.row(given, take=False)], grace=grace
        )

    def _shares(self, values):
        columns = []
        for column, given in zip(values.T, self.ranges.values(), strict=True):
            if isinstance(given, list):
                columns += [column == choice for choice in given]
            else:
                scale = np.log if given[2] else np.asarray
                columns.append(
                    (scale(column) - scale(given[0])) / (scale(given[1]) - scale(given[0]))
                )
        return np.stack(columns, 1)

    def row(self, settings, take=True):
        """Without replacement, or a sampler that closes in would get one curve again and again."""
        asked = tuple(settings[name] for name in self.names)
        if asked in self.taken:
            return self.taken[asked]
        distances = ((self.points - self._shares(np.array([asked], float))) ** 2).sum(1)
        distances[list(self.taken.values())] += len(self.names) * 4
        row = int(distances.argmin())
        return self.taken.setdefault(asked, row) if take else row

    def simulation(self, seed, slots=1, earlier=(), **search):
        self.taken = {}
        search = {"trials": 100_000, "seed": seed, "confirm": 0, **search}
        spec = {"method": self.method, "params": self.space, "search": search}
        return Simulation(
            spec, lambda settings, _: self.scores[self.row(settings)], slots, earlier=earlier
        )

    def epochs(self, progress):
        """Until the target is reached, and until a trial that has reached it is also complete."""
        reached = None
        for spent, (best, complete) in enumerate(itertools.islice(progress, self.limit), 1):
            if best >= self.target:
                reached = reached or spent
                if complete:
                    return reached, spent
        return reached or self.limit, self.limit


def public_tasks():
    for file in sorted(os.listdir("data/curves")):
        if not file.endswith(".npz"):
            continue
        with np.load(f"data/curves/{file}") as table:
            for task in table["tasks"]:
                given = table["configs" if "configs" in table else f"configs/{task}"]
                ends = zip(*(table[key].tolist() for key in ("low", "high", "log")), strict=True)
                ranges = {
                    name: np.unique(column).tolist() if is_choice else own
                    for name, own, is_choice, column in zip(
                        table["names"], ends, table["categorical"], given.T, strict=True
                    )
                }
                scores = (table[f"curves/{task}"] * table["scale"]).tolist()
                scores = [row[:n] for row, n in zip(scores, table[f"length/{task}"], strict=True)]
                yield Task(
                    f"{file[:-4]}/{task}", ranges, given, scores, table[f"planned/{task}"].tolist()
                )


def own_tasks():
    for name in curves.TABLES:
        grid, rows = curves.grid_of(name), json.loads((curves.CURVES / f"{name}.json").read_text())
        ranges = {key: (float(values[0]), float(values[-1]), True) for key, values in grid.items()}
        given = [
            [v[int(i)] for v, i in zip(grid.values(), cell.split(), strict=True)] for cell in rows
        ]
        planned = [curves.EPOCHS] * len(rows)
        yield Task(f"own/{name}", ranges, given, list(rows.values()), planned, curves.grace(name))


def product(task, seed, slots, earlier=()):
    for trial in task.simulation(seed, slots, earlier):
        yield trial.gain, trial.state == "complete"


def stock(task, seed, slots):
    """Ray's `OptunaSearch` and `ASHAScheduler`, with their defaults. Slots take turns by epoch."""
    import optuna
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {
        name: tune.choice(given["choices"])
        if "choices" in given
        else (tune.loguniform if given["log"] else tune.uniform)(given["low"], given["high"])
        for name, given in task.space.items()
    }
    searcher = OptunaSearch(
        OptunaSearch.convert_search_space(space), "gain", "max", [task.middle], seed=seed
    )
    scheduler = ASHAScheduler(metric="gain", mode="max", max_t=max(task.planned))
    names, task.taken = map(str, itertools.count()), {}

    def slot():
        for name in names:
            trial, result, row = (
                types.SimpleNamespace(trial_id=name),
                None,
                task.row(searcher.suggest(name)),
            )
            scheduler.on_trial_add(None, trial)
            curve, stopped = task.scores[row], False
            for epoch, gain in enumerate(curve, 1):
                yield max(curve[:epoch]), epoch == task.planned[row]
                result = {"gain": gain, "training_iteration": epoch}
                searcher.on_trial_result(name, result)
                if stopped := scheduler.on_trial_result(None, trial, result) == scheduler.STOP:
                    break
            diverged = not stopped and len(curve) < task.planned[row]
            searcher.on_trial_complete(name, None if diverged else result, error=diverged)

    return itertools.chain.from_iterable(zip(*(slot() for _ in range(slots)), strict=True))


def _medians(task, seeds, side, *more):
    return np.median([task.epochs(side(task, seed, *more)) for seed in range(seeds)], 0)


def _compare(tasks, seeds, variants):
    """Ratios of median epochs, reached and finished, as geometric means over the tasks."""
    ratios = collections.defaultdict(list)
    earlier = {
        t.name: t.simulation(999, budget=EARLIER_BUDGET).run() for t in tasks if "prior" in variants
    }
    for task in tasks:
        alone, ours = _medians(task, seeds, stock, 1), _medians(task, seeds, product, 1)
        row = {"one_slot": alone / ours, "random": task.limit / ours}
        if "four_slots" in variants:
            row["four_slots"] = _medians(task, seeds, stock, 4) / _medians(task, seeds, product, 4)
        family = task.name.partition("/")[0]
        if others := [
            run for name, run in earlier.items() if name.startswith(family) and name != task.name
        ]:
            row["prior"] = alone / _medians(task, seeds, product, 1, others)
        show(task.name, epochs=ours.tolist(), **{k: v.tolist() for k, v in row.items()})
        for name, ratio in row.items() if task.name not in TUNED_ON else ():
            ratios[name].append(ratio)
    return {name: np.exp(np.log(found).mean(0)).tolist() for name, found in ratios.items()}


def replay(repeats):
    """With five seeds for each of `repeats`."""
    means = _compare(list(public_tasks()), 5 * repeats, ("four_slots", "prior"))
    show("means", **means)
    show("efficiency", reached=means["one_slot"][0], finished=means["one_slot"][1])


def replay_own(repeats):
    tasks = list(own_tasks())
    for held_out in (False, True):
        chosen = [t for t in tasks if (t.name.removeprefix("own/") in curves.HELD_OUT) == held_out]
        show("own-curves", held_out=held_out, **_compare(chosen, 5 * repeats, ()))
