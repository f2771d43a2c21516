from torchvision import transforms

from benchmarks.baselines.loading import augmentation, batches, descend


def train(method, steps, workers):
    """Its six passes a step are the fewest that BatchNorm allows, so the losses are shared too."""
    settings, size = method.settings, method.context.image_size
    changed, unchanged = augmentation(settings, size, photos=True), transforms.ToTensor()
    views = [changed, unchanged] if settings.guess_from == "plain" else [changed]
    sources = batches(method, method.source, augmentation(settings, size), steps, workers)
    targets = batches(method, method.target, lambda i: [v(i) for v in views], steps, workers)
    for (source, labels), (target, _) in zip(sources, targets, strict=True):
        step = yield
        weights = settings.loss_weights(step.epoch)
        loss = method.losses(weights, source, labels, target[0], target[-1])["loss"]
        descend(method.scheduled(step), loss)
    yield
