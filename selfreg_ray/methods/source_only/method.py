from torch import Tensor
from torch.nn import functional

from selfreg_ray.methods import ClassifierMethod, ClassifierSettings, Step


class SourceOnly(ClassifierMethod[ClassifierSettings]):
    """A classifier trained on the source images alone."""

    def step(self, step: Step) -> dict[str, Tensor]:
        images, labels = step.labelled(self.source)
        loss = functional.cross_entropy(self.network(self.augment(images, step.random)), labels)
        self.descend(step, loss)
        return {"task": loss}

    def pictures(self) -> dict[str, Tensor]:
        return {"held_out": self.context.first(self.held_out)[None]}
