"""Seeds and keys derived from names, so that adding one draw leaves the others unchanged."""

import ast
import functools
import hashlib
import inspect
import json
import zlib
from pathlib import Path
from types import ModuleType


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)


def source_digest(text: str) -> str:
    """The same for two texts of Python that differ only in comments and layout."""
    return digest(ast.unparse(ast.parse(text)))


@functools.cache
def code_version(*modules: ModuleType) -> str:
    """Changes whenever the code of these modules, or of anything in these packages, does."""
    files = [Path(inspect.getfile(module)) for module in modules]
    below = [sorted(f.parent.rglob("*.py")) if f.stem == "__init__" else [f] for f in files]
    return digest([zlib.crc32(file.read_bytes()) for found in below for file in found])
