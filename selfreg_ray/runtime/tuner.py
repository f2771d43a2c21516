"""Lets Ray Tune run a plan: one adapter that it asks for jobs, and one that it tells results."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from selfreg_ray.planning.plan import Plan
from selfreg_ray.runtime.cluster import environment
from selfreg_ray.runtime.hosts import free_workers
from selfreg_ray.runtime.nodes import cluster_nodes
from selfreg_ray.runtime.trainable import Trial

_NODES_SECONDS = 5
# The records hold all that resuming needs, so Tune's own logs and snapshots are switched off.
_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _Link:
    """Tune wraps and logs what its callbacks raise, so the plan's error is also kept here."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.jobs: dict[str, str] = {}
        self.error: Exception | None = None

    def call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return function(*arguments)
        except Exception as error:
            self.error = error
            raise

    def __reduce__(self) -> Any:
        """Tune pickles its searcher and scheduler when it starts, and we never restore them."""
        return object, ()


class _Jobs(Searcher):
    def __init__(self, link: _Link) -> None:
        super().__init__(metric="unused", mode="max")
        self._link, self._counted = link, time.monotonic()

    def suggest(self, trial_id: str) -> Any:
        plan = self._link.plan
        if time.monotonic() - self._counted > _NODES_SECONDS:
            plan.capacity.nodes, self._counted = cluster_nodes(), time.monotonic()
        job = self._link.call(plan.next_job)
        if job is None:
            return Searcher.FINISHED if plan.done else None
        self._link.jobs[trial_id] = job.record.id
        return {"job": job}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """`_Decisions` has told the plan already."""

    def save(self, checkpoint_path: str) -> None:
        """The records are the state."""


class _Decisions(FIFOScheduler):
    def __init__(self, link: _Link) -> None:
        super().__init__()
        self._link = link

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        link = self._link
        if link.call(link.plan.report, link.jobs[trial.trial_id], result["report"]):
            return self.CONTINUE
        del link.jobs[trial.trial_id]
        return self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        if record_id := self._link.jobs.pop(trial.trial_id, None):
            job = self._link.plan.active[record_id]
            if job.on_train:
                free_workers(job)
            self._link.call(self._link.plan.lost, record_id, str(trial.get_error()))

    def choose_trial_to_run(self, tune_controller: Any) -> None:
        """Tune starts pending trials by itself; the default would scan all past ones to say so."""


def run_plan(plan: Plan, log: io.StringIO) -> None:
    link = _Link(plan)
    with (
        tempfile.TemporaryDirectory(prefix="selfreg-tune-", ignore_cleanup_errors=True) as scratch,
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
    if link.error:
        raise link.error
