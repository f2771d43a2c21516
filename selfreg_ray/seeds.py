"""Seeds and keys derived from names, so that adding one draw leaves the others unchanged."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A stable hexadecimal hash of JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:15], 16)
