"""The processes that share each batch of one trial."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Workers:
    """With one worker, every operation returns its input."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device) -> Self:
        return cls(device, dist.get_rank(), dist.get_world_size())

    def gather(self, share: Tensor) -> Tensor:
        """The whole batch from each worker's share, without gradients."""
        if self.count == 1:
            return share.detach()
        shares = [share.new_empty(share.shape) for _ in range(self.count)]
        dist.all_gather(shares, share.detach().contiguous())
        return torch.cat(shares)

    def share(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.count)[self.rank]

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def average_(self, tensors: list[Tensor]) -> None:
        """Replaces each tensor by its mean over the workers, in one message."""
        if self.count == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat)
        parts = flat.div_(self.count).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))

    def average_gradients(self, parameters: list[Tensor]) -> None:
        """A parameter that only some workers used counts as zero on the others."""
        if self.count == 1 or not parameters:
            return
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        used = torch.tensor([float(p.grad is not None) for p in parameters])
        used = used.to(self.device, non_blocking=True)
        self.average_([*gradients, used])
        if any(parameter.grad is None for parameter in parameters):  # Reading waits for the card.
            for parameter, gradient, share in zip(
                parameters, gradients, used.tolist(), strict=True
            ):
                parameter.grad = gradient if share else None
