"""Trained stages as artifacts: a later search takes them from this machine's cache, or a run."""

from collections.abc import Sequence

from selfreg_ray.errors import Damaged
from selfreg_ray.results.run import StoredRun
from selfreg_ray.store.cache import Entry
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import RunFolder
from selfreg_ray.store.tensors import is_whole, model_header


def keep(stage: Record, run: RunFolder) -> None:
    assert stage.key and stage.weights  # noqa: PT018
    entry = Entry("artifacts", stage.key)
    entry.put("weights", run.read(stage.weights))
    entry.put("record", stage.model_dump_json().encode())


def find(needed: Record, earlier: Sequence[StoredRun]) -> tuple[Record, bytes] | None:
    """The finished stage that has the key of `needed`, and its weights."""
    assert needed.key
    entry = Entry("artifacts", needed.key)
    stored, weights = entry.get("record"), entry.get("weights")
    stage = Record.model_validate_json(stored) if stored and weights else None
    for run in earlier:
        if not stage and (stage := run.records.get(needed.id)) and stage.weights:
            try:
                weights = run.folder.read_stored(stage.weights)
            except Damaged:
                return None
    # One that has a reason was cut short.
    if (
        not stage
        or not weights
        or stage.state != "complete"
        or stage.reason
        or not is_whole(weights)
    ):
        return None
    # A head on a fixed backbone needs a file of the other run, and is quickly trained again.
    if (model_header(weights) or {}).get("trunk"):
        return None
    return stage.model_copy(update={"created": needed.created, "stages": needed.stages}), weights
