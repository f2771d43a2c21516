"""Random numbers for one step, the same however many workers share its batch."""

import random

import torch
from torch import Tensor


class Draws:
    """Random numbers that do not depend on how many workers share a batch.

    Each call draws for the whole batch, and returns this worker's shard. `count` is always the
    number of images in that shard.

    Attributes:
        host: A `random.Random`, for choices that hold for the whole batch.

    >>> import torch
    >>> Draws(7, torch.device("cpu")).uniform(4, 3).shape
    torch.Size([4, 3])
    """

    def __init__(self, seed: int, device: torch.device, rank: int = 0, workers: int = 1) -> None:
        """`rank` is this worker's number among `workers`."""
        self.seed = seed
        self._generator = torch.Generator(device).manual_seed(seed)
        self._device, self._rank, self._workers = device, rank, workers
        # For choices that hold for the whole batch, and need no wait for the device.
        self.host = random.Random(seed)

    def uniform(self, count: int, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        """From `low` to `high`, shaped `count` and then `shape`."""
        values = torch.empty(count * self._workers, *shape, device=self._device)
        return self._mine(values.uniform_(low, high, generator=self._generator))

    def normal(self, count: int, *shape: int) -> Tensor:
        """Standard normal, shaped `count` and then `shape`."""
        values = torch.empty(count * self._workers, *shape, device=self._device)
        return self._mine(values.normal_(generator=self._generator))

    def integers(self, count: int, high: int) -> Tensor:
        """From 0 to below `high`, shaped `count`."""
        size = (count * self._workers,)
        return self._mine(torch.randint(high, size, generator=self._generator, device=self._device))

    def chance(self, count: int, probability: float) -> Tensor:
        """One yes or no for each image, shaped `count`,1,1,1 to broadcast over a batch."""
        return self.uniform(count, 1, 1, 1) < probability

    def _mine(self, values: Tensor) -> Tensor:
        return values.chunk(self._workers)[self._rank]
