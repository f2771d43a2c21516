"""How many trials a cluster holds at once, and how much of a card each gets."""

import math
from dataclasses import dataclass

from selfreg_ray.errors import InputError
from selfreg_ray.spec.schema import Resources
from selfreg_ray.store.records import Record

MOST_TRIALS_A_CARD = 8
# Room for a trial whose later epochs, or other settings, need more than was measured.
HEADROOM = 1.25


@dataclass(frozen=True)
class Nodes:
    """`count` alike, running or within an autoscaler's limit."""

    cpus: float
    gpus: float
    count: int


class Capacity:
    def __init__(self, resources: Resources, nodes: list[Nodes]) -> None:
        """Raises `InputError` if the cluster can never hold one trial."""
        self._resources, self.nodes = resources, nodes
        self._has_gpus = any(group.gpus and group.count for group in nodes)
        self._peaks: dict[str, float] = {}
        self._floors: dict[str, float] = {}
        workers, gpus = resources.workers, self._asked()
        if workers > 1 and 0 < gpus < 1:
            raise InputError("resources.gpus: the workers of one trial cannot share a card; use 1")
        if not self.slots(gpus):
            have = [sum(n.count * getattr(n, kind) for n in nodes) for kind in ("cpus", "gpus")]
            each = f" ({workers} workers, each with {resources.cpus} and {gpus:g})" * (workers > 1)
            raise InputError(
                f"resources: a trial needs {workers * resources.cpus} CPUs and {workers * gpus:g} "
                f"GPUs{each}, and the cluster can have {have[0]:g} CPUs and {have[1]:g} GPUs, with "
                f"at most {max(n.cpus for n in nodes):g} CPUs on a node; ask for less"
            )

    def slots(self, gpus: float) -> int:
        """Trials that fit at once if each worker has that share of a card."""
        workers = 0
        for group in self.nodes:
            by_card = group.gpus * math.floor(1 / gpus + 1e-6) if gpus else math.inf
            workers += group.count * int(min(group.cpus // self._resources.cpus, by_card))
        return workers // self._resources.workers

    def share(self, record: Record) -> float:
        """With `auto`, a method gets a whole card until one of its trials has been measured."""
        share = self._asked()
        if self._resources.gpus == "auto" and share and self._resources.workers == 1:
            needed = HEADROOM * self._peaks.get(record.method, 1)
            # Shares are powers of two, so that they fill a card and actors can be reused. They
            # go no lower than the CPUs can keep busy, which would only limit a trial's memory.
            while share / 2 >= max(needed, 1 / MOST_TRIALS_A_CARD):
                if self.slots(share / 2) == self.slots(share):
                    break
                share /= 2
        return max(share, self._floors.get(record.id, 0))

    def measure(self, record: Record) -> None:
        if record.gpu_memory:
            self._peaks[record.method] = max(self._peaks.get(record.method, 0), record.gpu_memory)

    def enlarge(self, record: Record, share: float) -> bool:
        """After running out of memory with `share`. False if there is no more to give."""
        self._floors[record.id] = min(2 * share, 1)
        return 0 < share < 1

    def _asked(self) -> float:
        gpus = self._resources.gpus
        return float(self._has_gpus if isinstance(gpus, str) else gpus)
