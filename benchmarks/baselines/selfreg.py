import torch
from torch.nn import functional
from torchvision import transforms

from benchmarks.baselines.loading import augmentation, batches, descend


def train(method, steps, workers):
    settings, size, network = method.settings, method.context.image_size, method.network
    stylizer = method.restyle.stylizer
    crop = transforms.Compose([transforms.RandomCrop(size), transforms.ToTensor()])
    digits = batches(method, method.source, augmentation(settings, size), steps, workers)
    styles = batches(method, method.context.data["styles"], crop, steps, min(workers, 1))
    for (images, labels), (pictures, _) in zip(digits, styles, strict=True):
        step = yield
        with torch.no_grad():
            redrawn = stylizer.restyle(images, stylizer.style_of(pictures)[-1])
        restyled, clean = network.features(redrawn), network.features(images)
        task = functional.cross_entropy(network.head(restyled), labels)
        distance = functional.mse_loss(clean, restyled)
        descend(method.scheduled(step), task + settings.lambda_reg * distance)
    yield
