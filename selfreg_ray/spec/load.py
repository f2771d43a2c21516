"""Reads a spec from a file, a shipped name or a mapping, and applies overrides."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Data, Source, Spec
from selfreg_ray.spec.settings import explain, hint

SpecLike = str | os.PathLike[str] | Mapping[str, Any] | Spec
# A set of images: its path, or the long form that a spec takes, as a mapping or as text.
Given = str | os.PathLike[str] | Mapping[str, Any]

MAX_BYTES = 1_000_000
MAX_DEPTH = 20
MAX_VALUES = 100_000

_SECRET = re.compile(r"://[^/@]*:[^/@]*@|[?&][^=&]*(sig|token|secret|key|credential)[^=&]*=", re.I)
_PATH_KEY = re.compile(
    rf"data\.({'|'.join(Data.model_fields)})(\.(path|images|masks|captions))?"
    r"|params\.(\w+_)?weights(\.choices)?"
)
_CODE_KEY = re.compile(r"(method|params\.(\w+_)?backbone)(\.choices)?")


def shipped(name: str) -> Path:
    """A wheel holds `search_spaces` and `clusters` in the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("search_spaces").glob("*.yaml"))}


def locate(path: str | os.PathLike[str], base: Path | None = None) -> str:
    """A URL as it is, and a local path made absolute from `base` or the current folder."""
    path = os.fspath(path)
    if _SECRET.search(path):
        raise InputError(
            "a URL holds credentials, which would be stored with the run; "
            "give them in environment variables or the provider's own files instead"
        )
    if "://" in path:
        return path
    return os.path.abspath((base or Path()) / os.path.expanduser(path))


def parse_yaml(text: str | bytes) -> Any:
    """YAML 1.2, in which `1e-4` is a number and a repeated key is an error."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        if (node := yaml.compose(text)) is not None:
            _expanded_size(node, {})
        return yaml.load(text)
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"a date or a number is not valid ({error}); quote it if it is text"
        ) from None
    except RecursionError:
        raise InputError("an alias holds itself, or aliases are nested too deeply") from None
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        if "depth" in str(problem):
            problem = f"nested deeper than the limit of {MAX_DEPTH} levels"
        elif r"'\t'" in str(problem):
            problem = "has a tab; indent with spaces"
        elif "duplicate key" in str(problem):
            problem = f"{problem}; keep one"
        raise InputError(f"line {mark.line + 1}: {problem}" if mark else str(problem)) from None


def _expanded_size(node: Any, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """The values and characters that a node has once aliases and merges are written out."""
    if id(node) not in known:
        if isinstance(node.value, str):
            return 1, len(node.value)
        children = [
            part for item in node.value for part in (item if type(item) is tuple else [item])
        ]
        sizes = [(1, 0), *(_expanded_size(child, known) for child in children)]
        values, characters = known[id(node)] = sum(n for n, _ in sizes), sum(n for _, n in sizes)
        if values > 2 * MAX_VALUES or characters > MAX_BYTES:
            raise InputError(
                f"past the limit of {MAX_VALUES:,} values or {MAX_BYTES:,} characters, with its "
                "aliases written out"
            )
    return known[id(node)]


def parse_overrides(assignments: list[str]) -> dict[str, Any]:
    """`--set KEY=VALUE` flags as a mapping from dotted keys to YAML values."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as params.epochs=5")
        overrides[key.strip()] = parse_yaml(value)
    return overrides


def spec_label(spec: SpecLike) -> str:
    """What messages call the spec."""
    return os.fspath(spec) if isinstance(spec, str | os.PathLike) else "spec"


def run_name(given: SpecLike, spec: Spec) -> str:
    """What a run is called unless the user names it."""
    return Path(given).stem if isinstance(given, str | os.PathLike) else "-".join(spec.method_names)


def load_spec(
    spec: SpecLike, overrides: Mapping[str, Any] | None = None, label: str | None = None
) -> Spec:
    """Paths in a file start from that file; all others start from the current folder."""
    label = label or spec_label(spec)
    try:
        document = _resolve(*_read(spec))
        for key, value in (overrides or {}).items():
            _assign(document, key, _resolve(value, Path(), key))
        return Spec.model_validate({k: v for k, v in document.items() if v is not None})
    except ValidationError as error:
        raise InputError(f"{label}: {explain(error)}") from None
    except InputError as error:
        raise InputError(f"{label}: {error}") from None


def load_source(given: Given, usual: dict[str, Any]) -> Source:
    """One set, by its path or in the long form, which may be YAML text. `usual` fills its gaps."""
    if isinstance(given, str) and given.startswith("{") and not os.path.exists(given):
        given = parse_yaml(given)
    document = usual | (dict(given) if isinstance(given, Mapping) else {"path": given})
    try:
        return Source.model_validate(_resolve(document, Path(), "data.test"))
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _read(spec: SpecLike) -> tuple[dict[str, Any], Path]:
    if isinstance(spec, Spec):
        return spec.model_dump(), Path()
    if isinstance(spec, Mapping):
        return copy.deepcopy(dict(spec)), Path()
    path = Path(spec).expanduser()
    base = path.parent
    if not path.is_file():
        specs = shipped_specs()
        if (path / "run.json").exists() and str(spec) not in specs:
            raise InputError("this is a run and not a spec; go on with it by `selfreg resume`")
        if str(spec) not in specs:
            raise InputError(f"no such file or shipped spec; {hint(str(spec), specs)}")
        path, base = specs[str(spec)], Path()
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES:,} bytes for a spec")
    document = parse_yaml(path.read_bytes())
    if not isinstance(document, dict):
        raise InputError("a spec holds method, data and params; `selfreg init METHOD` prints one")
    return document, base


def _resolve(document: Any, base: Path, key: str = "") -> Any:
    """A copy with absolute paths. Counting values also bounds what YAML aliases expand to."""
    count = 0

    def visit(value: Any, key: str, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise InputError(f"past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            prefix = f"{key}." if key else ""
            return {str(k): visit(v, f"{prefix}{k}", depth + 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [visit(item, key, depth + 1) for item in value]
        if isinstance(value, str | os.PathLike) and _PATH_KEY.fullmatch(key):
            return value if key.endswith(("_size", "holdout")) else locate(value, base)
        if _CODE_KEY.fullmatch(key) and isinstance(value, str) and ".py:" in value:
            file, _, name = value.rpartition(":")
            return f"{locate(file, base)}:{name}"
        return value

    return visit(document, key, 0)


def _assign(document: dict[str, Any], dotted: str, value: Any) -> None:
    *parents, last = dotted.split(".")
    for depth, key in enumerate(parents):
        if parents[: depth + 1] == ["data", "source"] and isinstance(document.get(key), list):
            # It applies to each of several domains.
            sets = [{"data": {key: given}} for given in document[key]]
            for single in sets:
                _assign(single, dotted, value)
            document[key] = [single["data"][key] for single in sets]
            return
        if depth == 1 and parents[0] == "data" and isinstance(document.get(key), str):
            document[key] = {"path": document[key]}
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    document[last] = value
