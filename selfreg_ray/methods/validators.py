"""Scores of predictions on the target domain that read no label. Probabilities are N,classes."""

import math

import torch
from torch import Tensor

SPREAD = 4


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)


def bnm(probabilities: Tensor) -> float:
    """The nuclear norm, scaled so that confident and evenly spread predictions give 1."""
    count, classes = probabilities.shape
    norm = torch.linalg.matrix_norm(probabilities.double(), "nuc")
    return float(norm) / math.sqrt(count * min(count, classes))


def scaled_bnm(logits: Tensor) -> float:
    """BNM with the logits at one fixed spread, so that mere sharpness earns nothing."""
    centred = logits - logits.mean(1, keepdim=True)
    return bnm((SPREAD * centred / centred.std().clamp(min=1e-12)).softmax(1))


def information(probabilities: Tensor) -> float:
    """IM: the entropy of the mean prediction, less the mean entropy."""
    return float(_entropy(probabilities.mean(0)) - _entropy(probabilities).mean())


def class_ami(probabilities: Tensor, features: Tensor) -> float:
    """Adjusted mutual information between the predictions and k-means clusters of features."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_mutual_info_score

    features = torch.nn.functional.normalize(features.float())
    count = min(probabilities.shape[1], len(features.round(decimals=3).unique(dim=0)))
    clusters = KMeans(count, n_init=1, random_state=0).fit_predict(features.numpy())
    return float(adjusted_mutual_info_score(probabilities.argmax(1).numpy(), clusters))


def class_counts(probabilities: Tensor) -> Tensor:
    return probabilities.argmax(1).bincount(minlength=probabilities.shape[1])


def effective_classes(counts: Tensor) -> float:
    """How many equally frequent classes would have this entropy."""
    return float(_entropy(counts / counts.sum()).exp())
