"""Starts and resumes searches: `selfreg_ray.search`, `resume` and `train`."""

import contextlib
import io
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from selfreg_ray import interrupts
from selfreg_ray.api.progress import Progress
from selfreg_ray.api.run import Run
from selfreg_ray.errors import Damaged, InputError, SearchError, Stranded
from selfreg_ray.notices import listening
from selfreg_ray.planning import inheritance, mending, reopening
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.ledger import Ledger, without_secrets
from selfreg_ray.planning.plan import Plan
from selfreg_ray.planning.preparation import PreparedSearch, prepare
from selfreg_ray.runtime.cluster import Connection, connected
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.runtime.probes import require_visible
from selfreg_ray.spec.load import SpecLike, load_spec, run_name, spec_label
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.run import RunFolder
from selfreg_ray.views.text import command

Place = str | os.PathLike[str]


def search(
    spec: SpecLike,
    *,
    storage: Place = "runs",
    name: str | None = None,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    from_run: Place | Sequence[Place] | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Runs a search, and returns the finished run.

    Args:
        spec: A YAML file, the name of a shipped spec, or a mapping.
        storage: The folder or URL that holds runs.
        name: The run's name. Default: the spec's, with a number if that is taken.
        trials: How many configurations to try, in place of the spec's.
        overrides: Dotted keys of the spec, such as "params.epochs", with values that replace its.
        from_run: An earlier search, or several, whose results and stages this one starts from.
        address: A Ray cluster to join: "auto" or HOST:PORT.
        quiet: Print no progress.

    Raises:
        InputError: The spec or its data is wrong.
        SearchError: The search has no result.
    """
    overrides = {**(overrides or {}), **({} if trials is None else {"search.trials": trials})}
    places = [from_run] if isinstance(from_run, str | os.PathLike) else from_run or []
    earlier = [Run(place) for place in places]
    return start(load_spec(spec, overrides), spec, storage, name, address, quiet, earlier)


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
    """Trains one configuration on Ray Train, and returns its run.

    That is the spec's defaults, or the winner of the run `from_run`, or that run's `trial`. The
    other arguments are those of `search`.
    """
    from selfreg_ray.api.single import single_spec

    earlier = Run(from_run) if from_run else None
    single = single_spec(spec, overrides or {}, earlier, trial)
    return start(
        single, spec, storage, name, address, quiet, [earlier] if earlier else [], "-train"
    )


def resume(
    run: Place,
    *,
    trials: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    method: str | None = None,
    backbone: str | None = None,
    accept_changes: bool = False,
    accept_loss: bool = False,
    address: str | None = None,
    quiet: bool = False,
) -> Run:
    """Goes on with a search, or extends it to `trials` in all.

    `method` and `backbone` name your own code, if the run uses any. With `accept_changes`, that
    code and the files of weights may differ from what earlier trials had. With `accept_loss`,
    what the run's missing or cut files held is trained again.
    """
    progress, log = Progress(quiet), io.StringIO()
    # The first reading has no patience, so that a wrong name fails at once.
    folder = RunFolder(run, RunFolder(run).manifest().spec.search.patience)
    with listening(progress.notice), Lease(folder, progress.say) as lease:
        ledger = Ledger(folder, lease)
        if (losses := mending.find_losses(ledger)) and not accept_loss:
            raise losses.refusal(folder.url)
        if not losses and reopening.is_done(ledger, trials, overrides or {}):
            more = 2 * len(ledger.trials)
            progress.say(f"This search has finished; extend it with --trials {more}")
            return Run(run)
        spec = reopening.resumed_spec(ledger, trials, overrides or {}, method, backbone)
        prepared = prepare(spec, folder.url)
        reopening.require_unchanged(ledger.manifest, prepared, accept_changes)
        with connected(address, spec, log) as connection:
            capacity = _capacity(spec, folder, connection)
            folder.patience = spec.search.patience
            reopening.rename_own_code(ledger, spec)
            mending.mend(ledger, prepared, losses)
            reopening.reopen(ledger, prepared)
            _drive(prepared, ledger, capacity, progress, log, connection.folder)
    return Run(run)


def start(
    spec: Spec,
    given: SpecLike,
    storage: Place,
    name: str | None,
    address: str | None,
    quiet: bool,
    earlier: Sequence[Run] = (),
    suffix: str = "",
    began: float | None = None,
    files: Mapping[str, bytes] | None = None,
) -> Run:
    """`suffix` is added to the run's default name, and `files` are stored with the run."""
    progress, log, began = Progress(quiet), io.StringIO(), began or beginning()
    name, folder = new_run(storage, name, run_name(given, spec) + suffix)
    with listening(progress.notice):
        progress.say("Checking the spec and decoding the images")
        prepared = prepare(spec, spec_label(given))
        for role, summary in prepared.summaries().items():
            progress.say("\n".join(summary.lines(role)))
        manifest = prepared.manifest(name)
        inheritance.inherit(manifest, earlier, prepared)
        with connected(address, spec, log) as connection:
            capacity = _capacity(spec, Folder(storage), connection)
            folder.create(manifest)
            folder.patience = spec.search.patience
            for file, content in (files or {}).items():
                folder.write(file, content)
            with Lease(folder, progress.say) as lease:
                ledger = Ledger(folder, lease, began)
                _drive(prepared, ledger, capacity, progress, log, connection.folder, earlier)
    return Run(folder.url)


def beginning() -> float:
    """When the search's time starts. For a command, that includes loading the libraries."""
    return interrupts.command_began or time.monotonic()


def new_run(storage: Place, name: str | None, default: str) -> tuple[str, RunFolder]:
    """A name that the user gave must be free. The default one is numbered until it is."""
    parent = Folder(storage)
    if parent.kind() == "file":
        raise InputError(f"--storage {parent.url} is a file; name a folder")
    if name is not None:
        if name in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]|::", name):
            raise InputError(f"--name {name!r}: a name is one folder's, without / or \\")
        if parent.kind(name) == "file" or parent.names(name):
            raise InputError(f"{parent.url}/{name} exists; resume it, or give another --name")
    number = 1
    while name is None:
        candidate = default if number == 1 else f"{default}-{number}"
        name, number = None if parent.exists(candidate) else candidate, number + 1
    return name, RunFolder(f"{parent.url}/{name}")


def _capacity(spec: Spec, storage: Folder, connection: Connection) -> Capacity:
    capacity = Capacity(spec.resources, cluster_nodes(), connection.may_grow)
    require_visible(spec, storage)
    return capacity


def _drive(
    prepared: PreparedSearch,
    ledger: Ledger,
    capacity: Capacity,
    progress: Progress,
    log: io.StringIO,
    temporary: Path | None,
    earlier: Sequence[Run] = (),
) -> None:
    from selfreg_ray.runtime.tuner import run_plan

    manifest, going_on = ledger.manifest, f"To go on: {command('resume', ledger.folder.url)}"
    progress.say(f"Run: {ledger.folder.url}")
    try:
        progress.plan = Plan(prepared, ledger, capacity, progress.changed, earlier)
        progress.plan.ready_folder()
        with progress:
            run_plan(progress.plan, log, temporary)
        if not progress.plan.done:  # Tune returns quietly from an interrupt.
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        progress.say(f"Interrupted. {going_on}")
        raise
    except (Stranded, OSError) as error:
        manifest.error = without_secrets(f"The search is not finished: {error}")
        raise Stranded(f"{manifest.error}\nNo result was lost. {going_on}") from None
    except (InputError, SearchError) as error:
        manifest.error = without_secrets(str(error))
        manifest.state = "running" if isinstance(error, Damaged) else "failed"
        raise
    finally:
        # The records are stored already, so an outage now costs only the log and the clock.
        ledger.folder.patience = 0
        with contextlib.suppress(OSError):
            ledger.save_manifest()
            ledger.log("ray", log.getvalue())
