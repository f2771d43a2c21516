"""A stored run's records, and what follows from them."""

import os
from typing import TYPE_CHECKING, Any

from selfreg_ray.errors import Damaged, InputError, SearchError
from selfreg_ray.results import tables, verdict
from selfreg_ray.results.ranking import pareto_front, ranked, why_none
from selfreg_ray.spec.settings import hint
from selfreg_ray.store.lease import is_held
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import RunFolder

if TYPE_CHECKING:
    import optuna
    import pandas


class StoredRun:
    """A snapshot: open the run again to see a search's later progress."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(url)
        self.manifest = self.folder.manifest()
        self.state: str = self.manifest.state
        if self.state == "running" and not is_held(self.folder):
            # The driver may have finished between the two reads.
            self.manifest = self.folder.manifest()
            self.state = self.manifest.state.replace("running", "interrupted")
        contents = self.folder.contents(self.manifest)
        # `lost` names the files of records that are missing or cut.
        self.records, self.lost = contents.records, contents.lost

    def __repr__(self) -> str:
        return f"<Run {self.url}: {self.state}, {len(self.trials)} trials>"

    def _repr_html_(self) -> str:
        """In a notebook, a run shows as its leaderboard and verdict."""
        notes = [*self.warnings(), " ".join(verdict.sentences(self.manifest)), *self.manifest.notes]
        return tables.leaderboard(self.manifest, self.trials, 15).html(filter(None, notes))

    @property
    def url(self) -> str:
        """The run's folder, as a path or a URL."""
        return self.folder.url

    @property
    def name(self) -> str:
        """The name that it was started under."""
        return self.manifest.name

    @property
    def trials(self) -> list[Record]:
        """The search's own trials, without stages, confirmation runs and baselines."""
        return [record for record in self.records.values() if record.kind == "trial"]

    @property
    def front(self) -> list[Record]:
        """With several objectives, the trials that no other beats in all of them."""
        return pareto_front(self.trials)

    @property
    def best(self) -> Record | None:
        """The winner, which may be a baseline's record, or else the leader so far.

        If a refit or an average is exported in the winner's place, `weights` and `test` are that
        model's. With several objectives there is a best trial only if it leads in all of them.
        """
        if self.manifest.winner:
            names = self.manifest.winner, self.manifest.result or ""
            winner, final = (self.records.get(name) or self.folder.record(name) for name in names)
            refitted = {"weights": final.weights, "test": final.test}
            return winner.model_copy(update=refitted) if self.manifest.final else winner
        if len(self.manifest.objectives) > 1:
            return self.front[0] if len(self.front) == 1 else None
        return next(iter(ranked(self.trials)), None)

    def warnings(self) -> list[str]:
        """What a reader must know before any result: an unfinished search, and lost records."""
        lost = (
            f"These files are missing or cut, so their trials are left out: {', '.join(self.lost)}."
        )
        return [text for text in (self.manifest.error, lost if self.lost else None) if text]

    def trial(self, trial_id: str | None = None) -> Record:
        """The trial of that id, or the best. Raises an error that says why there is none."""
        if trial_id is not None:
            trial_id = trial_id.zfill(4)
            if trial_id not in self.records:
                raise InputError(f"no trial {trial_id}; {hint(trial_id, list(self.records)[:30])}")
            return self.records[trial_id]
        if self.lost and not self.manifest.winner:
            raise Damaged(f"{self.warnings()[-1]} Name a trial with --trial")
        if self.best:
            return self.best
        if not self.front:
            raise SearchError(why_none(self.trials))
        names = [objective.name for objective in self.manifest.objectives]
        rows = [
            f"\n  {trial.id}  " + "  ".join(f"{n} {trial.metrics[n]:.4g}" for n in names)
            for trial in self.front
        ]
        raise InputError(
            "no trial is best in every objective; choose with --trial:" + "".join(rows)
        )

    @property
    def study(self) -> "optuna.Study":
        """The trials as an Optuna study in memory, for Optuna's own plots and analyses."""
        from selfreg_ray.results.study import study_of

        return study_of(self.manifest, self.trials)

    def rows(self) -> list[dict[str, Any]]:
        """One flat row for each trial."""
        rows = []
        for trial in self.trials:
            row = _as_json(trial)
            for group in ("params", "metrics", "test"):
                row |= {f"{group}.{key}": value for key, value in (row.pop(group) or {}).items()}
            rows.append(row)
        return rows

    def dataframe(self) -> "pandas.DataFrame":
        """`rows` as a pandas table."""
        import pandas

        return pandas.DataFrame(self.rows())

    def status(self) -> dict[str, Any]:
        """What `selfreg status --json` prints."""
        manifest, best = self.manifest, self.best
        status = {
            "name": manifest.name,
            "method": manifest.spec.model_dump(include={"method"})["method"],
            "state": self.state,
            "objective": manifest.objectives[0].model_dump(),
            "objectives": [objective.model_dump() for objective in manifest.objectives],
            "best": best and _as_json(best),
            "pareto_front": [t.id for t in self.front] if len(manifest.objectives) > 1 else None,
            "verdict": " ".join(verdict.sentences(manifest)) or None,
            "trials": [_as_json(trial) for trial in self.trials],
        }
        for kind in ("confirmation", "baseline", "stage"):
            found = [record for record in self.records.values() if record.kind == kind]
            status[f"{kind}_runs"] = [_as_json(r) | {"group": r.group} for r in found]
        tuning = [record for record in self.records.values() if record.kind == "baseline_trial"]
        status["baseline_trials"] = list(map(_as_json, tuning))
        extras = {
            "winning_baseline",
            "gains",
            "final",
            "averaged",
            "confirmation",
            "test",
            "audit",
            "notes",
            "ended",
            "error",
            "seconds",
        }
        status["lost_files"] = self.lost
        return status | manifest.model_dump(include=extras)


def _as_json(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "method": record.method,
        "state": record.state,
        "params": record.params,
        "score": record.score,
        "best_epoch": record.best_epoch,
        "epochs": record.epochs,
        "metrics": record.metrics,
        "test": record.test,
        "reason": record.reason,
        "seconds": round(record.seconds, 2),
    }
