"""Fetches the stored bytes of a listing's images, from their files or from shards."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from selfreg_ray.data.listing import Listing
from selfreg_ray.errors import Denied, Outage
from selfreg_ray.store.files import reaching

# What a tar file holds between two images, at most, for them to be fetched in one request.
_TAR_GAP = 2**16


def batches(listing: Listing, most: int) -> Iterator[Listing]:
    """The listing in consecutive pieces, each of which `contents` fetches with one request."""
    ends = [len(listing)]
    if shards := listing.shards:
        file, first, second = shards.places.T
        gaps = np.diff(first) - (0 if shards.column else second[:-1])
        apart = gaps != 0 if shards.column else (gaps < 0) | (gaps > _TAR_GAP)
        ends = [*(np.flatnonzero((np.diff(file) != 0) | apart) + 1).tolist(), *ends]
    bare = listing.but(labels=None, captions=None, masks=None, skipped={}, class_folders={})
    for start, end in zip([0, *ends], ends, strict=False):
        for row in range(start, end, most):
            yield bare.select(range(row, min(row + most, end)))


def contents(batch: Listing) -> Iterator[bytes | OSError]:
    """For one of `batches`. A file that is gone gives its error, and an outage is raised."""
    fs, shards = batch.fs, batch.shards
    for path in [shards.paths[shards.places[0, 0]]] if shards else batch.names:
        try:
            with reaching(fs.unstrip_protocol(path)):
                found = _from_shard(batch, path) if shards else [fs.cat_file(path)]
        except (Outage, Denied):
            raise
        except OSError as error:
            found = [error] * (len(batch) if shards else 1)
        yield from found


def _from_shard(batch: Listing, path: str) -> list[Any]:
    assert batch.shards
    file, first, second = batch.shards.places.T.tolist()
    if column := batch.shards.column:
        group = _row_group(batch.fs, path, batch.shards.stamps[file[0]], column, first[0])
        return [content or b"" for content in group.take(second).to_pylist()]
    span = batch.fs.cat_file(path, start=first[0], end=first[-1] + second[-1])
    return [span[a - first[0] : a - first[0] + size] for a, size in zip(first, second, strict=True)]


@functools.lru_cache(maxsize=2)
def _row_group(fs: Any, path: str, stamp: str, column: str, group: int) -> Any:
    import pyarrow
    from pyarrow import compute, parquet

    with fs.open(path) as file:
        try:
            images = parquet.ParquetFile(file).read_row_group(group, [column])[column]
        except pyarrow.ArrowException as error:
            raise OSError(str(error)) from None
    return compute.struct_field(images, "bytes") if images.type.num_fields else images
