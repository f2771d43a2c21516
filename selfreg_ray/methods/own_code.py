"""Runs the user's own files: methods and backbones, named as `FILE.py:Name` or `module:Name`.

A stored run or export never starts code. Only what the user names in a command is loaded.
"""

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selfreg_ray.errors import InputError
from selfreg_ray.seeds import digest, source_digest

# By the name after the colon, so that the file may have moved since a model was trained.
_backbones: dict[str, tuple[Callable[..., Any], str]] = {}


def is_own(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def short(name: str) -> str:
    return name.rpartition(":")[2]


def read_source(name: str) -> str | None:
    """The text of `FILE.py:Name`, which travels to the workers with each trial."""
    file = name.rpartition(":")[0]
    if not file.endswith(".py"):
        return None
    try:
        return Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"{name} cannot be read: {error}") from None


def load_module(name: str, source: str | None) -> types.ModuleType:
    place, source = name.rpartition(":")[0], source or read_source(name)
    try:
        return importlib.import_module(place) if source is None else _execute(place, source)
    except (ImportError, SyntaxError, NameError) as error:
        raise InputError(f"{place} cannot be loaded: {error}") from None


@functools.cache
def version(name: str, source: str | None) -> str:
    """Changes with the code of the file, and not with its comments or its place."""
    return source_digest(source or inspect.getsource(load_module(name, None)))


def allow_backbone(name: str, source: str | None = None) -> None:
    factory = getattr(load_module(name, source), short(name), None)
    if not callable(factory):
        raise InputError(f"backbone: {name} is neither a class nor a function")
    _backbones[short(name)] = factory, version(name, source)


def backbone(name: str) -> tuple[Callable[..., Any], str]:
    """What builds the module, and the version of its code."""
    if short(name) not in _backbones:
        raise InputError(f"this backbone is your own; name it: --backbone {name}")
    return _backbones[short(name)]


@functools.cache
def _execute(file: str, source: str) -> types.ModuleType:
    module = types.ModuleType(f"selfreg_method_{digest(source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    return module
