"""Decides what a path holds, and lists its images."""

import dataclasses
import posixpath
import re
from collections import Counter
from typing import Any

import numpy as np

from selfreg_ray.data.arrays import is_array_file, read_arrays
from selfreg_ray.data.coco import read_coco
from selfreg_ray.data.listing import Listing, Tree, is_image, normal, some, stamp, stem
from selfreg_ray.data.tables import TABLE_SUFFIXES, read_table, read_text
from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Source
from selfreg_ray.spec.settings import hint
from selfreg_ray.store.files import open_url

_PARTS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing", "t10k"),
    "extra": ("extra",),
}
_MASK_FOLDERS = ("mask", "masks")


def list_images(source: Source, split: str, labelled: bool) -> Listing:
    """`split` is train, val or test: the part to take if the path holds several.

    Unless `labelled`, the listing has no labels and nothing about it depends on them.
    """
    split = source.split or split
    if source.path.startswith("generated://"):
        from selfreg_ray.data.generated import generate

        listing = generate(source.path.removeprefix("generated://"), split)
    else:
        fs, path = open_url(source.path)
        if not fs.exists(path):
            raise InputError(f"no such file or folder: {source.path}")
        if fs.isdir(path):
            listing = _folder(Tree.scan(fs, path), source, split, labelled)
        else:
            listing = _file(fs, path, source, split, labelled)
    if source.masks:
        listing = _with_masks(listing, Tree.scan(*open_url(source.masks)))
    if source.classes:
        listing = _only(listing, list(map(normal, source.classes)), labelled)
    if not len(listing):
        raise InputError(f"{source.path} holds no images")
    if source.limit and source.limit < len(listing):
        rows = np.random.default_rng(0).choice(len(listing), source.limit, replace=False)
        listing = listing.select(sorted(rows))
    return listing if labelled else dataclasses.replace(listing, labels=None, captions=None)


def _file(fs: Any, path: str, source: Source, split: str, labelled: bool) -> Listing:
    if is_image(path):
        return Listing([path], fs, [stamp(fs, path)])
    if is_array_file(path):
        return read_arrays(fs, path, split)
    if path.lower().endswith(".json"):
        return read_coco(fs, path, source)
    if path.lower().endswith(TABLE_SUFFIXES):
        return read_table(fs, path, source.images and open_url(source.images)[1], labelled)
    raise InputError(
        f"{path}: give a folder, an image, a list (.txt, .csv), MNIST's idx images, "
        "a .mat or .npz file, or COCO's JSON. Unpack archives first"
    )


def _folder(tree: Tree, source: Source, split: str, labelled: bool, inner: bool = False) -> Listing:
    def read(path: str) -> Listing:
        return _file(tree.fs, f"{tree.root}/{path}", source, split, labelled)

    images = tree.images
    if not images:
        arrays = [path for path in tree.files if is_array_file(path)]
        arrays = [path for path in arrays if path.removesuffix(".gz") == path] or arrays
        if not arrays:
            raise InputError(f"{tree.root} holds no images")
        return read(arrays[0] if len(arrays) == 1 else _pick(arrays, split, tree.root))
    folders = sorted({path.partition("/")[0] for path in images if "/" in path})
    masks = [folder for folder in folders if folder.lower() in _MASK_FOLDERS]
    if len(folders) == 2 and len(masks) == 1:
        folders.remove(masks[0])
        pictures, outlines = tree.below(folders[0]), tree.below(masks[0])
        # Without matching names, `mask` is a class like any other.
        if set(map(stem, pictures.images)) <= set(map(stem, outlines.images)):
            return _with_masks(pictures.listing(pictures.images), outlines)
        folders = sorted(folders + masks)
    parts = [folder for folder in folders if _part(folder)]
    in_parts = len(set(map(_part, parts))) > 1
    if in_parts:
        folders = [_pick(parts, split, tree.root)]
    if labelled and len(folders) <= 1:
        lists = _lists(tree)
        if in_parts:
            # A table that names no part, such as a submission, says nothing of class folders.
            flat = not any("/" in path for path in tree.below(folders[0]).images)
            own = [_part(folders[0]), *[None] * flat]
            lists = [path for path in lists if _part(path) in own]
        if lists:
            table = lists[0] if len(lists) == 1 else _pick(lists, split, tree.root)
            listing = read(table)
            if in_parts and not all(f"{tree.root}/{folders[0]}/" in n for n in listing.names):
                raise InputError(
                    f"{tree.root}/{table} lists images outside {folders[0]}, the part that is "
                    "wanted here; name that folder, or the table that labels it"
                )
            return listing
    loose = [] if in_parts else [path for path in images if "/" not in path]
    if len(folders) == 1 and not loose:
        return _folder(tree.below(folders[0]), source, split, labelled, inner=not in_parts)
    if not labelled:
        return tree.listing(images)
    if not folders:
        # One folder of images inside the one named is a set with a single class.
        alone = [normal(posixpath.basename(tree.root))] * len(images)
        return tree.listing(images, alone if inner else None)
    if not source.classes:
        _refuse_domains(tree, folders)
    return _class_folders(tree, loose)


def _refuse_domains(tree: Tree, folders: list[str]) -> None:
    """Office-31's top folder would otherwise be read as the classes amazon, dslr and webcam."""
    inner: dict[str, set[str]] = {folder: set() for folder in folders}
    for parts in (path.split("/") for path in tree.images):
        if len(parts) > 2:
            inner[parts[0]].add(parts[-2])
    shared = sorted(set.intersection(*inner.values()))
    if len(folders) > 1 and len(shared) > 1:
        raise InputError(
            f"each folder in {tree.root} holds the same ones ({shared[0]}, {shared[1]}), as "
            f"domains do; name one, such as {folders[0]}. If they are the classes, list them "
            "under `classes`"
        )


def _class_folders(tree: Tree, loose: list[str]) -> Listing:
    if loose:
        raise InputError(
            f"{tree.root} has class folders, and images outside them; move or remove:{some(loose)}"
        )
    held = {path.partition("/")[0] for path in tree.files}
    empty = [folder for folder in tree.folders if "/" not in folder and folder not in held]
    images = tree.images
    listing = tree.listing(images, [normal(path.partition("/")[0]) for path in images])
    return dataclasses.replace(listing, faults=[f"{tree.root}/{f}: an empty class" for f in empty])


def _lists(tree: Tree) -> list[str]:
    """The text files at the top of the tree that list images, such as COCO's or MNIST-M's."""
    coco = [path for path in tree.files if re.fullmatch(r"annotations/instances_.*\.json", path)]
    tables = [p for p in tree.files if "/" not in p and p.lower().endswith(TABLE_SUFFIXES)]
    tables = [path for path in tables if not stem(path).lower().startswith(("readme", "licen"))]
    mention = re.compile(r"\.(jpe?g|png|webp|bmp|tiff?)\b", re.I)
    return coco + [p for p in tables if mention.search(read_text(tree.fs, f"{tree.root}/{p}"))]


def _part(path: str) -> str | None:
    """train, val, test or extra, if the name says so: `mnist_m_train`, `val2017`, `trainA`."""
    words = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+", posixpath.basename(path))
    found = {word.lower() for word in words}
    return next((part for part, names in _PARTS.items() if found.intersection(names)), None)


def _pick(paths: list[str], split: str, root: str) -> str:
    """The path that is `split`. Sets without a public test part are scored on val."""
    wanted = _part(split)
    for matches in (
        [path for path in paths if split in (path, stem(path))],
        [path for path in paths if wanted and _part(path) == wanted],
        [path for path in paths if split == "test" and _part(path) == "val"],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            break
    raise InputError(f"{root} has no single '{split}' part; name one of these:{some(paths)}")


def _with_masks(listing: Listing, masks: Tree) -> Listing:
    by_stem = {stem(path): path for path in masks.images}
    repeated = [name for name, n in Counter(map(stem, masks.images)).items() if n > 1]
    if repeated:
        raise InputError(f"{masks.root} has several masks for these images:{some(repeated)}")
    missing = [name for name in listing.names if stem(name) not in by_stem]
    if missing:
        raise InputError(f"{masks.root} has no mask named as these images:{some(missing)}")
    paths = [by_stem[stem(name)] for name in listing.names]
    return dataclasses.replace(listing, masks=masks.listing(paths))


def _only(listing: Listing, classes: list[str], labelled: bool) -> Listing:
    if listing.labels is None or not labelled:
        raise InputError("`classes` needs labels, and none are read from these images")
    present = sorted(set(listing.labels))
    for name in sorted(set(classes).difference(present)):
        raise InputError(f"no class '{name}'; {hint(name, present)}")
    rows = [row for row, label in enumerate(listing.labels) if label in classes]
    return dataclasses.replace(listing.select(rows), faults=[])
