"""Chooses what a search optimises, so that it means the same for all of its methods."""

from collections.abc import Mapping
from typing import Any

from selfreg_ray.data.images import Images
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Method, Settings
from selfreg_ray.methods.contract import Modes
from selfreg_ray.spec.schema import Spec
from selfreg_ray.spec.settings import hint
from selfreg_ray.store.records import Objective

# Where the methods' own defaults differ. It does not reward one for being more confident.
_FAIR = "scaled_bnm"


def offered(method: type[Method[Any]], data: Mapping[str, Images]) -> Modes:
    return method.objectives(_read_by(method, data))


def chosen_objectives(
    spec: Spec, first: list[tuple[type[Method[Any]], Settings]], data: Mapping[str, Images]
) -> list[Objective]:
    """`first` has each method, with the settings of its first trial."""
    each = [offered(method, data) for method, _ in first]
    common = {k: mode for k, mode in each[0].items() if all(o.get(k) == mode for o in each)}
    if not common:
        lists = [f"{n} has {', '.join(o)}" for n, o in zip(spec.method_names, each, strict=True)]
        raise InputError(f"method: these share no objective with this data: {'; '.join(lists)}")
    defaults = [method.default_objective(_read_by(method, data), s) for method, s in first]
    preferred = defaults if len(set(defaults)) == 1 else [_FAIR, *defaults, *common]
    default = next((name for name in preferred if name in common), defaults[0])
    names = list(dict.fromkeys(spec.search.objective)) or [default]
    for name in set(names).difference(common):
        scope = " for every method" if len(first) > 1 else ""
        raise InputError(
            f"search.objective: no '{name}'{scope} with this data; {hint(name, common)}"
        )
    return [Objective(name=name, mode=common[name]) for name in names]


def _read_by(method: type[Method[Any]], data: Mapping[str, Images]) -> dict[str, Images]:
    return {role: images for role, images in data.items() if role in method.roles}
