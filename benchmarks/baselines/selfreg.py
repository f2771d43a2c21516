import torch
from torch.nn import functional

from benchmarks.baselines.loading import augmentation, batches, descend


def train(method, steps, workers):
    """The styles' statistics are computed once, as a careful user would have them."""
    settings, size, network = method.settings, method.context.image_size, method.network
    stylizer, bank = method.restyle.stylizer, method.restyle.bank
    for images, labels in batches(
        method, method.source, augmentation(settings, size), steps, workers
    ):
        step = yield
        chosen = torch.randint(bank.count, (len(images),), device=images.device)
        with torch.no_grad():
            redrawn = stylizer.restyle(images, bank.levels[-1].rows(chosen))
        restyled, clean = network.features(redrawn), network.features(images)
        task = functional.cross_entropy(network.head(restyled), labels)
        distance = functional.mse_loss(clean, restyled)
        descend(method.scheduled(step), task + settings.lambda_reg * distance)
    yield
