"""DINO's head and loss."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Head(nn.Module):
    """Outputs are cosines: the last layer is weight-normalised, with its gain fixed at 1."""

    def __init__(self, inputs: int, width: int, bottleneck: int, outputs: int) -> None:
        super().__init__()
        linears = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, bottleneck)]
        for linear in linears:
            nn.init.trunc_normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        self.layers = nn.Sequential(linears[0], nn.GELU(), linears[1], nn.GELU(), linears[2])
        self.prototypes = nn.Linear(bottleneck, outputs, bias=False).weight

    def forward(self, features: Tensor) -> Tensor:
        embedded = functional.normalize(self.layers(features), dim=-1)
        return functional.linear(embedded, functional.normalize(self.prototypes, dim=1))


def teacher_probabilities(outputs: Tensor, centre: Tensor, temperature: float) -> Tensor:
    return ((outputs.detach() - centre) / temperature).softmax(-1)


def dino_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Mean cross-entropy over all pairs of different views.

    `student` is N,views,outputs, with the two global views first; `teacher` holds those two's
    probabilities. Each view's log-softmax is taken once, against the sum of its targets.
    """
    log_student = (student / temperature).log_softmax(2)
    across = (teacher.flip(1) * log_student[:, :2]).sum()
    local = (teacher.sum(1) * log_student[:, 2:].sum(1)).sum()
    count, views, _ = student.shape
    return -(across + local) / (count * 2 * (views - 1))


def entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1)
