"""Every method on two gloo workers, in one pair of processes."""

import pytest
import torch
import torch.distributed as dist

import selfreg_ray
from selfreg_ray.methods.fixbi.method import FixBi
from selfreg_ray.methods.registry import METHODS
from selfreg_ray.methods.workers import Workers
from selfreg_ray.training.loop import Loop
from selfreg_ray.training.work import work
from tests.support import CPU, VIT, built, drive, same, state, tiny, weights

SPECS = {method: tiny(method) for method in METHODS} | {
    "source_only": tiny("source_only", **VIT),
    "dino": tiny("dino", **VIT, drop_path=0, lr=0.005),
}


def pair(rank, root):
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    workers, ends, seen = Workers.of_process_group(CPU), {}, []
    thresholds = FixBi._thresholds
    FixBi._thresholds = lambda self, batch: seen.append(batch) or thresholds(self, batch)

    def remembering(job):
        loop = Loop(job, workers)
        reports = list(loop)
        ends[job.record.method] = state(loop.method)
        return reports

    def lead(job, alone, stop):
        return (
            work(job, alone, stop) if job.scoring else remembering(workers.gather_objects(job)[0])
        )

    if rank:
        while job := workers.gather_objects(None)[0]:
            remembering(job)
    else:
        for method, spec in SPECS.items():
            drive(spec, f"{root}/{method}", {"resources.workers": 2}, worker=lead)
        workers.gather_objects(None)
    # Each worker has a gradient for one of three weights, and none for the last.
    unevenly = [torch.nn.Parameter(torch.zeros(size)) for size in (1, 2, 3)]
    unevenly[rank].sum().backward()
    workers.average_gradients(unevenly)
    torch.save((ends, seen, [weight.grad for weight in unevenly]), f"{root}/{rank}.pt")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    torch.multiprocessing.spawn(pair, (root,), nprocs=2)
    return root


def test_workers_end_with_one_state(root):
    first, second = (torch.load(root / f"{rank}.pt")[0] for rank in range(2))
    for method in METHODS:
        assert selfreg_ray.open_run(root / method).best.state == "complete"
        assert same(first[method], second[method]), method


def test_a_weight_that_only_one_worker_used_gets_its_share_of_the_gradient(root):
    for rank in range(2):
        first, second, unused = torch.load(root / f"{rank}.pt")[2]
        assert (first.tolist(), second.tolist(), unused) == ([0.5], [0.5, 0.5], None)


def test_fixbi_takes_its_threshold_over_the_whole_batch(root):
    first, second = (torch.stack(torch.load(root / f"{rank}.pt")[1]) for rank in range(2))
    assert first.shape == (12, 8, 2)
    assert torch.equal(first, second)
    assert not torch.equal(first[:, :4], first[:, 4:])


def test_without_batch_norm_two_workers_train_as_one(root):
    for method in ("source_only", "adain", "active"):
        alone, shared = drive(SPECS[method], method), selfreg_ray.open_run(root / method)
        torch.testing.assert_close(weights(shared), weights(alone), atol=1e-4, rtol=0)


def test_dino_takes_its_centre_over_the_whole_batch(root):
    alone = built(SPECS["dino"])
    list(alone)
    centre = torch.load(root / "0.pt")[0]["dino"]["centre"]
    assert centre.abs().max() > 0.05
    torch.testing.assert_close(centre, alone.method.centre, atol=1e-3, rtol=0)
