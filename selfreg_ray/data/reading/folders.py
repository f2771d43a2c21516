"""Reads a folder where one reading fits it, and asks where several do."""

import contextlib
import posixpath
import re

from selfreg_ray.data.formats import UNREADABLE, is_image, is_unreadable_image
from selfreg_ray.data.listing import Listing, normal, some
from selfreg_ray.data.questions import Question
from selfreg_ray.data.reading import labels
from selfreg_ray.data.reading.arrays import is_array_file
from selfreg_ray.data.reading.files import read_file
from selfreg_ray.data.reading.masks import masks_in, with_masks
from selfreg_ray.data.reading.request import ALL, Request, part_of, parts_among
from selfreg_ray.data.reading.shards import SHARD_SUFFIXES, read_shards
from selfreg_ray.data.reading.tree import Tree
from selfreg_ray.errors import InputError


def read_folder(whole: Tree, request: Request) -> Listing:
    shards = [path for path in whole.files if path.lower().endswith(SHARD_SUFFIXES)]
    # A picture of a few samples often lies beside the shards of a download.
    if len(whole.images) <= 3 * bool(shards):
        return _packed(whole, shards, request)
    masks = masks_in(whole)
    tree, part, above = _descend(whole.only(lambda p: p not in masks) if masks else whole, request)
    if request.labelled and request.source.layout != "flat":
        # A single folder of images inside the one named is a set with one class.
        named = bool(above) and not masks and posixpath.basename(tree.root) != part
        listing = labels.read_labelled(tree, above, part, request, named)
    else:
        listing = tree.listing(tree.images, layout="a folder of images")
    listing = listing.but(part=listing.part or part)
    if masks and not listing.labels:
        own = {path for path in masks if not part or _part_in(path) in (None, part_of(part))}
        with contextlib.suppress(InputError):
            listing, masks = with_masks(listing, whole.only(own.__contains__)), set()
    others = [
        p for p in tree.files if not is_image(p) and posixpath.basename(p) not in listing.layout
    ]
    return (
        listing.skipping("masks", sorted(masks))
        .skipping(UNREADABLE, list(filter(is_unreadable_image, others)))
        .skipping("not images", [path for path in others if not is_unreadable_image(path)])
    )


def _descend(tree: Tree, request: Request) -> tuple[Tree, str | None, list[Tree]]:
    """Into the wanted part, and through folders that only wrap one other.

    Returns where that ends, the part's name, and the folders that were passed.
    """
    part, above = None, []
    while True:
        if not part and (part := _part_folder(tree, request)):
            folder = part
        elif len(tree.image_folders) == 1 and not tree.loose_images and not _hides_images(tree):
            folder = tree.image_folders[0]
        else:
            break
        above.append(tree)
        tree = tree.below(folder)
    # Each class may have parts of its own, as in cat/train and cat/test.
    inner = {path.split("/")[1] if path.count("/") > 1 else "" for path in tree.images}
    if not part and _may_take_a_part(request) and set(parts_among(inner)) == inner:
        part = request.pick(inner, tree.url)
        tree = tree.only(lambda path: path.split("/")[1:2] == [part])
    return tree, part, above


def _hides_images(tree: Tree) -> bool:
    """Whether another folder holds pictures, though none that can be read."""
    folders = {
        path.partition("/")[0] for path in tree.files if is_unreadable_image(path) and "/" in path
    }
    return bool(folders.difference(tree.image_folders))


def _may_take_a_part(request: Request) -> bool:
    return request.part != ALL and bool(request.source.split or not request.source.layout)


def _part_folder(tree: Tree, request: Request) -> str | None:
    folders = tree.image_folders
    if not _may_take_a_part(request) or not folders:
        return None
    parts = parts_among(folders)
    if request.source.split and (parts or request.matching(folders)):
        return request.pick(parts if not request.matching(folders) else folders, tree.url)
    if parts:
        is_flat = not any(tree.below(part).image_folders for part in parts)
        if len(parts) == len(folders) or not is_flat or labels.tables_in(tree):
            return request.pick(parts, tree.url)
    elif not all(map(part_of, folders)) or len(set(map(part_of, folders))) < 2:
        return None
    whole = {"layout": "classes" if request.labelled else "flat"}
    raise Question(
        f"the folders in {tree.url} could be parts of a set, or could all belong to it",
        {f"the part {f}": {"split": f} for f in request.matching(parts or folders)}
        | {"all of them, as classes" if request.labelled else "all of them": whole},
    )


def _part_in(path: str) -> str | None:
    return next(filter(None, map(part_of, reversed(path.split("/")))), None)


def _packed(tree: Tree, shards: list[str], request: Request) -> Listing:
    """A folder of files that each hold many images."""
    arrays = [path for path in tree.files if is_array_file(path)]
    arrays = [path for path in arrays if not path.endswith(".gz")] or arrays
    if arrays:
        path = arrays[0] if len(arrays) == 1 else request.pick(arrays, tree.url)
        listing = read_file(tree.fs, f"{tree.root}/{path}", request)
        return listing.but(part=listing.part or (path if len(arrays) > 1 else part_of(path)))
    if not shards:
        unreadable = [normal(path) for path in tree.files if is_unreadable_image(path)]
        advice = f" that can be read; convert these:{some(unreadable, 5)}" * bool(unreadable)
        raise InputError(f"{tree.url} holds no images{advice}")
    # The files of one part differ only in their numbers, and in the hash that may end a name.
    series: dict[str, list[str]] = {}
    for path in shards:
        series.setdefault(re.sub(r"-[0-9a-f]{16}(?=\.)|\d+", "", path), []).append(path)
    by_part = {name: _part_in(name) or name for name in series}
    names, part = list(series), None
    if request.part != ALL and (len(series) > 1 or request.source.split):
        unique = len(set(by_part.values())) == len(series)
        choices = {(by_part[name] if unique else name): name for name in series}
        if len(series) > 1 or request.matching(choices):
            part = request.pick(choices, tree.url)
            names = [choices[part]]
    paths = [f"{tree.root}/{path}" for name in names for path in series[name]]
    listing = read_shards(tree.fs, paths, request)
    return listing.but(part=listing.part or part).skipping("beside the shards", tree.images)
