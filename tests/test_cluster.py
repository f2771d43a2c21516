"""Jobs on a real cluster of three nodes, and the files that start such clusters."""

import json
import os
import shutil
import subprocess
import urllib.error
import urllib.request
from importlib import resources
from pathlib import Path

import jsonschema
import pytest

import selfreg_ray
from selfreg_ray.spec.load import parse_yaml
from tests.servers import Cluster, family, kill, wait_for
from tests.support import PROJECT, class_folders, saved, scripted, selfreg
from tests.test_ray import X, trials

CLUSTERS = PROJECT / "clusters"


@pytest.mark.parametrize("name", ["aws", "gcp", "on-premises"])
def test_launcher_files_meet_rays_schema_with_the_token_on(name):
    config = parse_yaml((CLUSTERS / f"{name}.yaml").read_text())
    jsonschema.validate(
        config, json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    )
    head, worker = (config[f"{node}_start_ray_commands"][-1] for node in ("head", "worker"))
    assert all(line.startswith("RAY_AUTH_MODE=token ray start") for line in (head, worker))
    assert "--dashboard-host=127.0.0.1" in head
    assert "security_group" not in config["provider"]


def test_the_ray_job_has_the_token_on_and_no_outside_address():
    import ray

    job = parse_yaml((CLUSTERS / "rayjob.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    subprocess.run(["bash", "-n", "-c", job["entrypoint"]], check=True)
    subprocess.run(["bash", "-n", CLUSTERS / "slurm.sh"], check=True)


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
