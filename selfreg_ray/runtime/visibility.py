"""Refuses storage or data that the cluster's other nodes cannot see."""

import uuid

from selfreg_ray.errors import InputError
from selfreg_ray.planning.capacity import Nodes
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.files import Folder, open_url

_ADVICE = "use a bucket (s3://, gs://, az://) that every node may read, or a disk that all mount"


def require_visible(spec: Spec, storage: Folder, nodes: list[Nodes]) -> None:
    """Asks each running node. If only this one runs yet, a probe makes the autoscaler add one."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    others = [
        n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here and n["Resources"].get("CPU")
    ]
    selectors = [{"ray.io/node-id": node["NodeID"]} for node in others]
    if not others and sum(group.count for group in nodes if group.cpus) > 1 and storage.local:
        selectors = [{"ray.io/node-id": f"!{here}"}]
    if not selectors:
        return
    marker = f".probe-{uuid.uuid4().hex}"
    places = {f"the storage {storage.url}": f"{storage.url}/{marker}"}
    for role, source in spec.data.sources.items():
        if not source.path.startswith("generated://"):
            places[f"data.{role} at {source.path}"] = source.path
    storage.write(marker, b"")
    try:
        probe = ray.remote(num_cpus=0)(_unseen)
        answers = [probe.options(label_selector=s).remote(places) for s in selectors]
        for node, unseen in ray.get(answers):
            if unseen:
                raise InputError(f"the node {node} cannot see {' or '.join(unseen)}; {_ADVICE}")
    finally:
        storage.remove(marker)


def _unseen(places: dict[str, str]) -> tuple[str, list[str]]:
    import ray

    def sees(url: str) -> bool:
        try:
            fs, path = open_url(url)
            return bool(fs.exists(path))
        except Exception:  # A missing extra, missing keys and a closed network all count as no.
            return False

    return ray.util.get_node_ip_address(), [what for what, url in places.items() if not sees(url)]
