from torch import Tensor

from selfreg_ray.methods import ClassifierMethod, ClassifierSettings, Step


class SourceOnly(ClassifierMethod[ClassifierSettings]):
    """A classifier trained on the source images alone."""

    takes_features = True
    baseline_name = "source-only"

    def step(self, step: Step) -> dict[str, Tensor]:
        images, labels = step.labelled(self.source)
        images = self.augment(images, step.random)
        return step.minimise(self.scheduled(step), self.supervised_loss, images, labels)

    def pictures(self) -> dict[str, Tensor]:
        return super().pictures() | {"held_out": self.context.first(self.held_out)[None]}
