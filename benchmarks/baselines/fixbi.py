from benchmarks.baselines.loading import augmentation, batches, descend


def train(method, steps, workers):
    """Its six passes a step are the fewest that BatchNorm allows, so the losses are shared too."""
    transform = augmentation(method.settings, method.context.image_size)
    loaders = (
        batches(method, s, transform, steps, workers) for s in (method.source, method.target)
    )
    for (source, labels), (target, _) in zip(*loaders, strict=True):
        step = yield
        weights = method.settings.loss_weights(step.epoch)
        loss = method.losses(weights, source, labels, target, target)["loss"]
        descend(method.scheduled(step), loss)
    yield
