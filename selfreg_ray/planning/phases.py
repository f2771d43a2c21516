"""What follows the search proper: confirming finalists, fixing the winner, and the test set."""

from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results import verdict
from selfreg_ray.results.audit import audit
from selfreg_ray.results.ranking import ranked
from selfreg_ray.seeds import derive_seed
from selfreg_ray.store.records import Record


def confirmation_size(search: PreparedSearch) -> int:
    """The most trainings that confirmation takes."""
    budget = search.spec.search
    if not budget.confirm or len(search.objectives) > 1:
        return 0
    finalists = min(budget.confirm + 1, budget.trials if search.space.searched else 1)
    groups = finalists + bool(search.method.baseline(search.reference))
    return groups * budget.confirm_seeds if groups > 1 else 0


def confirmation_runs(search: PreparedSearch, ledger: Ledger) -> list[Record]:
    """The finalists, the defaults and the baseline, on the same fresh seeds, with their stages."""
    manifest, budget = ledger.manifest, search.spec.search
    complete = [trial for trial in ranked(ledger.trials) if trial.state == "complete"]
    if not complete or not confirmation_size(search):
        return []
    finalists = [
        t for i, t in enumerate(complete) if i < budget.confirm or t.id == manifest.defaults
    ]
    groups = [
        (trial.id, search.space.settings(trial.params), None, "confirmation", trial.params)
        for trial in finalists
    ]
    # The baseline gets the leader's tuned rate and augmentation, and differs in the method alone.
    if baseline := search.method.baseline(groups[0][1]):
        groups.append((baseline.name, baseline.settings, baseline.method, "baseline", {}))  # type: ignore[arg-type]
    records = []
    for name, settings, method, kind, params in groups if len(groups) > 1 else ():
        for repeat in range(1, budget.confirm_seeds + 1):
            number = manifest.round * budget.confirm_seeds + repeat
            records += search.records(
                settings,
                method,
                id=f"{name if kind == 'confirmation' else kind}-seed{number}",
                kind=kind,
                group=name,
                round=manifest.round,
                params=params,
                seed=derive_seed(budget.seed, "confirmation", number) % 2**32,
            )
    return records


def fix_winner(ledger: Ledger) -> None:
    manifest = ledger.manifest
    if len(manifest.objectives) > 1:
        return
    if groups := verdict.repeats(manifest, ledger.records.values()):
        manifest.confirmation = verdict.compare(groups, manifest.objectives[0], test=False)
        manifest.winner = verdict.choose(manifest.confirmation)
    manifest.winner = manifest.winner or ranked(ledger.trials)[0].id


def to_score(ledger: Ledger) -> dict[str, bool]:
    """The records that are still to be scored, and for each whether to store its features."""
    manifest = ledger.manifest
    baselines = [r for r in ledger.records.values() if r.kind == "baseline" and r.weights]
    embedded = {manifest.winner, *(record.id for record in baselines[:1])}
    return {
        record.id: record.id in embedded
        for record in ledger.records.values()
        if record.kind != "stage" and record.usable and record.weights
        if record.id in embedded or (record.test is None and "test" in manifest.data)
    }


def conclude(ledger: Ledger) -> None:
    manifest = ledger.manifest
    groups = verdict.repeats(manifest, ledger.records.values())
    if groups and manifest.test_metric:
        manifest.test = verdict.compare(groups, manifest.test_metric, test=True)
    manifest.audit = audit(manifest, ledger.trials)
    ledger.close()
    manifest.state = "finished"
    ledger.save_manifest()
