"""scikit-learn's fitted classifiers as tensors, so that they export without pickle.

Each takes features shaped N,width and gives a logit for each class.
"""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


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
    coefficients: Tensor
    intercepts: Tensor
    gamma: Tensor
    first: Tensor
    second: Tensor

    @staticmethod
    def arrays(fitted: Any) -> dict[str, np.ndarray]:
        classes = len(fitted.classes_)
        pairs = np.array(list(itertools.combinations(range(classes), 2)))
        owner = np.arange(classes).repeat(fitted.n_support_)
        # scikit-learn turns both signs around when there are two classes.
        sign = -1 if classes == 2 else 1
        dual = sign * fitted.dual_coef_
        columns = [dual[j - 1] * (owner == i) + dual[i] * (owner == j) for i, j in pairs]
        return {
            "vectors": fitted.support_vectors_,
            "coefficients": np.stack(columns, 1),
            "intercepts": sign * fitted.intercept_,
            "gamma": np.array([fitted.gamma], float),
            "first": np.eye(classes)[pairs[:, 0]],
            "second": np.eye(classes)[pairs[:, 1]],
        }

    def forward(self, features: Tensor) -> Tensor:
        lengths = features.square().sum(1, keepdim=True) + self.vectors.square().sum(1)
        kernel = (-self.gamma * (lengths - 2 * features @ self.vectors.T)).exp()
        wins = (kernel @ self.coefficients + self.intercepts > 0).float()
        return wins @ self.first + (1 - wins) @ self.second


HEADS: dict[str, type[Head]] = {"naive_bayes": NaiveBayes, "forest": Forest, "svm": SupportVectors}


def head_tensors(kind: str, fitted: Any) -> dict[str, Tensor]:
    tensors = {name: torch.tensor(array) for name, array in HEADS[kind].arrays(fitted).items()}
    return {k: v.float() if v.is_floating_point() else v.long() for k, v in tensors.items()}
