"""The winner's features, by domain and class, for TensorBoard's projector and the report."""

import json

import numpy as np
import safetensors.numpy

from selfreg_ray.errors import Damaged
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Manifest
from selfreg_ray.store.tensors import is_whole, metadata
from selfreg_ray.views.events import FOLDER

_CONFIG = """embeddings {
  tensor_name: "winner"
  tensor_path: "features.tsv"
  metadata_path: "labels.tsv"
}
"""


def read_embeddings(run: Folder, record_id: str) -> tuple[np.ndarray, list[list[str]]] | None:
    """The features, and the domain and class of each row."""
    name = f"embeddings/{record_id}.safetensors"
    if not run.exists(name):
        return None
    if not is_whole(content := run.read(name)):
        raise Damaged(f"{run.url}/{name} is damaged")
    return safetensors.numpy.load(content)["features"], json.loads(metadata(content)["rows"])


def write_projector(run: Folder, manifest: Manifest) -> None:
    found = read_embeddings(run, manifest.winner) if manifest.winner else None
    if found:
        features, rows = found
        numbers = ("\t".join(f"{value:.4g}" for value in row) for row in features.tolist())
        labels = ("\t".join(" ".join(cell.split()) for cell in row) for row in rows)
        folder = f"{FOLDER}/{manifest.winner}"
        run.write(f"{folder}/features.tsv", "\n".join(numbers).encode())
        run.write(f"{folder}/labels.tsv", "\n".join(["domain\tclass", *labels]).encode())
        run.write(f"{folder}/projector_config.pbtxt", _CONFIG.encode())
