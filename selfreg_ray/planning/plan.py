"""Decides what runs next and what stops. It needs no Ray: Tune only asks it and tells it."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence

from selfreg_ray.errors import Damaged, InputError, SearchError, Stranded
from selfreg_ray.notices import Notice, notify
from selfreg_ray.planning import baselines, phases, stages
from selfreg_ray.planning.capacity import Capacity
from selfreg_ray.planning.ledger import Ledger, without_secrets
from selfreg_ray.planning.preparation import PreparedSearch
from selfreg_ray.planning.trials import Trials
from selfreg_ray.planning.troubles import Troubles
from selfreg_ray.results.ranking import why_none
from selfreg_ray.results.run import StoredRun
from selfreg_ray.store.records import OUT_OF_TIME, Record
from selfreg_ray.training.job import Job
from selfreg_ray.training.reports import Failed, Helped, Report, Scored, Started, Trained
from selfreg_ray.views.events import write_experiment
from selfreg_ray.views.projector import write_projector

SCORING_FAILED = "Scoring on the test set failed"
WAITING_FOR_A_WORKER, WAITING_TO_RETRY = "waiting for a worker", "waiting to try again"


class Plan:
    def __init__(
        self,
        search: PreparedSearch,
        ledger: Ledger,
        capacity: Capacity,
        changed: Callable[[Record], None],
        earlier: Sequence[StoredRun] = (),
    ) -> None:
        """`changed` is told of each record that moves on. `earlier` may lend their stages."""
        self.search, self.ledger, self.capacity = search, ledger, capacity
        self._changed, self._earlier, self.manifest = changed, earlier, ledger.manifest
        # The jobs that were handed out, and where those that have started are, by their keys.
        self.active: dict[str, Job] = {}
        self.places: dict[str, Started] = {}
        self.done = False
        self.troubles = Troubles()
        # Records that are to train, in the order that they should start.
        self.open = {r.id: r for r in ledger.records.values() if r.state in ("pending", "running")}
        self._to_score: dict[str, bool] = {}
        self._scored: set[str] = set()
        self._needs_help: dict[str, Job] = {}
        self._bad_input: dict[str, str] = {}
        self._got_on = time.monotonic()
        self.trials = Trials(search, ledger)
        search.adopt_stages(ledger.records.values())
        for record in ledger.records.values():
            capacity.measure(record)

    def ready_folder(self) -> None:
        """Before the first job: clears what an earlier driver left, and writes what nodes read."""
        self.ledger.remove_unnamed()
        if self.capacity.may_grow:
            self.search.publish_data(self.ledger.folder)
        write_experiment(self.ledger.folder, self.manifest)

    @property
    def newest(self) -> Record | None:
        return next(itertools.chain(reversed(self.open.values()), self.ledger.trials[-1:]), None)

    @property
    def slots(self) -> int:
        """How many jobs like the newest can run at once on the nodes that are there."""
        self.capacity.avoided = self.troubles.avoided
        fit = self.capacity.slots(self.capacity.gpu_fraction(self.newest))
        return min(fit, self.search.spec.search.parallel or fit)

    @property
    def unmet(self) -> int:
        """How many more jobs could start now if there were room for them."""
        search = self.search.spec.search
        idle = [record for record in self.open.values() if record.id not in self.active]
        ready = sum(self._is_ready(record) for record in idle)
        undrawn = search.trials - len(self.ledger.trials) if self._may_draw() else 0
        # Trials that are drawn next are likely to wait for the same stages.
        undrawn = max(undrawn, bool(self.trials.policy.paused) and not self.active)
        count = ready + undrawn * (ready == len(idle)) + len(self._to_score.keys() - self.active)
        return min(count, (search.parallel or count + len(self.active)) - len(self.active))

    def next_job(self) -> Job | None:
        """None if nothing can start now. Then `done` tells whether anything ever will."""
        while not self.done:
            has_room = len(self.active) < self.slots
            if has_room and (job := self._ready()):
                return self._hand_out(job)
            if has_room and self._add_work():
                continue
            if has_room and (job := self._helper()):
                return self._hand_out(job)
            if self.active or self.open or self._to_score:
                break
            # Without a slot, nothing can tell whether the trials are over.
            if (
                not has_room
                and self.manifest.phase == "search"
                and (self.trials.may_draw or self.trials.policy.paused)
            ):
                break
            self._advance()
        return None

    def watch(self) -> None:
        """Called every second or so. Says what the search waits for, and ends a hopeless wait."""
        sickness, outage = self.troubles.sickness, self.troubles.outage
        reason = outage or "the storage does not answer"
        if outage:
            notify(WAITING_TO_RETRY, outage)
        if sickness:
            notify("keeping away from a node", sickness)
        if not self.slots or len(self.places) < len(self.active):
            starting = "Ray is starting its process, or others hold the resources"
            reason = self.capacity.shortage() if not self.slots else outage or starting
            if not self.places:
                notify("waiting for a node" if not self.slots else WAITING_FOR_A_WORKER, reason)
        if (
            sickness
            and not self.slots
            and not (self.capacity.may_grow and self.troubles.has_worked)
        ):
            self._strand(sickness)
        patience = self.search.spec.search.patience
        if time.monotonic() - self._got_on > patience:
            self._strand(f"nothing could run for {patience:.0f} s (search.patience): {reason}")

    def _strand(self, reason: str) -> None:
        left = len(self.open) + len(self._to_score)
        raise Stranded(without_secrets(f"{reason} ({left} trainings are waiting)"))

    def report(self, key: str, report: Report) -> bool:
        """Takes in what a job says, and returns whether the job should go on."""
        job = self.active[key]
        record, place = self.ledger.records[job.record.id], self.places.get(key)
        match report:
            case Started():
                self.places[key] = report
            case Notice():
                self._noticed(job, report)
            case Failed() if not job.helper:
                self.withdraw(key)
                self._failed(job, record, report, place)
            case Helped() | Failed():
                self.withdraw(key)
                self._needs_help.pop(record.id, None)
            case Trained():
                self._trained(job, record, report)
            case Scored():
                self.withdraw(key)
                self._keep_scores(record, report)
        if isinstance(report, Trained | Scored):
            self.troubles.worked(record, place)
            self._needs_help.pop(record.id, None)
            self._got_on = time.monotonic()
        return key in self.active

    def withdraw(self, key: str) -> None:
        """Takes a job back. An unfinished record will start again from its checkpoint."""
        self.active.pop(key, None)
        self.places.pop(key, None)
        self._needs_help.pop(key, None)

    def is_outdated(self, job: Job) -> bool:
        """Whether it asks for other cards or nodes than it would now."""
        fraction = self.capacity.gpu_fraction(self.ledger.records[job.record.id])
        return (job.gpus, job.avoid) != (fraction, self.troubles.avoided)

    def is_working(self) -> None:
        """A job is busy, though it has had nothing to report for a while."""
        self._got_on = time.monotonic()

    def _noticed(self, job: Job, notice: Notice) -> None:
        if notice.topic:
            notify(notice.topic, without_secrets(notice.detail))
        if not notice.topic.startswith("waiting"):
            self._got_on = time.monotonic()
        if notice.divisible and not job.helper:
            self._needs_help[job.key] = job

    def _trained(self, job: Job, record: Record, report: Trained) -> None:
        self.ledger.apply(record, report)
        self.capacity.measure(record)
        if record.kind == "trial":
            self.trials.budget.count(record)
            late = self.trials.budget.seconds_for_trials(max(self.slots, 1)) <= 0
            if late and record.state == "running" and record.weights:
                self.trials.stop(record)
        fraction = self.capacity.gpu_fraction(record)
        packs = 0 < fraction < job.gpus and self.manifest.spec.search.trials > 1
        if record.finished or record.state == "paused":
            self._close(record)
        elif packs or (fraction and not job.gpus):
            # Its memory is now known, or cards have come, so it goes on with another fraction.
            self.withdraw(job.key)
        self._changed(record)

    def _failed(self, job: Job, record: Record, failed: Failed, place: Started | None) -> None:
        if failed.details:
            self.ledger.log(record.id + "-test" * job.scoring, failed.details)
        if failed.cause == "stored" and not job.scoring:
            raise Damaged(f"{failed.reason}; put it back, or resume with --accept-loss")
        enlarged = failed.cause == "memory" and self.capacity.enlarge(record, job.gpus)
        if enlarged or self.troubles.excuses(record, failed, place):
            record.restarts += 1
            if failed.cause == "surroundings":
                self.troubles.suspect(record, failed, place)
        elif job.scoring:
            note = without_secrets(f"{SCORING_FAILED}: {failed.reason}")
            self.manifest.notes += [note] * (note not in self.manifest.notes)
            self._keep_scores(record, Scored())
        else:
            if failed.cause == "input":
                self._bad_input[record.id] = failed.reason
            self._fail(record, failed.reason)
            self._reopen(self.troubles.suspect(record, failed, place))

    def _fail(self, record: Record, reason: str) -> None:
        self.ledger.apply(record, Trained(record.step, state="failed", reason=reason))
        self._close(record)
        self._changed(record)

    def _reopen(self, names: list[str]) -> None:
        """Takes back failures that were a node's, and those that followed from them."""
        for record in self.ledger.records.values() if names else ():
            follows = not set(names).isdisjoint(record.stages.values())
            if record.state == "failed" and (record.id in names or follows):
                self.ledger.reopen(record)
                self.open[record.id] = record
        if names:
            self.trials = Trials(self.search, self.ledger)

    def _hand_out(self, job: Job) -> Job:
        where = {"avoid": self.troubles.avoided, "on_cluster": self.capacity.may_grow}
        record = self.ledger.records[job.record.id]
        if self.search.spec.search.time:
            needed = record.kind == "stage" or not any(
                t.usable and t.weights for t in self.ledger.trials
            )
            deadline = self.trials.budget.deadline(record, max(self.slots, 1))
            job = dataclasses.replace(job, deadline=deadline, must_score=needed)
        job = dataclasses.replace(job, created=self.manifest.created, **where)  # type: ignore[arg-type]
        self.active[job.key] = job
        return job

    def _is_ready(self, record: Record) -> bool:
        records = self.ledger.records
        finished = all(records[stage].finished for stage in record.stages.values())
        return finished and self.troubles.may_start(record)

    def _ready(self) -> Job | None:
        run, records = self.ledger.folder.url, self.ledger.records
        if self._to_score and self._is_overdue():
            needed = {self.manifest.winner, self.manifest.result, *self.active}
            self._scored |= self._to_score.keys() - needed
            self._to_score = {k: v for k, v in self._to_score.items() if k in needed}
        for name, embedding in self._to_score.items():
            if name not in self.active and self.troubles.may_start(records[name]):
                fraction = self.capacity.gpu_fraction(records[name])
                more = {"embedding": embedding, "analysis": name == self.manifest.result}
                return self.search.job(records[name], run, {}, fraction, scoring=True, **more)
        for record in [r for r in self.open.values() if r.id not in self.active]:
            staged = {name: records[stage] for name, stage in record.stages.items()}
            broken = [s for s in staged.values() if s.finished and s.state != "complete"]
            broken = [stage for stage in broken if stage.kind == "stage"]
            if broken and broken[0].reason != OUT_OF_TIME:
                if broken[0].id in self._bad_input:
                    self._bad_input[record.id] = self._bad_input[broken[0].id]
                self._fail(
                    record, f"its stage {broken[0].id} {broken[0].state}: {broken[0].reason}"
                )
            elif broken or self._has_no_time(record):
                self.trials.stop(record)
                self._close(record)
            elif self._is_ready(record):
                record.state = "running"
                self.ledger.save(record)
                self._changed(record)
                weights = {name: stage.weights or "" for name, stage in staged.items()}
                return self.search.job(record, run, weights, self.capacity.gpu_fraction(record))
        return None

    def _helper(self) -> Job | None:
        """A slot that has nothing else to do takes a part of what another job computes."""
        for job in self._needs_help.values():
            number = next(n for n in itertools.count(1) if f"{job.key}+{n}" not in self.active)
            return dataclasses.replace(job, helper=number)
        return None

    def _may_draw(self) -> bool:
        return self.manifest.phase == "search" and self.trials.may_draw

    def _add_work(self) -> bool:
        training = sum(record.kind == "trial" for record in self.open.values())
        if self.manifest.phase != "search" or training >= self.slots:
            return False
        if records := self.trials.next_work(self.slots):
            self._enter(records)
            self.open[records[-1].id] = records[-1]
        return bool(records)

    def _has_no_time(self, record: Record) -> bool:
        """Once there is a model, nothing more starts after its time."""
        if not self.search.spec.search.time:
            return False
        late = self.trials.budget.deadline(record, max(self.slots, 1)) <= self.ledger.now
        return late and any(trial.usable and trial.weights for trial in self.ledger.trials)

    def _is_overdue(self) -> bool:
        """Then only the winner is still scored on the test set."""
        return self.ledger.elapsed > 1.02 * (self.search.spec.search.time or math.inf)

    def _enter(self, records: list[Record]) -> None:
        for record in records:
            if record.id in self.ledger.records:
                continue
            self.ledger.add(record)
            if record.key and (found := stages.find(record, self._earlier)):
                self.ledger.folder.write(found[0].weights or "", found[1])
                self.ledger.add(found[0])
            else:
                self.open[record.id] = record

    def _close(self, record: Record) -> None:
        """It has ended or paused."""
        self.withdraw(record.id)
        self.troubles.forget(record)
        del self.open[record.id]
        if record.kind == "trial":
            self.trials.tell(record)
            for trial in self.trials.stop_surplus():
                self._changed(trial)
        elif record.state == "complete" and record.reason == OUT_OF_TIME:
            note = f"The time budget cut the stage {record.id} short, after {record.step} steps."
            self.manifest.notes.append(note)
        elif record.key and record.state == "complete":
            stages.keep(record, self.ledger.folder)

    def _keep_scores(self, record: Record, report: Scored) -> None:
        del self._to_score[record.id]
        self._scored.add(record.id)
        self.troubles.forget(record)
        if report.metric:
            record.test = report.test
            if not self.manifest.test_metric:
                self.manifest.test_metric = report.metric
                self.ledger.save_manifest()
            self.ledger.save(record)

    def _tune_baselines(self) -> None:
        count = self.trials.budget.for_baselines(max(self.slots, 1))[0]
        records = baselines.next_trainings(self.search, self.ledger, count)
        self._enter(records)
        self.open |= {record.id: record for record in records if record.kind != "stage"}
        if not self.open:
            for record in self.ledger.records.values():
                if record.state == "paused":
                    self.trials.stop(record, "a baseline's trials are short")
            self.manifest.phase = "confirmation"

    def _advance(self) -> None:
        manifest, trials = self.manifest, self.ledger.trials
        if manifest.phase == "search":
            for trial in self.trials.stop_surplus(everything=True):
                self._changed(trial)
            if not any(trial.usable for trial in trials):
                if all(trial.id in self._bad_input for trial in trials):
                    raise InputError(self._bad_input[trials[0].id])
                details = f"\nDetails are in {self.ledger.folder.url}/logs"
                raise SearchError(why_none(trials) + details * bool(self.trials.states["failed"]))
            allowed = self.trials.budget.for_confirmation(max(self.slots, 1))
            phases.choose_finalists(self.search, self.ledger, allowed)
            manifest.phase = "baselines" if manifest.finalists else "confirmation"
        elif manifest.phase == "baselines":
            self._tune_baselines()
        elif manifest.phase == "confirmation":
            self._enter(phases.confirmation_runs(self.search, self.ledger, max(self.slots, 1)))
            if not self.open:
                phases.fix_winner(self.search, self.ledger)
                manifest.phase = "test"
        elif final := phases.final_training(self.search, self.ledger):
            self._enter(final)
        else:
            wanted = phases.to_score(self.ledger)
            self._to_score = {name: wanted[name] for name in wanted if name not in self._scored}
            if not self._to_score:
                write_projector(self.ledger.folder, manifest)
                phases.conclude(self.ledger)
                self.done = True
        self.ledger.save_manifest()
