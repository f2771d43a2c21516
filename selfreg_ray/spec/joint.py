"""The space of a search over several methods, in which `method` is one more choice."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from selfreg_ray.errors import InputError
from selfreg_ray.spec.constraints import Constraint
from selfreg_ray.spec.ranges import Choices, Dimension, holds
from selfreg_ray.spec.settings import Settings, hint
from selfreg_ray.spec.space import Params, Space

METHOD = "method"
Check = Callable[[Settings], None]


def space_of(
    methods: Mapping[str, tuple[type[Settings], Check]], params: Params, constraints: list[str]
) -> Space:
    """`methods` has each one's settings and further rules, by its name."""
    if len(methods) > 1:
        return JointSpace(methods, params, constraints)
    ((settings, check),) = methods.values()
    return Space(settings, params, constraints, check)


class JointSpace(Space):
    """A setting or a constraint applies to the methods that have it."""

    def __init__(
        self,
        methods: Mapping[str, tuple[type[Settings], Check]],
        params: Params,
        constraints: list[str],
    ) -> None:
        known = {name: None for settings, _ in methods.values() for name in settings.in_use()}
        for name, value in params.items():
            if name not in known:
                raise InputError(f"params.{name}: none of the methods has it; {hint(name, known)}")
            for method in _only_for(value) or ():
                if method not in methods:
                    raise InputError(f"params.{name}.when.method: {hint(method, methods)}")
        named = {text: _names(text) for text in constraints}
        for text, names in named.items():
            if not any(names <= settings.in_use() for settings, _ in methods.values()):
                raise InputError(f"constraints: no method has all the settings of '{text}'")
        self.spaces: dict[str, Space] = {}
        for method, (settings, check) in methods.items():
            own = [text for text, names in named.items() if names <= settings.in_use()]
            try:
                self.spaces[method] = Space(settings, _own(params, method, settings), own, check)
            except InputError as error:
                raise InputError(f"for {method}, {error}") from None
        self.searched = {METHOD: Choices(choices=list(methods))}
        for method, space in self.spaces.items():
            for name, dimension in space.searched.items():
                if repr(self.searched.setdefault(name, dimension)) != repr(dimension):
                    raise InputError(
                        f"params.{name}: {method} gives it another type than the other methods; "
                        "add when: {method: ...}"
                    )

    def draw(self, pick: Callable[[str, Dimension], Any]) -> Params:
        method = pick(METHOD, self.searched[METHOD])
        return {METHOD: method} | self.spaces[method].draw(pick)

    def defaults(self) -> Params:
        return self.starts()[0]

    def starts(self) -> list[Params]:
        return [{METHOD: method} | space.starts()[0] for method, space in self.spaces.items()]

    def settings(self, params: Params) -> Settings:
        return self.spaces[params[METHOD]].settings(_without_method(params))

    def values(self, params: Params) -> Params:
        return self.spaces[params[METHOD]].values(_without_method(params))

    def problem(self, params: Params) -> str | None:
        return self.spaces[params[METHOD]].problem(_without_method(params))

    def completed(self, given: Params) -> Params:
        """Without a `method`, it is for the first that searches all the values given."""
        rest = _without_method(given)
        fitting = (name for name, s in self.spaces.items() if rest.keys() <= s.searched.keys())
        method = given.get(METHOD) or next(fitting, next(iter(self.spaces)))
        if method not in list(self.spaces):
            raise InputError(f"method: {hint(str(method), self.spaces)}")
        return {METHOD: method} | self.spaces[method].completed(rest)

    def describe(self) -> dict[str, dict[str, Any]]:
        described = {METHOD: self.searched[METHOD].model_dump()}
        for space in self.spaces.values():
            for name, given in space.describe().items():
                having = [method for method, s in self.spaces.items() if name in s.searched]
                if len(having) < len(self.spaces):
                    given["when"] = {METHOD: having} | given["when"]
                described.setdefault(name, given)
        return described

    def _grid(self, params: Params, left: list[tuple[str, Dimension]]) -> Iterator[Params]:
        dimensions = dict(left)
        for method, space in self.spaces.items():
            own = [(name, dimensions[name]) for name in space.searched]
            yield from space._grid({METHOD: method}, own)


def _names(constraint: str) -> set[str]:
    try:
        return set(Constraint(constraint).names)
    except ValueError as error:
        raise InputError(f"constraints: '{constraint}': {error}") from None


def _only_for(value: Any) -> list[str] | None:
    """The methods that a range's or a choice's `when` names, if it names any."""
    when = value.get("when") if isinstance(value, dict) else None
    if not isinstance(when, dict) or METHOD not in when:
        return None
    return list(map(str, when[METHOD] if isinstance(when[METHOD], list) else [when[METHOD]]))


def _own(params: Params, method: str, settings: type[Settings]) -> Params:
    own = {}
    for name, value in params.items():
        only_for = _only_for(value)
        if name not in settings.in_use():
            continue
        if only_for is None:
            own[name] = value
        elif holds({METHOD: only_for}, {METHOD: method}):
            own[name] = value | {"when": _without_method(value["when"])}
    return own


def _without_method(params: Params) -> Params:
    return {name: value for name, value in params.items() if name != METHOD}
