"""How many trials the nodes hold at once, and how much of a card each gets."""

import math
from dataclasses import dataclass

from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Resources
from selfreg_ray.store.records import Record

MOST_TRIALS_A_CARD = 8
# Room for a trial whose later epochs, or other settings, need more than was measured.
HEADROOM = 1.25


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: float
    id: str = ""


class Capacity:
    """`nodes` are those that run now. If the cluster `may_grow`, that says little of later."""

    def __init__(self, resources: Resources, nodes: list[Node], may_grow: bool = False) -> None:
        """Raises `InputError` if there can never be room for one trial."""
        self.resources, self.nodes, self.may_grow = resources, nodes, may_grow
        self.avoided: tuple[str, ...] = ()
        self._peaks: dict[str, float] = {}
        self._floors: dict[str, float] = {}
        workers, gpus = resources.workers, self._asked()
        if workers > 1 and 0 < gpus < 1:
            raise InputError("resources.gpus: the workers of one trial cannot share a card; use 1")
        if not may_grow and not self.slots(gpus):
            raise InputError(f"resources: {self.shortage()}; ask for less")

    @property
    def usable(self) -> list[Node]:
        return [node for node in self.nodes if node.id not in self.avoided]

    def shortage(self) -> str:
        """What a trial needs, beside what there is."""
        workers, cpus, gpus = self.resources.workers, self.resources.cpus, self._asked()
        each = f" ({workers} workers, each with {cpus} and {gpus:g})" * (workers > 1)
        nodes = self.usable
        return (
            f"a trial needs {workers * cpus} CPUs and {workers * gpus:g} GPUs{each}, and the "
            f"cluster {'has' if self.may_grow else 'can have'} {sum(n.cpus for n in nodes):g} CPUs "
            f"and {sum(n.gpus for n in nodes):g} GPUs, with at most "
            f"{max((n.cpus for n in nodes), default=0):g} CPUs on a node"
        )

    def slots(self, gpus: float) -> int:
        """Trials that fit at once if each worker has that fraction of a card."""
        workers = 0
        for node in self.usable:
            by_card = node.gpus * math.floor(1 / gpus + 1e-6) if gpus else math.inf
            workers += int(min(node.cpus // self.resources.cpus, by_card))
        return workers // self.resources.workers

    def gpu_fraction(self, record: Record | None) -> float:
        """With `auto`, a method gets a whole card until one of its trials has been measured."""
        fraction = self._asked()
        if not record or not fraction:
            return fraction
        if self.resources.gpus == "auto" and self.resources.workers == 1:
            needed = HEADROOM * self._peaks.get(record.method, 1)
            # Fractions are powers of two, so that they fill a card and actors can be reused. They
            # go no lower than the CPUs can keep busy, which would only limit a trial's memory.
            while fraction / 2 >= max(needed, 1 / MOST_TRIALS_A_CARD):
                if self.slots(fraction / 2) == self.slots(fraction):
                    break
                fraction /= 2
        return max(fraction, self._floors.get(record.id, 0))

    def fractions_to_ask_for(self, record: Record | None) -> list[float]:
        """Until a card has come, nobody knows whether the autoscaler has any to give."""
        undecided = isinstance(self.resources.gpus, str) and not self._asked()
        return [1, 0] if undecided else [self.gpu_fraction(record)]

    def measure(self, record: Record) -> None:
        if record.gpu_memory:
            self._peaks[record.method] = max(self._peaks.get(record.method, 0), record.gpu_memory)

    def enlarge(self, record: Record, fraction: float) -> bool:
        """After running out of memory with `fraction`. False if there is no more to give."""
        self._floors[record.id] = min(2 * fraction, 1)
        return 0 < fraction < 1

    def _asked(self) -> float:
        """A sick node's cards count too: a search must not slip onto its CPUs without a word."""
        gpus = self.resources.gpus
        return float(any(n.gpus and n.cpus for n in self.nodes) if isinstance(gpus, str) else gpus)
