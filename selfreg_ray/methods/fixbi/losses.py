"""FixBi's four losses. Masked sums divide by the whole batch, as the paper writes them, which
makes them independent of the batch's order and of how workers share it.
"""

import torch
from torch import Tensor
from torch.nn import functional


def adaptive_threshold(confidence: Tensor, kappa: float) -> Tensor:
    return confidence.mean() - kappa * confidence.std()


def balanced(probabilities: Tensor, strength: float = 1, rounds: int = 3) -> Tensor:
    """Sinkhorn's rounds towards classes of equal weight. Images are the first axis.

    Below a `strength` of 1 the classes' shares are only drawn together, as in unbalanced optimal
    transport, so that a class which the target lacks is not filled with images of others.
    """
    weights, result = torch.ones_like(probabilities[0]), probabilities
    for _ in range(rounds):
        weights = (weights / result.mean(0).clamp(min=1e-12)) ** strength
        weights = weights / weights.amax(-1, keepdim=True)
        result = probabilities * weights
        result = result / result.sum(-1, keepdim=True).clamp(min=1e-30)
    return result


def fixed_mixup(
    logits: Tensor, labels: Tensor, pseudo_labels: Tensor, ratio: float, smoothing: float = 0
) -> Tensor:
    """`logits` are of `ratio` parts source image and the rest target image."""
    source, target = (
        functional.cross_entropy(logits, wanted, label_smoothing=smoothing)
        for wanted in (labels, pseudo_labels)
    )
    return ratio * source + (1 - ratio) * target


def matching(logits: Tensor, peer_labels: Tensor, peer_confident: Tensor) -> Tensor:
    return (functional.cross_entropy(logits, peer_labels, reduction="none") * peer_confident).mean()


def self_penalization(
    logits: Tensor, labels: Tensor, unsure: Tensor, temperature: Tensor
) -> Tensor:
    """-log(1 - p) of the unsure predictions, from the other classes, so that it stays finite."""
    log_probabilities = (logits / temperature).log_softmax(1)
    others = log_probabilities.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return (-others.clamp(max=0) * unsure).mean()


def consistency(one: Tensor, other: Tensor) -> Tensor:
    """On probabilities, as published: the authors' code takes logits, which have no bound."""
    return (one.softmax(1) - other.softmax(1)).square().sum(1).mean()
