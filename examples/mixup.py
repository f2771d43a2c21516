"""A method of your own: mixup (Zhang et al., 2018) between images of the source."""

from torch.nn import functional

from selfreg_ray.methods import (
    ClassifierMethod,
    ClassifierSettings,
    Variant,
    linear_range,
    setting,
)


class MixupSettings(ClassifierSettings):
    mix: float = setting(
        0.2, "Largest share of the second image.", ge=0, le=0.5, search=linear_range(0, 0.5)
    )


class Mixup(ClassifierMethod):
    """A classifier trained on blends of two images."""

    settings_type = MixupSettings

    def step(self, step):
        images, labels = step.labelled(self.source)
        images = self.augment(images, step.random)
        share = step.random.uniform(len(images), high=self.settings.mix)
        logits = self.network(images.lerp(images.roll(1, 0), share.view(-1, 1, 1, 1)))
        first = functional.cross_entropy(logits, labels, reduction="none")
        second = functional.cross_entropy(logits, labels.roll(1), reduction="none")
        loss = ((1 - share) * first + share * second).mean()
        step.update(loss, self.scheduled(step))
        return {"task": loss}

    @classmethod
    def baseline(cls, settings):
        return Variant("no mixup", settings.model_copy(update={"mix": 0}))
