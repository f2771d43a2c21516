"""A spec's `params` held against a method's settings: what is fixed and what is searched."""

import graphlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from selfreg_ray.errors import InputError
from selfreg_ray.spec.constraints import Constraint
from selfreg_ray.spec.ranges import Choices, Condition, Dimension, Range, canonical, holds
from selfreg_ray.spec.settings import Settings, declared, explain, hint

Params = dict[str, Any]

_GRID_LIMIT = 20_000
_RANDOM_TRIES = 5_000
_GRID_POINTS = 10


def dimension_of(value: Any) -> Dimension | None:
    """The range or choice that a value under `params` spells, or None for a fixed value."""
    if isinstance(value, dict) and "choices" in value:
        return Choices.model_validate(value)
    if isinstance(value, dict) and value.keys() & {"low", "high"}:
        return Range.model_validate(value)
    return None


class Space:
    """Raises `InputError` on construction unless some configuration is valid."""

    def __init__(
        self,
        settings: type[Settings],
        params: Params,
        constraints: list[str],
        check: Callable[[Settings], None] = lambda settings: None,
    ) -> None:
        """`check` raises `ValueError` for settings that are valid alone but not in this spec."""
        self._settings, self._check = settings, check
        self._fields = settings.model_fields
        self.fixed: Params = {}
        self.searched: dict[str, Dimension] = {}
        for name, value in params.items():
            self._add(name, value)
        self._base = dict.fromkeys(self._fields) | settings.defaults(self.fixed) | self.fixed
        self._conditions = {name: self._condition(name) for name in self._fields}
        self._order_by_conditions()
        self._constraints = [self._constraint(text) for text in constraints]
        if self.problem(self.defaults()) and self.unseen(set(), random.Random(0)) is None:
            everywhere = "; no configuration in the space is valid" if self.searched else ""
            raise InputError(f"{self.problem(self.defaults())}{everywhere}")

    def draw(self, pick: Callable[[str, Dimension], Any]) -> Params:
        """The searched parameters that apply, each with the value that `pick` gives it."""
        params: Params = {}
        for name, dimension in self.searched.items():
            if holds(self._conditions[name], self._base | params):
                params[name] = pick(name, dimension)
        return params

    def defaults(self) -> Params:
        """The point of the space nearest to the method's defaults."""
        chosen = self.draw(lambda name, dimension: dimension.nearest(self._base[name]))
        # Some defaults follow other values, such as a rate that follows the backbone.
        choices = {k: v for k, v in chosen.items() if isinstance(self.searched[k], Choices)}
        base = self._base | self._settings.defaults(self.fixed | choices) | self.fixed
        return self.draw(lambda name, dimension: dimension.nearest(base[name]))

    def starts(self) -> list[Params]:
        """Where each method begins: at its defaults, or at any valid point if those are not."""
        defaults = self.defaults()
        return [self.unseen(set(), random.Random(0)) or {} if self.problem(defaults) else defaults]

    def values(self, params: Params) -> Params:
        """All that the spec sets for a configuration: the fixed values, and its own."""
        return self.fixed | params

    def settings(self, params: Params) -> Settings:
        return self._settings(**self.values(params))

    def problem(self, params: Params) -> str | None:
        """Why a configuration may not be trained, or None."""
        try:
            settings = self.settings(params)
            self._check(settings)
        except ValidationError as error:
            return explain(error, "params")
        except ValueError as error:
            return f"params: {error}"
        values = settings.model_dump()
        for constraint in self._constraints:
            applies = all(holds(self._conditions[name], values) for name in constraint.names)
            if applies and not constraint.holds(values):
                return f"the constraint '{constraint.text}' does not hold"
        return None

    def unseen(self, seen: set[str], rng: random.Random) -> Params | None:
        """A valid configuration whose `canonical` form is not in `seen`, if one is left."""
        candidates: Iterator[Params]
        if math.prod(dimension.size for dimension in self.searched.values()) <= _GRID_LIMIT:
            grid = list(self._grid({}, list(self.searched.items())))
            candidates = iter(rng.sample(grid, len(grid)))
        else:
            candidates = (self.draw(lambda _, d: d.sample(rng)) for _ in range(_RANDOM_TRIES))
        fresh = (params for params in candidates if canonical(params) not in seen)
        return next((params for params in fresh if not self.problem(params)), None)

    def grid(self, size: int) -> Iterator[Params]:
        """Evenly spaced values of each range, as many as keep the grid within `size`."""

        def spaced(count: int) -> dict[str, Dimension]:
            return {
                name: Choices(
                    choices=[*dict.fromkeys(d.at_share(n / (count - 1)) for n in range(count))]
                )
                if isinstance(d, Range) and d.size > count
                else d
                for name, d in self.searched.items()
            }

        fitting = (
            n
            for n in range(_GRID_POINTS, 2, -1)
            if math.prod(d.size for d in spaced(n).values()) <= size
        )
        return self._grid({}, list(spaced(next(fitting, 2)).items()))

    def completed(self, given: Params) -> Params:
        """A user's own configuration, with the defaults for what it leaves out."""
        for name, value in given.items():
            if name not in self.searched:
                raise InputError(f"{name} is not searched; {hint(name, self.searched)}")
            nearest = self.searched[name].nearest(value)
            if nearest != value:
                raise InputError(
                    f"{name} cannot be {value!r} in this space; the nearest is {nearest!r}"
                )
        values = self._base | self.defaults() | given
        params = self.draw(lambda name, dimension: dimension.nearest(values[name]))
        if problem := self.problem(params):
            raise InputError(problem)
        return params

    def describe(self) -> dict[str, dict[str, Any]]:
        """The searched parameters as a spec would give them, with every condition spelt out."""
        described = {}
        for name, dimension in self.searched.items():
            when = {k: v for k, v in self._conditions[name].items() if k in self.searched}
            described[name] = dimension.model_copy(update={"when": when}).model_dump()
        return described

    def _grid(self, params: Params, left: list[tuple[str, Dimension]]) -> Iterator[Params]:
        if not left:
            yield params
            return
        (name, dimension), *rest = left
        if holds(self._conditions[name], self._base | params):
            for index in range(int(dimension.size)):
                yield from self._grid(params | {name: dimension.at(index)}, rest)
        else:
            yield from self._grid(params, rest)

    def _add(self, name: str, value: Any) -> None:
        if name not in self._fields:
            raise InputError(f"params.{name}: no such setting; {hint(name, self._fields)}")
        field = self._fields[name]
        declared_type: Any = Annotated[field.annotation, field]
        adapter = TypeAdapter(declared_type)

        def checked(value: Any) -> Any:
            return adapter.dump_python(adapter.validate_python(value), mode="json")

        try:
            match dimension_of(value):
                case Choices() as given:
                    unique = {canonical(c): c for c in map(checked, given.choices)}
                    self.searched[name] = Choices(choices=[*unique.values()], when=given.when)
                case Range() as given:
                    # The setting's type, not the spelling of the bounds, makes a range integer.
                    low, high = checked(given.low), checked(given.high)
                    if isinstance(low, int) and given.step and given.step != int(given.step):
                        raise InputError(f"params.{name}: step must be a whole number")
                    step = given.step and type(low)(given.step)
                    self.searched[name] = Range(
                        low=low, high=high, log=given.log, step=step, when=given.when
                    )
                case None:
                    self.fixed[name] = checked(value)
        except ValidationError as error:
            searching = "; to search, write {low: ..., high: ...} or {choices: [...]}"
            advice = searching if isinstance(value, list | dict) else ""
            raise InputError(explain(error, f"params.{name}") + advice) from None

    def _condition(self, name: str) -> Condition:
        condition = declared(self._fields[name], "when")
        if name in self.searched:
            condition |= self.searched[name].when
        if name not in self.searched and name not in self.fixed:
            return condition
        for other, wanted in condition.items():
            if other not in self._fields:
                raise InputError(f"params.{name}.when.{other}: {hint(other, self._fields)}")
            dimension = self.searched.get(other, Choices(choices=[self._base[other]]))
            if not isinstance(dimension, Choices):
                raise InputError(f"params.{name}.when: {other} is a range; make it a choice")
            if not any(holds({other: wanted}, {other: value}) for value in dimension.choices):
                raise InputError(
                    f"params.{name}: applies only when {other} is {wanted}, which it never is "
                    f"here; set {other} or remove {name}"
                )
        return condition

    def _order_by_conditions(self) -> None:
        needs = {name: self._conditions[name].keys() & self.searched for name in self.searched}
        sorter = graphlib.TopologicalSorter({name: sorted(on) for name, on in needs.items()})
        try:
            self.searched = {name: self.searched[name] for name in sorter.static_order()}
        except graphlib.CycleError as error:
            circle = " and ".join(error.args[1][1:])
            raise InputError(f"params: the conditions of {circle} depend on each other") from None

    def _constraint(self, text: str) -> Constraint:
        try:
            constraint = Constraint(text)
        except ValueError as error:
            raise InputError(f"constraints: '{text}': {error}") from None
        for name in constraint.names - self._fields.keys():
            raise InputError(f"constraints: no setting '{name}'; {hint(name, self._fields)}")
        return constraint
