"""What follows the search proper: confirming finalists, fixing the winner, and the test set."""

import math

from selfreg_ray.methods import Settings
from selfreg_ray.planning.budget import design
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results import verdict
from selfreg_ray.results.audit import audit
from selfreg_ray.results.ranking import ranked
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.space import Params
from selfreg_ray.store.records import OUT_OF_TIME, Record


def choose_finalists(search: PreparedSearch, ledger: Ledger, allowed: float) -> None:
    """As many as `allowed` trainings can confirm: the best, and then the defaults."""
    manifest, most = ledger.manifest, search.spec.search.confirm
    complete = [trial.id for trial in ranked(ledger.trials) if trial.state == "complete"]
    wanted = [name for i, name in enumerate(complete) if i < most or name == manifest.defaults]
    count, manifest.seeds, _ = design(search, allowed, len(wanted))
    manifest.finalists = wanted[:count]
    if count > 1 and manifest.defaults in wanted[count:]:
        manifest.finalists[-1] = manifest.defaults


def confirmation_runs(search: PreparedSearch, ledger: Ledger, slots: int) -> list[Record]:
    """The finalists and the baseline on the next fresh seeds, with their stages.

    Empty once all seeds are used, or those so far leave no doubt.
    """
    manifest, limits = ledger.manifest, search.spec.search
    groups: list[tuple[str, Settings, str | None, str, Params]] = [
        (trial.id, search.space.settings(trial.params), None, "confirmation", trial.params)
        for trial in map(ledger.records.get, manifest.finalists)
        if trial
    ]
    # The baseline gets the leader's tuned rate and augmentation, and differs in the method alone.
    if groups and (baseline := search.method.baseline(groups[0][1])):
        groups.append((baseline.name, baseline.settings, baseline.method, "baseline", {}))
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
        for name, settings, method, kind, params in groups:
            records += search.records(
                settings,
                method,
                id=f"{name if kind == 'confirmation' else kind}-seed{number}",
                kind=kind,
                group=name,
                round=manifest.round,
                params=params,
                seed=derive_seed(limits.seed, "confirmation", number) % 2**32,
            )
    return records


def fix_winner(ledger: Ledger) -> None:
    manifest = ledger.manifest
    if len(manifest.objectives) > 1:
        return
    if groups := verdict.repeats(manifest, ledger.records.values()):
        manifest.confirmation = verdict.compare(manifest, groups, test=False)
        manifest.winner = verdict.choose(manifest.confirmation)
    kept = [trial for trial in ranked(ledger.trials) if trial.weights]
    manifest.winner = manifest.winner or (kept or ranked(ledger.trials))[0].id


def to_score(ledger: Ledger) -> dict[str, bool]:
    """The records that are still to be scored, and for each whether to store its features."""
    manifest = ledger.manifest
    baselines = [r for r in ledger.records.values() if r.kind == "baseline" and r.weights]
    embedded = {manifest.winner, *(record.id for record in baselines[:1])}
    return {
        record.id: record.id in embedded
        # The winner and what it is compared with come first, in case the time runs out.
        for record in sorted(
            ledger.records.values(), key=lambda r: (r.id not in embedded, not r.group)
        )
        if record.kind != "stage" and record.usable and record.weights
        if record.id in embedded or (record.test is None and "test" in manifest.data)
    }


def conclude(ledger: Ledger) -> None:
    manifest = ledger.manifest
    groups = verdict.repeats(manifest, ledger.records.values())
    if groups and manifest.test_metric:
        manifest.test = verdict.compare(manifest, groups, test=True)
    manifest.audit = audit(manifest, ledger.trials)
    ledger.close()
    manifest.state = "finished"
    ledger.save_manifest()
