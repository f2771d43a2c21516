"""A commented spec for a method, derived from its declarations."""

import json
from typing import Any

from pydantic import BaseModel

from selfreg_ray.methods.registry import load_method
from selfreg_ray.spec.schema import Data, Resources, Search
from selfreg_ray.spec.settings import declared


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, str) and value.replace(".", "_").isidentifier():
        return value
    return json.dumps(value, ensure_ascii=False)


def template(name: str) -> str:
    method = load_method(name)
    lines = [
        f"# {(method.__doc__ or name).strip().splitlines()[0]}",
        "# Paths are relative to this file, or URLs. Lines with # show the defaults.",
        f"method: {flow(name)}",
        "",
        "data:",
    ]
    for role, need in method.roles.items():
        lines.append(_line(Data, role, f"data/{role}", need.required))
    lines += [
        _line(Data, key, active=key == "image_size")
        for key in ("image_size", "load_size", "holdout")
    ]
    lines += ["", "# A value is fixed. {low, high, log, step} or {choices} is searched.", "params:"]
    for key, field in method.settings_type.model_fields.items():
        searched = declared(field, "search")
        lines.append(_line(method.settings_type, key, searched or None, bool(searched)))
    lines += [
        "",
        "search:",
        *(_line(Search, key, active=key == "trials") for key in Search.model_fields),
    ]
    lines += ["", "resources:"]
    lines += [_line(Resources, key, active=key == "gpus") for key in Resources.model_fields]
    return "\n".join(lines)


def _line(section: type[BaseModel], key: str, value: Any = None, active: bool = False) -> str:
    field = section.model_fields[key]
    shown = value if isinstance(value, str) else flow(field.default if value is None else value)
    when = "".join(f" Only with {k}: {flow(v)}." for k, v in declared(field, "when").items())
    return f"{'  ' if active else '  # '}{key}: {shown}".ljust(44) + f" # {field.description}{when}"
