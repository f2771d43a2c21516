"""A commented spec for a method, derived from its declarations."""

import json
from typing import Any

import torch
from pydantic import BaseModel

from selfreg_ray.methods.registry import load_method
from selfreg_ray.spec.load import parse_yaml
from selfreg_ray.spec.ranges import holds
from selfreg_ray.spec.schema import Data, Resources, Search
from selfreg_ray.spec.settings import Settings, declared

# Most of them train only briefly.
STARTING_TRIALS = 40


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, str) and value.replace(".", "_").isidentifier() and _is_text(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _is_text(word: str) -> bool:
    """YAML reads words such as `null` and `true` as other values, unless they are quoted."""
    return parse_yaml(word) == word


def template(name: str, has_gpu: bool | None = None) -> str:
    method = load_method(name)
    has_gpu = torch.cuda.is_available() if has_gpu is None else has_gpu
    lines = [
        f"# {(method.__doc__ or name).strip().splitlines()[0]}",
        f"# Sized for a machine {'with' if has_gpu else 'without'} a GPU.",
        "# Paths are relative to this file, or URLs. Lines with # show the defaults.",
        f"method: {flow(name)}",
        "",
        "data:",
    ]
    for role, need in method.roles.items():
        lines.append(_line(Data, role, f"data/{role}", need.required))
    size = method.starter_image_size(has_gpu)
    lines += [_line(Data, "image_size", size, True)]
    lines += [_line(Data, key, Data.model_fields[key].default) for key in ("load_size", "holdout")]
    lines += ["", "# A value is fixed. {low, high, log, step} or {choices} is searched.", "params:"]
    settings, start = method.settings_type, method.starter(has_gpu)
    params = starting_params(settings, start)
    values = settings.defaults(start) | params
    lines += [_line(settings, key, values.get(key), key in params) for key in settings.model_fields]
    written = {"trials": STARTING_TRIALS, "gpus": "whole"}
    for title, section in (("search", Search), ("resources", Resources)):
        lines += ["", f"{title}:"]
        for key, field in section.model_fields.items():
            lines.append(_line(section, key, written.get(key, field.default), key in written))
    return "\n".join(lines)


def starting_params(settings: type[Settings], start: dict[str, Any]) -> dict[str, Any]:
    """`start`, and the declared range of each other setting that can apply."""
    fields, values = settings.model_fields, settings.defaults(start) | start
    ranges = {key: declared(field, "search") for key, field in fields.items()}
    ranges = {key: found for key, found in ranges.items() if found and key not in start}

    def applies(key: str) -> bool:
        when = declared(fields[key], "when")
        return holds({other: when[other] for other in when.keys() - ranges.keys()}, values)

    return {key: found for key, found in ranges.items() if applies(key)} | start


def _line(section: type[BaseModel], key: str, value: Any, active: bool = False) -> str:
    field = section.model_fields[key]
    shown = value if isinstance(value, str) else flow(value)
    when = "".join(f" Only with {k}: {flow(v)}." for k, v in declared(field, "when").items())
    return f"{'  ' if active else '  # '}{key}: {shown}".ljust(44) + f" # {field.description}{when}"
