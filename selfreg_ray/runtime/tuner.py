"""Lets Ray Tune run a plan: one adapter that it asks for jobs, and one that it tells results."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from selfreg_ray.notices import Notice
from selfreg_ray.planning.plan import Plan
from selfreg_ray.runtime import private
from selfreg_ray.runtime.cluster import environment
from selfreg_ray.runtime.hosts import free_workers
from selfreg_ray.runtime.nodes import Demand, cluster_nodes
from selfreg_ray.runtime.processes import Stalls, post_mortem
from selfreg_ray.runtime.trainable import Trial
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Failed, Report, Trained

_WATCH_SECONDS, _DEMAND_SECONDS = 1, 0.2
# The records hold all that resuming needs, so Tune's own logs and snapshots are switched off.
_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
    "TUNE_FORCE_TRIAL_CLEANUP_S": "70",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Link:
    """Between the plan's jobs and Tune's trials, and between the plan and the cluster."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.demand, self._stalls = plan, Demand(plan.capacity.resources), Stalls(plan)
        # The key of each job, by the id of its Tune trial.
        self._keys: dict[str, str] = {}
        self.unstarted: dict[str, Any] = {}
        self.controller: Any = None
        self.error: Exception | None = None
        self._watched = self._looked = 0.0
        # The resources of the idle actors that Tune should keep, and how many.
        self._kept: tuple[Any, int] | None = None

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Tune wraps and logs what its callbacks raise, so the error is also kept here."""
        try:
            return function(*arguments)
        except Exception as error:
            self.error = self.error or error
            raise

    def next_job(self, trial_id: str) -> Job | None:
        plan, now = self.plan, time.monotonic()
        due = now - self._watched > _WATCH_SECONDS
        if now - self._looked > _DEMAND_SECONDS:
            self._looked, due = now, self.demand.is_met() or due
        if due:
            self._watched, plan.capacity.nodes = now, cluster_nodes()
            self._withdraw_outdated()
        if job := plan.next_job():
            self._keys[trial_id] = job.key
            self._watched = 0 if due else self._watched
        elif due and not plan.done:
            self._stalls.watch()
            plan.watch()
            self._ask_for_nodes()
        return job

    def report(self, trial_id: str, report: Report) -> bool:
        key = self._keys[trial_id]
        self.unstarted.pop(trial_id, None)
        pulse = isinstance(report, Notice) and not report.topic
        self._stalls.heard(key, stepping=pulse or isinstance(report, Trained))
        if isinstance(report, Failed) and report.cause == "process":
            report = self._stalls.forget(key) or post_mortem(
                self.plan.places.get(key), report.reason
            )
        if self.plan.report(key, report):
            return True
        self._stalls.forget(self._keys.pop(trial_id))
        return False

    def lost(self, trial_id: str, error: str) -> None:
        if key := self._keys.get(trial_id):
            if self.plan.active[key].on_train:
                free_workers(self.plan.active[key])
            self.report(trial_id, Failed("process", error))

    def keep_actors(self, trial: Any) -> None:
        """Tune ends an idle actor, as between two phases, and the next would load torch again.

        None is kept where it could hold a cluster's node, or room that another kind of job needs.
        """
        plan, cache = self.plan, private.actor_cache(self.controller)
        if self._kept:
            cache.decrease_max(*self._kept)
            self._kept = None
        kinds = {(job.gpus, job.avoid, job.on_train) for job in plan.active.values()}
        if len(kinds) == 1 and not plan.capacity.may_grow:
            self._kept = trial.placement_group_factory, plan.slots
            cache.increase_max(*self._kept)

    def _withdraw_outdated(self) -> None:
        """A job that still waits for a card or a node that is gone would wait for ever."""
        for trial_id, trial in list(self.unstarted.items()):
            key = self._keys[trial_id]
            if trial.status == trial.PENDING and self.plan.is_outdated(self.plan.active[key]):
                del self.unstarted[trial_id], self._keys[trial_id]
                self.controller.stop_trial(trial)
                self.plan.withdraw(key)

    def _ask_for_nodes(self) -> None:
        plan = self.plan
        # A job that is not placed yet is demand itself, and must not be overtaken.
        if plan.capacity.may_grow and (not self.unstarted or not plan.unmet):
            count = plan.unmet if len(plan.active) >= plan.slots else 0
            fractions = plan.capacity.fractions_to_ask_for(plan.newest)
            self.demand.ask(count, fractions, plan.troubles.avoided)

    def __reduce__(self) -> Any:
        """Tune pickles its searcher and scheduler when it starts, and we never restore them."""
        return object, ()


class _Jobs(Searcher):
    def __init__(self, link: _Link) -> None:
        super().__init__(metric="unused", mode="max")
        self._link = link

    def suggest(self, trial_id: str) -> Any:
        if job := self._link.call(self._link.next_job, trial_id):
            return {"job": job}
        return Searcher.FINISHED if self._link.plan.done else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Decisions` has told the plan already."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""


class _Decisions(FIFOScheduler):
    def __init__(self, link: _Link) -> None:
        super().__init__()
        self._link = link

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._link.controller, self._link.unstarted[trial.trial_id] = tune_controller, trial
        self._link.keep_actors(trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        report = result["report"]
        goes_on = self._link.call(self._link.report, trial.trial_id, report)
        # After a fatal failure the actor is asked once more, so that it raises and is ended.
        return self.CONTINUE if goes_on or getattr(report, "fatal", False) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        error = Path(trial.error_file).read_text() if trial.error_file else ""
        self._link.call(self._link.lost, trial.trial_id, error)

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune starts pending trials by itself; the default would scan all past ones to say so."""


def run_plan(plan: Plan, log: io.StringIO, temporary: Path | None) -> None:
    link = _Link(plan)
    with (
        tempfile.TemporaryDirectory("", "selfreg-", temporary, True) as scratch,
        environment(_TUNE),
        contextlib.redirect_stdout(log),
    ):
        tuner = tune.Tuner(
            Trial,
            tune_config=tune.TuneConfig(
                search_alg=_Jobs(link),
                scheduler=_Decisions(link),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="search",
                storage_path=scratch,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except Exception:
            if link.error is None:
                raise
        finally:
            link.demand.ask(0, [], ())
    if link.error:
        raise link.error
