"""Opens a spec's data in the roles that a method gives it."""

import dataclasses
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from selfreg_ray.data.classes import Classes, numbered, union
from selfreg_ray.data.images import Images, LabelledImages, joined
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
    """What a method needs of one key under `data`.

    Attributes:
        labels: Whether the set must have labels, may have them, or is opened without.
        required: Whether a spec must give the set.
        captions: Whether each image must have a caption.
        scale: Decode at this multiple of `image_size`, so that crops have a natural scale.
    """

    labels: Literal["required", "optional", "never"] = "never"
    required: bool = True
    captions: bool = False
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
        return opened(name, source, _listed(name, source, role, split), role, size, known)


def _listed(name: str, source: Source, role: Role, split: str) -> Listing:
    labelled = role.labels != "never"
    return _published(name, source, labelled) or list_images(source, split, labelled)


def open_domains(key: str, sources: Mapping[str, Source], role: Role, size: int) -> Images:
    """Several sets as one. It has every class that any of them has, matched by name."""
    listings, sets = {}, []
    for name, source in sources.items():
        with asking(f"data.{name}", source):
            listings[name] = _listed(f"data.{name}", source, role, "train")
    if role.labels == "optional" and any(len(set(x.labels or ())) < 2 for x in listings.values()):
        role = dataclasses.replace(role, labels="never")
    known = None if role.labels == "never" else union(listings)
    for name, source in sources.items():
        with asking(f"data.{name}", source):
            sets.append(opened(f"data.{name}", source, listings[name], role, size, known))
    whole = dataclasses.replace(joined(sets), name=f"data.{key}")
    return whole.subset(np.argsort(whole.pixels.digests[whole.rows], kind="stable"))


def require_labels(source: Source, listing: Listing) -> None:
    if listing.labels is None:
        raise InputError(
            f"{source.path} has no labels (it was read as {listing.layout}); put each class in a "
            "folder of its own, or give a table of paths and labels"
        )


def opened(
    name: str, source: Source, listing: Listing, role: Role, size: int, known: Classes | None
) -> Images:
    """Decodes a listing of `source`, after checking that it suits its role."""
    labelled = role.labels != "never" and listing.labels is not None
    labelled = labelled and (role.labels == "required" or len(set(listing.labels or ())) > 1)
    if role.labels == "required":
        require_labels(source, listing)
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
        masks = images.masks.parts if images.masks else [None] * len(images.pixels.parts)
        parts = zip(data.of_role(role).items(), images.pixels.parts, masks, strict=True)
        for (name, source), own_pixels, own_masks in parts:
            key = _exchange_key(f"data.{name}", source)
            for part, pixels in (("masks", own_masks), ("listing", own_pixels)):
                if pixels:
                    pixels.publish()
                if own_pixels.listing.arrays is None:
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
    for key in filter(roles.__contains__, data.roles):
        given = data.of_role(key)
        source = next(iter(given.values()))
        role, known = roles[key], classes_of(sets.get("source"))
        natural = role.scale and role.scale * data.image_size
        size = source.size or natural or data.load_size or data.image_size
        if known is None and role.labels == "optional" and key != "source":
            role = dataclasses.replace(role, labels="never")
        try:
            sizes = [one.size for one in given.values() if one.size]
            if sizes and not (role.scale and size >= data.image_size):
                raise InputError(
                    f"data.{key}.size: applies to styles and contents, from image_size upward"
                )
            if len(given) > 1:
                sets[key] = open_domains(key, given, role, size)
            else:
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
        notes += [_hash(images.domains.astype("<i8"))] if len(images.pixels.parts) > 1 else []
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
