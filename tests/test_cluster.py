"""Searches on real clusters of several nodes."""

import json
import os
import re
import shutil
import signal
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import selfreg_ray
from tests.clusters import Autoscaled, Cluster
from tests.servers import family, kill, wait_for
from tests.support import PROJECT, class_folders, saved, scripted, selfreg
from tests.test_ray import X, diary, slowly, started, trials


@pytest.fixture
def cluster(s3):
    with Cluster() as started:
        yield started


@pytest.mark.slow
def test_a_submitted_search_outlives_a_node(s3, cluster):
    nodes = [cluster.add_node(cpus=1, gpus=1) for _ in range(2)]

    def submit(*words, status=0, env=cluster.client):
        return selfreg("submit", *words, "--address", cluster.dashboard, status=status, env=env)

    s3.fs.put(class_folders("set") + "/", f"{s3.url}/set/", recursive=True)
    search = {"trials": 4, "prune": False}
    spec = scripted(search, {"gpus": 1}, {"source": f"{s3.url}/set"}, x=X, pause=0.4, epochs=4)
    shutil.copy(PROJECT / "tests/scripted.py", "own.py")
    saved(spec | {"method": "own.py:Scripted"})

    with pytest.raises(urllib.error.HTTPError) as refusal:
        urllib.request.urlopen(f"{cluster.dashboard}/api/jobs/")
    assert refusal.value.code == 401
    wrong = cluster.client | {"RAY_AUTH_TOKEN": "wrong"}
    assert "refused the token" in submit("spec.yaml", status=2, env=wrong).stderr

    url = f"{s3.url}/runs/spec"
    job = submit("spec.yaml", "--storage", f"{s3.url}/runs", "--detach").stdout.strip()
    os.rename("own.py", "moved.py")
    wait_for(lambda: len(trials(url, lambda trial: trial.checkpoint)) == 2)
    kill(family(nodes[0]))
    assert "Winner: trial" in submit("--follow", job).stderr
    assert len(trials(url, lambda trial: trial.state == "complete")) == 4
    assert trials(url, lambda trial: trial.restarts)

    again = ["--resume", url, "--method", "moved.py:Scripted"]
    job = submit(*again, "--trials", 8, "--detach").stdout.strip()
    wait_for(lambda: trials(url, lambda trial: trial.checkpoint))
    submit("--stop", job)
    wait_for(lambda: selfreg_ray.open_run(url).state == "interrupted")
    log = submit(*again).stderr
    run = selfreg_ray.open_run(url)
    assert [(trial.state, trial.epochs) for trial in run.trials] == [("complete", 4)] * 8
    assert selfreg_ray.load_model(run.export("model")).classes == ["a", "b", "c"]
    assert all(list(Path(cluster.home, f"cache-{n}/images").glob("*/pixels")) for n in (1, 2))
    stored = b"".join(run.folder.read(name) for name in run.folder.names())
    assert cluster.token.encode() not in stored + log.encode()


@pytest.mark.slow
def test_storage_that_other_nodes_cannot_see_is_refused(cluster):
    """Each process has a /proc/self of its own, as each node has a disk of its own."""
    cluster.add_node()
    words = ["--storage", "/proc/self/cwd/runs", "--address", cluster.address]
    error = selfreg("search", saved(scripted()), *words, status=2, env=cluster.client).stderr
    assert "cannot see the storage" in error
    assert "use a bucket" in error


def output():
    return Path("output.txt").read_text()


def searching(cluster, spec, *words):
    line = ["search", saved(spec), "--address", cluster.address, *words]
    return started(*line, env=os.environ | cluster.client)


def epochs(url="runs/spec"):
    return [(trial.state, [epoch.number for epoch in trial.history]) for trial in trials(url)]


@pytest.mark.slow
def test_an_autoscaled_cluster_grows_from_nothing_outlives_an_eviction_and_shrinks(s3):
    s3.fs.put(class_folders("set") + "/", f"{s3.url}/set/", recursive=True)
    search, url = {"trials": 9, "prune": False}, f"{s3.url}/runs/spec"
    data = {"source": f"{s3.url}/set"}
    spec = scripted(search, {"gpus": "whole"}, data, x=X, pause=1, epochs=4)
    with (
        Autoscaled(3, CPU=1, GPU=1) as cluster,
        searching(cluster, spec, "--storage", f"{s3.url}/runs") as driver,
    ):
        assert not cluster.workers()
        wait_for(lambda: len(trials(url, lambda trial: trial.checkpoint)) == 3, what="growth")
        assert len(cluster.workers()) == 3
        cluster.workers()[0].send_signal(signal.SIGTERM)
        assert driver.wait() == 0, output()
        wait_for(lambda: not cluster.workers(), what="the end of the workers")
    assert epochs(url) == [("complete", [0, 1, 2, 3])] * 9
    assert trials(url, lambda trial: trial.restarts)


@pytest.mark.slow
def test_a_request_that_no_node_fits_is_named_while_it_waits_and_then_given_up():
    spec = scripted({"patience": 8}, {"cpus": 64})
    with Autoscaled(1, CPU=1) as cluster, searching(cluster, spec) as driver:
        assert driver.wait() == 1
        assert not cluster.workers()
    assert re.search(r"Waiting for a node since [\d:]+: a trial needs 64 CPUs", output())
    assert "selfreg resume" in output()


@pytest.mark.slow
def test_cards_that_join_later_are_used(cluster):
    cluster.add_node()
    spec = slowly(3, {"gpus": "whole"}) | {"search": {"trials": 3, "prune": False, "confirm": 0}}
    spec["params"] |= {"pause": 0.5, "epochs": 8}
    with searching(cluster, spec) as driver:
        wait_for(lambda: trials("runs/spec", lambda trial: trial.checkpoint))
        with_card = cluster.add_node(cpus=2, gpus=2)
        wait_for(lambda: trials("runs/spec")[2:] and trials("runs/spec")[2].checkpoint)
        last = int(Path("diary").read_text().split()[-2])
        assert last in [process.pid for process in family(with_card)]
        assert driver.wait() == 0, output()
    assert epochs() == [("complete", list(range(8)))] * 3


@pytest.mark.slow
def test_a_card_that_torch_cannot_see_is_named_by_check_and_by_the_search(cluster):
    cluster.add_node(gpus=1, SELFREG_PRETEND_GPUS="", CUDA_VISIBLE_DEVICES="63")
    words = saved(scripted({"patience": 60}, {"gpus": "whole"})), "--address", cluster.address
    for command, status in (("check", 2), ("search", 1)):
        error = selfreg(command, *words, status=status, env=cluster.client).stderr
        assert re.search(r"127\.0\.0\.1.*declares a GPU that torch .* cannot use", error), error
    assert not trials("runs/spec", lambda trial: trial.finished or trial.history)


@pytest.mark.slow
def test_check_tries_each_kind_of_node(s3, cluster):
    cluster.add_node(cpus=1)
    cluster.add_node(cpus=2, gpus=1)
    words = ["check", saved(scripted()), "--storage", s3.url, "--address", cluster.address]
    nodes = json.loads(selfreg(*words, "--json", env=cluster.client).stdout)["nodes"]
    assert sorted((n["cpus"], n["gpus"], n["problems"]) for n in nodes) == [(1, 0, []), (2, 1, [])]
    assert not s3.fs.find(s3.url)
    cluster.add_node(cpus=3, AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_MAX_ATTEMPTS="1")
    assert "cannot see the storage" in selfreg(*words, status=2, env=cluster.client).stderr


@pytest.mark.slow
def test_evicted_workers_go_on_from_the_newest_checkpoint(cluster):
    nodes = [cluster.add_node() for _ in range(2)]
    spec = slowly(1, {"workers": 2})
    spec["params"] |= {"pause": 0.5, "epochs": 8}
    with searching(cluster, spec) as driver:
        wait_for(lambda: trials("runs/spec", lambda trial: trial.epochs >= 2))
        os.kill(nodes[0], signal.SIGTERM)
        cluster.add_node()
        assert driver.wait() == 0, output()
    assert epochs() == [("complete", list(range(8)))]
    assert diary()[0.5, 0] == diary()[0.5, 3] == 1


@pytest.mark.slow
def test_a_node_that_fails_every_trial_uses_up_none_of_the_budget(cluster):
    cluster.add_node()
    cluster.add_node(SCRIPTED_FAULT="assert")
    spec = slowly(6)
    spec["params"] |= {"pause": 0.5}
    with searching(cluster, spec) as driver:
        assert driver.wait() == 0, output()
    assert epochs() == [("complete", [0, 1, 2, 3])] * 6
    assert "device-side assert" in output()
