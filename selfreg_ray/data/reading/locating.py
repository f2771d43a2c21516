"""Finds the files that a table names."""

import contextlib
import posixpath
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from selfreg_ray.data.formats import is_image
from selfreg_ray.data.listing import Listing, normal, some
from selfreg_ray.data.questions import Question
from selfreg_ray.data.reading.request import part_of
from selfreg_ray.data.reading.tree import Tree, bare_name, remote_stamp, stamp, url_of
from selfreg_ray.errors import InputError
from selfreg_ray.store.files import is_local

# A bucket is asked for so many files one by one. For more, their folders are listed.
_FEW_FILES = 64


def find_listed(fs: Any, table: str, paths: list[str], images: str | None) -> Listing:
    """Paths start from `images`, or else from the table's folder.

    If the first does not, they are ids or parts of paths, and are looked for below that folder.
    """
    base = images or posixpath.dirname(table)
    direct = [posixpath.normpath(posixpath.join(base, path)) for path in paths]
    if is_image(paths[0]) and _look_up(fs, direct[:1])[0]:
        found = _look_up(fs, direct)
    else:
        found = _search(Tree.scan(fs, base), table, paths)
    if missing := [path for path, file in zip(direct, found, strict=True) if not file]:
        raise InputError(
            f"{table} lists {len(missing):,} files that do not exist. If they are elsewhere, "
            f"write {{path: LIST, images: FOLDER}}:{some(missing, 5)}"
        )
    names, stamps = map(list, zip(*filter(None, found), strict=True))
    if len(set(names)) < len(names):
        raise InputError(f"{table} has several paths that lead to one file in {base}")
    return Listing(names, fs, stamps)


def _look_up(fs: Any, paths: list[str]) -> list[tuple[str, str] | None]:
    """Each file's path as it is stored, with its stamp."""

    def alone(path: str) -> tuple[str, str] | None:
        for form in dict.fromkeys([path, normal(path), unicodedata.normalize("NFD", path)]):
            with contextlib.suppress(FileNotFoundError):
                if found := stamp(fs, form):
                    return form, found
        return None

    def beside(folder: str) -> list[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError):
            return list(fs.ls(folder, detail=True))
        return []

    if is_local(fs):
        return list(map(alone, paths))
    with ThreadPoolExecutor(16) as pool:
        folders = set(map(posixpath.dirname, paths)) if len(paths) > _FEW_FILES else ()
        files = (info for found in pool.map(beside, folders) for info in found)
        known = {normal(info["name"]): (info["name"], remote_stamp(info)) for info in files}
        unknown = [path for path in paths if normal(path) not in known][: 100 * _FEW_FILES]
        others = dict(zip(unknown, pool.map(alone, unknown), strict=True))
    return [known.get(normal(path)) or others.get(path) for path in paths]


def _search(tree: Tree, table: str, paths: list[str]) -> list[tuple[str, str] | None]:
    """A file fits if its path ends with the listed one, or the listed one with its own."""
    # MNIST-M numbers the images of each part from 0.
    own = [f for f in tree.image_folders if part_of(table) and part_of(f) == part_of(table)]
    if own:
        tree = tree.only(lambda path: path.partition("/")[0] in own)
    found: list[tuple[str, str] | None] = []
    for path in paths:
        shared = {file: _shared(path, file) for file in tree.by_bare_name.get(bare_name(path), ())}
        best = [file for file, count in shared.items() if 0 < count == max(shared.values())]
        if len(best) > 1:
            holders = {file.rsplit("/", shared[file])[0] for file in best if "/" in file}
            raise Question(
                f"{table} lists {path}, which could be {best[0]} or {best[1]}",
                {
                    f"in {f}": {"images": url_of(tree.fs, f"{tree.root}/{f}")}
                    for f in sorted(holders)
                },
            )
        found.append((f"{tree.root}/{best[0]}", tree.files[best[0]]) if best else None)
    return found


def _shared(listed: str, file: str) -> int:
    """How many names the two paths share at their ends, or 0 if they differ there."""
    ours, theirs = (normal(path).split("/")[::-1] for path in (listed, file))
    if not is_image(listed):
        ours[0] = theirs[0]
    count = min(len(ours), len(theirs))
    return count * (ours[:count] == theirs[:count])
