"""What may change when a run is resumed, and how its records are made ready to go on."""

import re
from collections.abc import Mapping
from typing import Any

from selfreg_ray.data.roles import changes
from selfreg_ray.errors import InputError
from selfreg_ray.methods import own_code
from selfreg_ray.methods.registry import load_method
from selfreg_ray.planning import mending
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.plan import SCORING_FAILED
from selfreg_ray.planning.preparation import PreparedSearch, own_backbones
from selfreg_ray.spec.load import load_spec
from selfreg_ray.spec.schema import Spec
from selfreg_ray.store.records import Manifest

# What a resumed run may change: none of it alters a trial's result.
_ADJUSTABLE = re.compile(
    r"search\.(time|budget|parallel|checkpoint_every|keep|patience|stall)|resources\..*"
    r"|data\.(source|target|labelled_target|styles|contents|validation|test)(\.(path|images|masks|captions))?"
)


def is_done(ledger: Ledger, trials: int | None, overrides: Mapping[str, Any]) -> bool:
    manifest = ledger.manifest
    if overrides.keys() & {"search.time", "search.budget"}:
        return False
    unscored = any(note.startswith(SCORING_FAILED) for note in manifest.notes)
    return manifest.state == "finished" and trials in (None, len(ledger.trials)) and not unscored


def resumed_spec(
    ledger: Ledger,
    trials: int | None,
    overrides: Mapping[str, Any],
    method: str | None,
    backbone: str | None,
) -> Spec:
    manifest, spec = ledger.manifest, ledger.manifest.spec
    for key in overrides:
        if not _ADJUSTABLE.fullmatch(key):
            raise InputError(
                f"--set {key}: a resumed run may change only resources, the places of its data, "
                "and search.time, budget, parallel, keep, checkpoint_every, patience and stall"
            )
    # A later release may have another default objective.
    changed = {"search.objective": [objective.name for objective in manifest.objectives]}
    named = {own_code.short(name): name for name in f"{method or ''},{backbone or ''}".split(",")}
    for option, names in (("method", spec.methods), ("backbone", own_backbones(spec.params))):
        if any(own_code.is_own(name) and own_code.short(name) not in named for name in names):
            raise InputError(
                f"this run uses your own {option}, and a run never starts code by itself; "
                f"name it: --{option} {','.join(filter(own_code.is_own, names))}"
            )
    moved = load_spec(spec, {"method": [_renamed(name, named) for name in spec.methods]})
    first = load_method(moved.methods[0])
    legacy = mending.legacy_params(first.settings_type, manifest.format_version)
    params = legacy | _with_backbones(spec.params, named)
    if trials is not None:
        if trials < len(ledger.trials):
            raise InputError(f"--trials counts all trials, and {len(ledger.trials)} have begun")
        overrides = {
            "search.time": None,
            "search.budget": None,
            "search.trials": trials,
            **overrides,
        }
    return load_spec(moved, {**changed, "params": params, **overrides})


def _renamed(value: Any, named: Mapping[str, str]) -> Any:
    if isinstance(value, dict) and "choices" in value:
        return value | {"choices": [_renamed(choice, named) for choice in value["choices"]]}
    return named.get(own_code.short(value), value) if own_code.is_own(value) else value


def _with_backbones(params: Mapping[str, Any], named: Mapping[str, str]) -> dict[str, Any]:
    return {k: _renamed(v, named) if k.endswith("backbone") else v for k, v in params.items()}


def require_unchanged(manifest: Manifest, search: PreparedSearch, accepted: bool) -> None:
    if changed := changes(manifest.data, search.fingerprints):
        raise InputError(
            f"the data is not what the run began with: {'; '.join(changed)}. "
            "Put it back, or start a new search"
        )
    changed = [name for name, version in manifest.code.items() if search.code.get(name) != version]
    if changed and not accepted:
        raise InputError(
            f"the file of {' and of '.join(changed)} has changed since the run began, so new "
            "trials would not compare with the old. Put it back, start a new search, or add "
            "--accept-changes"
        )


def rename_own_code(ledger: Ledger, spec: Spec) -> None:
    """The user's files may have moved, as they do with each job on a cluster."""
    manifest = ledger.manifest
    named = {own_code.short(name): name for name in [*spec.methods, *own_backbones(spec.params)]}
    manifest.space = _with_backbones(manifest.space, named)
    for record in ledger.records.values():
        before = record.method, record.params
        record.method = _renamed(record.method, named)
        record.params = _with_backbones(record.params, named)
        record.settings = _with_backbones(record.settings, named)
        if record.params != before[1]:
            ledger.save(record)


def reopen(ledger: Ledger, search: PreparedSearch) -> None:
    manifest, spec = ledger.manifest, search.spec
    for record in ledger.records.values():
        # After a search in which all failed, the user has mended the cause.
        if manifest.state == "failed" and record.state == "failed":
            ledger.reopen(record)
    before, now = manifest.spec.search, spec.search
    changed = (now.trials, now.time, now.budget) != (before.trials, before.time, before.budget)
    more = changed and now.trials > len(ledger.trials)
    if more or set(manifest.given_up) - ledger.records.keys():
        if manifest.phase != "search":
            manifest.round += 1
        manifest.phase, manifest.ended = "search", None
        manifest.finalists, manifest.seeds, manifest.baselines, manifest.gains = [], 0, {}, []
        manifest.winning_baseline = manifest.final = None
        manifest.recipe, manifest.averaged = {}, []
        manifest.winner = manifest.confirmation = manifest.test = manifest.audit = None
    manifest.notes = [note for note in manifest.notes if not note.startswith(SCORING_FAILED)]
    for name in [
        name for name, version in manifest.code.items() if search.code.get(name) != version
    ]:
        manifest.notes.append(
            f"The file of {name} was changed after {len(ledger.trials)} trials had begun, so "
            "earlier and later trials may not compare."
        )
    manifest.spec, manifest.code, manifest.state, manifest.error = (
        spec,
        search.code,
        "running",
        None,
    )
    ledger.save_manifest()
