"""Numbers a set's classes, and matches them by name with those of the training images."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from selfreg_ray.data.listing import Listing, natural_order, normal
from selfreg_ray.errors import InputError


@dataclass(frozen=True)
class Classes:
    names: list[str]
    # As in a `Listing`: for classes that are only numbers, the names of their folders.
    folders: Mapping[str, str] = field(default_factory=dict)

    def telling_names(self) -> dict[str, str]:
        """For each class, a name that means the same in another set. A bare number may not."""
        return dict(self.folders) or {name: name for name in self.names if not name.isdigit()}


def class_folders(listing: Listing) -> dict[str, str]:
    if not listing.stamps or not listing.labels or not all(map(str.isdigit, set(listing.labels))):
        return {}
    pairs = set(zip(listing.labels, map(posixpath.dirname, listing.names), strict=True))
    named = {(label, normal(posixpath.basename(folder))) for label, folder in pairs}
    found = dict(sorted(named))
    return found if len(named) == len(found) == len(set(found.values())) else {}


def numbered(listing: Listing, known: Classes | None) -> tuple[list[str], np.ndarray]:
    """The classes, which are the `known` ones if there are any, and each image's number."""
    assert listing.labels
    own = Classes(sorted(set(listing.labels), key=natural_order), listing.class_folders)
    if not known:
        _require_distinct(own.names)
    classes = (known or own).names
    same = _matched(own, known) if known else {}
    number = {name: index for index, name in enumerate(classes)}
    by_label = {label: number[same.get(label, label)] for label in own.names}
    return classes, np.array([by_label[label] for label in listing.labels])


def union(listings: Mapping[str, Listing]) -> Classes | None:
    """The classes of several domains together. Each must share one with the others."""
    own = {key: set(listing.labels or ()) for key, listing in listings.items()}
    if not all(own.values()):
        return None
    for key, names in own.items():
        others = set().union(*(theirs for other, theirs in own.items() if other != key))
        if not set(map(_plain, names)) & set(map(_plain, others)):
            raise InputError(
                f"data.{key} has no class in common with the other domains: it has "
                f"'{min(names)}', and they have '{min(others)}'; name the classes alike"
            )
    every = sorted(set().union(*own.values()), key=natural_order)
    _require_distinct(every)
    return Classes(every, max((listing.class_folders for listing in listings.values()), key=len))


def _matched(own: Classes, known: Classes) -> dict[str, str]:
    """The known class of each label that differs from it."""
    by_name = {name: label for label, name in known.telling_names().items()}
    names = own.telling_names()
    same = {label: by_name[name] for label, name in names.items() if name in by_name}
    if len(same) == len(own.names):
        return same
    for label, theirs in same.items():
        if label != theirs:
            lacking = min(name for name in names.values() if name not in by_name)
            raise InputError(
                f"the class '{names[label]}' is {label} here and {theirs} in the training data, "
                f"which has no '{lacking}'; number both alike, or remove that class"
            )
    spelt = {_plain(name): name for name in known.names}
    if unknown := [name for name in own.names if name not in set(known.names)]:
        named = [
            f"'{name}'"
            + (f" (spelt '{spelt[_plain(name)]}' there)" if _plain(name) in spelt else "")
            for name in unknown[:20]
        ]
        raise InputError(
            f"the training data has no class {', '.join(named)}; rename or remove it. Its classes "
            f"are {', '.join(known.names[:20])}{', ...' if len(known.names) > 20 else ''}"
        )
    return {}


def _plain(name: str) -> str:
    """Without what a typist may vary: case, width, separators, a full stop and leading zeros."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"^0+(?=\d+$)|\.$", "", re.sub(r"[\s\0_-]+", " ", folded).strip())


def _require_distinct(names: list[str]) -> None:
    spelt: dict[str, str] = {}
    for name in names:
        # Single letters that differ in case are classes of their own, as in character sets.
        if spelt.setdefault(_plain(name), name) != name and len(name) > 1:
            raise InputError(
                f"the classes '{spelt[_plain(name)]}' and '{name}' differ only in spelling; "
                "merge them or rename one"
            )
