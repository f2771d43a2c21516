from torch import nn
from torch.nn.functional import l1_loss

from benchmarks.baselines.loading import augmentation, batches, descend
from selfreg_ray.methods.cyclegan.layers import InstanceNorm, ToRGB
from selfreg_ray.methods.cyclegan.method import least_squares


def train(method, steps, workers):
    """Four generator calls and six discriminator calls, as CycleGAN's authors make."""
    settings, discriminators = method.settings, method.discriminators
    # Torch's own layers, with the same weights. GroupNorm keeps channels last, so it is the
    # faster of torch's two instance norms.
    for layer in method.modules():
        layer.__class__ = {InstanceNorm: nn.GroupNorm, ToRGB: nn.Conv2d}.get(
            type(layer), type(layer)
        )
    to_b, to_a = method.model.to_target, method.model.to_source
    transform = augmentation(settings, method.context.image_size)
    loaders = (
        batches(method, s, transform, steps, workers) for s in (method.source, method.target)
    )
    for (a, _), (b, _) in zip(*loaders, strict=True):
        step = yield
        method.schedule(step.progress)
        a, b = 2 * a - 1, 2 * b - 1
        discriminators.requires_grad_(False)
        fakes = to_a(b), to_b(a)
        fooled = sum(
            least_squares(discriminator(x), 1)
            for discriminator, x in zip(discriminators, fakes, strict=True)
        )
        cycle = l1_loss(to_a(fakes[1]), a) + l1_loss(to_b(fakes[0]), b)
        descend(method.generator_optimizer, fooled + settings.lambda_cyc * cycle)
        discriminators.requires_grad_(True)
        loss = 0
        for discriminator, pool, real, fake in zip(
            discriminators, method.pools, (a, b), fakes, strict=True
        ):
            shown = pool.exchange(fake, step.index * step.batch_size, step.random.host)
            loss += (
                least_squares(discriminator(real), 1) + least_squares(discriminator(shown), 0)
            ) / 2
        descend(method.discriminator_optimizer, loss)
    yield
