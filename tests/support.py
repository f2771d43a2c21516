"""Runs searches in this process, through the product's own plan and loop, without Ray."""

import torch

import selfreg_ray
from selfreg_ray.methods.workers import Workers
from selfreg_ray.results import events
from selfreg_ray.spec.load import load_spec
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.setup import local_device
from selfreg_ray.training.work import work
from selfreg_ray.tuning.capacity import Capacity, Nodes
from selfreg_ray.tuning.ledger import Ledger, store
from selfreg_ray.tuning.plan import Plan
from selfreg_ray.tuning.preparation import prepare

CPU = torch.device("cpu")


class Killed(Exception):
    pass


def drive(spec, folder, overrides=None, gpus=0, kill_if=None, worker=work):
    """Starts the search in `folder`, or goes on with it. `kill_if(record)` imitates a crash."""
    search = prepare(load_spec(spec, overrides), "spec")
    run = RunFolder(folder)
    if not run.exists("run.json"):
        run.create(search.manifest(run.root.rpartition("/")[2]))
    with Lease(run, print) as lease:
        ledger = Ledger(run, lease)
        events.write_experiment(run, ledger.manifest)
        nodes = [Nodes(search.spec.resources.cpus, gpus, 1)]
        plan = Plan(search, ledger, Capacity(search.spec.resources, nodes), lambda record: None)
        while job := plan.next_job():
            record = ledger.records[job.record.id]
            for report in worker(job, Workers(local_device(job.gpus)), lambda: False):
                store(run, record, report)
                if not plan.report(record.id, report):
                    break
                if kill_if and kill_if(record):
                    raise Killed
    return selfreg_ray.open_run(folder)
