"""What the loop and the search ask of a method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, cast

from torch import Tensor, nn

from selfreg_ray.data.images import Images
from selfreg_ray.data.roles import Role
from selfreg_ray.methods.context import Context, Step
from selfreg_ray.methods.model import Model
from selfreg_ray.spec.settings import Settings

# For each metric, whether more or less is better.
Modes = dict[str, Literal["max", "min"]]


@dataclass(frozen=True)
class Evaluation:
    """What `Method.evaluate` returns after an epoch.

    Attributes:
        metrics: Scores by name. They must include the search's objectives.
        breach: Why this epoch must not be chosen, whatever it scores.
        collapsed: The breach will not heal, so the trial stops.

    >>> Evaluation({"accuracy": 0.1}, breach="it predicts one class").collapsed
    False
    """

    metrics: dict[str, float]
    breach: str | None = None
    collapsed: bool = False


@dataclass(frozen=True)
class Variant:
    """Another training that a method asks for: a shared stage, or a baseline.

    Attributes:
        name: A stage's key in `Context.stages`, or a baseline's name in the verdict.
        settings: Its settings, of its own method's `settings_type`.
        method: Its method, named as in a spec. None means this same method.

    >>> Variant("shorter", Settings(epochs=2)).settings.epochs
    2
    """

    name: str
    settings: Settings
    method: str | None = None


class Method[S: Settings](nn.Module, ABC):
    """One trial's networks, losses and objective. Subclass it for a method of your own.

    A checkpoint holds the module's parameters and buffers and every optimizer among its
    attributes. Resuming is exact if all other state is a function of the `Step`.

    Attributes:
        settings_type: The class of its settings.
        roles: The keys of `data` that it reads, and how.
        keeps_last: Whether the last epoch is the result, rather than the best one.
        judged_early: The objectives that rank trials well from the start, and need no `grace`.
        former_names: Earlier names of attributes and stages, which stored runs may still hold,
            with their names now.
        baseline_name: Set for a method that the others in a search are measured against.
        model: What is stored and exported. `__init__` sets it.
        epoch_size: How many images make an epoch. `__init__` sets it.
        reference: The settings of the search's first trial. An objective that needs a setting
            reads it here, so that no searched value changes how a trial is scored.
    """

    settings_type: ClassVar[type[Settings]]
    roles: ClassVar[Mapping[str, Role]]
    keeps_last: ClassVar[bool] = False
    judged_early: ClassVar[tuple[str, ...]] = ()
    former_names: ClassVar[Mapping[str, str]] = {}
    baseline_name: ClassVar[str | None] = None

    model: Model
    epoch_size: int

    def __init__(self, settings: S, context: Context) -> None:
        """Keeps both arguments as attributes. A subclass then builds its model and optimizers."""
        super().__init__()
        self.settings = settings
        self.context = context
        self.reference = cast(S, context.reference)

    @abstractmethod
    def step(self, step: Step) -> dict[str, Tensor]:
        """Trains on one batch, and returns the scalar tensors to log, by name."""

    @abstractmethod
    def evaluate(self, epoch: int) -> Evaluation:
        """Scores held-out data after that epoch, counted from 0.

        It is called in evaluation mode, without gradients. A search may also call it within the
        first epoch, and then discards whatever it changed.
        """

    def pictures(self) -> dict[str, Tensor]:
        """For TensorBoard: a grid shaped rows,columns,3,H,W, or a vector for a histogram."""
        return {}

    def export(self) -> Model:
        """What the user takes away."""
        return self.model

    @classmethod
    @abstractmethod
    def objectives(cls, data: Mapping[str, Images]) -> Modes:
        """The metrics that a search on these sets may optimise. The first is the default."""

    @classmethod
    def default_objective(cls, data: Mapping[str, Images], settings: Settings) -> str:
        """What a search optimises unless the spec says. `settings` are its first trial's."""
        return next(iter(cls.objectives(data)))

    @classmethod
    def starter(cls, has_gpu: bool) -> dict[str, object]:
        """The `params` that `selfreg init` writes for this machine, beside the declared ranges."""
        return {}

    @classmethod
    def starter_image_size(cls, has_gpu: bool) -> int:
        """The `image_size` that `selfreg init` writes."""
        return 224

    @classmethod
    def check(cls, settings: S, image_size: int) -> None:
        """Raises `ValueError` if the settings do not suit images of that side."""

    @classmethod
    def stages(cls, settings: S, reference: S) -> list[Variant]:
        """The trainings that must end before a trial with these settings starts.

        Trials that ask for equal stages share them. `reference` is the first trial's settings.
        """
        return []

    @classmethod
    def baseline(cls, settings: S) -> Variant | None:
        """What a trial with these settings is compared with. It must report the same metrics."""
        return None

    @classmethod
    def baselines(cls, settings: S) -> list[Variant]:
        """In place of `baseline`, for a method that has several."""
        return [variant] if (variant := cls.baseline(settings)) else []

    @classmethod
    def grace(cls, settings: S) -> int:
        """The epochs that a trial with these settings gets before it may be paused."""
        return 0
