"""`selfreg auto` on real photos, beside the probe. No search reads a target label.

`cold` times the whole command. The others train the spec that it writes in this process, one trial
at a time, on the features of DINOv2-S at 224 pixels, which the pairs share through the cache.
"""

import collections
import itertools
import os
import random
import statistics
from pathlib import Path

import numpy as np

import selfreg_ray
from benchmarks.common import module, show
from benchmarks.photos import DINOV2, DOMAINS, probe_accuracy
from tests.support import drive

# What `auto` picks for these sets in ten minutes on two cores, held fixed whatever the load.
FIXED = {
    "params.backbone": DINOV2,
    "data.image_size": 224,
    "data.source.per_class": None,
    "search.time": 3600,
    "resources.gpus": 0,
}
PAIRS = [
    (f"data/{name}/{source}", f"data/{name}/{target}")
    for name, domains in DOMAINS.items()
    for source, target in itertools.permutations(domains, 2)
]
# Each domain is the target once, with the next as its source.
CYCLE = [
    (f"data/{name}/{domains[(n + 1) % 3]}", f"data/{name}/{target}")
    for name, domains in DOMAINS.items()
    for n, target in enumerate(domains)
]


def _name(*places):
    return "-".join(Path(place).name for place in places)


def searched(name, source, test, **sets):
    """The run of auto's spec. One that is there already is used again."""
    if not Path(name, "run.json").exists():
        drive(selfreg_ray.auto(source, test=test, overrides=FIXED, dry_run=True, **sets).spec, name)
    return selfreg_ray.open_run(name)


def _pair(name, source, target):
    run = searched(name, source, target, target=target)
    row = {"auto": run.best.test["accuracy"], "probe": probe_accuracy(source, target)}
    row |= {
        "winner_alone": run.trial(run.best.id).test["accuracy"],
        "cost": run.manifest.audit.cost,
    }
    show(name, **row, method=run.best.method)
    return row


def _summary(name, rows):
    mean = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
    if "probe" in mean:
        mean["fewer_errors"] = 1 - (1 - mean["auto"]) / (1 - mean["probe"])
        mean["worst_against_probe"] = min(row["auto"] - row["probe"] for row in rows)
    show(name, **mean)


def pairs(repeats):
    _summary("auto-pairs", [_pair(_name(*pair), *pair) for pair in PAIRS])


def cold(repeats):
    """The whole command on the largest pair, from an empty cache."""
    source, target = PAIRS[0]
    os.environ["SELFREG_CACHE"] = os.path.abspath("empty-cache")
    words = ["auto", source, "--target", target, "--test", target, "--time", "10m"]
    seconds, _ = module("selfreg_ray", *words)
    run = selfreg_ray.open_run("runs/auto")
    show(
        "auto-cold",
        seconds=seconds,
        trials=len(run.trials),
        auto=run.best.test["accuracy"],
        probe=probe_accuracy(source, target),
        chosen=run.folder.read("spec.yaml").decode().splitlines()[:2],
    )


def _part(name, folder, choose):
    """Links to the files that `choose(number of the class, its shuffled files)` returns."""
    for number, place in enumerate(sorted({file.parent for file in Path(folder).rglob("*.*")})):
        files = sorted(place.iterdir())
        for file in choose(number, random.Random(0).sample(files, len(files))):
            link = Path(name, place.name, file.name)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(file.resolve())
    return name


def hard_cases(repeats):
    """The objective's weights were set on other cases: the sources of `CYCLE`, the other half of
    the classes, and another division into two halves.
    """

    def uneven(number, files):
        return files if number % 2 else files[: max(round(len(files) / 10), 1)]

    def half(number, files):
        return [] if number % 2 else files

    rows = collections.defaultdict(list)
    for source, target in [pair for pair in PAIRS if pair not in CYCLE]:
        own = _name(target)
        cases = {
            "half-of-the-classes": (source, _part(f"{own}-half", target, half)),
            "target-ten-to-one": (source, _part(f"{own}-uneven", target, uneven)),
            "source-ten-to-one": (_part(f"{_name(source)}-uneven", source, uneven), target),
            "no-shift": (
                _part(f"{own}-first", target, lambda _, files: files[: len(files) // 2]),
                _part(f"{own}-second", target, lambda _, files: files[len(files) // 2 :]),
            ),
        }
        for case, sets in cases.items():
            rows[case].append(_pair(f"{case}-{own}", *sets))
    for case, found in rows.items():
        _summary(case, found)


def more_data(repeats):
    """All are scored on the target without the five images of each class that get labels."""
    rows = []
    for source, target in CYCLE:
        own = _name(target)
        few = _part(f"{own}-five", target, lambda _, files: files[:5])
        test = _part(f"{own}-rest", target, lambda _, files: files[5:])
        both = [source, *(s for s, t in PAIRS if t == target and s != source)]
        cases = {
            "one_source": (source, {"target": target}),
            "two_sources": (both, {"target": target}),
            "five_labelled": (source, {"target": target, "labelled": few}),
            "one_source_no_target": (source, {}),
            "two_sources_no_target": (both, {}),
        }
        row = {}
        for case, (sources, sets) in cases.items():
            run = searched(f"{case}-{own}", sources, test, **sets)
            row[case] = run.best.test["accuracy"]
            if run.manifest.final:
                row[f"{case}_winner_alone"] = run.records[run.manifest.winner].test["accuracy"]
        show(own, **row)
        rows.append(row)
    _summary("more-data", rows)


def against_skada(repeats):
    from benchmarks.baselines import skada_methods

    rows = []
    for source, target in PAIRS:
        run = searched(_name(source, target), source, target, target=target)
        rows.append({"auto": run.best.test["accuracy"]} | skada_methods.accuracies(source, target))
        show(_name(source, target), **rows[-1])
    _summary("skada", rows)
    scorers = [key for key in rows[0] if key not in ("auto", "oracle")]
    wins = np.sum([row["auto"] > max(row[key] for key in scorers) for row in rows])
    show("skada", pairs_won_against_every_scorer=int(wins))
