"""Lists the images in Parquet files and in WebDataset's tar files, without unpacking them."""

import contextlib
import json
import os
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from selfreg_ray.data.formats import UNREADABLE, is_image, is_unreadable_image
from selfreg_ray.data.listing import Listing, Shards
from selfreg_ray.data.reading.columns import Table, read_rows
from selfreg_ray.data.reading.request import Request
from selfreg_ray.data.reading.text import from_records
from selfreg_ray.data.reading.tree import is_junk, stamp, url_of
from selfreg_ray.errors import InputError
from selfreg_ray.notices import notify
from selfreg_ray.store.files import reaching

SHARD_SUFFIXES = (".parquet", ".tar")
# A label or a caption is never longer.
_NOTE_BYTES = 2**20
# From so many bytes on, tar files are listed by processes: their headers are parsed in Python.
_MANY_BYTES = 2**26


class _Contents(NamedTuple):
    """Of one file. `places` are the last two columns of `Shards.places`."""

    names: list[str]
    places: np.ndarray
    columns: dict[str, list[str]]
    image_column: str | None = None
    unreadable: tuple[str, ...] = ()


def read_shards(fs: Any, paths: list[str], request: Request) -> Listing:
    from joblib import Parallel, delayed

    is_parquet = paths[0].lower().endswith(".parquet")
    read: Callable[..., _Contents] = _parquet if is_parquet else _tar
    large = not is_parquet and len(paths) > 1 and len(paths) * fs.size(paths[0]) > _MANY_BYTES
    options = {"idle_worker_timeout": 5} if large else {"backend": "threading"}
    pool = Parallel(min(len(paths), os.cpu_count() or 1), return_as="generator", **options)
    files: list[_Contents] = []
    for found in pool(delayed(read)(fs, path, request) for path in paths):
        files.append(found)
        notify("listing shards", f"{len(files):,} of {len(paths):,}")
    names = [f"{path}#{name}" for path, f in zip(paths, files, strict=True) for name in f.names]
    if not names:
        raise InputError(f"{paths[0]} holds no images")
    columns = {
        column: [cell for f in files for cell in f.columns.get(column) or [""] * len(f.names)]
        for column in {column: None for f in files for column in f.columns}
    }
    numbers = np.arange(len(files)).repeat([len(f.names) for f in files])
    places = np.column_stack([numbers, np.concatenate([f.places for f in files])])
    shards = Shards(paths, [stamp(fs, path) for path in paths], places, files[0].image_column)
    rows = read_rows(Table(paths[0], columns, range(1, len(names) + 1)), None, request)
    listing = Listing(names, fs, shards=shards)
    listing = listing if len(rows.numbers) == len(names) else listing.select(rows.numbers)
    kind = f"{len(paths):,} {'Parquet' if is_parquet else 'tar'} file{'s' * (len(paths) > 1)}"
    return listing.but(
        labels=rows.labels, captions=rows.captions, part=rows.part, layout=kind + rows.layout
    ).skipping(UNREADABLE, [name for f in files for name in f.unreadable])


@contextlib.contextmanager
def _opened(fs: Any, path: str, *errors: type[Exception]) -> Iterator[Any]:
    with reaching(url_of(fs, path)), fs.open(path) as file:
        try:
            yield file
        except errors as error:
            raise InputError(f"{path} cannot be read: {error}") from None


def _parquet(fs: Any, path: str, request: Request) -> _Contents:
    import pyarrow
    from pyarrow import parquet, types

    def holds_images(kind: Any) -> bool:
        if types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    with _opened(fs, path, pyarrow.ArrowInvalid) as file:
        stored = parquet.ParquetFile(file)
        schema, groups = stored.schema_arrow, range(stored.num_row_groups)
        images = [field.name for field in schema if holds_images(field.type)]
        plain = [f.name for f in schema if f.name not in images and not f.type.num_fields]
        values = stored.read(plain).to_pydict()
        counts = [stored.metadata.row_group(group).num_rows for group in groups]
    if not images:
        raise InputError(f"{path}: no column of this Parquet file holds images; for paths, use CSV")
    every = Table(path, {name: ["an image"] for name in [*images, *plain]}, [1])
    if (column := every.named(request, "path") or every.path_column(images)) not in images:
        raise InputError(f"{path}: the column {column} holds no images")
    # Hugging Face stores a class as a number, -1 for none, and the names beside the schema.
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features, columns = described.get("info", {}).get("features", {}), {}
    for name, cells in values.items():
        classes = features.get(name, {}).get("names")
        texts: dict[Any, str] = {None: ""} | (
            {-1: "", **dict(enumerate(classes))} if classes else {}
        )
        texts |= {cell: str(cell).strip() for cell in set(cells) - texts.keys()}
        columns[name] = [texts[cell] for cell in cells]
    rows = np.concatenate([np.arange(count) for count in [0, *counts]])
    places = np.column_stack([np.repeat(np.arange(len(counts)), counts), rows])
    return _Contents(list(map(str, range(len(rows)))), places, columns, column)


def _tar(fs: Any, path: str, request: Request) -> _Contents:
    """The files of a sample have one name up to the first dot, as `7.jpg` and `7.cls` do."""
    images: dict[str, list[tuple[str, int, int]]] = {}
    notes: dict[str, dict[str, Any]] = {}
    unreadable = []
    with _opened(fs, path, tarfile.TarError, ValueError) as file:
        archive = tarfile.open(fileobj=file, mode="r:")  # noqa: SIM115
        for member in archive:
            folder, name = posixpath.split(member.name)
            key, _, suffix = name.partition(".")
            key = f"{folder}/{key}"
            if not member.isfile() or is_junk(name):
                continue
            if is_image(name):
                images.setdefault(key, []).append((member.name, member.offset_data, member.size))
            elif is_unreadable_image(name):
                unreadable.append(f"{path}#{member.name}")
            elif suffix in ("cls", "txt", "json") and member.size < _NOTE_BYTES:
                file.seek(member.offset_data)
                text = file.read(member.size).decode()
                found = json.loads(text) if suffix == "json" else {suffix: text}
                notes.setdefault(key, {}).update(found if isinstance(found, dict) else {})
    for key, members in images.items():
        if len(members) > 1:
            images[key] = _one_image(path, members, request)
    kept = [(key, *member) for key, members in images.items() for member in members]
    table = from_records(path, (notes.get(row[0], {}) for row in kept), list(range(len(kept))))
    places = np.array([row[2:] for row in kept], np.int64).reshape(-1, 2)
    return _Contents([row[1] for row in kept], places, table.columns, None, tuple(unreadable))


def _one_image(
    path: str, members: list[tuple[str, int, int]], request: Request
) -> list[tuple[str, int, int]]:
    """A sample may hold a mask or a depth map too. Their suffixes serve as columns."""
    by_suffix = {posixpath.basename(member[0]).partition(".")[2]: member for member in members}
    table = Table(path, {suffix: [member[0]] for suffix, member in by_suffix.items()}, [1])
    return [by_suffix[table.named(request, "path") or table.path_column(list(by_suffix))]]
