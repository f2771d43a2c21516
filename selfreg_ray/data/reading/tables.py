"""Reads a table that names image files: a list, a CSV file or JSON Lines."""

import functools
import posixpath
from collections.abc import Callable
from typing import Any

from selfreg_ray.data.formats import is_image
from selfreg_ray.data.listing import Listing, stem
from selfreg_ray.data.reading import text
from selfreg_ray.data.reading.columns import Table, read_rows
from selfreg_ray.data.reading.locating import find_listed
from selfreg_ray.data.reading.request import Request, words_of
from selfreg_ray.data.reading.tree import Tree, bare_name
from selfreg_ray.errors import InputError
from selfreg_ray.store.files import open_url

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".jsonl")
_HEAD_BYTES, _HEAD_ROWS = 2**16, 50
_PREDICTED = ["path", "label", "probability"]


def read_text(fs: Any, path: str) -> str:
    try:
        return str(fs.cat_file(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def lists_images_of(tree: Tree, name: str) -> bool:
    """Whether this file at the top of `tree` could label it. Answers and predictions cannot."""
    if {"submission", "prediction", "predictions", "readme"} & set(words_of(stem(name))):
        return False
    head = tree.fs.cat_file(f"{tree.root}/{name}", start=0, end=_HEAD_BYTES)
    head = head.rpartition(b"\n")[0] if len(head) == _HEAD_BYTES else head
    # A table in another encoding must still be seen, so that its user is told to convert it.
    content = head.replace(b"\0", b"").decode("utf-8-sig", "replace")
    is_there = functools.partial(_is_in, tree)
    try:
        table = text.parse(content, name, is_image) or text.parse(content, name, is_there)
    except InputError:
        return False
    return bool(table and list(table.columns) != _PREDICTED and _naming(table, is_there))


def read_table(fs: Any, path: str, request: Request) -> Listing:
    source, content = request.source, read_text(fs, path)
    if request.labelled and {"sample", "submission"} <= set(words_of(stem(path))):
        raise InputError(f"{path} holds placeholders, and not the labels of its images")
    images = source.images and open_url(source.images)[1]
    names_image: Callable[[str], bool] = is_image
    if not (table := text.parse(content, path, names_image)):
        names_image = functools.partial(_is_in, Tree.scan(fs, images or posixpath.dirname(path)))
        table = text.parse(content, path, names_image)
    column = table and table.named(request, "path")
    if not table or not (candidates := [column] if column else _naming(table, names_image)):
        raise InputError(
            f"{path} names no image. Each row needs a path, or the name of a file in the table's "
            "folder or in the one that `images` gives"
        )
    column = table.path_column(candidates)
    rows, cells = read_rows(table, column, request), table.columns[column]
    # A file that is listed once for each caption is one image.
    first: dict[str, int] = {}
    for place, number in enumerate(rows.numbers):
        if not cells[number] or (names_image is is_image and not is_image(cells[number])):
            line = table.lines[number]
            raise InputError(f"{path}, line {line}: '{cells[number]}' is not an image's path")
        file = posixpath.normpath(cells[number].replace("\\", "/"))
        earlier = first.setdefault(file, place)
        if rows.labels and rows.labels[earlier] != rows.labels[place]:
            lines = f"{table.lines[rows.numbers[earlier]]} and {table.lines[number]}"
            raise InputError(f"{path}: lines {lines} give {file} different labels")
        if rows.captions and rows.captions[place] not in rows.captions[earlier]:
            rows.captions[earlier] += f" {rows.captions[place]}"
    return find_listed(fs, path, list(first), images).but(
        labels=rows.labels and [rows.labels[place] for place in first.values()],
        captions=rows.captions and [rows.captions[place] for place in first.values()],
        part=rows.part,
        layout=f"the table {posixpath.basename(path)}{rows.layout}",
    )


def _is_in(tree: Tree, cell: str) -> bool:
    return bool(cell) and bare_name(cell) in tree.by_bare_name


def _naming(table: Table, names_image: Callable[[str], bool]) -> list[str]:
    """The columns that name images. Labels and a row counter may look like ids by chance."""
    heads = {name: cells[:_HEAD_ROWS] for name, cells in table.columns.items()}
    found = [name for name, cells in heads.items() if 2 * sum(map(names_image, cells)) > len(cells)]
    if paths := [name for name in found if is_image(heads[name][0])]:
        return paths
    return [name for name in found if name and 2 * len(set(heads[name])) > len(heads[name])]
