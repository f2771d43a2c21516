"""scikit-learn's fitted classifiers as tensors, so that they export without pickle.

Each takes features shaped N,width and gives a logit for each class.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CLASSES_AT_ONCE = 32


class Head(nn.Module):
    def __init__(self, arrays: dict[str, Tensor]) -> None:
        super().__init__()
        for name, array in arrays.items():
            self.register_buffer(name, array)

    @staticmethod
    def arrays(fitted: Any) -> dict[str, np.ndarray]:
        raise NotImplementedError


class NaiveBayes(Head):
    mean: Tensor
    precision: Tensor
    bias: Tensor

    @staticmethod
    def arrays(fitted: Any) -> dict[str, np.ndarray]:
        bias = np.log(fitted.class_prior_) - np.log(2 * np.pi * fitted.var_).sum(1) / 2
        return {"mean": fitted.theta_, "precision": 1 / fitted.var_, "bias": bias}

    def forward(self, features: Tensor) -> Tensor:
        return self.bias - ((features[:, None] - self.mean).square() * self.precision).sum(2) / 2


class Forest(Head):
    """The nodes of all trees in one table. A leaf leads to itself."""

    roots: Tensor
    feature: Tensor
    threshold: Tensor
    left: Tensor
    right: Tensor
    votes: Tensor
    levels: Tensor

    @staticmethod
    def arrays(fitted: Any) -> dict[str, np.ndarray]:
        trees = [estimator.tree_ for estimator in fitted.estimators_]
        counts = [tree.node_count for tree in trees]
        roots = np.cumsum([0, *counts[:-1]])

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(tree, name) for tree in trees])

        def children(name: str) -> np.ndarray:
            within = joined(name)
            return np.where(within < 0, np.arange(len(within)), within + roots.repeat(counts))

        # Rounded down, so that a float32 feature falls on the side that it does in float64.
        exact = joined("threshold")
        near = exact.astype(np.float32)
        return {
            "roots": roots,
            "feature": joined("feature").clip(min=0),
            "threshold": np.where(near > exact, np.nextafter(near, -np.inf), near),
            "left": children("children_left"),
            "right": children("children_right"),
            "votes": joined("value")[:, 0],
            "levels": np.arange(max(tree.max_depth for tree in trees)),
        }

    def forward(self, features: Tensor) -> Tensor:
        nodes = self.roots.expand(features.shape[0], -1)
        for _ in range(len(self.levels)):
            below = features.gather(1, self.feature[nodes]) <= self.threshold[nodes]
            nodes = torch.where(below, self.left[nodes], self.right[nodes])
        return self.votes[nodes].mean(1).clamp(min=1e-6).log()


class SupportVectors(Head):
    """One RBF machine for each pair of classes. A logit is the number of pairs won."""

    vectors: Tensor
    gamma: Tensor
    # For each class: the rows of its vectors, padded to one length, and for each such vector and
    # each rival class, its weight. The padding has no weight.
    members: Tensor
    weights: Tensor
    # What each class is given against each rival.
    intercepts: Tensor

    @staticmethod
    def arrays(fitted: Any) -> dict[str, np.ndarray]:
        classes = len(fitted.classes_)
        owner = np.arange(classes).repeat(fitted.n_support_)
        against = np.zeros((len(owner), classes), np.float32)
        # scikit-learn leaves out each vector's own class, and turns the sign for two classes.
        against[np.arange(classes) != owner[:, None]] = np.abs(fitted.dual_coef_.T).ravel()
        intercepts = fitted.intercept_ * (-1 if classes == 2 else 1)
        kernel = {"vectors": fitted.support_vectors_, "gamma": np.array([fitted.gamma], float)}
        return kernel | _by_class(owner, against, intercepts)

    @staticmethod
    def from_pairs(stored: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The arrays of format 1, which has a column of coefficients for each pair of classes."""
        coefficients, sides = stored["coefficients"], (stored["first"], stored["second"])
        for_first, for_second = coefficients.clip(min=0), (-coefficients).clip(min=0)
        owner = (for_first @ sides[0] + for_second @ sides[1]).argmax(1)
        against = for_first @ sides[1] + for_second @ sides[0]
        kernel = {name: stored[name] for name in ("vectors", "gamma")}
        return kernel | _by_class(owner, against, stored["intercepts"])

    def forward(self, features: Tensor) -> Tensor:
        lengths = features.square().sum(1, keepdim=True) + self.vectors.square().sum(1)
        kernel = (-self.gamma * (lengths - 2 * features @ self.vectors.T)).exp()[:, self.members]
        numbers, wins = torch.arange(len(self.members), device=features.device), []
        for start in range(0, len(numbers), _CLASSES_AT_ONCE):
            own = slice(start, start + _CLASSES_AT_ONCE)
            support = torch.einsum("ncv,cvr->ncr", kernel[:, own], self.weights[own])
            opposition = torch.einsum("nrv,rvc->ncr", kernel, self.weights[:, :, own])
            margins = support - opposition + self.intercepts[own]
            # As in scikit-learn, a draw goes to the later class.
            won = (margins > 0) | ((margins == 0) & (numbers[own, None] > numbers))
            wins.append(won.float().sum(2))
        return torch.cat(wins, 1)


def _by_class(owner: np.ndarray, against: np.ndarray, by_pair: np.ndarray) -> dict[str, np.ndarray]:
    classes, most = against.shape[1], np.bincount(owner).max()
    members, weights = np.zeros((classes, most), int), np.zeros((classes, most, classes), "f4")
    for label in range(classes):
        rows = np.flatnonzero(owner == label)
        members[label, : len(rows)], weights[label, : len(rows)] = rows, against[rows]
    intercepts = np.zeros((classes, classes))
    intercepts[np.triu_indices(classes, 1)] = by_pair
    return {"members": members, "weights": weights, "intercepts": intercepts - intercepts.T}


HEADS: dict[str, type[Head]] = {"naive_bayes": NaiveBayes, "forest": Forest, "svm": SupportVectors}


def head_tensors(kind: str, fitted: Any) -> dict[str, Tensor]:
    return as_tensors(HEADS[kind].arrays(fitted))


def as_tensors(arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return {k: v.float() if v.is_floating_point() else v.long() for k, v in tensors.items()}


def shapes_of(tensors: dict[str, Tensor]) -> dict[str, tuple[list[int], bool]]:
    """Each tensor's shape, and whether it holds integers."""
    return {name: (list(v.shape), not v.is_floating_point()) for name, v in tensors.items()}
