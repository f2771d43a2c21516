"""Decides which columns of a table hold the label, the caption and the part, or asks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from selfreg_ray.data.formats import is_image
from selfreg_ray.data.listing import normal, some
from selfreg_ray.data.questions import Question
from selfreg_ray.data.reading.request import ALL, Request, is_part
from selfreg_ray.errors import InputError
from selfreg_ray.spec.settings import hint

_LABEL_NAMES = ("label", "labels", "class", "cls")
_CAPTION_NAMES = ("caption", "captions", "text", "txt", "description")
_PATH_NAMES = ("path", "file", "file_name", "filename", "image", "image_id", "img")
_COUNTER_NAMES = ("", "id", "index", "unnamed: 0", "__index_level_0__")


@dataclass(frozen=True)
class Table:
    """Cells are text. A column without a header has its number, from 1, as its name."""

    path: str
    columns: dict[str, list[str]]
    # What to call each row in a message.
    lines: Sequence[int]
    has_header: bool = True

    def named(self, request: Request, role: str) -> str | None:
        """The column that the spec gives this role."""
        name = getattr(request.source.columns, role, None)
        if name is None or name in self.columns:
            return name
        by_other_name = {column.casefold(): column for column in self.columns}
        by_other_name |= {str(number): column for number, column in enumerate(self.columns, 1)}
        if name.casefold() not in by_other_name:
            raise InputError(f"{self.path} has no column '{name}'; {hint(name, self.columns)}")
        return by_other_name[name.casefold()]

    def path_column(self, candidates: list[str]) -> str:
        usual = [name for name in candidates if name.lower() in _PATH_NAMES]
        if len(candidates) > 1 and len(usual) != 1:
            raise self.question("the image", "path", candidates)
        return (usual or candidates)[0]

    def question(self, what: str, role: str, candidates: list[str]) -> Question:
        return Question(
            f"{self.path} has several columns that could hold {what}",
            {
                f"the column {name}, which has {self.columns[name][0]!r:.40}": {
                    "columns": {role: name}
                }
                for name in candidates
            },
        )


@dataclass(frozen=True)
class Rows:
    """The rows of the wanted part, with what the table says of them."""

    numbers: list[int]
    labels: list[str] | None
    captions: list[str] | None
    part: str | None
    layout: str


def read_rows(table: Table, image_column: str | None, request: Request) -> Rows:
    label, caption, split = (table.named(request, role) for role in ("label", "caption", "split"))
    others = {
        name: cells
        for name, cells in table.columns.items()
        if name not in (image_column, label, caption, split) and any(cells)
        if name.lower() not in _COUNTER_NAMES and not is_image(cells[0])
    }
    split = split or _split_column(others, request)
    caption = caption or next((name for name in others if name.lower() in _CAPTION_NAMES), None)
    numbers, part = list(range(len(table.lines))), None
    if split and request.part != ALL:
        cells = table.columns[split]
        if request.source.split or len(set(cells)) > 1:
            part = request.pick(set(cells) - {""}, table.path)
            numbers = [number for number in numbers if cells[number] == part]
    if not request.labelled:
        return Rows(numbers, None, None, part, "")

    def taken(name: str) -> list[str]:
        return [table.columns[name][number] for number in numbers]

    candidates = [name for name in others if name not in (split, caption)]
    captions = taken(caption) if caption else None
    usual = [name for name in candidates if name.lower() in _LABEL_NAMES]
    label = label or next((name for name in usual if name.lower() == "label"), None)
    if not label and len(usual) == 1:
        label = usual[0]
    if not label and len(candidates) > 1:
        one_hot = table.has_header and _one_hot({name: taken(name) for name in candidates})
        if not one_hot:
            raise table.question("the label", "label", candidates)
        return Rows(numbers, one_hot, captions, part, ", with a column for each class")
    if not label and not candidates:
        return Rows(numbers, None, captions, part, "")
    label = label or candidates[0]
    clean = {cell: _label(cell) for cell in set(table.columns[label])}
    labels = [clean[cell] for cell in taken(label)]
    if any(labels) and not all(labels):
        empty = [
            f"line {table.lines[n]}" for n, own in zip(numbers, labels, strict=True) if not own
        ]
        raise InputError(f"{table.path}: these lines have no label:{some(empty)}")
    layout = f", with labels from its column {label}"
    return (
        Rows(numbers, labels, captions, part, layout)
        if any(labels)
        else Rows(numbers, None, captions, part, "")
    )


def _split_column(others: dict[str, list[str]], request: Request) -> str | None:
    for name, cells in others.items():
        values = set(cells) - {""}
        if name.lower() == "split" and (request.source.split or any(map(is_part, values))):
            return name
        # A vehicle may be of the class `train`, but then the column has other values too.
        if all(map(is_part, values)) and name.lower() not in _LABEL_NAMES:
            return name
    return None


def _label(cell: str) -> str:
    """A spreadsheet or pandas may have turned the label 3 into 3.0."""
    return re.sub(r"^(\d+)\.0+$", r"\1", normal(cell))


def _one_hot(columns: dict[str, list[str]]) -> list[str] | None:
    """Each row's class, if every row has a 1 in one column and a 0 in the others."""
    meaning = {cell: _label(cell).lower() for cells in columns.values() for cell in set(cells)}
    if not set(meaning.values()) <= {"0", "1", "false", "true"}:
        return None
    names, labels = list(map(normal, columns)), []
    for row in zip(*columns.values(), strict=True):
        marked = [n for n, cell in zip(names, row, strict=True) if meaning[cell] in ("1", "true")]
        if len(marked) != 1:
            return None
        labels += marked
    return labels
