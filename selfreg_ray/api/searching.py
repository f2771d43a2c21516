"""Starts and resumes searches: `selfreg_ray.search`, `resume` and `train`."""

import io
import os
import re
from collections.abc import Mapping
from typing import Any

from selfreg_ray.api.progress import Progress
from selfreg_ray.api.run import Run
from selfreg_ray.data.roles import changes
from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.methods.registry import is_built_in
from selfreg_ray.planning import inheritance
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.ledger import Ledger, without_secrets
from selfreg_ray.planning.plan import Plan
from selfreg_ray.planning.preparation import PreparedSearch, prepare
from selfreg_ray.runtime.cluster import connected
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.runtime.visibility import require_visible
from selfreg_ray.spec.load import SpecLike, load_spec, run_name, spec_label
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.run import RunFolder
from selfreg_ray.views import events
from selfreg_ray.views.text import command

Place = str | os.PathLike[str]
# What a resumed run may change: none of it alters a trial's result.
_ADJUSTABLE = re.compile(
    r"search\.(time|parallel|checkpoint_every|keep)|resources\..*"
    r"|data\.(source|target|styles|contents|validation|test)(\.(path|images|masks|captions))?"
)


def search(
    spec: SpecLike,
    *,
    storage: Place = "runs",
    name: str | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    from_run: Place | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Runs a search into `storage/name`. `overrides` maps dotted keys of the spec to values.

    `from_run` is an earlier search whose best values and shared stages this one starts from.
    """
    overrides = {**(overrides or {}), **({} if trials is None else {"search.trials": trials})}
    earlier = Run(from_run) if from_run else None
    return _start(load_spec(spec, overrides), spec, storage, name, address, quiet, earlier)


def train(
    spec: SpecLike,
    *,
    from_run: Place | None = None,
    trial: str | None = None,
    storage: Place = "runs",
    name: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Trains one configuration on Ray Train: the defaults, or the winner of `from_run`."""
    from selfreg_ray.api.single import single_spec

    earlier = Run(from_run) if from_run else None
    single = single_spec(spec, overrides or {}, earlier, trial)
    return _start(single, spec, storage, name, address, quiet, earlier, suffix="-train")


def resume(
    run: Place,
    *,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    method: str | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Goes on with a search, or extends it to `trials` in all."""
    progress, log = Progress(quiet), io.StringIO()
    RunFolder(run).manifest()  # Fails at once if there is no such run.
    folder = RunFolder(run, patient=True)
    with Lease(folder, progress.say) as lease:
        ledger = Ledger(folder, lease)
        manifest = ledger.manifest
        if manifest.state == "finished" and trials in (None, len(ledger.trials)):
            progress.say(
                f"This search has finished; extend it with --trials {2 * len(ledger.trials)}"
            )
            return Run(run)
        prepared = prepare(_resumed_spec(ledger, trials, overrides or {}, method), folder.url)
        if changed := changes(manifest.data, prepared.fingerprints):
            raise InputError(
                f"the data is not what the run began with: {'; '.join(changed)}. "
                "Put it back, or start a new search"
            )
        with connected(address, prepared.spec.method, log):
            capacity = _capacity(prepared.spec, folder)
            _reopen(ledger, prepared.spec)
            _drive(prepared, ledger, capacity, progress, log)
    return Run(run)


def _start(
    spec: Spec,
    given: SpecLike,
    storage: Place,
    name: str | None,
    address: str | None,
    quiet: bool,
    earlier: Run | None,
    suffix: str = "",
) -> Run:
    progress, log = Progress(quiet), io.StringIO()
    name, folder = _new_run(storage, name, run_name(given, spec) + suffix)
    progress.say("Checking the spec and decoding the images")
    prepared = prepare(spec, spec_label(given))
    manifest = prepared.manifest(name)
    manifest.hints = inheritance.hints(earlier, prepared) if earlier else []
    with connected(address, spec.method, log):
        capacity = _capacity(spec, Folder(storage))
        folder.create(manifest)
        folder.patient = True
        with Lease(folder, progress.say) as lease:
            ledger = Ledger(folder, lease)
            if earlier:
                inheritance.copy_stages(earlier, prepared, ledger)
            _drive(prepared, ledger, capacity, progress, log)
    return Run(folder.url)


def _new_run(storage: Place, name: str | None, default: str) -> tuple[str, RunFolder]:
    """A name that the user gave must be free. The default one is numbered until it is."""
    parent = Folder(storage)
    if parent.fs.isfile(parent.root):
        raise InputError(f"--storage {parent.url} is a file; name a folder")
    if name is not None:
        if name in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]|::", name):
            raise InputError(f"--name {name!r}: a name is one folder's, without / or \\")
        if parent.names(name):
            raise InputError(f"{parent.url}/{name} exists; resume it, or give another --name")
    number = 1
    while name is None:
        candidate = default if number == 1 else f"{default}-{number}"
        name, number = None if parent.exists(candidate) else candidate, number + 1
    return name, RunFolder(f"{parent.url}/{name}")


def _capacity(spec: Spec, storage: Folder) -> Capacity:
    capacity = Capacity(spec.resources, cluster_nodes())
    require_visible(spec, storage, capacity.nodes)
    return capacity


def _drive(
    prepared: PreparedSearch,
    ledger: Ledger,
    capacity: Capacity,
    progress: Progress,
    log: io.StringIO,
) -> None:
    from selfreg_ray.runtime.tuner import run_plan

    progress.say(f"Run: {ledger.folder.url}")
    events.write_experiment(ledger.folder, ledger.manifest)
    progress.plan = Plan(prepared, ledger, capacity, progress.changed)
    try:
        with progress:
            run_plan(progress.plan, log)
        if not progress.plan.done:  # Tune returns quietly from an interrupt.
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        progress.say(f"Interrupted. To go on: {command('resume', ledger.folder.url)}")
        raise
    except (InputError, SearchError) as error:
        ledger.manifest.state, ledger.manifest.error = "failed", without_secrets(str(error))
        raise
    finally:
        ledger.folder.patient = False
        ledger.save_manifest()
        ledger.log("ray", log.getvalue())


def _resumed_spec(
    ledger: Ledger, trials: int | None, overrides: Mapping[str, Any], method: str | None
) -> Spec:
    spec = ledger.manifest.spec
    for key in overrides:
        if not _ADJUSTABLE.fullmatch(key):
            raise InputError(
                f"--set {key}: a resumed run may change only resources, the places of its data, "
                "and search.time, parallel, keep and checkpoint_every"
            )
    changed = dict(overrides)
    if not is_built_in(spec.method):
        if not method or method.rpartition(":")[2] != spec.method.rpartition(":")[2]:
            raise InputError(
                f"this run uses your own method, and a run never starts code by itself; "
                f"name it: --method {spec.method}"
            )
        changed["method"] = method
    if trials is not None:
        if trials < len(ledger.trials):
            raise InputError(f"--trials counts all trials, and {len(ledger.trials)} have begun")
        changed = {"search.time": None, "search.trials": trials} | changed
    return load_spec(spec, changed)


def _reopen(ledger: Ledger, spec: Spec) -> None:
    manifest = ledger.manifest
    for record in ledger.records.values():
        if record.method == manifest.spec.method:
            record.method = spec.method
        # After a search in which all failed, the user has mended the cause.
        if manifest.state == "failed" and record.state == "failed":
            record.state, record.reason = "pending", None
            ledger.save(record)
    more = (
        spec.search.trials != manifest.spec.search.trials
        or spec.search.time != manifest.spec.search.time
    )
    if more and spec.search.trials > len(ledger.trials):
        if manifest.phase != "search":
            manifest.round += 1
        manifest.phase, manifest.ended = "search", None
        manifest.winner = manifest.confirmation = manifest.test = manifest.audit = None
    manifest.spec, manifest.state, manifest.error = spec, "running", None
    ledger.save_manifest()
