"""Writes a trial's model as a folder that stands alone, and proves it before it appears."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from selfreg_ray.errors import Damaged, InputError, SearchError
from selfreg_ray.exports.card import model_card
from selfreg_ray.exports.exported import CONFIG, WEIGHTS, load_model
from selfreg_ray.exports.graphs import FORMATS, check_weights, write_graphs
from selfreg_ray.methods import Model
from selfreg_ray.methods.registry import load_own
from selfreg_ray.results.run import StoredRun
from selfreg_ray.spec.settings import hint
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import FORMAT_VERSION, Record
from selfreg_ray.training.checkpoint import dump_model, restore_model


def export(
    run: StoredRun,
    to: str | os.PathLike[str],
    trial: str | None,
    formats: Sequence[str],
    method: str | None,
    backbone: str | None,
) -> str:
    for name in set(formats).difference(FORMATS):
        raise InputError(f"no format '{name}'; {hint(name, FORMATS)}")
    target = Folder(to)
    if target.kind() == "file" or (target.kind() and target.names()):
        raise InputError(f"{target.url} exists and is not empty; export to a new folder")
    load_own(method, backbone)
    run, record, weights = _weights(run, trial)
    model = restore_model(weights, torch.device("cpu"), run.folder, record.weights or "")
    # Beside a local target, so that it appears whole by one rename.
    parent = Path(target.root).parent if target.local else None
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=parent) as temporary:
        folder = Path(temporary, "model")
        folder.mkdir()
        (folder / WEIGHTS).write_bytes(dump_model(model, whole=True))
        for name, content in model.files().items():
            (folder / name).write_bytes(content)
        config = _config(run, record, model)
        config["largest_difference"] = {
            "safetensors": check_weights(model, load_model(folder, device="cpu").module),
            **write_graphs(model, folder, formats),
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=1, ensure_ascii=False), "utf-8")
        files = sorted(file.name for file in folder.iterdir())
        (folder / "README.md").write_text(model_card(run, config, files), "utf-8")
        _publish(folder, target)
    return target.url


def _weights(run: StoredRun, trial: str | None) -> tuple[StoredRun, Record, bytes]:
    """A search that is running may replace the file between our reading its name and it."""
    for _ in range(5):
        record = run.trial(trial)
        if not record.usable and not record.weights:
            raise SearchError(f"trial {record.id} is {record.state}: {record.reason or 'no score'}")
        if not record.weights:
            kept = ", ".join(trial.id for trial in run.trials if trial.weights) or "none yet"
            raise InputError(
                f"trial {record.id} has no stored weights (see search.keep); these have: {kept}"
            )
        try:
            return run, record, run.folder.read(record.weights)
        except FileNotFoundError:
            run = StoredRun(run.url)
    raise Damaged(f"{run.url}/{record.weights} is missing")


def _config(run: StoredRun, record: Record, model: Model) -> dict[str, Any]:
    manifest = run.manifest
    normalise = next((m for m in model.modules() if type(m).__name__ == "Normalise"), None)
    source = next(iter(manifest.spec.data.of_role("source").values()), None)
    is_final = (record.weights or "").startswith(f"checkpoints/{manifest.final}/")
    statistics = normalise.named_buffers() if normalise else ()
    return {
        "format_version": FORMAT_VERSION,
        "type": model.type_name(),
        "model": model.config,
        "classes": model.config.get("classes"),
        "class_folders": manifest.class_folders,
        "preprocessing": {
            "input": "float32 RGB in 0..1, shaped N,C,H,W; the model does all that follows",
            "resize": [model.load_size, model.load_size],
            "interpolation": "bilinear, antialiased",
            "centre_crop": model.image_size,
            **({"range": source.range} if source and source.range else {}),
            **{name: [round(v, 6) for v in t.flatten().tolist()] for name, t in statistics},
        },
        "provenance": {
            "run": manifest.name,
            "method": os.path.basename(record.method),
            "trial": record.id,
            "refitted": is_final and not manifest.averaged,
            "averaged": manifest.averaged if is_final else [],
            "epoch": record.best_epoch,
            "seed": record.seed,
            "objectives": [objective.model_dump() for objective in record.objectives],
            "score": record.score,
            "metrics": record.metrics,
            "test": record.test,
            "params": record.params,
            "settings": record.settings,
            "data": {role: found.model_dump() for role, found in manifest.data.items()},
            "versions": manifest.versions,
            "notes": manifest.notes,
        },
    }


def _publish(folder: Path, target: Folder) -> None:
    if target.local:
        if os.path.isdir(target.root):
            for file in sorted(folder.iterdir(), key=lambda file: file.name == WEIGHTS):
                file.rename(Path(target.root, file.name))
        else:
            folder.rename(target.root)
        return
    # A store has no rename. The weights go last, as a folder without them does not load.
    names = sorted((file.name for file in folder.iterdir()), key=lambda name: name == WEIGHTS)
    try:
        for name in names:
            target.write(name, (folder / name).read_bytes())
    except BaseException:
        for name in names:
            target.remove(name)
        raise
