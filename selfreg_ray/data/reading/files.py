"""Reads one file, by its suffix."""

from typing import Any

from selfreg_ray.data.formats import is_image
from selfreg_ray.data.listing import Listing
from selfreg_ray.data.reading.arrays import is_array_file, read_arrays
from selfreg_ray.data.reading.coco import read_coco
from selfreg_ray.data.reading.request import Request
from selfreg_ray.data.reading.shards import SHARD_SUFFIXES, read_shards
from selfreg_ray.data.reading.tables import TABLE_SUFFIXES, read_table
from selfreg_ray.data.reading.tree import stamp
from selfreg_ray.errors import InputError


def read_file(fs: Any, path: str, request: Request) -> Listing:
    if path.lower().endswith(TABLE_SUFFIXES):
        return read_table(fs, path, request)
    if path.lower().endswith(SHARD_SUFFIXES):
        return read_shards(fs, [path], request)
    if request.source.columns:
        raise InputError(f"{path} is not a table, so `columns` does not apply; remove it")
    if is_image(path):
        return Listing([path], fs, [stamp(fs, path)], layout="one image")
    if is_array_file(path):
        return read_arrays(fs, path, request)
    if path.lower().endswith(".json"):
        return read_coco(fs, path, request)
    raise InputError(
        f"{path}: give a folder, an image, a table (.txt, .csv, .jsonl), a Parquet or WebDataset "
        "file, MNIST's idx images, a .mat or .npz file, or COCO's JSON. Unpack archives first"
    )
