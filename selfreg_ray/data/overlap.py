"""Keeps images that a model has trained on, or was chosen by, out of the sets that score it."""

from collections.abc import Mapping

import numpy as np

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.errors import InputError

# Each set that gives scores, with those whose images must not count there.
_KEPT_FROM = {
    "labelled_target": ("source",),
    "validation": ("source", "labelled_target"),
    "test": ("source", "labelled_target", "validation"),
}


def without_overlap(sets: Mapping[str, Images]) -> tuple[dict[str, Images], list[str]]:
    """The sets as they are used, and a note for each that overlaps another."""
    kept, notes = dict(sets), []
    for role, others in _KEPT_FROM.items():
        if (images := sets.get(role)) is None:
            continue
        shared = {o: np.isin(images.looks, sets[o].looks) for o in others if o in sets}
        names = " or ".join(f"data.{other}" for other in shared if shared[other].any())
        if not names:
            continue
        seen = np.logical_or.reduce(list(shared.values()))
        fact = f"{seen.sum():,} of the {len(images):,} {role} images are also in {names}"
        # Only labels can be learnt by heart.
        labelled = isinstance(sets.get("source"), LabelledImages)
        if labelled and not seen.all():
            kept[role] = images.subset(np.flatnonzero(~seen))
            notes.append(f"{fact}, and are left out of its scores.")
        elif role == "test":
            notes.append(
                f"{fact}, which overlaps the test set: test scores are an oracle's, and too high."
            )
        elif labelled:
            raise InputError(
                f"data.{role}: {fact}, so it would reward learning them by heart; give other "
                "images, or remove the key to have a share of the source held out"
            )
        else:
            notes.append(f"{fact}.")
    return kept, notes
