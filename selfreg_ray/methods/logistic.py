"""Logistic regression with scikit-learn's objective, on any device."""

import torch
from torch import Tensor
from torch.nn import functional


@torch.enable_grad()
def fit_logistic(
    features: Tensor, labels: Tensor, classes: int, penalty: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The weight and bias that minimise the summed cross-entropy plus penalty * |weight|² / 2."""
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe"
    )
    # The same optimum is reached in fewer steps about the features' mean.
    mean = features.mean(0)
    centred = features - mean

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = functional.cross_entropy(functional.linear(centred, weight, bias), labels)
        value = value + penalty * weight.square().sum() / (2 * len(features))
        value.backward()
        return value

    with torch.autocast(features.device.type, enabled=False):
        optimizer.step(loss)
        return weight.detach(), (bias - weight @ mean).detach()
