"""The README of an export."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from selfreg_ray.results import audit, tables, verdict
from selfreg_ray.results.run import StoredRun


def model_card(run: StoredRun, config: dict[str, Any], files: list[str]) -> str:
    origin, manifest = config["provenance"], run.manifest
    parts: list[str | None] = [
        f"# {_text(origin['run'])}, trial {origin['trial']}",
        f"A {config['type']} model, trained by selfreg_ray with the method "
        f"{_text(origin['method'])} and kept from epoch {origin['epoch']}, counted from 0. "
        f"Files: {', '.join(f'`{name}`' for name in files)}.",
        *map(_text, origin["notes"]),
        "```python\nimport selfreg_ray\n\nselfreg_ray.load_model(FOLDER).predict(IMAGES)\n```",
    ]
    if origin["trial"] == manifest.winner:
        parts += ["## Verdict", " ".join(verdict.sentences(manifest)), audit.sentence(manifest)]
        for table in tables.comparisons(manifest):
            parts += [f"{table.title}.", _table(table.header, table.rows)]
    data = {role: f"{f['count']} images, {f['images']}" for role, f in origin["data"].items()}
    sections: dict[str, Mapping[str, Any] | None] = {
        "Scores on held-out data": origin["metrics"],
        "Scores on the test set": origin["test"],
        "Preprocessing": config["preprocessing"],
        "Classes": dict(enumerate(config["classes"] or [])),  # type: ignore[arg-type]
        "Settings": origin["settings"],
        "Data fingerprints": data,
        "Versions": origin["versions"],
        "Largest difference from the checkpoint's outputs": config["largest_difference"],
    }
    for title, values in sections.items():
        if values:
            rows = [[str(name), tables.cell(value)] for name, value in values.items()]
            parts += [f"## {title}", _table(["Name", "Value"], rows)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _text(text: str) -> str:
    escaped = re.sub(r"([\\`*\[\]|])", r"\\\1", " ".join(text.split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [map(_text, header), ["---"] * len(header), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
