"""From tensors back to picture files."""

import io

import torch
from PIL import Image
from torch import Tensor


def grid(images: Tensor) -> Tensor:
    """One framed picture from images shaped rows,columns,3,H,W."""
    from torchvision.utils import make_grid

    return make_grid(images.float().flatten(0, 1), nrow=images.shape[1], pad_value=1)


def to_png(image: Tensor) -> bytes:
    """`image` is RGB in 0..1, shaped 3,H,W."""
    # In strips, so that a large image is not held several times over as floats.
    strips = [
        s.float().nan_to_num().clamp_(0, 1).mul_(255).round_().byte() for s in image.split(256, 1)
    ]
    pixels = torch.cat(strips, 1).permute(1, 2, 0)
    file = io.BytesIO()
    Image.fromarray(pixels.cpu().numpy()).save(file, "PNG")
    return file.getvalue()
