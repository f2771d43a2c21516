"""The spec's JSON Schema, with each built-in method's settings, for editors."""

from typing import Any

from pydantic.json_schema import models_json_schema

from selfreg_ray.methods.registry import METHODS, load_method
from selfreg_ray.spec.ranges import Choices, Range
from selfreg_ray.spec.schema import Spec


def json_schema() -> dict[str, Any]:
    settings = {name: load_method(name).settings_type for name in METHODS}
    models: list[Any] = [Spec, Range, Choices, *settings.values()]
    definitions = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    searched = [{"$ref": "#/$defs/Range"}, {"$ref": "#/$defs/Choices"}]
    rules = []
    for name, model in settings.items():
        params = definitions.pop(model.__name__)
        for key, fixed in params["properties"].items():
            shown = {part: fixed.pop(part) for part in ("description", "default")}
            params["properties"][key] = shown | {"anyOf": [fixed, *searched]}
        condition = {"properties": {"method": {"const": name}}}
        rules.append({"if": condition, "then": {"properties": {"params": params}}})
    spec = definitions.pop("Spec")
    spec["properties"]["method"]["examples"] = list(METHODS)
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **spec, "allOf": rules, "$defs": definitions}
