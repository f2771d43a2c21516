"""The methods on real data. Each search is the product's own, and reads no test label."""

import statistics
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import selfreg_ray
from benchmarks.common import show
from selfreg_ray.spec.load import load_spec
from selfreg_ray.views import events

_AUGMENTATION = (
    "recipe",
    "backbone",
    "backbone_args",
    "flip",
    "rotate",
    "shift",
    "zoom",
    "invert",
    "tint",
)


def _search(spec, name, seed, overrides=None):
    changes = {"search.seed": seed, **(overrides or {})}
    return selfreg_ray.search(spec, name=f"{name}-{seed}", overrides=changes, quiet=True)


def _accuracy(run, data, trial=None):
    model = selfreg_ray.load_model(run.export(f"{run.url}-{trial or 'model'}", trial))
    return model.evaluate(data)["accuracy"]


def _show_runs(name, runs, data):
    accuracies = [_accuracy(run, data) for run in runs]
    audits = [run.manifest.audit for run in runs if run.manifest.audit]
    show(
        name,
        mean=statistics.fmean(accuracies),
        accuracy=accuracies,
        seconds=[run.manifest.seconds for run in runs],
        audited=[audit.trials for audit in audits],
        audit_cost=[audit.cost for audit in audits],
        rank_correlation=[audit.rank_correlation for audit in audits],
    )


def _source_only(spec, **params):
    """The same backbone, augmentation and number of trials, with a search of its own."""
    given = load_spec(spec)
    shared = {key: given.params[key] for key in _AUGMENTATION if key in given.params}
    unread = {f"data.{role}": None for role in ("styles", "contents", "target")}
    return {"method": "source_only", "params": shared | params, **unread}


def _digits_alone(spec):
    ranges = {"lr": (0.02, 0.2), "weight_decay": (1e-4, 3e-3)}
    searched = {
        name: {"low": low, "high": high, "log": True} for name, (low, high) in ranges.items()
    }
    return _source_only(spec, **searched, epochs=12, batch_size=64, schedule="cosine")


def selfreg(seeds):
    spec = "selfreg-mnist-m-cpu"
    arms = {
        "full": {},
        "source-only": _digits_alone(spec),
        "no-regularization": {"params.lambda_reg": 0},
    }
    for name, overrides in arms.items():
        _show_runs(
            name, [_search(spec, name, seed, overrides) for seed in range(seeds)], "data/mnist_m"
        )


def _show_costs(runs):
    """What choosing among the trials' kept models by each score costs on the test set."""

    def cost(trials, name):
        chosen = max(trials, key=lambda trial: trial.metrics[name])
        return max(trial.test["accuracy"] for trial in trials) - chosen.test["accuracy"]

    scored = [[trial for trial in run.trials if trial.test] for run in runs]
    names = ("bnm", "scaled_bnm", "im", "class_ami", "source_accuracy")
    show("cost", **{name: [cost(trials, name) for trials in scored] for name in names})


def _adaptation(spec, alone, data, seeds, overrides=None):
    runs = [_search(spec, "fixbi", seed, overrides) for seed in range(seeds)]
    _show_runs("fixbi", runs, data)
    _show_costs(runs)
    starts = [_accuracy(run, data, run.best.stages["start"]) for run in runs]
    show("dann", mean=statistics.fmean(starts), accuracy=starts)
    _show_runs("source-only", [_search(spec, "alone", seed, alone) for seed in range(seeds)], data)


def fixbi(seeds):
    spec = "fixbi-mnist-m"
    _adaptation(spec, _digits_alone(spec), "data/mnist_m", seeds, {"search.objective": "bnm"})


def fixbi_generated(seeds):
    overrides = {"search.confirm": 0, "search.prune": False}
    _show_costs([_search("quickstart-fixbi", "fixbi", seed, overrides) for seed in range(seeds)])


def office(seeds):
    spec = "fixbi-office31-cpu"
    steps = {"epochs": 4, "epoch_steps": 100, "batch_size": 32}  # As many as the DANN has.
    alone = _source_only(spec, lr={"choices": [0.01, 0.03]}, schedule="cosine", **steps)
    _adaptation(spec, alone, "data/office31/webcam", seeds)


def dino(spec, seeds):
    """Confirmation trains the searched schedule, the paper's and plain DINO on the same seeds."""
    overrides = {"search.trials": 4, "search.confirm_seeds": seeds}
    if spec == "dino-cifar10":
        # Without a card this only shows that the command works.
        short = {"params.epochs": 6, "params.epoch_steps": 1, "params.batch_size": 8}
        short |= {"data.source.limit": 300, "data.test.limit": 100}
        overrides |= {"search.confirm": 1, "resources.gpus": "auto"}
        overrides |= {} if torch.cuda.is_available() else short
    run = _search(spec, "dino", 0, overrides)
    for comparison in (run.manifest.confirmation, run.manifest.test):
        for found in comparison.contenders:
            part = "held out" if comparison is run.manifest.confirmation else "test"
            show(
                "dino",
                part=part,
                name=found.name,
                mean=found.mean,
                knn=found.scores,
                margin=comparison.margin,
            )
    for name in {record.group for record in run.records.values() if record.group}:
        gains = [r.metrics["knn_gain"] for r in run.records.values() if r.group == name]
        show("dino-gain-over-start", name=name, mean=statistics.fmean(gains), gains=gains)
    show("dino", winner=run.best.id, params=run.best.params, seconds=run.manifest.seconds)


def cyclegan(seeds):
    run = _search("cyclegan-horse2zebra-small", "six", 0)
    for trial in run.trials:
        last, name = trial.history[-1].metrics, "{generator}-{residual}".format(**trial.params)
        curve = [value for key, value in last.items() if "_within_" in key]
        show(name, curve=curve, **{k: v for k, v in last.items() if "_within_" not in k})
        Path(f"{name}.png").write_bytes(
            events.read_pictures(run.folder, trial)["input_output_difference"]
        )


def active(seeds):
    """Each seed draws other folds and other first images. Intervals are t's, over the seeds."""
    scores, winners = {}, []
    for seed in range(seeds):
        earlier = {"from_run": "runs/active-0"} if seed else {}
        overrides = {"search.seed": seed}
        run = selfreg_ray.search(
            "active-coco-small", name=f"active-{seed}", overrides=overrides, quiet=True, **earlier
        )
        winners.append(run.best.params["random_share"])
        for trial in run.trials:
            scores.setdefault(trial.params["classifier"], {}).setdefault(
                trial.params["random_share"], []
            ).append(trial.score)

    def interval(values):
        return [float(np.mean(values)), float(stats.sem(values) * stats.t.ppf(0.975, seeds - 1))]

    for classifier, found in scores.items():
        gain = np.subtract(found[0], found[1])
        show(
            classifier,
            **{f"random_share_{k:g}": interval(v) for k, v in found.items()},
            difference=interval(gain),
        )
    show("winners", random_share=winners)
