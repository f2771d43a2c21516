import math
from typing import Self

import torch
from pydantic import model_validator
from torch import Tensor

from selfreg_ray.methods import (
    BackboneSettings,
    ClassifierMethod,
    ClassifierSettings,
    Images,
    Settings,
    Step,
    fit_logistic,
    log_range,
    setting,
    unit_features,
)


class ProbeSettings(ClassifierSettings):
    """It has the other classifiers' settings, of which it uses those of the backbone."""

    l2: float = setting(
        1, "Weight of the L2 penalty: scikit-learn's 1 / C.", gt=0, search=log_range(0.01, 10)
    )
    lr: float = setting(0.01, "Not used: the fit has no rate.", gt=0)

    @classmethod
    def defaults(cls, given: dict[str, object]) -> dict[str, object]:
        own = {"freeze": 1, "epochs": 1, "epoch_steps": 1, "class_balance": 0}
        return super().defaults(given) | own

    @classmethod
    def in_use(cls) -> set[str]:
        network = BackboneSettings.model_fields.keys() - Settings.model_fields.keys()
        return network | {"l2", "recipe", "target_share", "reject_chance"}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.freeze != 1 or not self.views:
            raise ValueError("the probe works on kept features; leave out freeze and views")
        return self


class Probe(ClassifierMethod[ProbeSettings]):
    """Logistic regression on the normalised features of a frozen backbone."""

    settings_type = ProbeSettings
    takes_features = True
    baseline_name = "probe"

    def for_training[S: Images](self, images: S) -> S:
        return self.for_scoring(images)

    def step(self, step: Step) -> dict[str, Tensor]:
        """The whole fit, which is the same on every worker."""
        device, head = self.context.device, self.network.head
        features = unit_features(self.source).to(device)
        labels = torch.from_numpy(self.source.labels).to(device)
        weight, bias = fit_logistic(features, labels, head.out_features, self.settings.l2)
        head.load_state_dict({"weight": weight / math.sqrt(head.in_features), "bias": bias})
        return {}

    def pictures(self) -> dict[str, Tensor]:
        return super().pictures() | {"held_out": self.context.first(self.held_out)[None]}
