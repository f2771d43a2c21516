"""One declaration for each setting: type, default, default range and description."""

import difflib
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, cast

from pydantic import ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from selfreg_ray.spec.ranges import Choices, Dimension, Range, Strict


def setting[T](
    default: T | EllipsisType,
    description: str,
    *,
    search: Dimension | None = None,
    when: Mapping[str, object] | None = None,
    **bounds: float,
) -> T:
    """Declares a field of a `Settings` class.

    Args:
        default: Its value where a spec gives none.
        description: One sentence, for `selfreg init` and the reference.
        search: The range or the choices that `selfreg init` proposes.
        when: Other settings, with the value or values under which this one applies.
        bounds: pydantic's, such as `gt`, `ge`, `lt`, `le` and `min_length`.

    >>> class Mine(Settings):
    ...     lr: float = setting(0.1, "Learning rate.", gt=0, search=log_range(0.01, 1))
    >>> Mine().lr, Mine(lr=0.5, epochs=3).epochs
    (0.1, 3)
    """
    extra: dict[str, Any] = {}
    more: dict[str, Any] = {"description": description, "json_schema_extra": extra, **bounds}
    if search:
        extra["search"] = search.model_dump(exclude_defaults=True)
    if when:
        extra["when"] = dict(when)
    return cast(T, Field(default, **more))


def declared(field: FieldInfo, key: str) -> dict[str, Any]:
    """The `search` or `when` that `setting` was given, or an empty mapping."""
    extra: Any = field.json_schema_extra or {}
    return dict(extra.get(key, {}))


def log_range(low: float, high: float) -> Range:
    """Numbers from `low` to `high`, with each factor of ten as likely as any other."""
    return Range(low=low, high=high, log=True)


def linear_range(low: float, high: float) -> Range:
    """Numbers from `low` to `high`, evenly. An integer setting gets integers."""
    return Range(low=low, high=high)


def one_of(*choices: object) -> Choices:
    """A choice among these values."""
    return Choices(choices=list(choices))


class Settings(Strict):
    """Base of every method's settings. Rules between settings are pydantic validators."""

    model_config = ConfigDict(validate_default=True)

    epochs: int = setting(10, "Passes over the training images. Each ends with a score.", ge=1)
    batch_size: int = setting(128, "Images a step, over all workers together.", ge=1)
    epoch_steps: int | None = setting(None, "Steps an epoch, if not one pass.", ge=1)

    @classmethod
    def defaults(cls, given: dict[str, object]) -> dict[str, object]:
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
