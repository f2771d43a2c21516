"""What our safetensors files hold beside their tensors."""

import json
from typing import Any


def metadata(content: bytes) -> dict[str, str]:
    """safetensors reads this only from a file on a local disk."""
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}


def model_header(content: bytes) -> dict[str, Any] | None:
    """The type and the arguments of the model, and its `trunk` if that is stored apart."""
    try:
        header = json.loads(metadata(content)["model"])
    except (KeyError, ValueError):
        return None
    return header if isinstance(header, dict) and "config" in header else None


def trunk_file(digest: str) -> str:
    """Where a run holds the fixed part of a backbone, once for all its trials."""
    return f"backbones/{digest}.safetensors"
