"""Measures of frozen features, which are N,width."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import fit_logistic

NEIGHBOURS = 20
TEMPERATURE = 0.07


def knn_accuracy(
    known: Tensor, known_labels: np.ndarray, asked: Tensor, labels: np.ndarray
) -> float:
    """Each of the 20 most similar known images votes with exp(cosine / 0.07)."""
    known, voters = functional.normalize(known), torch.as_tensor(known_labels, device=known.device)
    classes, guesses = int(known_labels.max()) + 1, []
    for chunk in functional.normalize(asked).split(max(1, 2**25 // len(known))):
        cosines, nearest = (chunk @ known.T).topk(min(NEIGHBOURS, len(known)))
        votes = chunk.new_zeros(len(chunk), classes)
        guesses.append(
            votes.scatter_add_(1, voters[nearest], (cosines / TEMPERATURE).exp()).argmax(1)
        )
    return float((torch.cat(guesses).cpu().numpy() == labels).mean())


def linear_accuracy(
    known: Tensor, known_labels: np.ndarray, asked: Tensor, labels: np.ndarray
) -> float:
    """Logistic regression with scikit-learn's default penalty, on standardised features."""
    mean, deviation = known.mean(0), known.std(0).clamp(min=1e-6)
    known, targets = (known - mean) / deviation, torch.as_tensor(known_labels, device=known.device)
    weight, bias = fit_logistic(known, targets, int(known_labels.max()) + 1)
    guesses = functional.linear((asked - mean) / deviation, weight, bias).argmax(1)
    return float((guesses.cpu().numpy() == labels).mean())


def rankme(features: Tensor) -> float:
    """The effective rank (Garrido et al., 2023)."""
    values = torch.linalg.svdvals(features.double())
    return float(torch.special.entr(values / values.sum().clamp(min=1e-30)).sum().exp())


def retrieval(one: Tensor, other: Tensor) -> float:
    """How well a view finds the other view of its image: the mean reciprocal rank, ties lost."""
    mean = torch.cat([one, other]).mean(0)
    cosines = functional.normalize(one - mean) @ functional.normalize(other - mean).T
    return float((1 / (cosines >= cosines.diagonal()[:, None]).sum(1)).mean())


def spread(features: Tensor) -> float:
    """The distance of normalised features from their mean: 0 if all images get the same."""
    unit = functional.normalize(features.double())
    return float((unit - unit.mean(0)).norm(dim=1).mean())
