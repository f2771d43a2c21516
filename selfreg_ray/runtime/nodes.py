"""The cluster's nodes: which there are, and how more are asked for."""

from collections.abc import Callable, Sequence
from typing import Any

from selfreg_ray.planning.capacity import Node
from selfreg_ray.spec.schema import Resources

NODE_ID = "ray.io/node-id"
# Trials that are asked for at once. More follow as these are placed.
MOST_DEMAND = 64


def cluster_nodes() -> list[Node]:
    import ray

    alive = [node for node in ray.nodes() if node["Alive"]]
    return [
        Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0), node["NodeID"])
        for node in alive
    ]


def away_from(nodes: Sequence[str]) -> dict[str, str]:
    """A label selector."""
    return {NODE_ID: f"!in({','.join(nodes)})"} if nodes else {}


def bundle(resources: Resources, gpus: float) -> dict[str, float]:
    """What one worker holds."""
    return {"CPU": float(resources.cpus)} | ({"GPU": gpus} if gpus else {})


def on_node(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Starts a task that holds nothing, in a process that ends with it. Returns its reference."""
    import ray

    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector={NODE_ID: node})
    return task(function).remote(*arguments)


class Demand:
    """Pending placement groups that stand for the trials which have no room yet.

    Every autoscaler adds nodes for pending groups, and Ray removes ours if the driver dies. No
    trial is bound to one, so a configuration is drawn only when there is room to train it.
    """

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._groups: dict[tuple[float, tuple[str, ...]], list[tuple[Any, Any]]] = {}

    def is_met(self) -> bool:
        """Whether any has been placed. If so all are withdrawn, to leave the room to trials."""
        import ray

        placed = [ready for groups in self._groups.values() for _, ready in groups]
        if placed and ray.wait(placed, timeout=0)[0]:
            self.ask(0, [], ())
            return True
        return False

    def ask(self, count: int, fractions: list[float], avoid: tuple[str, ...]) -> None:
        """For `count` trials with each of these fractions of a card, and for nothing else."""
        import ray

        wanted = {(fraction, avoid): min(count, MOST_DEMAND) for fraction in fractions}
        for kind in wanted.keys() | self._groups.keys():
            groups = self._groups.setdefault(kind, [])
            while len(groups) > wanted.get(kind, 0):
                ray.util.remove_placement_group(groups.pop()[0])
            while len(groups) < wanted.get(kind, 0):
                bundles = [bundle(self._resources, kind[0])] * self._resources.workers
                selectors = [away_from(avoid)] * len(bundles) if avoid else None
                group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
                groups.append((group, group.ready()))
