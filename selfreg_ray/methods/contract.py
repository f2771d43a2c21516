"""What the loop and the search ask of a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import Role
from selfreg_ray.methods.context import Context, Step
from selfreg_ray.methods.model import Model
from selfreg_ray.spec.settings import Settings

Modes = dict[str, Literal["max", "min"]]


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    # Why this epoch must not be chosen, whatever it scores.
    breach: str | None = None
    # The breach will not heal, so the trial stops.
    collapsed: bool = False


@dataclass(frozen=True)
class Variant:
    """Another training: a shared stage or a baseline. `method` None means this same method."""

    name: str
    settings: Settings
    method: str | None = None


class Method[S: Settings](nn.Module, ABC):
    """One trial's networks, losses and objective.

    A checkpoint holds the module's parameters and buffers and every optimizer among its
    attributes. Resuming is exact if all other state is a function of the `Step`.
    """

    settings_type: ClassVar[type[Settings]]
    roles: ClassVar[Mapping[str, Role]]
    # Whether the last epoch is the result, rather than the best one.
    keeps_last: ClassVar[bool] = False
    # Set for a method that the others of a search are measured against, such as the probe.
    baseline_name: ClassVar[str | None] = None

    model: Model
    # How many images make an epoch.
    epoch_size: int

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__()
        self.settings = settings
        self.context = context

    @abstractmethod
    def step(self, step: Step) -> dict[str, Tensor]:
        """Train on one batch, and return the scalars to log."""

    @abstractmethod
    def evaluate(self, epoch: int) -> Evaluation:
        """Score held-out data. Called in evaluation mode, without gradients."""

    def pictures(self) -> dict[str, Tensor]:
        """For TensorBoard: a grid shaped rows,columns,3,H,W, or a vector for a histogram."""
        return {}

    def export(self) -> Model:
        """What the user takes away."""
        return self.model

    @classmethod
    @abstractmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        """The metrics that a search on this data may optimise. The first is the default."""

    @classmethod
    def default_objective(cls, data: Mapping[str, Images], settings: Settings) -> str:
        """What a search optimises unless the spec says. `settings` are its first trial's."""
        return next(iter(cls.objectives(data)))

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, Any]:
        """The `params` that `selfreg init` writes for this machine, beside the declared ranges."""
        return {}

    @classmethod
    def starter_image_size(cls, has_gpu: bool) -> int:
        """The `image_size` that `selfreg init` writes."""
        return 224

    @classmethod
    def check(cls, settings: Any, image_size: int) -> None:
        """Raise `ValueError` if the settings do not suit the images."""

    @classmethod
    def stages(cls, settings: Any, reference: Any) -> list[Variant]:
        """Trainings that must end first. Trials that ask for equal ones share them."""
        return []

    @classmethod
    def baseline(cls, settings: Any) -> Variant | None:
        """What the finalists are compared with. It must report the same objectives."""
        return None

    @classmethod
    def baselines(cls, settings: Any) -> list[Variant]:
        """In place of `baseline`, for a method that has several."""
        return [variant] if (variant := cls.baseline(settings)) else []

    @classmethod
    def grace(cls, settings: Any) -> int:
        """Epochs before which scores say too little to stop a trial on."""
        return 0
