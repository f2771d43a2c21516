"""What a reader finds, before any image is decoded."""

import dataclasses
import hashlib
import json
import posixpath
import re
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Shards:
    """Files that each hold many images."""

    paths: list[str]
    stamps: list[str]
    # A row for each image: the number of its file, and then its offset and length in a tar file,
    # or its row group and its row there in a Parquet file.
    places: np.ndarray
    # The column of a Parquet file that holds the images.
    column: str | None = None


@dataclass(frozen=True)
class Listing:
    """Files on `fs`, parts of `shards`, or rows of `arrays`. Lists have an entry for each image."""

    names: list[str]
    fs: Any = None
    # Changes whenever the file does, on this file system. Part of the cache's key.
    stamps: list[str] | None = None
    arrays: np.ndarray | None = None
    shards: Shards | None = None
    labels: list[str] | None = None
    captions: list[str] | None = None
    masks: "Listing | None" = None
    # The values that stand for black and white in images of more than 8 bits.
    range: tuple[float, float] | None = None
    # Where labels are numbers, and each number's images lie in a folder of their own, its name.
    class_folders: dict[str, str] = field(default_factory=dict)
    # For the user: how it was read, which of several parts it is, and what was left, by reason.
    layout: str = ""
    part: str | None = None
    skipped: Mapping[str, list[str]] = field(default_factory=dict)
    # Found while listing, and reported together with the files that fail to decode.
    faults: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.names)

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def skipping(self, reason: str, names: Sequence[str]) -> Self:
        more = {reason: [*self.skipped.get(reason, ()), *names]} if names else {}
        return self.but(skipped={**self.skipped, **more})

    def select(self, rows: Sequence[int]) -> Self:
        lists = {
            name: [values[row] for row in rows]
            for name in ("names", "stamps", "labels", "captions")
            if (values := getattr(self, name)) is not None
        }
        shards, indices = self.shards, np.array(rows, np.int64)
        return self.but(
            arrays=None if self.arrays is None else self.arrays[indices],
            shards=shards and dataclasses.replace(shards, places=shards.places[indices]),
            masks=self.masks and self.masks.select(rows),
            **lists,
        )

    def version(self) -> str:
        """Changes whenever an image does, and can be had without reading one."""
        found = hashlib.sha256(repr(self.range).encode())
        for texts in (self.names, self.stamps or (self.shards.stamps if self.shards else [])):
            found.update("\0".join(texts).encode(errors="surrogateescape"))
        if self.arrays is not None:
            found.update(np.ascontiguousarray(self.arrays).data)
        return found.hexdigest() + str(self.shards and self.shards.column)

    def to_bytes(self) -> bytes:
        """What another node needs of a listing that has no `arrays`, apart from its masks."""
        names = ("names", "stamps", "labels", "captions", "range", "class_folders")
        document = {name: getattr(self, name) for name in names}
        if self.shards:
            document["shards"] = vars(self.shards) | {"places": self.shards.places.ravel().tolist()}
        return zlib.compress(json.dumps(document).encode(), 1)

    @classmethod
    def from_bytes(cls, content: bytes, fs: Any) -> Self:
        document = json.loads(zlib.decompress(content))
        document["range"] = document["range"] and tuple(document["range"])
        if shards := document.get("shards"):
            shards["places"] = np.array(shards["places"]).reshape(-1, 3)
            document["shards"] = Shards(**shards)
        return cls(fs=fs, **document)


def normal(name: str) -> str:
    """macOS and Linux store accents and Hangul in different Unicode forms."""
    return unicodedata.normalize("NFC", name)


def natural_order(name: str) -> tuple[list[Any], str]:
    """Sorts 2 before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def stem(path: str) -> str:
    return normal(posixpath.splitext(posixpath.basename(path))[0])


def some(items: Sequence[str], most: int = 20) -> str:
    """An indented list for a message."""
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *rest])
