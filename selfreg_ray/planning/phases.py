"""What follows the search proper: confirmation, the winner, its final training and the test set."""

import math
from typing import NamedTuple

from selfreg_ray.methods import Settings
from selfreg_ray.planning import baselines
from selfreg_ray.planning.budget import design
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch, alone
from selfreg_ray.results import verdict
from selfreg_ray.results.audit import audit
from selfreg_ray.results.ranking import ranked
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.space import Params
from selfreg_ray.store.records import OUT_OF_TIME, Record
from selfreg_ray.store.run import baseline_id


def choose_finalists(search: PreparedSearch, ledger: Ledger, allowed: float) -> None:
    """As many as `allowed` trainings can confirm: the best, and then the defaults."""
    manifest, most = ledger.manifest, search.spec.search.confirm
    competing = baselines.competing(search, ledger)
    complete = [trial for trial in ranked(ledger.trials) if trial.state == "complete"]
    rivals = [t for t in complete if search.methods[t.method].baseline_name not in competing]
    if complete and not rivals:  # The best baseline is then held against the others.
        rivals = [trial for trial in complete if trial.method == complete[0].method]
        competing = {name: best for name, best in competing.items() if best != complete[0].id}
    wanted = [t.id for place, t in enumerate(rivals) if place < most or t.id == manifest.defaults]
    count, manifest.seeds, _ = design(search, allowed, len(wanted))
    manifest.finalists, manifest.baselines = wanted[:count], dict(competing)
    if count > 1 and manifest.defaults in wanted[count:]:
        manifest.finalists[-1] = manifest.defaults


class _Group(NamedTuple):
    """One contender, whose records' ids begin with `prefix`."""

    name: str
    prefix: str
    kind: str
    method: str
    settings: Settings
    params: Params


def _groups(search: PreparedSearch, ledger: Ledger) -> list[_Group]:
    manifest = ledger.manifest

    def repeating(record: Record, name: str, prefix: str, kind: str) -> _Group:
        settings = search.method_named(record.method).settings_type(**record.settings)
        return _Group(name, prefix, kind, record.method, settings, record.params)

    finalists = list(filter(None, map(ledger.records.get, manifest.finalists)))
    if not finalists:
        return []
    others = {}
    # A baseline without trials of its own has the leader's values.
    for variant in search.baselines(finalists[0].params):
        params = baselines.params_of(variant, finalists[0].params)
        named = variant.name, baseline_id(variant.name), "baseline"
        others[variant.name] = _Group(*named, str(variant.method), variant.settings, params)
    for name, best in manifest.baselines.items():
        if record := ledger.records.get(best or ""):
            others[name] = repeating(record, name, baseline_id(name), "baseline")
    return [*(repeating(t, t.id, t.id, "confirmation") for t in finalists), *others.values()]


def confirmation_runs(search: PreparedSearch, ledger: Ledger, slots: int) -> list[Record]:
    """The finalists and the baselines on the next fresh seeds, with their stages.

    Empty once all seeds are used, or those so far leave no doubt.
    """
    manifest, limits, groups = ledger.manifest, search.spec.search, _groups(search, ledger)
    if len(groups) < 2:
        return []
    trained = verdict.repeats(manifest, ledger.records.values())
    done = min(len(trained.get(name, ())) for name, *_ in groups)
    late = any(
        r.group and r.reason == OUT_OF_TIME and r.round == manifest.round
        for r in ledger.records.values()
    )
    if late or (done > 1 and verdict.is_clear(manifest, trained)):
        return []
    records = []
    for repeat in range(done, min(max(done + math.ceil(slots / len(groups)), 2), manifest.seeds)):
        number = manifest.round * limits.confirm_seeds + repeat + 1
        for group in groups:
            if repeat >= len(trained.get(group.name, ())):
                records += search.records(
                    group.settings,
                    group.method,
                    id=f"{group.prefix}-seed{number}",
                    kind=group.kind,
                    group=group.name,
                    round=manifest.round,
                    params=group.params,
                    seed=derive_seed(limits.seed, "confirmation", number) % 2**32,
                )
    return records


def fix_winner(search: PreparedSearch, ledger: Ledger) -> None:
    manifest = ledger.manifest
    if len(manifest.objectives) > 1:
        return
    if groups := verdict.repeats(manifest, ledger.records.values()):
        manifest.confirmation = verdict.compare(manifest, groups, test=False)
        manifest.winner = name = verdict.choose(manifest.confirmation)
        if name and groups[name][0].kind == "baseline":
            # Its own trial may have been a short one, but each of its repeats is whole.
            own = ledger.records.get(manifest.baselines.get(name) or "")
            whole = own if own and own.state == "complete" and own.weights else groups[name][0]
            manifest.winner, manifest.winning_baseline = whole.id, name
    if not manifest.winner:
        kept = [trial for trial in ranked(ledger.trials) if trial.weights]
        manifest.winner = (kept or ranked(ledger.trials))[0].id
        names = (name for name, best in manifest.baselines.items() if best == manifest.winner)
        manifest.winning_baseline = next(names, None)
    winner = ledger.records[manifest.winner]
    values = search.space.values(winner.params) if winner.kind == "trial" else winner.settings
    recipe = alone(search.spec, winner.method, search.method_named(winner.method), values)
    manifest.recipe = recipe | {"search.objective": [manifest.objectives[0].name]}


def _averaged(search: PreparedSearch, ledger: Ledger, winner: Record) -> list[str]:
    """The winner, and the best other trials that have the same wholly frozen backbone."""

    def backbone(record: Record) -> list[object] | None:
        names = "backbone", "backbone_args", "pretrained", "weights"
        frozen = record.settings.get("freeze") == 1 and record.weights
        return [record.settings.get(name) for name in names] if frozen else None

    alike = [t.id for t in ranked(ledger.trials) if backbone(t) == backbone(winner) is not None]
    return list(dict.fromkeys([winner.id, *alike]))[: search.spec.search.average]


def final_training(search: PreparedSearch, ledger: Ledger) -> list[Record]:
    """What is exported in the winner's place: its refit, or its mean with the next best."""
    manifest = ledger.manifest
    if not (winner := ledger.records.get(manifest.winner or "")):
        return []
    members = [] if search.refits else _averaged(search, ledger, winner)
    if not search.refits and len(members) < 2:
        return []
    name = f"final-round{manifest.round + 1}"
    if done := ledger.records.get(name):
        manifest.final = name if done.state == "complete" and done.weights else None
        manifest.averaged = list(done.stages) if done.method == "average" and manifest.final else []
        note = f"The export is the winner's own model, as the final training ended: {done.reason}."
        if not manifest.final and note not in manifest.notes:
            manifest.notes.append(note)
        return []
    if members:
        (record,) = search.records(
            Settings(epochs=1, epoch_steps=1), "average", id=name, kind="final"
        )
        record.stages = {member: member for member in members}
        return [record]
    # It trains on all labelled images, for as many epochs as the winner did best after.
    settings = search.method_named(winner.method).settings_type(**winner.settings)
    same = {"params": winner.params, "seed": winner.seed, "until": (winner.best_epoch or 0) + 1}
    return search.records(settings, winner.method, id=name, kind="final", **same)


def to_score(ledger: Ledger) -> dict[str, bool]:
    """The records that are still to be scored, and for each whether to store its features."""
    manifest, records = ledger.manifest, ledger.records.values()
    repeats = [r.id for r in records if r.kind == "baseline" and r.weights]
    embedded = {manifest.result, *repeats[:1]}
    needed = {*embedded, manifest.winner}
    return {
        record.id: record.id in embedded
        # The winner and what it is compared with come first, in case the time runs out.
        for record in sorted(records, key=lambda r: (r.id not in needed, not r.group))
        if record.kind not in ("stage", "baseline_trial", "final") or record.id in needed
        if record.usable and record.weights
        if record.id in embedded or (record.test is None and "test" in manifest.data)
    }


def conclude(ledger: Ledger) -> None:
    manifest = ledger.manifest
    groups = verdict.repeats(manifest, ledger.records.values())
    if groups and manifest.test_metric:
        manifest.test = verdict.compare(manifest, groups, test=True)
    manifest.gains = verdict.gains(manifest, ledger.records)
    manifest.audit = audit(
        manifest,
        [r for r in ledger.records.values() if r.kind == "trial" or r.id == manifest.winner],
    )
    ledger.close()
    manifest.state = "finished"
    ledger.save_manifest()
