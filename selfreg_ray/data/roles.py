"""Opens a spec's data in the roles that a method gives it."""

import dataclasses
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.listing import natural_order
from selfreg_ray.data.pixels import Pixels
from selfreg_ray.data.readers import list_images
from selfreg_ray.errors import InputError
from selfreg_ray.seeds import digest
from selfreg_ray.spec.schema import Data, Source
from selfreg_ray.store.records import Fingerprint


@dataclass(frozen=True)
class Role:
    """What a method needs of one key under `data`."""

    labels: Literal["required", "optional", "never"] = "never"
    required: bool = True
    captions: bool = False
    # Decoded at this multiple of `image_size`, so that crops of it are at a natural scale.
    scale: int | None = None


def open_images(
    name: str,
    source: Source,
    role: Role,
    size: int,
    split: str = "train",
    classes: list[str] | None = None,
) -> Images:
    """Lists, checks and decodes one set. Given `classes`, its labels are numbered as those are."""
    try:
        listing = list_images(source, split, role.labels != "never")
        labels = listing.labels
        if role.labels == "optional" and len(set(labels or ())) < 2:
            labels = None
        if labels is None and role.labels == "required":
            raise InputError(
                f"{source.path} has no labels; put each class in a folder of its own, "
                "or give a list file of paths and labels"
            )
        if role.captions and listing.captions is None:
            raise InputError(f"{source.path} has no captions; give COCO's JSON or a CSV with them")
        classes = labels and _classes(labels, classes)
        pixels = Pixels(listing, size)
        masks = Pixels(listing.masks, size, masks=True) if listing.masks else None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if labels is None or classes is None:
        return Images(name, pixels, np.argsort(pixels.digests, kind="stable"), masks)
    number = {label: index for index, label in enumerate(classes)}
    numbers = np.array([number[label] for label in labels])
    rows = np.lexsort((numbers, pixels.digests))
    captions = None if listing.captions is None else np.array(listing.captions, object)[rows]
    return LabelledImages(name, pixels, rows, masks, numbers[rows], classes, captions)


def usual_part(key: str) -> str:
    """The part that a key under `data` takes from a set that has several."""
    return {"test": "test", "validation": "val"}.get(key, "train")


def open_roles(data: Data, roles: Mapping[str, Role]) -> dict[str, Images]:
    """Every set of `data` that has a role, with classes numbered as the source's."""
    opened: dict[str, Images] = {}
    faults = []
    for key, source in data.sources.items():
        if key not in roles:
            continue
        role, first = roles[key], opened.get("source")
        natural = role.scale and role.scale * data.image_size
        size = source.size or natural or data.load_size or data.image_size
        classes = first.classes if isinstance(first, LabelledImages) else None
        if classes is None and role.labels == "optional" and key != "source":
            role = dataclasses.replace(role, labels="never")
        try:
            if source.size and not (role.scale and source.size >= data.image_size):
                raise InputError(
                    f"data.{key}.size: applies to styles and contents, from image_size upward"
                )
            opened[key] = open_images(f"data.{key}", source, role, size, usual_part(key), classes)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))
    return opened


def fingerprint(images: Images) -> Fingerprint:
    """Depends on the files' content and labels, and not on their names, place or dates."""
    notes: list[object] = []
    if images.masks:
        notes.append(_hash(images.masks.digests[images.rows]))
    if isinstance(images, LabelledImages):
        notes += [images.classes, _hash(images.labels.astype("<i8"))]
        notes += [] if images.captions is None else images.captions.tolist()
    return Fingerprint(
        count=len(images),
        images=_hash(images.pixels.digests[images.rows]),
        annotations=digest(notes) if notes else None,
    )


def changes(
    before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint], strictly: bool = True
) -> list[str]:
    """How the opened sets differ from what the run began with.

    Unless `strictly`, a set may be opened without its labels, as a stage of another method may.
    """
    found = []
    for key, new in now.items():
        old = before.get(key)
        if old is None:
            found.append(f"data.{key} is new")
        elif old.count != new.count:
            found.append(f"data.{key} had {old.count:,} images and now has {new.count:,}")
        elif old.images != new.images:
            found.append(f"the content of images in data.{key} has changed")
        elif old != new and (new.annotations or strictly):
            found.append(f"the labels, captions or masks of data.{key} have changed")
    return found


def overlap(one: Images, other: Images) -> int:
    """How many of `other`'s images are also in `one`."""
    return int(np.isin(other.pixels.digests[other.rows], one.pixels.digests[one.rows]).sum())


def _hash(array: np.ndarray) -> str:
    return hashlib.blake2b(array.tobytes(), digest_size=16).hexdigest()


def _classes(labels: list[str], known: list[str] | None) -> list[str]:
    def plain(name: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_-]+", " ", name.casefold()).strip())

    found = sorted(set(labels), key=natural_order)
    spelt: dict[str, str] = {}
    for name in known or found:
        # Single letters that differ in case are classes of their own, as in character sets.
        if spelt.setdefault(plain(name), name) != name and len(name) > 1 and not known:
            raise InputError(
                f"the classes '{spelt[plain(name)]}' and '{name}' differ only in spelling; "
                "merge them or rename one"
            )
    unknown = [name for name in found if known and name not in known]
    if known and unknown:
        named = [
            f"'{name}'" + (f" (spelt '{spelt[plain(name)]}' there)" if plain(name) in spelt else "")
            for name in unknown[:20]
        ]
        raise InputError(
            f"the training data has no class {', '.join(named)}; rename or remove it. "
            f"Its classes are {', '.join(known[:20])}{', ...' if len(known) > 20 else ''}"
        )
    return known or found
