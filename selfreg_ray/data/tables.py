"""Readers for lists of images: `path label` lines, and CSV."""

import csv
import dataclasses
import io
import posixpath
import re
from typing import Any

from selfreg_ray.data.listing import IMAGE_SUFFIXES, Listing, Tree, is_image, normal, some, stem
from selfreg_ray.errors import InputError

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".list")

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_AFTER_PATH = re.compile(rf"(?:{_SUFFIX})[\"']? *([,;\t|])", re.I)
_LINE = re.compile(rf"\"?(.*?(?:{_SUFFIX}))\"?(?:\s+(.*))?", re.I)
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "y")
_CAPTION_COLUMNS = ("caption", "captions", "text", "description")


@dataclasses.dataclass
class _Row:
    line: int
    path: str
    label: str = ""
    caption: str = ""


def read_text(fs: Any, path: str) -> str:
    try:
        return str(fs.cat_file(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_table(fs: Any, path: str, images: str | None, labelled: bool) -> Listing:
    """`images` is the folder that relative paths start from, if the spec names one."""
    rows = _rows(read_text(fs, path), path, labelled)
    if not rows:
        raise InputError(f"{path} names no image; each line is a path and, after it, a label")
    # A file that is listed once for each caption is one image.
    merged: dict[str, _Row] = {}
    for row in rows:
        first = merged.setdefault(row.path, row)
        if labelled and first.label != row.label:
            raise InputError(
                f"{path}: lines {first.line} and {row.line} give {row.path} different labels"
            )
        if first is not row and row.caption not in first.caption:
            first.caption += f" {row.caption}"
    rows = list(merged.values())
    unlabelled = [f"line {row.line}" for row in rows if not row.label]
    if labelled and 0 < len(unlabelled) < len(rows):
        raise InputError(f"{path}: these lines have no label:{some(unlabelled)}")
    return dataclasses.replace(
        find_listed(fs, path, [row.path for row in rows], images),
        labels=None if unlabelled else [row.label for row in rows],
        captions=[row.caption for row in rows] if any(row.caption for row in rows) else None,
    )


def _rows(text: str, path: str, labelled: bool) -> list[_Row]:
    text = re.sub(r"\r\n?", "\n", text)
    lines = [line.strip() for line in text.split("\n")]
    delimiter = _delimiter(text)
    if delimiter:
        table = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            cells = [(table.line_num, [cell.strip() for cell in row]) for row in table]
        except csv.Error as error:
            raise InputError(f"{path}, line {table.line_num}: {error}") from None
    else:
        matches = [(n, _LINE.fullmatch(line), line) for n, line in enumerate(lines, 1)]
        cells = [(n, list(m.groups("")) if m else line.split()) for n, m, line in matches]
    cells = [(n, row) for n, row in cells if any(row) and not row[0].startswith("# ")]
    start = next((i for i, (_, row) in enumerate(cells) if any(map(is_image, row))), len(cells))
    if start == len(cells):
        return []
    header = [cell.lower() for cell in cells[start - 1][1]] if start else []
    columns = _columns(header if delimiter else [], cells[start][1], path, labelled)
    rows = []
    for line, row in cells[start:]:
        name, label, caption = (row[i] if i is not None and i < len(row) else "" for i in columns)
        if [cell.lower() for cell in row] == header:
            continue
        if not is_image(name):
            raise InputError(f"{path}, line {line}: '{name or row[0]}' is not an image's path")
        # A spreadsheet or pandas may have turned the label 3 into 3.0.
        label = re.sub(r"^(\d+)\.0+$", r"\1", normal(label))
        rows.append(_Row(line, posixpath.normpath(name.replace("\\", "/")), label, caption))
    return rows


def _delimiter(text: str) -> str | None:
    """What follows a path, or precedes it when the path is the last column."""
    if after := _AFTER_PATH.search(text):
        return after[1]
    before = re.search(rf"([,;\t])[^,;\t\n]*(?:{_SUFFIX})\"? *$", text, re.I | re.M)
    return before[1] if before else None


def _columns(
    header: list[str], first: list[str], path: str, labelled: bool
) -> tuple[int, int | None, int | None]:
    """Where the path, the label and the caption are."""
    image = next(i for i, cell in enumerate(first) if is_image(cell))
    label = next((header.index(name) for name in _LABEL_COLUMNS if name in header), None)
    caption = next((header.index(name) for name in _CAPTION_COLUMNS if name in header), None)
    named = len(header) == len(first)
    others = [
        i
        for i, cell in enumerate(first)
        if i not in (image, caption) and (header[i] not in ("", "id", "index") if named else cell)
    ]
    if label is None and len(others) > 1 and labelled:
        raise InputError(
            f"{path} has several columns that could hold the label; "
            "add a header row that calls one of them label"
        )
    return image, others[0] if label is None and others else label, caption


def find_listed(fs: Any, table: str, paths: list[str], images: str | None) -> Listing:
    """Finds the files of a list: beside it, or in the folder there that holds them."""
    base = images or posixpath.dirname(table)
    located = [posixpath.normpath(posixpath.join(base, path)) for path in paths]
    if not images and not fs.exists(located[0]):
        holders = [
            info["name"].rstrip("/")
            for info in fs.ls(base, detail=True)
            if fs.exists(posixpath.join(info["name"], paths[0]))
        ]
        # MNIST-M numbers both of its parts from 0, and starts each list's name with the folder's.
        holders = [h for h in holders if stem(table).startswith(stem(h))] or holders
        if len(holders) > 1:
            raise InputError(f"{table}: {paths[0]} is in several folders; name one as `images`")
        if holders:
            located = [posixpath.normpath(posixpath.join(holders[0], path)) for path in paths]
    root = posixpath.commonpath([posixpath.dirname(path) for path in located])
    tree = Tree.scan(fs, root) if fs.isdir(root) else Tree(fs, root, {}, [])
    on_disk = {normal(f"{tree.root}/{path}"): path for path in tree.files}
    missing = [path for path in located if normal(path) not in on_disk]
    if missing:
        raise InputError(
            f"{table} lists {len(missing):,} files that do not exist. If they are elsewhere, "
            f"write {{path: LIST, images: FOLDER}}:{some(missing, 5)}"
        )
    return tree.listing([on_disk[normal(path)] for path in located])
