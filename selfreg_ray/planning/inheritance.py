"""What a search takes over from earlier ones, with `--from`."""

from collections.abc import Sequence

from selfreg_ray.errors import InputError
from selfreg_ray.methods import own_code
from selfreg_ray.planning.predictor import observed, ranks
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.rungs import Rungs
from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.spec.joint import METHOD
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.spec.schema import Spec
from selfreg_ray.spec.space import Params, Space
from selfreg_ray.store.records import Hint, Manifest, Observation, Record

# So many of their best configurations are trained again, so that they can win this search.
MOST_HINTS = 3
MOST_OBSERVATIONS = 600


def require_same_method(earlier: StoredRun, spec: Spec) -> None:
    theirs, ours = earlier.manifest.spec.method_names, spec.method_names
    if set(theirs).isdisjoint(ours):
        raise InputError(f"--from: that run used {' and '.join(theirs)}, not {' or '.join(ours)}")


def inherit(manifest: Manifest, earlier: Sequence[StoredRun], search: PreparedSearch) -> None:
    """Only ranks are taken over, so the runs may have had other data and other objectives."""
    best: list[tuple[int, Params]] = []
    for run in earlier:
        require_same_method(run, search.spec)
        trials = [t for t in run.trials if own_code.short(t.method) in search.spec.method_names]
        order = sorted(ranked(trials), key=lambda trial: trial.id != run.manifest.winner)
        best += enumerate(_nearest(trial, search.space) for trial in order[:MOST_HINTS])
        rungs = Rungs.of(run.manifest.spec)
        seen = [(at, score, trial) for trial in trials for at, score in observed(trial, rungs)]
        if not seen:
            continue
        found = [
            Observation(params=_nearest(trial, search.space), time=at, rank=rank)
            for (at, _, trial), rank in zip(seen, ranks([row[1] for row in seen]), strict=True)
        ]
        # An even sample keeps what is known of the poor regions too.
        found.sort(key=lambda observation: -observation.time)
        most = MOST_OBSERVATIONS // len(earlier) + 1
        manifest.prior += (
            [found[n * len(found) // most] for n in range(most)] if len(found) > most else found
        )
    valid = [
        p for _, p in sorted(best, key=lambda row: row[0]) if p and not search.space.problem(p)
    ]
    distinct = {canonical(params): params for params in valid}
    manifest.hints = [Hint(params=params) for params in distinct.values()][:MOST_HINTS]


def _nearest(trial: Record, space: Space) -> Params:
    values = trial.settings | {METHOD: own_code.short(trial.method)}
    return space.draw(lambda name, dimension: dimension.nearest(values.get(name)))
