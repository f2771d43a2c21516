"""Decides what runs next and what stops. It needs no Ray: Tune only asks it and tells it."""

from collections import Counter
from collections.abc import Callable

from selfreg_ray.errors import InputError, SearchError
from selfreg_ray.planning import phases
from selfreg_ray.planning.budget import Budget
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.sampler import Sampler
from selfreg_ray.results.ranking import why_none
from selfreg_ray.store.records import Record
from selfreg_ray.store.run import trial_id
from selfreg_ray.training.job import Job, Report
from selfreg_ray.views.projector import write_projector

# After this many failures with no trial through, the rest would fail too.
FAILURES = 3
# Times that a trial may lose its process without reaching a new checkpoint in between.
RESTARTS = 5


class Plan:
    def __init__(
        self,
        search: PreparedSearch,
        ledger: Ledger,
        capacity: Capacity,
        changed: Callable[[Record], None],
    ) -> None:
        self.search, self.ledger, self.capacity, self._changed = search, ledger, capacity, changed
        self.manifest = ledger.manifest
        self.active: dict[str, Job] = {}
        self.done = False
        self._sampler = Sampler(search, self.manifest, ledger.trials)
        # Unfinished records, in the order that they should start.
        self.open = {record.id: record for record in ledger.records.values() if not record.finished}
        self._to_score = phases.to_score(ledger) if self.manifest.phase == "test" else {}
        self._states = Counter(trial.state for trial in ledger.trials if trial.finished)
        self._losses: Counter[tuple[str, int]] = Counter()
        self._bad_input: dict[str, str] = {}
        self.budget = Budget(ledger, phases.confirmation_size(search))
        for record in ledger.records.values():
            capacity.measure(record)

    @property
    def slots(self) -> int:
        """How many jobs run at once, if they are like the newest."""
        newest = [*self.ledger.trials[-1:], *self.open.values()]
        fit = self.capacity.slots(self.capacity.share(newest[-1])) if newest else 1
        return max(1, min(fit, self.search.spec.search.parallel or fit))

    def next_job(self) -> Job | None:
        """None if nothing can start now. Then `done` tells whether anything ever will."""
        while not self.done and len(self.active) < self.slots:
            if job := self._ready():
                self.active[job.record.id] = job
                return job
            if self._draw():
                continue
            if self.active:
                break
            if not self.open:
                self._advance()
        return None

    def report(self, record_id: str, report: Report) -> bool:
        """Takes in a job's progress, and returns whether the job should go on."""
        job, record = self.active[record_id], self.ledger.records[record_id]
        if report.interrupted or (report.out_of_memory and self.capacity.enlarge(record, job.gpus)):
            self.lost(record_id, report.reason or "")
            return False
        if job.scoring:
            self._scored(record, report)
            return False
        if report.bad_input:
            self._bad_input[record.id] = report.reason or ""
        self.ledger.apply(record, report)
        self.capacity.measure(record)
        if record.kind == "trial" and report.epoch:
            self._judge(record)
        if record.finished:
            self._close(record)
        elif self.capacity.share(record) < job.gpus and self.manifest.spec.search.trials > 1:
            # Now that its memory is known, it goes on from this checkpoint on less of the card.
            del self.active[record_id]
        self._changed(record)
        return record_id in self.active

    def lost(self, record_id: str, error: str) -> None:
        """A job's process is gone. It starts again from its checkpoint."""
        record = self.ledger.records[record_id]
        self._losses[record_id, record.step] += 1
        record.restarts += 1
        if self._losses[record_id, record.step] <= RESTARTS:
            del self.active[record_id]
        else:
            reason = f"its process was lost {RESTARTS + 1} times: {error.strip()[-500:]}"
            self.report(record_id, Report(state="failed", reason=reason))

    def _ready(self) -> Job | None:
        run, records = self.ledger.folder.url, self.ledger.records
        for name, embedding in self._to_score.items():
            if name not in self.active:
                share = self.capacity.share(records[name])
                return self.search.job(
                    records[name], run, {}, share, scoring=True, embedding=embedding
                )
        for record in [r for r in self.open.values() if r.id not in self.active]:
            stages = {name: records[stage] for name, stage in record.stages.items()}
            broken = [s for s in stages.values() if s.finished and s.state != "complete"]
            if broken:
                if broken[0].id in self._bad_input:
                    self._bad_input[record.id] = self._bad_input[broken[0].id]
                reason = f"its stage {broken[0].id} {broken[0].state}: {broken[0].reason}"
                self.ledger.apply(record, Report(state="failed", reason=reason))
                self._close(record)
            elif all(stage.finished for stage in stages.values()):
                record.state = "running"
                self.ledger.save(record)
                self._changed(record)
                weights = {name: stage.weights or "" for name, stage in stages.items()}
                return self.search.job(record, run, weights, self.capacity.share(record))
        return None

    def _draw(self) -> bool:
        manifest, trials = self.manifest, self.ledger.trials
        waiting = sum(record.kind == "trial" for record in self.open.values())
        hopeless = (
            self._states["failed"] >= FAILURES and self._states.total() == self._states["failed"]
        )
        if manifest.phase != "search" or manifest.ended or hopeless or waiting >= self.slots:
            return False
        most = manifest.spec.search.trials
        if len(trials) >= most:
            return False
        if trials and self.budget.for_trials(self.slots) <= 0:
            manifest.ended = f"The time budget ended the search after {len(trials)} trials."
            return False
        drawn = self._sampler.draw()
        if drawn is None:
            manifest.ended = f"The search space is used up, after {len(trials)} of {most} trials."
            return False
        params, trial = drawn
        settings = self.search.space.settings(params)
        records = self.search.records(
            settings, id=trial_id(len(trials)), kind="trial", params=params
        )
        if not trials and params == self.search.space.defaults():
            manifest.defaults = records[-1].id
            self.ledger.save_manifest()
        self._sampler.begin(records[-1], trial)
        self._enter(records)
        return True

    def _enter(self, records: list[Record]) -> None:
        for record in records:
            if record.id not in self.ledger.records:
                self.ledger.add(record)
                self.open[record.id] = record

    def _judge(self, trial: Record) -> None:
        behind = self._sampler.falls_behind(trial, trial.epochs)
        if trial.finished:
            return
        out_of_time = self.budget.for_trials(self.slots) <= 0
        # The paper's values always run to their end: they are what the others must beat.
        if behind and self.search.spec.search.prune and trial.id != self.manifest.defaults:
            reason = "it fell behind"
        elif out_of_time and (self.budget.has_complete_trial or trial.weights):
            reason = "the time budget ran out"
        else:
            return
        if trial.best_epoch is None:
            self.ledger.apply(
                trial, Report(trial.step, state="rejected", reason=trial.history[-1].breach)
            )
        else:
            self.ledger.apply(trial, Report(trial.step, state="pruned", reason=reason))

    def _close(self, record: Record) -> None:
        self.active.pop(record.id, None)
        del self.open[record.id]
        if record.kind == "trial":
            self._sampler.end(record)
            self._states[record.state] += 1
            self.budget.count(record)

    def _scored(self, record: Record, report: Report) -> None:
        del self.active[record.id], self._to_score[record.id]
        if report.state == "failed":
            self.ledger.log(f"{record.id}-test", report.details or "")
            note = f"Scoring on the test set failed: {report.reason}"
            self.manifest.notes += [note] * (note not in self.manifest.notes)
        elif report.test_metric:
            record.test = report.test
            if not self.manifest.test_metric:
                self.manifest.test_metric = report.test_metric
                self.ledger.save_manifest()
            self.ledger.save(record)

    def _advance(self) -> None:
        manifest, trials = self.manifest, self.ledger.trials
        if manifest.phase == "search":
            if not any(trial.usable for trial in trials):
                if all(trial.id in self._bad_input for trial in trials):
                    raise InputError(self._bad_input[trials[0].id])
                raise SearchError(
                    f"{why_none(trials)}\nDetails are in {self.ledger.folder.url}/logs"
                )
            self._enter(phases.confirmation_runs(self.search, self.ledger))
            manifest.phase = "confirmation"
        elif manifest.phase == "confirmation":
            phases.fix_winner(self.ledger)
            manifest.phase = "test"
            self._to_score = phases.to_score(self.ledger)
        else:
            write_projector(self.ledger.folder, manifest)
            phases.conclude(self.ledger)
            self.done = True
        self.ledger.save_manifest()
