"""Splits the text of a list, a CSV file or JSON Lines into rows and columns."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from selfreg_ray.data.formats import IMAGE_SUFFIXES
from selfreg_ray.data.reading.columns import Table
from selfreg_ray.data.reading.request import is_part
from selfreg_ray.errors import InputError

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_AFTER_PATH = re.compile(rf"(?:{_SUFFIX})[\"']? *([,;\t|])", re.I)
_BEFORE_PATH = re.compile(rf"([,;\t])[^,;\t\n]*(?:{_SUFFIX})\"? *$", re.I | re.M)
_LINE = re.compile(rf"\"?(.*?(?:{_SUFFIX}))\"?(?:\s+(.*))?", re.I)

type Cells = list[tuple[int, list[str]]]


def parse(text: str, path: str, names_image: Callable[[str], bool]) -> Table | None:
    """None unless some cell `names_image`. The row before the first that has one is the header."""
    text = re.sub(r"\r\n?", "\n", text)
    if path.lower().endswith(".jsonl"):
        table = _json_lines(text, path)
        named = any(names_image(cells[0]) for cells in table.columns.values())
        return table if named else None
    delimiter = _delimiter(text)
    cells = _delimited(text, delimiter, path) if delimiter else _spaced(text)
    cells = [(line, row) for line, row in cells if any(row) and not row[0].startswith("# ")]
    start = next((i for i, (_, row) in enumerate(cells) if any(map(names_image, row))), None)
    if start is None:
        return None
    header, width = cells[start - 1][1] if start else [], len(cells[start][1])
    for line, row in cells[: max(start - 1, 0)]:
        if len(list(filter(None, row))) >= max(width, 2) and delimiter:
            raise InputError(f"{path}, line {line} or the next: it names no image that exists")
    body = [(line, row) for line, row in cells[start:] if row != header]
    columns = list(map(list, itertools.zip_longest(*(row for _, row in body), fillvalue="")))
    if not delimiter and len(columns) == 2:
        columns[1:] = _words_as_columns(columns[1], len(header) - 1)
    # A title is shorter than the rows.
    has_header = len(header) >= sum(map(any, columns))
    names = [*header, *[""] * len(columns)] if has_header else []
    named_columns: dict[str, list[str]] = {}
    for number, column in enumerate(columns):
        name = names[number] if has_header else str(number + 1)
        named_columns[str(number + 1) if name in named_columns else name] = column
    return Table(path, named_columns, [line for line, _ in body], has_header)


def from_records(path: str, records: Iterable[Mapping[str, Any]], lines: list[int]) -> Table:
    """Lists and nested mappings, such as boxes, are left out."""
    columns: dict[str, list[str]] = {}
    for number, record in enumerate(records):
        for name, value in record.items():
            if isinstance(value, str | int | float):
                if name not in columns:
                    columns[name] = [""] * len(lines)
                columns[name][number] = str(value).strip()
    return Table(path, columns, lines)


def _json_lines(text: str, path: str) -> Table:
    records, lines = [], []
    for line, content in enumerate(text.split("\n"), 1):
        if content.strip():
            try:
                records.append(dict(json.loads(content)))
            except (ValueError, TypeError, RecursionError):
                raise InputError(f"{path}, line {line}: it is not a JSON object") from None
            lines.append(line)
    return from_records(path, records, lines)


def _delimiter(text: str) -> str | None:
    """What stands beside a path or, where there are only ids, is most frequent in the last row."""
    if found := _AFTER_PATH.search(text) or _BEFORE_PATH.search(text):
        return found[1]
    last = text.rstrip().rpartition("\n")[2]
    best = max("\t;,|", key=last.count)
    return best if best in last and not _LINE.fullmatch(last) else None


def _delimited(text: str, delimiter: str, path: str) -> Cells:
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}") from None


def _spaced(text: str) -> Cells:
    """A path may hold spaces, and so may the label after it."""
    lines = [line.strip() for line in text.split("\n")]
    matches = [(number, _LINE.fullmatch(line), line) for number, line in enumerate(lines, 1)]
    return [
        (number, list(match.groups("")) if match else line.split())
        for number, match, line in matches
        if not line.startswith("# ")
    ]


def _words_as_columns(rests: list[str], in_header: int) -> list[list[str]]:
    """What follows a path is one label, unless it is numbers, ends in a part or has a header."""
    words = [rest.split() for rest in rests]
    if len({len(row) for row in words}) != 1 or len(words[0]) < 2:
        return [rests]
    numbered = all(re.fullmatch(r"[-\d.\s]+", rest) for rest in rests)
    several = numbered or len(words[0]) == in_header or all(is_part(row[-1]) for row in words)
    return list(map(list, zip(*words, strict=True))) if several else [rests]
