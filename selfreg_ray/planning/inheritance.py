"""What a search takes over from an earlier one, with `--from`."""

from selfreg_ray.errors import InputError
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.results.ranking import ranked
from selfreg_ray.results.run import StoredRun
from selfreg_ray.spec.ranges import canonical
from selfreg_ray.spec.space import Params
from selfreg_ray.store.records import Hint, Record

MOST_HINTS = 200


def require_same_method(earlier: StoredRun, method: str) -> None:
    if earlier.manifest.spec.method.split(":")[-1] != method.split(":")[-1]:
        raise InputError(f"--from: that run used {earlier.manifest.spec.method}, not {method}")


def hints(earlier: StoredRun, search: PreparedSearch) -> list[Hint]:
    """Its trials as points of this space, best first, with their scores where those still hold."""
    require_same_method(earlier, search.spec.method)
    before, now, space = earlier.manifest, search.spec, search.space
    alike = (
        before.objectives == search.objectives
        and before.spec.search.seed == now.search.seed
        and before.spec.data == now.data
        and before.data == search.fingerprints
    )

    def nearest(trial: Record) -> Params:
        return space.draw(lambda name, dimension: dimension.nearest(trial.settings.get(name)))

    found: dict[str, Hint] = {}
    for trial in sorted(ranked(earlier.trials), key=lambda trial: trial.id != before.winner):
        params = nearest(trial)
        if space.searched and not space.problem(params):
            same = alike and space.settings(params).model_dump(mode="json") == trial.settings
            hint = Hint(params=params, metrics=trial.metrics if same else None)
            found.setdefault(canonical(params), hint)
    return list(found.values())[:MOST_HINTS]
