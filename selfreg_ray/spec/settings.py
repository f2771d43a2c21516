"""One declaration for each setting: type, default, default range and description."""

import difflib
from collections.abc import Iterable
from typing import Any

from pydantic import ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from selfreg_ray.spec.ranges import Choices, Condition, Dimension, Range, Strict


def setting(
    default: Any,
    description: str,
    *,
    search: Dimension | None = None,
    when: Condition | None = None,
    **bounds: Any,
) -> Any:
    """Declare a field of a `Settings` class.

    `search` is the range that `selfreg init` proposes, `when` names the choice under which the
    setting applies, and `bounds` are pydantic's (`gt`, `ge`, `lt`, `le`, `min_length`).
    """
    extra: dict[str, Any] = {}
    if search:
        extra["search"] = search.model_dump(exclude_defaults=True)
    if when:
        extra["when"] = when
    return Field(default, description=description, json_schema_extra=extra, **bounds)


def declared(field: FieldInfo, key: str) -> dict[str, Any]:
    """The `search` or `when` that `setting` was given, or an empty mapping."""
    extra: Any = field.json_schema_extra or {}
    return dict(extra.get(key, {}))


def log_range(low: float, high: float) -> Range:
    return Range(low=low, high=high, log=True)


def linear_range(low: float, high: float) -> Range:
    return Range(low=low, high=high)


def one_of(*choices: Any) -> Choices:
    return Choices(choices=list(choices))


class Settings(Strict):
    """Base of every method's settings. Rules between settings are pydantic validators."""

    model_config = ConfigDict(validate_default=True)

    epochs: int = setting(10, "Passes over the training images. Each ends with a score.", ge=1)
    batch_size: int = setting(128, "Images a step, over all workers together.", ge=1)
    epoch_steps: int | None = setting(None, "Steps an epoch, if not one pass.", ge=1)

    @classmethod
    def defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Each setting's default. A subclass may let some follow the values that are `given`."""
        return {name: f.default for name, f in cls.model_fields.items() if not f.is_required()}

    @classmethod
    def in_use(cls) -> set[str]:
        """The settings that this method takes from a spec which it shares with other methods."""
        return set(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: Any) -> Any:
        return cls.defaults(given) | given if isinstance(given, dict) else given


def hint(name: str, known: Iterable[str]) -> str:
    """What to say after an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(known)}"


def explain(error: ValidationError, prefix: str = "") -> str:
    """The first problem that pydantic found, as `key: what is wrong`."""
    problem = error.errors()[0]
    # Locations also name the member of a union that failed, such as `constrained-int`.
    keys = [str(part) for part in problem["loc"] if str(part).isidentifier()]
    key = ".".join(filter(None, [prefix, *(k for k in keys if k not in ("int", "float", "str"))]))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        message = "is missing; add it"
    elif problem["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r:.80}"
    return f"{key}: {message}" if key else message
