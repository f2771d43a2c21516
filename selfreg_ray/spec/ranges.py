"""The values that a searched parameter may take."""

import json
import math
import random
from decimal import Decimal
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

# Parameter name to the value, or list of values, under which another parameter applies.
Condition = dict[str, object]


def holds(condition: Condition, values: dict[str, Any]) -> bool:
    return all(
        name in values and values[name] in (wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in condition.items()
    )


def canonical(value: Any) -> str:
    """One spelling for each value, by which choices and configurations are compared."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


class Strict(BaseModel):
    """A pydantic model that cannot change, and refuses unknown keys and infinite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Range(Strict):
    """Numbers from `low` to `high`, both included. Integer settings get integers."""

    low: StrictInt | StrictFloat
    high: StrictInt | StrictFloat
    log: bool = False
    step: StrictInt | StrictFloat | None = None
    when: Condition = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) is above high ({self.high}); swap them")
        if self.log and self.low <= 0:
            raise ValueError(f"a log range cannot start at {self.low}; use a low above 0")
        if self.step is not None and self.step <= 0:
            raise ValueError("step must be above 0")
        if self.step is not None and self.log:
            raise ValueError("a range takes either log or step, not both")
        return self

    @property
    def integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def size(self) -> float:
        if self.low == self.high:
            return 1
        if self.step is None and not self.integer:
            return math.inf
        span = Decimal(str(self.high)) - Decimal(str(self.low))
        return int(span // Decimal(str(self.step or 1))) + 1

    def at(self, index: int) -> float:
        """A value of the grid. Decimal arithmetic keeps 0.1 + 0.2 at 0.3."""
        return type(self.low)(Decimal(str(self.low)) + index * Decimal(str(self.step or 1)))

    def nearest(self, value: Any) -> float:
        if not isinstance(value, int | float):
            value = (self.low + self.high) / 2
        value = min(max(value, self.low), self.high)
        if self.size == math.inf:
            return float(value)
        return self.at(min(round((value - self.low) / (self.step or 1)), int(self.size) - 1))

    def at_share(self, share: float) -> float:
        """The value that lies that far from `low` to `high`, on the range's own scale."""
        if self.log:
            return self.nearest(self.low * (self.high / self.low) ** share)
        return self.nearest(self.low + share * (self.high - self.low))

    def share_of(self, value: float) -> float:
        if self.low == self.high:
            return 0.5
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def sample(self, rng: random.Random) -> float:
        if self.log:
            return self.nearest(math.exp(rng.uniform(math.log(self.low), math.log(self.high))))
        if self.size == math.inf:
            return rng.uniform(self.low, self.high)
        return self.at(rng.randrange(int(self.size)))


class Choices(Strict):
    """One of the listed values, which may be of any YAML type."""

    choices: list[Any] = Field(min_length=1)
    when: Condition = {}

    @property
    def size(self) -> float:
        return len(self.choices)

    def at(self, index: int) -> Any:
        return self.choices[index]

    def nearest(self, value: Any) -> Any:
        return next((choice for choice in self.choices if choice == value), self.choices[0])

    def sample(self, rng: random.Random) -> Any:
        return rng.choice(self.choices)


Dimension = Range | Choices
