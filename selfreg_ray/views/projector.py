"""The winner's features, by domain and class, for TensorBoard's projector and the report."""

import json

import numpy as np
import safetensors.numpy

from selfreg_ray.errors import Damaged
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import Manifest
from selfreg_ray.store.tensors import is_whole, metadata
from selfreg_ray.views.events import FOLDER

CONFIG_FILE = "projector_config.pbtxt"
FILES = ("features.tsv", "labels.tsv", CONFIG_FILE)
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
    """An extended search may have had another winner, whose files are removed."""
    folder = f"{FOLDER}/{manifest.result}"
    for name in run.names(FOLDER):
        parent, _, file = name.rpartition("/")
        if file in FILES and parent != folder:
            run.remove(name)
    if found := manifest.result and read_embeddings(run, manifest.result):
        features, rows = found
        numbers = ("\t".join(f"{value:.4g}" for value in row) for row in features.tolist())
        labels = ("\t".join(" ".join(cell.split()) for cell in row) for row in rows)
        texts = "\n".join(numbers), "\n".join(["domain\tclass", *labels]), _CONFIG
        for file, text in zip(FILES, texts, strict=True):
            run.write(f"{folder}/{file}", text.encode())
