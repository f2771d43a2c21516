"""What our safetensors files hold beside their tensors."""

import json
from typing import Any

from selfreg_ray.store.files import Folder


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


def is_whole(start: bytes, size: int | None = None) -> bool:
    """Whether a file that begins with `start` is as long as its header says."""
    length = 8 + int.from_bytes(start[:8], "little")
    try:
        entries = json.loads(start[8:length]).values()
    except ValueError:
        return False
    end = max((entry["data_offsets"][1] for entry in entries if "data_offsets" in entry), default=0)
    return length + end == (size or len(start))


def whole_header(folder: Folder, name: str, size: int | None) -> bytes | None:
    """The start of a file of `size` bytes, up to its tensors, unless it is missing or cut."""
    if not size:
        return None
    start = folder.read(name, 0, min(8 + int.from_bytes(folder.read(name, 0, 8), "little"), size))
    return start if is_whole(start, size) else None
