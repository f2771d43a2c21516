"""What a frozen backbone says about the target without any label: who is near whom.

No trial can move these neighbours, so a score that rests on them compares any two methods.
"""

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
SCORING_NEIGHBOURS = 5
SPREADING_ROUNDS = 10
PROBED_IMAGES = 50_000
# The score's anchor is the probe, spread over so many neighbours with this strength.
_ANCHOR = (10, 0.8)


def nearest(features: Tensor, count: int) -> Tensor:
    """Each row's most similar other rows, by the cosine about their mean, nearest first."""
    unit = functional.normalize(features - features.mean(0))
    rows, found = max(1, 2**25 // len(unit)), []
    for start in range(0, len(unit), rows):
        cosines = unit[start : start + rows] @ unit.T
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


def modularity(predicted: Tensor, neighbours: Tensor) -> float:
    """The share of neighbours that get an image's class, less what chance would give."""
    shares = predicted.bincount() / len(predicted)
    return float((predicted[neighbours] == predicted[:, None]).float().mean() - shares @ shares)


@dataclass(frozen=True)
class Neighbourhood:
    """What a frozen backbone says of N target images. `ClassifierMethod.neighbourhood` makes it.

    Attributes:
        neighbours: Each image's most similar others, the nearest first, shaped N,32.
        logits: The probe's, shaped N,classes.
        centring: What those gain if the source's mean feature is moved to the target's.
        shifts: For each domain of the source, the target's mean feature less its own.
        anchor: The probe's classes after smoothing over the neighbours, shaped N.
    """

    neighbours: Tensor
    logits: Tensor
    centring: Tensor
    shifts: Tensor
    anchor: Tensor

    def scores(self, predicted: Tensor) -> dict[str, float]:
        """`neighbour_agreement` and its parts, for predicted class numbers shaped N.

        Modularity alone would not notice swapped classes, so the probe has a say too.
        """
        clustered = modularity(predicted, self.neighbours[:, :SCORING_NEIGHBOURS])
        anchored = float((predicted == self.anchor).float().mean())
        return {
            "neighbour_agreement": max(clustered, 0) * anchored**0.25,
            "modularity": clustered,
            "probe_agreement": float((predicted == self.logits.argmax(1)).float().mean()),
        }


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
            shifts[domain] = asked.mean(0) - known[domains == domain].mean(0)
        weight, bias = fit_logistic(known, labels, len(source.classes))
        logits, centring = functional.linear(asked, weight, bias), -weight @ shifts[0]
        if len(shifts) > 1:  # Domains move against each other, which changes the weights too.
            moved = fit_logistic(known + shifts[domains], labels, len(source.classes))
            centring = functional.linear(asked, *moved) - logits
        neighbours = nearest(asked, MOST_NEIGHBOURS)
        anchor = spread(logits.softmax(1), neighbours[:, : _ANCHOR[0]], _ANCHOR[1]).argmax(1)
        scale = math.sqrt(known.shape[1])
        _kept[key] = Neighbourhood(neighbours, logits, centring, shifts * scale, anchor)
        for old in list(_kept)[:-4]:
            del _kept[old]
    return _kept[key]


def unit_features(images: Images) -> Tensor:
    """A set's kept features of a wholly frozen backbone, at length 1, shaped N,width."""
    assert images.features
    rows = images.features.views[0][images.features.places[images.rows]]
    return functional.normalize(torch.from_numpy(rows).flatten(1))
