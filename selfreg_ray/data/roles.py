"""Opens a spec's data in the roles that a method gives it."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from selfreg_ray.data.classes import Classes, numbered
from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.listing import Listing
from selfreg_ray.data.pixels import Pixels
from selfreg_ray.data.questions import asking
from selfreg_ray.data.reading import list_images
from selfreg_ray.errors import InputError
from selfreg_ray.seeds import digest
from selfreg_ray.spec.schema import Data, Source
from selfreg_ray.store import exchange
from selfreg_ray.store.files import open_url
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
    known: Classes | None = None,
) -> Images:
    """Lists, checks and decodes one set. Its labels are numbered as the `known` classes are."""
    with asking(name, source):
        labelled = role.labels != "never"
        listing = _published(name, source, labelled) or list_images(source, split, labelled)
        return opened(name, source, listing, role, size, known)


def opened(
    name: str, source: Source, listing: Listing, role: Role, size: int, known: Classes | None
) -> Images:
    """Decodes a listing of `source`, after checking that it suits its role."""
    labelled = role.labels != "never" and listing.labels is not None
    labelled = labelled and (role.labels == "required" or len(set(listing.labels or ())) > 1)
    if not labelled and role.labels == "required":
        raise InputError(
            f"{source.path} has no labels (it was read as {listing.layout}); put each class in a "
            "folder of its own, or give a table of paths and labels"
        )
    if role.captions and listing.captions is None:
        raise InputError(f"{source.path} has no captions; give COCO's JSON or a CSV with them")
    classes, numbers = numbered(listing, known) if labelled else ([], np.zeros(0))
    pixels = Pixels(listing, size)
    masks = Pixels(listing.masks, size, masks=True) if listing.masks else None
    if not labelled:
        return Images(name, pixels, np.argsort(pixels.digests, kind="stable"), masks)
    rows = np.lexsort((numbers, pixels.digests))
    captions = None if listing.captions is None else np.array(listing.captions, object)[rows]
    return LabelledImages(name, pixels, rows, masks, numbers[rows], classes, captions)


def publish(data: Data, sets: Mapping[str, Images]) -> None:
    """Stores what was listed and decoded here, so that no other node of the cluster repeats it."""
    for role, images in sets.items():
        key = _exchange_key(images.name, data.sources[role])
        for part, pixels in (("masks", images.masks), ("listing", images.pixels)):
            if pixels:
                pixels.publish()
            if images.pixels.listing.arrays is None:
                exchange.publish(key, part, pixels.listing.to_bytes() if pixels else b"")


def _exchange_key(name: str, source: Source) -> str:
    return digest(name, source.model_dump())


def _published(name: str, source: Source, labelled: bool) -> Listing | None:
    key = _exchange_key(name, source)
    if not (content := exchange.fetch(key, "listing")):
        return None
    listing = Listing.from_bytes(content, open_url(source.path)[0])
    if content := exchange.fetch(key, "masks"):
        masks = Listing.from_bytes(content, open_url(source.masks or source.path)[0])
        listing = listing.but(masks=masks)
    return listing if labelled else listing.but(labels=None, captions=None, class_folders={})


def usual_part(key: str) -> str:
    """The part that a key under `data` takes from a set that has several."""
    return {"test": "test", "validation": "val"}.get(key, "train")


def classes_of(images: Images | None) -> Classes | None:
    if not isinstance(images, LabelledImages):
        return None
    return Classes(images.classes, images.pixels.listing.class_folders)


def open_roles(data: Data, roles: Mapping[str, Role]) -> dict[str, Images]:
    """Every set of `data` that has a role, with classes numbered as the source's."""
    sets: dict[str, Images] = {}
    faults = []
    for key, source in data.sources.items():
        if key not in roles:
            continue
        role, known = roles[key], classes_of(sets.get("source"))
        natural = role.scale and role.scale * data.image_size
        size = source.size or natural or data.load_size or data.image_size
        if known is None and role.labels == "optional" and key != "source":
            role = dataclasses.replace(role, labels="never")
        try:
            if source.size and not (role.scale and source.size >= data.image_size):
                raise InputError(
                    f"data.{key}.size: applies to styles and contents, from image_size upward"
                )
            sets[key] = open_images(f"data.{key}", source, role, size, usual_part(key), known)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("\n".join(faults))
    return sets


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


def _hash(array: np.ndarray) -> str:
    return hashlib.blake2b(array.tobytes(), digest_size=16).hexdigest()
