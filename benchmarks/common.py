import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from selfreg_ray.spec.load import load_spec


def show(name, /, **figures):
    def short(value):
        return float(f"{value:.4g}") if isinstance(value, float) else value

    rounded = {
        k: list(map(short, v)) if isinstance(v, list) else short(v) for k, v in figures.items()
    }
    print(name, json.dumps(rounded), flush=True)


def timed(action, *arguments, **keywords):
    """The seconds that it took, and its result."""
    start = time.perf_counter()
    result = action(*arguments, **keywords)
    return time.perf_counter() - start, result


def module(*words, env=None):
    """Runs `python -m`, and returns its seconds and its output."""
    line = [sys.executable, "-m", *map(str, words)]
    environment = os.environ | (env or {})
    seconds, done = timed(subprocess.run, line, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return seconds, done.stdout


def spread(values):
    return [statistics.median(values), min(values), max(values)]


def spec_file(name, base, overrides):
    Path(f"{name}.yaml").write_text(
        load_spec(base, overrides).model_dump_json(exclude_defaults=True)
    )
    return f"{name}.yaml"
