"""Tries a cluster's nodes: that they can read the data, write the run and use their cards."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.notices import notify
from selfreg_ray.planning.preparation import PreparedSearch, versions
from selfreg_ray.runtime.nodes import bundle, cluster_nodes, on_node
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.files import Folder, kind_of, open_url, reaching

_ADVICE = "use a bucket (s3://, gs://, az://) that every node may read, or a disk that all mount"
_ANSWER_SECONDS = 120


class NodeCheck(BaseModel):
    """One kind of node."""

    host: str
    cpus: float
    gpus: float
    problems: list[str]


def require_visible(spec: Spec, storage: Folder) -> None:
    """Asks each other node that runs now. One that joins later says so itself, in the progress."""
    import ray

    here = ray.get_runtime_context().get_node_id()
    others = [node.id for node in cluster_nodes() if node.cpus and node.id != here]
    if not others:
        return
    with _marker(storage) as marker:
        tasks = [on_node(node, _unseen, spec, storage.url, marker) for node in others]
        for host, unseen in _answers(tasks, "the nodes' answers", _ANSWER_SECONDS):
            if unseen:
                raise InputError(f"the node {host} cannot see {' or '.join(unseen)}; {_ADVICE}")


def check_nodes(search: PreparedSearch, storage: Folder) -> list[NodeCheck]:
    """One node of each kind. An autoscaler is first asked for one that can hold a trial."""
    import ray

    resources, patience = search.spec.resources, search.spec.search.patience
    fractions = [1, 0] if isinstance(resources.gpus, str) else [resources.gpus]
    groups = [ray.util.placement_group([bundle(resources, fraction)]) for fraction in fractions]
    try:
        placed = [group.ready() for group in groups]
        if next(_answers(placed, "a node that can hold a trial", patience), None) is None:
            raise SearchError(f"no node that can hold a trial came within {patience:.0f} s")
        kinds = {(node.cpus, node.gpus): node for node in cluster_nodes() if node.cpus}
        job = search.job(search.trial_records(search.starts[0], "")[-1], "", {}, 0)
        with _marker(storage) as marker:
            given = search.spec, storage.url, marker, versions(), job
            tasks = [
                on_node(node.id, _tried, node.cpus, node.gpus, *given) for node in kinds.values()
            ]
            found = list(_answers(tasks, "the nodes' checks", patience))
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)
    if len(found) < len(kinds):
        raise SearchError("a node did not answer; look into its logs, and check again")
    return found


@contextlib.contextmanager
def _marker(storage: Folder) -> Iterator[str]:
    """A file by which a node can tell this storage from a folder of its own at the same path."""
    name = f".probe-{uuid.uuid4().hex}"
    storage.write(name, b"")
    try:
        yield name
    finally:
        storage.remove(name)


def _answers(tasks: list[Any], what: str, seconds: float) -> Iterator[Any]:
    """The results as they come, without those of nodes that are lost or stay silent."""
    import ray

    deadline = time.monotonic() + seconds
    while tasks and time.monotonic() < deadline:
        notify(f"waiting for {what}")
        done, tasks = ray.wait(tasks, timeout=1)
        for task in done:
            with contextlib.suppress(ray.exceptions.RayError):
                yield ray.get(task)


def _unseen(spec: Spec, storage: str, marker: str) -> tuple[str, list[str]]:
    import ray

    places = {f"the storage {storage}": f"{storage}/{marker}"}
    for role, source in spec.data.sources.items():
        if not source.path.startswith("generated://"):
            places[f"data.{role} at {source.path}"] = source.path
    unseen = []
    for what, url in places.items():
        try:
            with reaching(url):
                unseen += [] if kind_of(*open_url(url)) else [what]
        except (InputError, OSError) as error:
            unseen.append(f"{what} ({error})")
    return ray.util.get_node_ip_address(), unseen


def _tried(
    cpus: float,
    gpus: float,
    spec: Spec,
    storage: str,
    marker: str,
    expected: dict[str, str],
    job: Any,
) -> NodeCheck:
    host, unseen = _unseen(spec, storage, marker)
    problems = [f"it cannot see {what}" for what in unseen]

    def attempt(what: str, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            problems.append(f"it cannot {what}: {error}")

    def write() -> None:
        Folder(storage).write(f"{marker}-written", b"")
        Folder(storage).remove(f"{marker}-written")

    def compare() -> None:
        for name, version in versions().items():
            # A patch of Python, or a build of torch for another device, changes no result.
            parts = 2 if name == "python" else None
            ours, theirs = (
                v.partition("+")[0].split(".")[:parts] for v in (version, expected[name])
            )
            if ours != theirs:
                problems.append(f"it has {name} {version}, and the driver {expected[name]}")

    attempt("write to the storage", write)
    attempt("tell its versions", compare)
    if not unseen:
        attempt("read the data", lambda: _read_data(spec))
    attempt("load the weights", lambda: _load_weights(job))
    attempt("use its cards", lambda: _use_cards(gpus if spec.resources.gpus else 0))
    return NodeCheck(host=host, cpus=cpus, gpus=gpus, problems=problems)


def _read_data(spec: Spec) -> None:
    """A node needs the files themselves if a set is too large for its cache."""
    from selfreg_ray.data.decode import decode_all
    from selfreg_ray.data.reading import list_images
    from selfreg_ray.data.roles import usual_part

    for role, source in spec.data.sources.items():
        listing = list_images(source, usual_part(role), bool(source.classes or source.per_class))
        if isinstance(fault := next(decode_all(listing.select([0]), 8)), str):
            raise InputError(fault)


def _load_weights(job: Any) -> None:
    from selfreg_ray.methods import own_code
    from selfreg_ray.methods.backbones import BackboneSettings, frozen_backbone
    from selfreg_ray.methods.registry import load_method

    for name, source in job.backbone_sources.items():
        own_code.allow_backbone(name, source)
    settings = load_method(job.record.method, job.method_source).settings_type(**job.reference)
    if isinstance(settings, BackboneSettings):
        frozen_backbone(settings, job.data.image_size)


def _use_cards(declared: float) -> None:
    import torch

    from selfreg_ray.training.setup import local_device

    if (device := local_device(declared)).type == "cuda":
        if torch.cuda.device_count() < declared:
            raise RuntimeError(f"it declares {declared:g}, torch sees {torch.cuda.device_count()}")
        torch.ones(1, device=device).sum().item()
