"""Finds a method by name, and a model's class by the type that its file states."""

import functools
import inspect
from typing import Any

from selfreg_ray.errors import InputError
from selfreg_ray.methods import own_code
from selfreg_ray.methods.contract import Method
from selfreg_ray.methods.model import MODEL_TYPES, Model
from selfreg_ray.spec.settings import hint

METHODS = {
    "adain": "adain.method:AdaIN",
    "selfreg": "selfreg.method:SelfRegularization",
    "source_only": "source_only.method:SourceOnly",
    "probe": "probe.method:Probe",
    "dann": "dann.method:DANN",
    "fixbi": "fixbi.method:FixBi",
    "dino": "dino.method:CurriculumDINO",
    "cyclegan": "cyclegan.method:CycleGAN",
    "active": "active.method:ActiveLearning",
}
# Run only as a part of another method's search.
STAGES = {"features": "active.features:Features", "average": "average.method:Average"}


def is_built_in(name: str) -> bool:
    return name in METHODS or name in STAGES


@functools.cache
def load_method(name: str, source: str | None = None) -> type[Method[Any]]:
    if is_built_in(name):
        return load_method(f"selfreg_ray.methods.{(METHODS | STAGES)[name]}")
    place, _, attribute = name.rpartition(":")
    if not place:
        raise InputError(
            f"method: '{name}' is not built in, nor FILE.py:Class; {hint(name, METHODS)}"
        )
    method = getattr(own_code.load_module(name, source), attribute, None)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise InputError(f"method: {place} has no subclass of Method called {attribute}")
    missing = [part for part in ("settings_type", "roles") if not hasattr(method, part)]
    if missing or inspect.isabstract(method):
        missing += sorted(method.__abstractmethods__)
        raise InputError(f"method: {attribute} must define {', '.join(missing)}")
    return method


def model_type(name: str) -> type[Model]:
    """A user's own class is known only after the user has named the method that defines it."""
    for method in METHODS:
        if name not in MODEL_TYPES:
            load_method(method)
    if name not in MODEL_TYPES:
        raise InputError(
            f"this model's class, {name}, is your own; name it: --method FILE.py:Class"
        )
    return MODEL_TYPES[name]


def load_own(method: str | None, backbone: str | None) -> None:
    """Loads the code that the user has named, so that a model built from it can be opened."""
    for name in method.split(",") if method else ():
        load_method(name)
    if backbone:
        own_code.allow_backbone(backbone)
