"""Decides where the labels of a folder's images come from: its folders' names, or a table."""

import posixpath
import re

from selfreg_ray.data.formats import is_unreadable_image
from selfreg_ray.data.listing import Listing, normal, stem
from selfreg_ray.data.questions import Question
from selfreg_ray.data.reading.coco import is_coco
from selfreg_ray.data.reading.files import read_file
from selfreg_ray.data.reading.request import ALL, Request, part_of, words_of
from selfreg_ray.data.reading.tables import TABLE_SUFFIXES, lists_images_of
from selfreg_ray.data.reading.tree import Tree, bare_name, url_of
from selfreg_ray.errors import InputError

# Folders that are called one of these, and numbered, hold pieces of a download.
_PIECE_WORDS = {"part", "shard", "batch", "chunk", "fold", "images", "imgs", "vol", "archive"}
_AS_CLASSES = {"layout": "classes"}


def tables_in(tree: Tree) -> list[str]:
    """The files at the top of the tree that list its images, and COCO's under `annotations`."""
    found = [path for path in tree.files if re.fullmatch(r"annotations/instances_.*\.json", path)]
    for name in tree.files:
        suffix = posixpath.splitext(name)[1].lower()
        if "/" in name or suffix not in (*TABLE_SUFFIXES, ".json"):
            continue
        # A file with an image's own name holds that image's boxes or caption.
        if bare_name(stem(name)) not in tree.by_bare_name:
            fits = (
                is_coco(tree.fs, f"{tree.root}/{name}")
                if suffix == ".json"
                else lists_images_of(tree, name)
            )
            found += [name] * fits
    return found


def read_labelled(
    tree: Tree, above: list[Tree], part: str | None, request: Request, is_named: bool
) -> Listing:
    """`above` are the folders that led here. With `is_named`, this one's name may be a class."""
    source = request.source
    tables = {} if source.layout else _read_tables(tree, above, part, request)
    has_classes = len(tree.image_folders) > 1 and not tree.loose_images
    if tables and has_classes and not source.columns and not _are_pieces(tree.image_folders):
        rivals = {path: found for path, found in tables.items() if not _agrees(path, found, tree)}
        if rivals:
            readings = {"the folders are the classes": {"path": tree.url, **_AS_CLASSES}}
            raise _which(tree, readings, list(rivals))
        # They agree, and a table that lies beside the class folders only repeats their names.
        tables = {p: found for p, found in tables.items() if posixpath.dirname(p) != tree.root}
    if tables:
        first, *others = tables.values()
        if any(_content(other) != _content(first) for other in others):
            raise _which(tree, {}, list(tables))
        if isinstance(first, InputError):
            raise first
        listed = set(first.names)
        unlisted = [path for path in tree.images if f"{tree.root}/{path}" not in listed]
        return first.skipping("not in the table", [] if first.part or first.skipped else unlisted)
    if source.columns:
        raise InputError(f"{tree.url} has no table of labels for `columns` to apply to")
    if tree.image_folders:
        return _class_folders(tree, request)
    if is_named:
        name = normal(posixpath.basename(tree.root))
        return tree.listing(
            tree.images, labels=[name] * len(tree.images), layout="one class folder"
        )
    return tree.listing(tree.images, layout="a folder of images")


def _read_tables(
    tree: Tree, above: list[Tree], part: str | None, request: Request
) -> dict[str, Listing | InputError]:
    """Each table that labels images of `tree`, cut down to those, or why it cannot be read."""
    paths = [f"{level.root}/{name}" for level in [*above, tree] for name in tables_in(level)]
    named = [path for path in paths if part_of(path)]
    chosen = []
    if part:
        paths = [path for path in paths if part_of(path) in (None, part_of(part))]
    elif request.part != ALL and (request.source.split or len(set(map(part_of, named))) > 1):
        chosen = request.matching(paths)
        if named and not chosen and len(named) == len(paths):
            request.pick([posixpath.basename(path) for path in named], tree.url)
        paths = chosen or [path for path in paths if path not in named]
    found: dict[str, Listing | InputError] = {}
    for path in paths:
        try:
            listing = read_file(tree.fs, path, request)
        except InputError as error:
            found[path] = error
            continue
        inside = [row for row, name in enumerate(listing.names) if name.startswith(f"{tree.root}/")]
        if inside and listing.labels:
            listing = listing if len(inside) == len(listing) else listing.select(inside)
            found[path] = listing.but(part=stem(path)) if path in chosen else listing
    return found


def _content(table: Listing | InputError) -> object:
    if isinstance(table, InputError):
        return table
    return sorted(zip(table.names, table.labels or (), strict=True))


def _agrees(path: str, table: Listing | InputError, tree: Tree) -> bool:
    """Whether it gives each folder one label of its own, and so is no other reading."""
    if isinstance(table, InputError):
        return False
    if table.part and len(table) < len(tree.images) and posixpath.dirname(path) == tree.root:
        return False
    folders = [name[len(tree.root) + 1 :].partition("/")[0] for name in table.names]
    pairs = set(zip(folders, table.labels or (), strict=True))
    return len(pairs) == len(set(folders)) == len(set(table.labels or ()))


def _which(tree: Tree, readings: dict[str, dict[str, str]], tables: list[str]) -> Question:
    for path in tables:
        readings[f"the labels are in {posixpath.basename(path)}"] = {"path": url_of(tree.fs, path)}
    return Question(f"the labels of {tree.url} could come from more than one place", readings)


def _are_pieces(folders: list[str]) -> bool:
    words = {tuple(words_of(folder)) for folder in folders}
    return len(words) == 1 and not _PIECE_WORDS.isdisjoint(words.pop())


def _class_folders(tree: Tree, request: Request) -> Listing:
    source, images = request.source, [path for path in tree.images if "/" in path]
    if not source.layout:
        _require_plain_classes(tree, bool(source.classes))
    inner = source.layout == "inner"
    labels = [normal(path.split("/")[-2 if inner else 0]) for path in images]
    held = {path.partition("/")[0] for path in tree.files}
    empty = [folder for folder in tree.folders if "/" not in folder and folder not in held]
    unread = {p.partition("/")[0]: p for p in tree.files if "/" in p and is_unreadable_image(p)}
    faults = [f"{tree.root}/{folder}: an empty class" for folder in empty] + [
        f"{tree.root}/{path}: its class has only images in a format that cannot be read"
        for folder, path in unread.items()
        if folder not in tree.image_folders
    ]
    listing = tree.listing(images, labels=labels, faults=faults, layout="class folders")
    return listing.skipping("outside the class folders", tree.loose_images)


def _require_plain_classes(tree: Tree, are_listed: bool) -> None:
    folders = tree.image_folders
    names = ", ".join(folders[:3]) + " and others" * (len(folders) > 3)
    as_classes = {f"{names} are the classes": {"path": tree.url, **_AS_CLASSES}}
    if tree.loose_images:
        raise Question(
            f"{tree.url} has folders, and {len(tree.loose_images):,} images outside them, such as "
            f"{tree.loose_images[0]}",
            {
                f"{names} are the classes, and the other images are left out": as_classes.popitem()[
                    1
                ]
            },
        )
    if are_listed:
        return
    if _are_pieces(folders) and len(folders) > 1:
        raise Question(
            f"the folders in {tree.url} are named like pieces of one download, and no table gives "
            "its labels. Name the table, if there is one",
            as_classes,
        )
    inner: dict[str, set[str]] = {folder: set() for folder in folders}
    for path in tree.images:
        top, _, rest = path.partition("/")
        inner[top].add(posixpath.dirname(rest))
    if any(len(found) > 1 for found in inner.values()) and all("" not in f for f in inner.values()):
        raise Question(
            f"each folder in {tree.url} holds further folders, as domains and groups of classes do",
            {f"only {folders[0]}": {"path": f"{tree.url}/{folders[0]}"}}
            | as_classes
            | {"the innermost folders are the classes": {"path": tree.url, "layout": "inner"}},
        )
