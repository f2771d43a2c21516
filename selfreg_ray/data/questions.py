"""Stops where data can be read in more than one way, and gives the line of spec for each."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from selfreg_ray.data.listing import some
from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Source


class Question(InputError):
    """`readings` maps what each means to the keys that choose it in the set's long form."""

    def __init__(self, problem: str, readings: Mapping[str, dict[str, Any]]) -> None:
        super().__init__(problem)
        self.readings = readings


@contextlib.contextmanager
def asking(name: str, source: Source) -> Iterator[None]:
    """Puts `name`, such as data.source, before any error, and spells out a question's answers."""
    try:
        yield
    except Question as question:
        given, in_spec = source.model_dump(exclude_defaults=True), name.startswith("data.")
        lines = []
        for meaning, keys in question.readings.items():
            answer = given | keys
            if "columns" in keys:
                answer["columns"] = given.get("columns", {}) | keys["columns"]
            text = json.dumps(answer, ensure_ascii=False)
            lines.append(
                f"{name[5:]}: {text}" if in_spec else "'" + text.replace("'", "'\\''") + "'"
            )
            lines[-1] += f"  # {meaning}"
        which = "one of these" if len(lines) > 1 else "this"
        where = "under data in the spec" if in_spec else "in place of the path"
        raise InputError(f"{name}: {question}. Write {which} {where}:{some(lines)}") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
