"""The processes that share each batch of one trial."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Workers:
    """The processes that share each batch. With one, every operation returns its input.

    Attributes:
        device: Where this worker's tensors are.
        rank: Its number, from 0.
        count: How many there are.
    """

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def of_process_group(cls, device: torch.device) -> Self:
        """Those of the process group that `torch.distributed` has formed."""
        return cls(device, dist.get_rank(), dist.get_world_size())

    def gather(self, shard: Tensor) -> Tensor:
        """The whole batch from each worker's shard, joined on the first axis, without gradients."""
        if self.count == 1:
            return shard.detach()
        shards = [shard.new_empty(shard.shape) for _ in range(self.count)]
        dist.all_gather(shards, shard.detach().contiguous())
        return torch.cat(shards)

    def shard(self, whole: Tensor) -> Tensor:
        """This worker's rows of a tensor for the whole batch."""
        return whole.chunk(self.count)[self.rank]

    def gather_objects[T](self, value: T) -> list[T]:
        """Every worker's `value`, in the order of their ranks."""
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
            for parameter, gradient, users in zip(
                parameters, gradients, used.tolist(), strict=True
            ):
                parameter.grad = gradient if users else None
