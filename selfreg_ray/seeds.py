"""Seeds and keys derived from names, so that adding one draw leaves the others unchanged."""

import ast
import functools
import hashlib
import inspect
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def derive_seed(*parts: object) -> int:
    """A seed that follows from JSON-like values, such as a trial's seed and a purpose."""
    return int(digest(*parts)[:15], 16)


def source_digest(text: str) -> str:
    """The same for two texts of Python that differ only in comments and layout."""
    return digest(ast.unparse(ast.parse(text)))


@functools.cache
def code_version(*code: ModuleType | Callable[..., object]) -> str:
    """A key that changes whenever a file that holds any of this code does."""
    files = [Path(inspect.getfile(part)) for part in code]
    below = [sorted(f.parent.rglob("*.py")) if f.stem == "__init__" else [f] for f in files]
    return digest([zlib.crc32(file.read_bytes()) for found in below for file in found])
