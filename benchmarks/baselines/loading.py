"""torchvision's per-image transforms behind a DataLoader, over images decoded once."""

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms


class Transformed(Dataset):
    def __init__(self, images, transform):
        self.pixels = images.pixels.take(images.rows)
        self.labels, self.transform = getattr(images, "labels", None), transform

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        label = 0 if self.labels is None else self.labels[index]
        return self.transform(Image.fromarray(self.pixels[index])), label


def batches(method, images, transform, steps, workers):
    """`steps` batches on the method's device, from one loader whose workers start once."""
    device, size = method.context.device, method.settings.batch_size
    dataset = Transformed(images, transform)
    loader = DataLoader(
        dataset,
        size,
        sampler=RandomSampler(dataset, num_samples=steps * size),
        num_workers=workers,
        pin_memory=device.type == "cuda",
    )

    def moved(batch):
        return batch.to(device, non_blocking=True, memory_format=torch.channels_last)

    for batch, labels in loader:
        found = list(map(moved, batch)) if isinstance(batch, list) else moved(batch)
        yield found, labels.to(device, non_blocking=True)


def augmentation(settings, size, photos=False):
    """A turned digit gets black corners. In `photos` that would cost accuracy, so edges go on."""
    steps = [transforms.RandomCrop(size)]
    if settings.flip:
        steps.append(transforms.RandomHorizontalFlip())
    if getattr(settings, "rotate", 0):
        bilinear = transforms.InterpolationMode.BILINEAR
        shift = (settings.shift / (1.5 if photos else 1),) * 2
        affine = transforms.RandomAffine(settings.rotate, shift, settings.zoom, None, bilinear)
        padded = transforms.Pad(size // 4, padding_mode="edge"), affine, transforms.CenterCrop(size)
        steps += padded if photos else [affine]
    if getattr(settings, "invert", 0):
        steps.append(transforms.RandomInvert(settings.invert))
    return transforms.Compose([*steps, transforms.ToTensor()])


def descend(optimizer, loss):
    with torch.autocast(loss.device.type, enabled=False):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
