"""What a frozen backbone says about the target without any label: who is near whom.

No trial can move these neighbours, so a score that rests on them compares any two methods.
"""

import functools
import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.methods.logistic import fit_logistic

MOST_NEIGHBOURS = 32
SPREADING_ROUNDS = 10
PROBED_IMAGES = 50_000
# The score reads so many neighbours in the target, and so many in both sets together.
TARGET_NEIGHBOURS, JOINT_NEIGHBOURS = 10, 5
# The weights of its parts, beside 1 for the agreement of neighbours in the target.
CHANCE_WEIGHT, ANCHOR_WEIGHT, SOURCE_WEIGHT = 0.5, 0.2, 2
ANCHOR_SPREAD = 0.8


def nearest(features: Tensor, count: int, first: int | None = None) -> Tensor:
    """The most similar other rows, by the cosine about their mean, of the `first` rows or all."""
    unit = functional.normalize(features - features.mean(0))
    rows, found = max(1, 2**25 // len(unit)), []
    for start in range(0, len(unit[:first]), rows):
        cosines = unit[:first][start : start + rows] @ unit.T
        cosines.diagonal(start).fill_(-math.inf)
        found.append(cosines.topk(max(min(count, len(unit) - 1), 1)).indices)
    return torch.cat(found)


def spread(probabilities: Tensor, neighbours: Tensor, strength: float) -> Tensor:
    """Label propagation: a row becomes `strength` parts its neighbours', and the rest its own.

    `probabilities` is shaped N,classes, and `neighbours` holds row numbers, shaped N,k.
    """
    result = probabilities
    for _ in range(SPREADING_ROUNDS):
        around = functional.embedding_bag(neighbours, result, mode="mean")
        result = probabilities.lerp(around, strength)
    return result


@dataclass(frozen=True)
class Neighbourhood:
    """What a frozen backbone says of N target images. `ClassifierMethod.neighbourhood` makes it.

    Attributes:
        neighbours: Each image's most similar others, the nearest first, shaped N,32.
        logits: The probe's, shaped N,classes. It gives every class of the source equal weight.
        centring: What those gain if the source's mean feature is moved to the target's.
        shifts: For each domain of the source, the target's mean feature less its own.
        features: The target's and then the source's, at length 1.
        labels: The source's.
    """

    neighbours: Tensor
    logits: Tensor
    centring: Tensor
    shifts: Tensor
    features: Tensor
    labels: Tensor

    def scores(self, predicted: Tensor) -> dict[str, float]:
        """`neighbour_agreement` and its parts, for predicted class numbers shaped N."""

        def agreement(classes: Tensor) -> float:
            return float((classes == predicted[:, None]).float().mean())

        shares = predicted.bincount() / len(predicted)
        alike = agreement(predicted[self.neighbours[:, :TARGET_NEIGHBOURS]])
        clustered = alike - CHANCE_WEIGHT * float(shares @ shares)
        # Agreeing neighbours alone would not notice swapped classes, so the probe has a say too.
        anchored, labelled = agreement(self._anchor[:, None]), agreement(self._source_labels)
        # Were the two sets alike, the source would have this share of all neighbours.
        weight = SOURCE_WEIGHT * len(self.features) / len(self.labels)
        overlap = float((self._source_labels >= 0).float().mean())
        total = clustered + ANCHOR_WEIGHT * anchored + weight * labelled
        return {
            "neighbour_agreement": max(total, 0) / (1 + ANCHOR_WEIGHT + weight * overlap),
            "target_agreement": alike,
            "probe_agreement": anchored,
            "source_agreement": labelled / max(overlap, 1e-9),
        }

    @functools.cached_property
    def _anchor(self) -> Tensor:
        """The probe's classes, after centring and after smoothing over the neighbours."""
        probabilities = (self.logits + self.centring).softmax(1)
        return spread(probabilities, self.neighbours[:, :TARGET_NEIGHBOURS], ANCHOR_SPREAD).argmax(
            1
        )

    @functools.cached_property
    def _source_labels(self) -> Tensor:
        """Of each target image's nearest images in both sets, with -1 for those of the target."""
        count = len(self.logits)
        labels = torch.cat([torch.full((count,), -1), self.labels])
        return labels[nearest(self.features, JOINT_NEIGHBOURS, count)]


_kept: dict[tuple[object, ...], Neighbourhood] = {}


def neighbourhood(
    source: LabelledImages, target: Images, target_domain: int | None = None
) -> Neighbourhood:
    """Both sets have the features of one whole backbone. A process keeps a few results.

    `target_domain` is the domain of `source` that holds labelled target images, if one does.
    """
    source = source.subset(np.arange(len(source))[:: math.ceil(len(source) / PROBED_IMAGES)])
    known, asked = unit_features(source), unit_features(target)
    parts = known.numpy(), source.labels, source.domains, asked.numpy()
    key = (*(zlib.crc32(part.data) for part in parts), target_domain)
    if key not in _kept:
        labels, domains = torch.from_numpy(source.labels), torch.from_numpy(source.domains)
        shifts = known.new_zeros(len(source.pixels.parts), known.shape[1])
        for domain in set(domains.tolist()) - {target_domain}:
            own = domains == domain
            shifts[domain] = asked.mean(0) - _mean_of_classes(known[own], labels[own])
        fit = functools.partial(
            fit_logistic, labels=labels, classes=len(source.classes), balance=True
        )
        weight, bias = fit(known)
        logits, centring = functional.linear(asked, weight, bias), -weight @ shifts[0]
        if len(shifts) > 1:  # Domains move against each other, which changes the weights too.
            moved = fit(known + shifts[domains])
            centring = functional.linear(asked, *moved) - logits
        neighbours, scale = nearest(asked, MOST_NEIGHBOURS), math.sqrt(known.shape[1])
        both = torch.cat([asked, known])
        _kept[key] = Neighbourhood(neighbours, logits, centring, shifts * scale, both, labels)
        for old in list(_kept)[:-4]:
            del _kept[old]
    return _kept[key]


def _mean_of_classes(features: Tensor, labels: Tensor) -> Tensor:
    weights = 1 / labels.bincount()[labels]
    return weights @ features / weights.sum()


def unit_features(images: Images) -> Tensor:
    """A set's kept features of a wholly frozen backbone, at length 1, shaped N,width."""
    assert images.features
    rows = images.features.views[0][images.features.places[images.rows]]
    return functional.normalize(torch.from_numpy(rows).flatten(1))
