from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from selfreg_ray.methods import (
    Classifier,
    ClassifierMethod,
    Context,
    Evaluation,
    Images,
    Method,
    Modes,
    Settings,
    Step,
)


class Average(Method[Settings]):
    """Joins the models of its stages, which share one frozen backbone. Each has an equal say."""

    settings_type = Settings
    roles: ClassVar = ClassifierMethod.roles

    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        models = [context.stage(name, Classifier) for name in context.stages]
        networks = [(model, network) for model in models for network in model.networks]
        shape: dict[str, Any] = models[0].config | {
            "members": len(networks),
            "bottleneck": [model.config["bottleneck"] for model, _ in networks],
            "votes": [1 / len(model.networks) for model, _ in networks],
        }
        self.model = joined = Classifier(**shape, split=models[0].split)
        for own, (_, network) in zip(joined.networks, networks, strict=True):
            own.load_state_dict(network.state_dict())
        self.epoch_size = 1

    def step(self, step: Step) -> dict[str, Tensor]:
        """Nothing is learnt."""
        return {}

    def evaluate(self, epoch: int) -> Evaluation:
        """A final training's scores are not kept."""
        return Evaluation(dict.fromkeys(self.context.objectives, 0.0))

    @classmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        return {}
