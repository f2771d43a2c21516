"""Tells masks from the images that they belong to."""

import posixpath
from collections import Counter

import numpy as np

from selfreg_ray.data.decode import decode_all
from selfreg_ray.data.listing import Listing, some, stem
from selfreg_ray.data.reading.request import words_of
from selfreg_ray.data.reading.tree import Tree
from selfreg_ray.errors import InputError

_WORDS = {"mask", "masks", "gt", "truth", "segmentation", "segmentations"}
_SAMPLES = 5


def masks_in(tree: Tree) -> set[str]:
    """The images that are both named as masks and look like masks, beside others that do not.

    A name alone is not enough: `mask` and `no_mask` may be classes.
    """
    named = {
        path
        for path in tree.images
        if any(word in path.lower() for word in _WORDS) and _is_named_as_mask(path)
    }
    others = [path for path in tree.images if path not in named] if named else []
    are_masks = others and _look_like_masks(tree, sorted(named))
    return named if are_masks and not _look_like_masks(tree, others) else set()


def _is_named_as_mask(path: str) -> bool:
    names = [*posixpath.dirname(path).split("/"), stem(path)]
    return any(
        words and words[-1] in _WORDS and words[0] not in ("no", "without", "with")
        for words in map(words_of, names)
    )


def _look_like_masks(tree: Tree, paths: list[str]) -> bool:
    """A mask has a few values or, if it is soft or a JPEG, mostly the darkest and the lightest."""
    votes = []
    for image in decode_all(tree.listing(paths[:: max(len(paths) // _SAMPLES, 1)]), None):
        if not isinstance(image, str):
            values = image.pixels.max(2)
            extreme = np.minimum(values, values.max() - values) <= 0.1 * values.max()
            votes.append(len(np.unique(values)) <= 32 or extreme.mean() > 0.85)
    return 2 * sum(votes) > len(votes)


def with_masks(listing: Listing, masks: Tree) -> Listing:
    by_stem = {stem(path): path for path in masks.images}
    repeated = [name for name, n in Counter(map(stem, masks.images)).items() if n > 1]
    if repeated:
        raise InputError(f"{masks.root} has several masks for these images:{some(repeated)}")
    missing = [name for name in listing.names if stem(name) not in by_stem]
    if missing:
        raise InputError(f"{masks.root} has no mask named as these images:{some(missing)}")
    found = masks.listing([by_stem[stem(name)] for name in listing.names])
    return listing.but(masks=found, layout=f"{listing.layout}, with masks")
