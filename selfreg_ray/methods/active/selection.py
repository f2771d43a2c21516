"""Chooses training images by their captions: those that read most like another class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from selfreg_ray.methods import InputError


def caption_vectors(captions: Sequence[str], vocabulary: int) -> Any:
    try:
        return TfidfVectorizer(max_features=vocabulary).fit_transform(captions)
    except ValueError:
        raise InputError("data.source: the captions hold no words") from None


def scores(unit: Any, labels: np.ndarray, pool: np.ndarray, classes: int) -> np.ndarray:
    """Each item's mean cosine to the pool of each class, shaped N,classes.

    The mean of dot products is the dot product with the mean, so no pair is ever formed.
    """
    members = np.flatnonzero(pool)
    sizes = np.bincount(labels[members], minlength=classes)
    weights = (1 / sizes[labels[members]], (labels[members], members))
    means = sparse.csr_array(weights, shape=(classes, len(labels))) @ unit
    return np.asarray(unit @ means.T.toarray())


def select_round(
    unit: Any, labels: np.ndarray, pool: np.ndarray, k: int, same_class: bool = False
) -> list[int]:
    """For each ordered pair of classes, the first's `k` items that are most like the second.

    Removes them from `pool`. Scores are frozen for the round, and ties go to the lower index.
    """
    classes = int(labels.max()) + 1
    likeness = scores(unit, labels, pool, classes).round(12)
    members = [np.flatnonzero(pool & (labels == label)) for label in range(classes)]
    chosen: list[int] = []
    rivals = [label for label in range(classes) if len(members[label])]
    for own in rivals:
        for other in rivals:
            left = members[own][pool[members[own]]]
            if not len(left):
                break
            if own == other and not same_class:
                continue
            values = likeness[left, other]
            if len(left) > k:  # Sorting only those that can win keeps a round linear.
                near = values >= np.partition(values, -k)[-k]
                left, values = left[near], values[near]
            best = left[np.argsort(-values, kind="stable")[:k]]
            pool[best] = False
            chosen += best.tolist()
    return chosen


def caption_order(
    vectors: Any,
    labels: np.ndarray,
    start: np.ndarray,
    k: int,
    budget: int,
    same_class: bool = False,
) -> np.ndarray:
    """`start`, and then round after round, until there are `budget` items or none is left."""
    unit = normalize(sparse.csr_array(vectors))
    pool = np.ones(len(labels), bool)
    pool[start] = False
    order = start.tolist()
    while len(order) < budget and pool.any():
        # The last class that has items left has no other to be compared with.
        order += select_round(unit, labels, pool, k, same_class) or select_round(
            unit, labels, pool, k, True
        )
    return np.array(order[:budget])


def initial_items(labels: np.ndarray, each: int, rng: np.random.Generator) -> np.ndarray:
    members = (np.flatnonzero(labels == label) for label in np.unique(labels))
    return np.concatenate([rng.permutation(items)[:each] for items in members])


def random_like(
    order: np.ndarray, fixed: int, labels: np.ndarray, rng: np.random.Generator, share: float = 1
) -> np.ndarray:
    """An order with the same first `fixed` items and the same class at every place.

    Of each class's other places, an evenly spread `share` gets items at random, and the rest get
    those of `order`, in their order.
    """
    drawn, free = order.copy(), np.setdiff1d(np.arange(len(labels)), order[:fixed])
    for label in np.unique(labels):
        places = fixed + np.flatnonzero(labels[order[fixed:]] == label)
        queues = iter(order[places]), iter(rng.permutation(free[labels[free] == label]))
        taken: set[int] = set()
        for number, place in enumerate(places):
            at_random = int((number + 1) * share) > int(number * share)
            drawn[place] = next(item for item in queues[at_random] if item not in taken)
            taken.add(drawn[place])
    return drawn
