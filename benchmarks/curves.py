"""Learning curves of our own methods, recorded on grids of their settings."""

import itertools
import json
import math
from pathlib import Path

import numpy as np

from selfreg_ray.planning.preparation import prepare
from selfreg_ray.spec.load import load_spec
from tests.support import drive

CURVES = Path(__file__).with_name("curves")
EPOCHS = 48
_SMALL = {"backbone": "small_cnn", "backbone_args": {"width": 6, "stride": 1}}
_PHOTOS = {
    "method": "probe",
    "data": {"source": "data/pacs/photo", "target": "data/pacs/cartoon", "image_size": 126},
}
_PAINTINGS = {
    "method": "probe",
    "data": {"source": "data/pacs/cartoon", "target": "data/pacs/art_painting", "image_size": 126},
}
_FROZEN = {"backbone": "vit_small_patch14_dinov2.lvd142m", "freeze": 1, "epoch_steps": 6}
# The spec whose data is used, fixed settings, and each log range with its number of points.
TABLES = {
    "adain": (
        "quickstart-adain",
        {
            "encoder": "random",
            "encoder_depth": 2,
            "encoder_width": 8,
            "style_crops": 128,
            "epoch_steps": 2,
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
            "epoch_steps": 2,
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
            "epoch_steps": 3,
            "min_class_share": 0,
        },
        {"lr": (1e-3, 1, 7), "lambda_domain": (0.03, 10, 6), "weight_decay": (1e-4, 0.1, 4)},
    ),
    "source_only-photos": (
        _PHOTOS,
        _FROZEN,
        {"lr": (1e-4, 0.1, 7), "label_smoothing": (0.01, 0.5, 4), "weight_decay": (1e-3, 1, 4)},
    ),
    "dann-photos": (
        _PHOTOS,
        _FROZEN,
        {"lr": (1e-4, 0.1, 7), "lambda_domain": (0.03, 3, 5), "weight_decay": (1e-3, 1, 3)},
    ),
    "fixbi-photos": (
        _PHOTOS,
        _FROZEN,
        {"lr": (1e-4, 0.1, 6), "balance": (0.1, 0.9, 5), "lambda_sd": (0.55, 0.9, 4)},
    ),
    "dino": (
        "quickstart-dino",
        {
            "crop_schedule": "plain",
            "local_crops": 2,
            "backbone": "small_cnn",
            "backbone_args": {"width": 8, "stride": 1},
            "outputs": 128,
            "head_width": 128,
            "head_bottleneck": 32,
            "teacher_momentum": 0.9,
            "batch_size": 32,
            "epoch_steps": 2,
        },
        {"lr": (3e-4, 0.3, 7), "teacher_temperature": (0.01, 0.1, 4), "weight_decay": (1e-3, 1, 4)},
    ),
    "cyclegan": (
        "quickstart-cyclegan",
        {
            "width": 8,
            "depth": 2,
            "blocks": 1,
            "discriminator_width": 16,
            "discriminator_depth": 2,
            "kid_backbone": "small_cnn",
            "max_kid_ratio": 1e9,
            "batch_size": 2,
            "epoch_steps": 2,
        },
        {"lr": (1e-4, 0.03, 6), "discriminator_lr": (1e-4, 0.03, 5), "lambda_cyc": (0.3, 30, 4)},
    ),
    "fixbi-paintings": (
        _PAINTINGS,
        _FROZEN,
        {"lr": (1e-4, 0.1, 6), "balance": (0.1, 0.9, 5), "lambda_sd": (0.55, 0.9, 4)},
    ),
}
# The policy's rules were chosen without a look at these.
HELD_OUT = ("dino", "cyclegan", "fixbi-paintings")


def _spec(name, searched, **search):
    base, fixed, _ = TABLES[name]
    params = fixed | searched | {"epochs": EPOCHS}
    changes = {
        "method": name.partition("-")[0],
        "params": params,
        "search": {"confirm": 0, "objective": ["kid"] * (name == "cyclegan"), **search},
        "data.test": None,
    }
    return load_spec(base, changes | {"resources.gpus": 0})


def grace(name):
    """The epochs that the method gives a trial before its first rung."""
    return prepare(_spec(name, {}), name).least_grace


def grid_of(name):
    def points(low, high, count):
        values = np.geomspace(low, high, count).tolist()
        return list(map(round, values)) if type(low) is type(high) is int else values

    return {key: points(*given) for key, given in TABLES[name][2].items()}


def record(repeats):
    """Trains every point of each table that has no file. A stored score is better if higher."""
    for name in TABLES:
        if (CURVES / f"{name}.json").exists():
            continue
        grid = grid_of(name)
        choices = {key: {"choices": values} for key, values in grid.items()}
        run = drive(_spec(name, choices, trials=10_000, prune=False, sampler="random"), name)
        rows = {}
        for trial in run.trials:
            gains = [trial.objectives[0].gain(epoch.metrics) for epoch in trial.history]
            cell = " ".join(str(values.index(trial.params[key])) for key, values in grid.items())
            rows[cell] = [round(gain, 4) for gain in itertools.takewhile(math.isfinite, gains)]
        lines = [f'"{cell}": {json.dumps(rows[cell])}' for cell in sorted(rows)]
        (CURVES / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
