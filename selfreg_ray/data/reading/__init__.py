"""Decides what a path holds, and lists its images. Where that is not certain, it asks."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from selfreg_ray.data.classes import class_folders
from selfreg_ray.data.listing import Listing, normal
from selfreg_ray.data.reading.files import read_file
from selfreg_ray.data.reading.folders import read_folder
from selfreg_ray.data.reading.masks import with_masks
from selfreg_ray.data.reading.request import ALL, Request, part_of
from selfreg_ray.data.reading.tree import Tree
from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Source
from selfreg_ray.spec.settings import hint
from selfreg_ray.store.files import kind_of, open_url, reaching


def list_images(
    source: Source, split: str, labelled: bool, known_classes: Sequence[str] | None = None
) -> Listing:
    """`split` is train, val or test: the part to take if the path holds several.

    Unless `labelled`, the listing has no labels and nothing about it depends on them.
    """
    listing = _listed(Request(source, split, labelled, known_classes))
    in_name = part_of(source.path) and part_of(source.path) == part_of(source.split or "")
    if source.split not in (None, ALL) and not listing.part and not in_name:
        raise InputError(
            f"{source.path} has no part called {source.split}; remove `split`, or name the column "
            "that holds the parts with `columns: {split: NAME}`"
        )
    if source.masks:
        with reaching(source.masks):
            listing = with_masks(listing, Tree.scan(*open_url(source.masks)))
    if source.classes:
        listing = _only(listing, list(map(normal, source.classes)), labelled)
    if not len(listing):
        raise InputError(f"{source.path} holds no images")
    if source.per_class:
        listing = _of_each_class(listing, source.per_class, labelled)
    if source.limit and source.limit < len(listing):
        rows = np.random.default_rng(0).choice(len(listing), source.limit, replace=False)
        listing = listing.select(sorted(rows))
    listing = listing if labelled else listing.but(labels=None, captions=None)
    return listing.but(range=source.range, class_folders=class_folders(listing))


def _listed(request: Request) -> Listing:
    url = request.source.path
    if url.startswith("generated://"):
        from selfreg_ray.data.generated import generate

        listing = generate(url.removeprefix("generated://"), request.part)
        return listing.but(layout="a generated set", part=request.part)
    fs, path = open_url(url)
    with reaching(url):
        if not (kind := kind_of(fs, path)):
            raise InputError(f"no such file or folder: {url}")
        if kind == "directory":
            return read_folder(Tree.scan(fs, path), request)
        return read_file(fs, path, request)


def _of_each_class(listing: Listing, most: int, labelled: bool) -> Listing:
    if listing.labels is None or not labelled:
        raise InputError("`per_class` needs labels, and none are read from these images; use limit")
    taken, rows = Counter[str](), []
    for row in np.random.default_rng(0).permutation(len(listing)).tolist():
        taken[listing.labels[row]] += 1
        if taken[listing.labels[row]] <= most:
            rows.append(row)
    return listing.select(sorted(rows))


def _only(listing: Listing, classes: list[str], labelled: bool) -> Listing:
    if listing.labels is None or not labelled:
        raise InputError("`classes` needs labels, and none are read from these images")
    present = sorted(set(listing.labels))
    # COCO's reader has checked them against the file's categories, of which some may be unused.
    for name in () if listing.layout.startswith("COCO") else sorted(set(classes) - set(present)):
        raise InputError(f"no class '{name}'; {hint(name, present)}")
    rows = [row for row, label in enumerate(listing.labels) if label in classes]
    return listing.select(rows).but(faults=[])
