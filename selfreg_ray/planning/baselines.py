"""Gives each baseline trials of its own, so that it is compared at its best.

A baseline that is among the spec's methods has had them in the search. Any other follows from a
method's settings. If searched values change it, a few of those are tried briefly, and the best two
for longer.
"""

import random
from collections.abc import Iterator

from selfreg_ray.methods import Settings, Variant
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.rungs import WORST, Rungs, Score
from selfreg_ray.results.ranking import ranked
from selfreg_ray.spec.joint import METHOD
from selfreg_ray.spec.space import Params
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import baseline_id

RUNGS = Rungs((0.18, 0.54), looks=False)
LEAST_TRIALS, MOST_TRIALS, SURVIVORS = 3, 6, 2
# The most that they take of a budget or a time.
SHARE = 0.2
_DRAWS = 20


def is_free(settings: Settings) -> bool:
    """The probe's training is a single step."""
    return settings.epochs == settings.epoch_steps == 1


def expected(search: PreparedSearch) -> list[Settings]:
    """The baselines that confirmation is likely to train, at their first settings."""
    rivals = _rivals(search)
    competing = [search.space.settings(params) for params in search.starts if params not in rivals]
    return competing + [variant.settings for variant in search.baselines(rivals[0])]


def _rivals(search: PreparedSearch) -> list[Params]:
    """The starts of the methods that are no baseline. If all are, one takes that place."""
    starts = search.starts
    return [p for p in starts if not search.methods[search.method_of(p)].baseline_name] or starts[
        -1:
    ]


def costs(search: PreparedSearch) -> dict[int, float]:
    """For each number of trials that a baseline may get, the full trainings that all then take."""
    start, found = (
        _rivals(search)[0],
        dict.fromkeys([0, *range(LEAST_TRIALS, MOST_TRIALS + 1)], 0.0),
    )
    for variant in search.baselines(start):
        if len(_candidates(search, variant.name, start, 2)) > 1:
            grace = search.grace(str(variant.method), variant.settings)
            first, second = RUNGS.positions(variant.settings.epochs, grace)
            for count in filter(None, found):
                epochs = count * first + SURVIVORS * (second - first)
                found[count] += epochs / search.reference.epochs
    return found


def _candidates(
    search: PreparedSearch, name: str, leader: Params, most: int
) -> list[tuple[Params, Variant]]:
    """Forms of a baseline that differ: the leader's, the defaults', and some at random."""
    method, rng = search.method_of(leader), random.Random(search.spec.search.seed)

    def configurations() -> Iterator[Params]:
        yield leader
        yield from (params for params in search.starts if search.method_of(params) == method)
        for _ in range(_DRAWS):
            yield search.space.draw(
                lambda key, dimension: leader[key] if key == METHOD else dimension.sample(rng)
            )

    found: dict[str, tuple[Params, Variant]] = {}
    for params in configurations():
        if len(found) < most and not search.space.problem(params):
            for variant in search.baselines(params):
                if variant.name == name:
                    found.setdefault(variant.settings.model_dump_json(), (params, variant))
    return list(found.values())


def params_of(variant: Variant, params: Params) -> Params:
    """The searched values that a baseline has taken over."""
    settings = variant.settings.model_dump(mode="json")
    return {name: value for name, value in params.items() if settings.get(name, ...) == value}


def competing(search: PreparedSearch, ledger: Ledger) -> dict[str, str]:
    """The best complete trial of each baseline that is among the spec's methods."""
    found: dict[str, str] = {}
    for trial in ranked(ledger.trials) if len(search.methods) > 1 else ():
        if trial.state == "complete" and (name := search.methods[trial.method].baseline_name):
            found.setdefault(name, trial.id)
    return found


def next_trainings(search: PreparedSearch, ledger: Ledger, count: int) -> list[Record]:
    """New records and paused ones that are to go on. Empty once each baseline has its best."""
    manifest, records = ledger.manifest, []
    leader = ledger.records[manifest.finalists[0]]
    for variant in search.baselines(leader.params):
        prefix = f"{baseline_id(variant.name)}-try"
        own = [record for record in ledger.records.values() if record.id.startswith(prefix)]
        own.sort(key=_standing, reverse=True)
        if not own and len(found := _candidates(search, variant.name, leader.params, count)) > 1:
            for number, (params, form) in enumerate(found, 1):
                fields = {"kind": "baseline_trial", "params": params_of(form, params)}
                records += search.records(
                    form.settings, str(form.method), id=f"{prefix}{number}", **fields
                )
                records[-1].until = RUNGS.next_pause(records[-1])
        for record in own[:SURVIVORS]:
            if record.state == "paused" and (until := RUNGS.next_pause(record)):
                record.state, record.until = "pending", until
                records.append(record)
        manifest.baselines[variant.name] = own[0].id if own and own[0].usable else None
    return records


def _standing(record: Record) -> tuple[int, Score]:
    scores = RUNGS.scores(record) if record.usable else []
    if record.state == "complete":
        return len(RUNGS), (True, record.gain)
    return len(scores), scores[-1] if scores else WORST
