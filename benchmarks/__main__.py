"""Runs benchmarks in a temporary folder, and prints a line of JSON for each figure."""

import argparse
import contextlib
import importlib
import os
import tempfile
from pathlib import Path

from tests.servers import GUARDS

SPEED = {
    "search-selfreg": "searches:compare selfreg",
    "search-selfreg-shallow": "searches:compare selfreg-shallow",
    "search-dino": "searches:compare dino",
    "search-fixbi": "searches:compare fixbi",
    "search-cyclegan": "searches:compare cyclegan",
    "loop": "searches:loops",
    "tiny-trials": "overhead:tiny_trials",
    "warm-trial": "overhead:warm_trial",
    "many-trials": "overhead:many_trials",
    "help": "overhead:start",
    "efficiency": "efficiency:replay",
    "crops": "inputs:crops",
    "many-images": "inputs:many_images",
    "captions": "inputs:captions",
}
OTHERS = {
    **{
        f"quality-{name}": f"quality:time_to_quality {name}"
        for name in ("selfreg", "dino", "fixbi", "cyclegan")
    },
    "time-limits": "commands:time_limits",
    "calls": "commands:every_call",
    "commands": "commands:every_command",
    "forecast": "commands:forecast",
    "many-shards": "shards:many_shards",
    "own-curves": "efficiency:replay_own",
    "slots": "slots:busy_slots",
    "faults": "faults:faults",
    "curves": "curves:record",
    "auto-cold": "automatic:cold",
    "auto-pairs": "automatic:pairs",
    "auto-hard": "automatic:hard_cases",
    "auto-more-data": "automatic:more_data",
    "auto-skada": "automatic:against_skada",
    "fine-tuning": "photos:fine_tuning",
    "selfreg-mnist-m": "results:selfreg",
    "fixbi-mnist-m": "results:fixbi",
    "fixbi-generated": "results:fixbi_generated",
    "fixbi-office31": "results:office",
    "dino-cifar10": "results:dino dino-cifar10-cpu",
    "dino-schedules": "results:dino dino-cifar10",
    "cyclegan-horses": "results:cyclegan",
    "active-coco": "results:active",
}


def main():
    known = SPEED | OTHERS
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument(
        "names", nargs="*", help=f"default: {' '.join(SPEED)}; also: {' '.join(OTHERS)}"
    )
    parser.add_argument("--repeats", type=int, default=3, help="repeats, or seeds")
    parser.add_argument("--keep", type=Path, help="work in this folder, and leave the runs there")
    parser.add_argument("--cache", type=Path, help="keep decoded images and features here")
    options = parser.parse_args()
    data, project = options.data.resolve(), str(Path(__file__).parents[1])
    os.environ.update(GUARDS)
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [project, os.environ.get("PYTHONPATH")])
    )
    for name in options.names or SPEED:
        place, _, call = known[name].partition(":")
        function, *arguments = call.split()
        benchmark = getattr(importlib.import_module(f"benchmarks.{place}"), function)
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)).resolve() / name
            folder.mkdir(parents=True)
            (folder / "data").symlink_to(data)
            os.environ["SELFREG_CACHE"] = str(
                options.cache.resolve() if options.cache else folder / "cache"
            )
            with contextlib.chdir(folder):
                benchmark(*arguments, options.repeats)


if __name__ == "__main__":
    main()
