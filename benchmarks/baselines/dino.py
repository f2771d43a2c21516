import random

import torch
from PIL import ImageFilter
from torchvision import transforms

from benchmarks.baselines.loading import batches


def pil_view(size, area, blur, solarise, blur_scale):
    def blurred(image):
        return image.filter(ImageFilter.GaussianBlur(blur_scale * random.uniform(0.1, 2)))

    steps = [
        transforms.RandomResizedCrop(
            size, area, interpolation=transforms.InterpolationMode.BICUBIC
        ),
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        transforms.RandomGrayscale(0.2),
        transforms.RandomApply([blurred], blur),
        *[transforms.RandomSolarize(128, solarise)] * bool(solarise),
        transforms.ToTensor(),
    ]
    return transforms.Compose(steps)


def pil_views(size, local_size, local_crops, area):
    scale = min(size / 224, 1)
    views = [pil_view(size, (0.4, 1), 1, 0, scale), pil_view(size, (0.4, 1), 0.1, 0.2, scale)]
    views += [pil_view(local_size, area, 0.5, 0, scale)] * local_crops
    return lambda image: [view(image) for view in views]


def train(method, steps, workers):
    settings, size = method.settings, method.context.image_size
    for epoch in range(settings.epochs):
        area = method.curriculum.area(epoch)
        if not epoch or area != method.curriculum.area(epoch - 1):
            crops = pil_views(size, settings.local_side(size), settings.local_crops, area)
            loader = batches(method, method.images, crops, steps, workers)
        for _ in range(steps // settings.epochs):
            step = yield
            views = next(loader)[0]
            found = method.losses(torch.stack(views[:2], 1), torch.stack(views[2:], 1))
            with torch.autocast(views[0].device.type, enabled=False):
                method.schedule(step.progress)
                method.optimizer.zero_grad()
                found["loss"].backward()
                method.limit_gradients(epoch)
                method.optimizer.step()
            method.follow(step.progress, found["mean_output"])
    yield
