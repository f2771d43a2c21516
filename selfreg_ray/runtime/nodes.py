"""The nodes of the cluster."""

from selfreg_ray.planning.capacity import Nodes

_UNBOUNDED = 1000


def cluster_nodes() -> list[Nodes]:
    import ray

    config = ray._private.state.state.get_cluster_config()
    groups = [
        Nodes(
            g.resources["CPU"], g.resources["GPU"], g.max_count if g.max_count >= 0 else _UNBOUNDED
        )
        for g in (config.node_group_configs if config else ())
    ]
    running = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    alive = [Nodes(found.get("CPU", 0), found.get("GPU", 0), 1) for found in running]
    return max(alive, groups, key=lambda nodes: sum(n.count * (n.cpus + n.gpus) for n in nodes))
