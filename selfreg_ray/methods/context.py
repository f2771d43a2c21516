"""What the loop gives a method: its data and stages, and the batches of each step."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from selfreg_ray.data.draws import Draws
from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.errors import InputError
from selfreg_ray.methods.replay import Outputs, Replay
from selfreg_ray.methods.workers import Workers
from selfreg_ray.notices import pulse
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.settings import Settings

if TYPE_CHECKING:
    from selfreg_ray.methods.model import Model


def place[M: nn.Module](module: M, device: torch.device) -> M:
    """Moves `module` to `device`, in the channels-last layout that batches have."""
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def inference_batch(side: int) -> int:
    """How many images of that side to put through a network at once, without gradients."""
    return min(max(2**21 // side**2, 4), 256)


def infer(function: Callable[[Tensor, Draws], Tensor], images: Images, workers: Workers) -> Tensor:
    """Applies a function to every image, in batches that the workers share.

    Args:
        function: From a batch shaped N,3,H,W and random numbers, to a tensor with N rows. The
            random numbers are the same at every call.
        images: The set.
        workers: From `Context.workers`.

    Returns:
        The rows of all images, in their order, on the CPU.
    """
    size = inference_batch(images.pixels.shape[1])
    if images.features:
        size = max(2**21 // math.prod(images.features.views[0].shape[1:]), 4)
    batches = np.split(np.arange(len(images)), range(size, len(images), size))
    mine = {}
    with torch.no_grad():
        for index in range(workers.rank, len(batches), workers.count):
            pulse()
            batch = images.take(batches[index], workers.device)
            mine[index] = function(batch, Draws(index, workers.device)).cpu()
    results = {k: v for shard in workers.gather_objects(mine) for k, v in shard.items()}
    return torch.cat([results[index] for index in range(len(batches))])


@dataclass(frozen=True)
class Context:
    """What a method is built with: its data, its stages and where it runs.

    Attributes:
        data: The sets by their keys in the spec. The test set is never among them, and a set
            whose role has no labels has none here.
        image_size: The side of the square that networks see.
        load_size: The side that images are decoded to, before cropping.
        holdout: The share that `split` holds out.
        search_seed: Fixes what is held out, for every trial alike.
        seed: This training's own. It differs in confirmation runs.
        reference: The first trial's settings. `Method.reference` has them with their type.
        objectives: The names of the metrics that this search optimises.
        stages: The trained model of each stage, by its name.
        workers: The processes that share each batch.
        final: Whether this is the winner's last training, on the held-out images too.
        has_rivals: Whether other methods compete, so that a metric must mean the same for all.
    """

    data: Mapping[str, Images]
    image_size: int
    load_size: int
    holdout: float
    search_seed: int
    seed: int
    reference: Settings
    objectives: list[str]
    stages: Mapping[str, "Model"]
    workers: Workers
    final: bool = False
    has_rivals: bool = False

    @property
    def device(self) -> torch.device:
        """Where this worker's tensors are."""
        return self.workers.device

    def labelled(self, role: str) -> LabelledImages:
        """The set of that key, such as `source`, whose role must have labels."""
        images = self.data[role]
        if not isinstance(images, LabelledImages):
            raise TypeError(f"the method's roles give data.{role} no labels")
        return images

    def stage[M: nn.Module](self, name: str, kind: type[M]) -> M:
        """The trained model of a stage, which must be of that class."""
        model = self.stages[name]
        if not isinstance(model, kind):
            raise TypeError(f"the stage {name} is a {type(model).__name__}, not a {kind.__name__}")
        return model

    def split[S: Images](self, images: S) -> tuple[S, S]:
        """The images to train on and those held out, the same for every trial."""
        training, held_out = images.split(self.holdout, self.search_seed)
        return images if self.final else training, held_out

    def infer(self, function: Callable[[Tensor], Tensor], images: Images) -> Tensor:
        """`function` of every image, from batches shaped N,3,H,W. The result is on the CPU."""
        return infer(lambda batch, _: function(batch), images, self.workers)

    def first(self, images: Images, count: int = 8) -> Tensor:
        """The first `count` images, shaped N,3,H,W, for a picture."""
        return images.with_features(None).take(np.arange(min(count, len(images))), self.device)


@dataclass(frozen=True)
class Step:
    """One training step. All that is random in it follows from the seed and `index`.

    Attributes:
        index: Counts the steps of the whole training, from 0.
        epoch: Counts the epochs, from 0.
        progress: From 0 at the first step of the whole training, towards 1.
        batch_size: Images a step, over all workers together.
        seed: The training's.
        workers: The processes that share the batch.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> step = Step(0, 0, 0.0, batch_size=1, seed=0, workers=Workers(weight.device))
    >>> step.update(3 * weight.sum(), torch.optim.SGD([weight], lr=0.5))
    >>> weight.item()
    -0.5
    """

    index: int
    epoch: int
    progress: float
    batch_size: int
    seed: int
    workers: Workers
    # Kept from step to step where passes are recorded: for one worker on a card.
    replays: dict[tuple[Optimizer, int], Replay] | None = None
    # The optimizers whose state checkpoints hold.
    saved: Sequence[Optimizer] | None = None
    _calls: Counter[Optimizer] = field(default_factory=Counter)

    @functools.cached_property
    def random(self) -> Draws:
        """This step's random numbers."""
        workers = self.workers
        return Draws(
            derive_seed(self.seed, self.index), workers.device, workers.rank, workers.count
        )

    def images(self, images: Images) -> Tensor:
        """This worker's shard of the step's batch: float RGB in 0..1, shaped N,3,H,W."""
        if images.streamed:
            images.prefetch(self._indices(images, self.index + 1))
        return images.take(self._indices(images, self.index), self.workers.device)

    def labelled(self, images: LabelledImages) -> tuple[Tensor, Tensor]:
        """The batch that `images` gives, and the number of each one's class, shaped N."""
        labels = torch.from_numpy(images.labels[self._indices(images, self.index)])
        return self.images(images), labels.to(self.workers.device, non_blocking=True)

    def indices(self, images: Images) -> Tensor:
        """Where in the set the images of this worker's shard are, shaped N."""
        places = torch.from_numpy(self._indices(images, self.index))
        return places.to(self.workers.device, non_blocking=True)

    def update(self, loss: Tensor, optimizer: Optimizer) -> None:
        """Moves the optimizer's parameters, and no others, by the gradient over all workers.

        `loss` is a mean over this worker's shard.
        """
        self._backward(loss, optimizer)
        self._move(optimizer)

    def minimise(
        self,
        optimizer: Optimizer,
        function: Callable[..., Outputs],
        *inputs: Tensor,
        phase: object = None,
        adjust: Callable[[], None] | None = None,
    ) -> Outputs:
        """`update` on the `loss` among `function`'s outputs. Returns the others.

        A card replays the recorded call, so `function` may depend only on its inputs, on the
        module's tensors and on `phase`, and may not read a tensor's value or use `random`.
        `adjust` may change the gradients before they are used.
        """

        def differentiate(*given: Tensor) -> Outputs:
            outputs = function(*given)
            self._backward(outputs.pop("loss"), optimizer)
            return {name: value.detach() for name, value in outputs.items()}

        if self.replays is None:
            outputs = differentiate(*inputs)
        else:
            # A step may call this several times with one optimizer, each with its own function.
            self._calls[optimizer] += 1
            call = optimizer, self._calls[optimizer]
            if call not in self.replays or self.replays[call].phase != phase:
                self.replays[call] = Replay(phase)
            outputs = dict(self.replays[call](differentiate, inputs, _parameters(optimizer)))
        self._move(optimizer, adjust)
        return outputs

    def _backward(self, loss: Tensor, optimizer: Optimizer) -> None:
        if loss.requires_grad:
            with torch.autocast(self.workers.device.type, enabled=False):
                torch.autograd.backward(loss, inputs=_parameters(optimizer))

    def _move(self, optimizer: Optimizer, adjust: Callable[[], None] | None = None) -> None:
        if self.saved is not None and optimizer not in self.saved:
            raise InputError(
                "the method steps an optimizer that a checkpoint would lose; make it in __init__, "
                "and keep it in an attribute, a list or a dict"
            )
        with torch.autocast(self.workers.device.type, enabled=False):
            self.workers.average_gradients(_parameters(optimizer))
            if adjust:
                adjust()
            optimizer.step()
        optimizer.zero_grad()

    def _indices(self, images: Images, index: int) -> np.ndarray:
        """Shuffled passes follow one another without a gap, so every batch is full."""
        shard = self.batch_size // self.workers.count
        start = index * self.batch_size + self.workers.rank * shard
        number, place = divmod(start, len(images))
        if place + shard <= len(images):
            return _order(self.seed, images.name, len(images), number)[place : place + shard]
        passes, places = np.divmod(np.arange(start, start + shard), len(images))
        orders = {p: _order(self.seed, images.name, len(images), int(p)) for p in np.unique(passes)}
        return np.concatenate([order[places[passes == p]] for p, order in orders.items()])


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]


@functools.lru_cache(maxsize=16)
def _order(seed: int, name: str, count: int, number: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, name, number)).permutation(count)
