"""Earlier translations, which a discriminator is shown in place of the newest."""

import random

import torch
from torch import Tensor, nn


class ImagePool(nn.Module):
    """Its images are a buffer, so checkpoints hold them."""

    images: Tensor

    def __init__(self, capacity: int, side: int) -> None:
        super().__init__()
        self.register_buffer("images", torch.zeros(capacity, 3, side, side))

    def exchange(self, fresh: Tensor, offered: int, rng: random.Random) -> Tensor:
        """`offered` counts the images of earlier calls. A full pool swaps every second image."""
        shown, capacity = fresh.detach().clone(), len(self.images)
        for row, image in enumerate(fresh.detach()):
            if offered + row < capacity:
                self.images[offered + row] = image
            elif capacity and rng.random() < 0.5:
                slot = rng.randrange(capacity)
                shown[row] = self.images[slot]
                self.images[slot] = image
        return shown
