"""Drives the real plan with several slots and a clock of its own. Trials read their curves."""

import heapq
import itertools
import math
import sys
import types
import uuid
from typing import ClassVar

from pydantic import create_model, model_validator

from selfreg_ray.methods import Method, Settings, Variant
from selfreg_ray.planning import inheritance
from selfreg_ray.planning.capacity import Capacity, Node
from selfreg_ray.planning.ledger import Ledger
from selfreg_ray.planning.plan import Plan
from selfreg_ray.planning.preparation import prepare
from selfreg_ray.spec.load import load_spec
from selfreg_ray.store.records import OUT_OF_TIME, Epoch
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.reports import Scored, Trained


def method(defaults, length, baseline=None, grace=0):
    """The name of a method with these settings. `length(settings)` gives a trial's epochs."""

    def with_length(cls, given):
        return given | {"epochs": length(defaults | given)}

    fields = {name: (type(value), value) for name, value in defaults.items()}
    rules = {"length": model_validator(mode="before")(with_length)}

    class Simulated(Method):
        settings_type = create_model("Simulated", __base__=Settings, __validators__=rules, **fields)
        roles: ClassVar = {}
        step = evaluate = None

        @classmethod
        def objectives(cls, data):
            return {"gain": "max"}

        @classmethod
        def grace(cls, settings):
            return grace

        @classmethod
        def baseline(cls, settings):
            return baseline and Variant("baseline", settings.model_copy(update=baseline))

    name = f"M{uuid.uuid4().hex}"
    setattr(sys.modules[__name__], name, Simulated)
    return f"{__name__}:{name}"


class _Ledger(Ledger):
    """Stores nothing."""

    elapsed = now = 0.0

    def save(self, record):
        pass

    def save_manifest(self):
        pass

    def close(self):
        pass


class Simulation:
    """`curve(settings, seed)` gives a score for each epoch, and fewer if the trial diverges."""

    def __init__(self, spec, curve, slots=1, epoch_seconds=1.0, start_seconds=0.0, earlier=()):
        search, folder = (
            prepare(load_spec({"data": {}, **spec}), "spec"),
            RunFolder(f"memory://{uuid.uuid4()}"),
        )
        manifest = search.manifest("run")
        inheritance.inherit(manifest, [run.as_run(spec["method"]) for run in earlier], search)
        folder.create(manifest)
        self.ledger = _Ledger(folder, None)
        folder.remove("run.json")
        self.manifest, self.trials = self.ledger.manifest, self.ledger.trials
        capacity = Capacity(search.spec.resources, [Node(slots, 0)])
        self.plan = Plan(search, self.ledger, capacity, lambda record: None)
        self._curve, self._epoch_seconds, self._start_seconds = curve, epoch_seconds, start_seconds
        self.epochs = self.most_paused = 0

    def as_run(self, method):
        spec = self.manifest.spec.model_copy(update={"method": method})
        manifest = self.manifest.model_copy(update={"spec": spec})
        trials = [trial.model_copy(update={"method": method}) for trial in self.trials]
        return types.SimpleNamespace(manifest=manifest, trials=trials)

    def __iter__(self):
        """Yields a record each time that it has trained an epoch."""
        plan, ledger, due, order = self.plan, self.ledger, [], itertools.count()

        def schedule(key, reports):
            report = next(reports)
            seconds = getattr(report, "seconds", 0)
            heapq.heappush(due, (ledger.now + seconds, next(order), key, report, reports))

        while True:
            while job := plan.next_job():
                schedule(job.key, self._train(job))
            if plan.done:
                return
            ledger.now, _, key, report, reports = heapq.heappop(due)
            ledger.elapsed = ledger.now
            if plan.report(key, report):
                schedule(key, reports)
            self.most_paused = max(self.most_paused, len(plan.trials.policy.paused))
            if getattr(report, "epoch", None):
                self.epochs += 1
                yield ledger.records[key]

    def run(self):
        for _ in self:
            pass
        return self

    def _train(self, job):
        record, seconds = job.record, self._start_seconds + self._epoch_seconds
        if job.scoring:
            yield Scored()
        curve = self._curve(record.settings, record.seed)
        for number in range(record.epochs, len(curve)):
            left = job.deadline - self.ledger.now
            if left < seconds and (number or not job.must_score):
                yield Trained(number, max(left, 0), state="pruned", reason=OUT_OF_TIME)
            best = curve[number] >= max(curve[: number + 1])
            epoch = Epoch(number=number, metrics={"gain": curve[number]}, is_best=best, time=0)
            report = Trained(number + 1, min(seconds, max(left, 0)), epoch, weights="kept")
            if number + 1 == record.planned_epochs:
                report.state = "complete"
            elif left < seconds:
                report.state, report.reason = "pruned", OUT_OF_TIME
            elif number + 1 >= (record.until or math.inf):
                report.state = "paused"
            yield report
            seconds = self._epoch_seconds
        yield Trained(len(curve), state="diverged", reason="its curve ends")
