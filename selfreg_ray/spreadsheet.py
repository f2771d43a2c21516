"""CSV that a spreadsheet opens without running anything in it."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Rows as the text of a CSV file, in which a spreadsheet takes no cell for a formula."""
    columns = list({column: None for row in rows for column in row})
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_text, columns))
    writer.writerows([_text(row.get(column)) for column in columns] for row in rows)
    return file.getvalue()


def _text(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and (
        value.lstrip()[:1] in tuple("=+-@") or value[:1] in tuple("\t\r")
    ):
        return f"'{value}"
    return value
