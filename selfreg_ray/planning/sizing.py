"""Picks the best backbone, image size and share of the images whose features fit into a time."""

import statistics
import timeit
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from selfreg_ray.methods.backbones import timm_model
from selfreg_ray.store.cache import cache_limit

# The share of the time that decoding and features may take, and what starting takes besides.
FEATURE_SHARE, START_SECONDS = 0.75, 30
# Images a second through the small backbone at full size on one card. Most cards are faster.
CARD_RATE = 600
FULL_SIZE, PATCH = 224, 14
# Fine-tuning the last quarter of the blocks is tried if the time pays for so many passes over the
# images. That is about fifteen trainings of FixBi.
FINE_TUNING_PASSES, FINE_TUNED_FREEZE = 500, 0.75


@dataclass(frozen=True)
class Backbone:
    title: str
    width: int
    depth: int
    # To fetch it, to load it in each process, and to store it with the run.
    loading_seconds: float

    @property
    def name(self) -> str:
        return f"vit_{self.title}_patch14_dinov2.lvd142m"

    def work(self, size: int) -> float:
        """Multiplications for one image."""
        tokens = (size // PATCH) ** 2 + 1
        return self.depth * tokens * self.width * (12 * self.width + 2 * tokens)


SMALL = Backbone("small", 384, 12, 0)
BACKBONES = (Backbone("large", 1024, 24, 120), Backbone("base", 768, 12, 30), SMALL)


@dataclass(frozen=True)
class Sets:
    """How many images there are."""

    # For each domain of the source, the size of each class.
    source: list[Mapping[str, int]]
    target: int = 0
    labelled: int = 0
    test: int = 0
    # Then the two share their features, as long as all of the target is used.
    test_is_target: bool = False


@dataclass(frozen=True)
class Machine:
    cpus: float
    gpus: float
    # Seconds that one core takes for an image: to decode it, and for the small backbone.
    decoding: float
    features: float

    def seconds(self, work: float, images: int) -> float:
        """For the features of so many images, if each needs `work` multiplications."""
        each = 1 / (CARD_RATE * self.gpus) if self.gpus else self.features / self.cpus
        return images * each * work / SMALL.work(FULL_SIZE)


@dataclass(frozen=True)
class Sizing:
    backbone: Backbone
    size: int
    # The most images of each source class and of the target that are used. None is all.
    per_class: int | None
    target: int | None

    def images(self, sets: Sets) -> int:
        source = sum(
            min(n, self.per_class or n) for classes in sets.source for n in classes.values()
        )
        others = sets.labelled + sets.test * (not sets.test_is_target)
        return source + min(sets.target, self.target or sets.target) + others

    def seconds(self, sets: Sets, machine: Machine) -> float:
        """Until the features are there. The driver decodes, on at most 32 cores."""
        images = self.images(sets)
        decoding = images * machine.decoding / min(machine.cpus, 32)
        features = machine.seconds(self.backbone.work(self.size), images)
        return self.backbone.loading_seconds + decoding + features

    def allows_fine_tuning(self, sets: Sets, machine: Machine, seconds: float) -> bool:
        """It comes after the largest backbone, and keeps every token's features in the cache."""
        images, backbone = self.images(sets), self.backbone
        kept = 4 * images * backbone.width * ((self.size // PATCH) ** 2 + 1)
        needed = FINE_TUNING_PASSES * machine.seconds(backbone.work(self.size), images)
        needed += self.seconds(sets, machine)
        return backbone == BACKBONES[0] and needed <= seconds and kept <= cache_limit() / 2


def best_sizing(sets: Sets, machine: Machine, seconds: float) -> Sizing:
    """The first that fits, or else the cheapest."""
    allowed = FEATURE_SHARE * seconds - START_SECONDS
    options = list(_best_first(sets))
    return next((o for o in options if o.seconds(sets, machine) <= allowed), options[-1])


def _best_first(sets: Sets) -> Iterator[Sizing]:
    """Fewer source images cost less accuracy than smaller ones do, so they are given up first."""
    steps: list[tuple[Backbone, int, int | None, int | None]] = []
    for backbone in BACKBONES:
        steps += [(backbone, FULL_SIZE, None, None), (backbone, FULL_SIZE, 200, 20_000)]
    fewer = [(100, 5000), (50, 5000), (50, 2000), (25, 2000), (25, 1000), (15, 1000)]
    steps += [(SMALL, FULL_SIZE, *counts) for counts in fewer]
    steps += [(SMALL, 168, 15, 1000), (SMALL, 168, 10, 500), (SMALL, 126, 10, 500)]
    steps += [(SMALL, 98, 10, 300), (SMALL, 70, 5, 200)]
    largest = max(count for classes in sets.source for count in classes.values())
    for backbone, size, per_class, target in steps:
        limits_target = target and target < sets.target and not sets.test_is_target
        limits_source = per_class and per_class < largest
        yield Sizing(
            backbone, size, per_class if limits_source else None, target if limits_target else None
        )


def feature_seconds(cores: int) -> float:
    """Times one block of the small backbone on every core at once, as a search would load them."""
    block = timm_model(SMALL.name, False, img_size=FULL_SIZE, depth=1).get_submodule("blocks.0")
    tokens = torch.zeros(5, (FULL_SIZE // PATCH) ** 2 + 1, SMALL.width)

    @torch.no_grad()
    def timed(_: int) -> float:
        torch.set_num_threads(1)
        # The median leaves out the first call, and moments when something else has the core.
        return statistics.median(timeit.repeat(lambda: block(tokens), number=1, repeat=9)) / len(
            tokens
        )

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(cores) as pool:
        seconds = sum(pool.map(timed, range(cores))) / cores
    torch.set_num_threads(threads)
    return seconds * SMALL.depth
