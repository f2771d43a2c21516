"""Logistic regression with scikit-learn's objective, on any device."""

import torch
from torch import Tensor
from torch.nn import functional


@torch.enable_grad()
def fit_logistic(
    features: Tensor, labels: Tensor, classes: int, penalty: float = 1.0, balance: bool = False
) -> tuple[Tensor, Tensor]:
    """Logistic regression, as scikit-learn's with `C = 1 / penalty`, on any device.

    Args:
        features: Shaped N,width.
        labels: Class numbers, shaped N.
        classes: How many classes there are.
        penalty: Times half the squared weights, it is added to the summed cross-entropy.
        balance: Give every class the same weight, however many images it has.

    Returns:
        The weight, shaped classes,width, and the bias, shaped classes.

    >>> import torch
    >>> weight, bias = fit_logistic(torch.eye(2), torch.tensor([1, 0]), classes=2)
    >>> (weight.T + bias).argmax(1).tolist()
    [1, 0]
    """
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=200, history_size=10, line_search_fn="strong_wolfe"
    )
    # The same optimum is reached in fewer steps about the features' mean.
    mean = features.mean(0)
    centred = features - mean
    counts = labels.bincount(minlength=classes).clamp(min=1)
    by_class = 1 / counts.to(features.dtype) if balance else None

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(centred, weight, bias)
        value = functional.cross_entropy(logits, labels, by_class)
        value = value + penalty * weight.square().sum() / (2 * len(features))
        value.backward()
        return value

    with torch.autocast(features.device.type, enabled=False):
        optimizer.step(loss)
        return weight.detach(), (bias - weight @ mean).detach()
