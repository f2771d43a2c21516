"""Searches on a real, private Ray."""

import contextlib
import ipaddress
import json
import os
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch

import selfreg_ray
from selfreg_ray import InputError
from tests.servers import GUARDS, family, kill, wait_for
from tests.support import (
    PROJECT,
    SCRIPTED,
    SELFREG,
    VIT,
    class_folders,
    drive,
    picture,
    saved,
    scripted,
    selfreg,
    tiny,
    weights,
)

X = {"low": 0, "high": 1}


@contextlib.contextmanager
def started(*words, env=None):
    with open("output.txt", "w") as output:
        process = subprocess.Popen(
            [*SELFREG, *words], stdout=output, stderr=output, env=env, start_new_session=True
        )
    try:
        yield process
    finally:
        kill(family(process.pid))
        process.wait()


def trials(url, condition=lambda trial: True):
    with contextlib.suppress(InputError):
        return [trial for trial in selfreg_ray.open_run(url).trials if condition(trial)]
    return []


def diary():
    """How often each step of each configuration ran."""
    rows = [line.split() for line in Path("diary").read_text().splitlines()]
    return Counter((float(x), int(step)) for x, _, step, *_ in rows)


def slowly(count, resources=None, **params):
    search = {"trials": count, "prune": False, "parallel": 2}
    return scripted(
        search, resources, x=X, pause=0.15, epochs=4, diary=os.path.abspath("diary"), **params
    )


def test_the_worked_example_searches_on_loopback_alone_and_exports():
    """Without the tests' own guards for Ray: the product's start must be enough."""
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))
    }
    addresses = set()
    with started("search", str(PROJECT / "examples/mixup.yaml"), env=plain) as driver:
        while driver.poll() is None:
            processes = family(driver.pid)
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    for link in process.net_connections():
                        addresses |= {
                            (process.name(), end.ip) for end in (link.laddr, link.raddr) if end
                        }
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(0.3)
    output = Path("output.txt").read_text()
    assert driver.returncode == 0, output
    assert {"raylet", "gcs_server"} <= {name for name, _ in addresses}
    assert {
        (n, ip)
        for n, ip in addresses
        if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    } == set()
    assert "no mixup" in output
    assert "selfreg export runs/mixup" in output
    assert not any(word in output for word in ("Warning", "WARNING", "INFO", "\x1b"))
    assert selfreg_ray.load_model(selfreg_ray.open_run("runs/mixup").export("model")).classes


@pytest.mark.parametrize(
    "how",
    [signal.SIGKILL, signal.SIGTERM, signal.SIGINT],
    ids=lambda how: how.name,
)
@pytest.mark.slow
def test_a_killed_driver_resumes_to_exactly_its_trials(how, monkeypatch):
    with started("search", saved(slowly(8))) as driver:
        wait_for(lambda: len(trials("runs/spec", lambda t: t.finished)) >= 3)
        wait_for(lambda: trials("runs/spec", lambda t: t.checkpoint))
        processes = family(driver.pid)
        actors = [process for process in processes if process.name().startswith("ray::Trial")]
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if how == signal.SIGINT else os.kill)(driver.pid, how)
        status = driver.wait()
        wait_for(lambda: not psutil.wait_procs(actors, 0.1)[1], 30, "the end of its actors")
        kill(processes)
    output = Path("output.txt").read_text()
    if how != signal.SIGKILL:
        assert (status, "Traceback" in output) == (1, False), output
        assert "To go on: selfreg resume runs/spec" in output
    before = selfreg_ray.open_run("runs/spec")
    assert before.state == "interrupted"
    diary_file, steps_before = Path("diary").resolve(), diary()
    monkeypatch.chdir("runs")
    selfreg("resume", "spec", "--method", SCRIPTED)
    monkeypatch.chdir(diary_file.parent)
    after, again = selfreg_ray.open_run("runs/spec"), diary() - steps_before
    assert [(trial.state, trial.epochs) for trial in after.trials] == [("complete", 4)] * 8
    for trial in before.trials:
        assert after.records[trial.id].history[: trial.epochs] == trial.history
        assert sorted(step for x, step in again if x == trial.params["x"]) == list(
            range(trial.step, 8)
        )


@pytest.mark.slow
def test_a_moved_run_extends_with_new_trials_and_refuses_changed_data():
    spec = scripted(
        {"trials": 4, "confirm": 1, "confirm_seeds": 2}, data={"source": class_folders("set")}, x=X
    )
    before = drive(spec)
    shutil.move("run", "moved")
    with pytest.raises(InputError, match="name it: --method"):
        selfreg_ray.resume("moved", trials=8)
    picture("set/a/new.png", 5)
    with pytest.raises(InputError, match=r"data\.source had 12 images and now has 13"):
        selfreg_ray.resume("moved", trials=8, method=SCRIPTED)
    os.remove("set/a/new.png")
    after = selfreg_ray.resume("moved", trials=8, method=SCRIPTED)
    assert [trial.history for trial in after.trials[:4]] == [
        trial.history for trial in before.trials
    ]
    assert len({trial.params["x"] for trial in after.trials}) == len(after.trials) == 8
    seeds = [{r.seed for r in after.records.values() if r.group and r.round == n} for n in (0, 1)]
    assert len(seeds[0] | seeds[1]) == 4
    further = selfreg_ray.search(spec, from_run="moved", trials=3)
    assert after.best.params in [trial.params for trial in further.trials[:2]]


@pytest.mark.slow
def test_two_train_workers_make_the_update_of_one():
    spec = tiny("source_only", **VIT, lr=0.1)
    two = selfreg_ray.train(spec, overrides={"resources.workers": 2})
    one = drive(spec)
    torch.testing.assert_close(weights(two), weights(one), atol=1e-5, rtol=0)
    losses = [[epoch.losses["task"] for epoch in run.best.history] for run in (one, two)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert losses[0][0] != losses[0][-1]


@pytest.mark.slow
def test_workers_have_their_data_before_they_form_their_group():
    """A worker that decoded afterwards would keep its peers waiting until they gave up."""
    Path("own.py").write_text(
        "import os, torch.distributed as dist\n"
        "from selfreg_ray.methods.source_only.method import SourceOnly\n"
        "from selfreg_ray.training import setup\n"
        "def noting(*given, opening=setup.open_roles):\n"
        f"    with open({os.path.abspath('notes')!r}, 'a') as notes:\n"
        "        print(os.getpid(), dist.is_initialized(), file=notes)\n"
        "    return opening(*given)\n"
        "setup.open_roles = noting\n"
        "class Own(SourceOnly): pass\n"
    )
    spec = tiny("source_only", resources={"workers": 2}) | {"method": "own.py:Own"}
    selfreg("search", saved(spec))
    notes = [line.split() for line in Path("notes").read_text().splitlines()]
    assert len({pid for pid, _ in notes}) >= 2
    assert {formed for _, formed in notes} == {"False"}


@pytest.mark.slow
def test_more_cpus_than_there_are_is_refused():
    error = selfreg("search", saved(scripted(resources={"cpus": 4096})), status=2).stderr
    assert "needs 4096 CPUs" in error
    assert "the cluster can have" in error
    assert not Path("runs/spec").exists()


@pytest.mark.slow
def test_a_search_in_which_all_fail_exits_with_1_and_one_message():
    error = selfreg("search", saved(scripted({"trials": 30}, x=X, error="boom")), status=1).stderr
    assert error.count("boom") == 1
    assert selfreg_ray.open_run("runs/spec").state == "failed"


@pytest.mark.slow
def test_a_search_in_a_bucket_outlasts_an_outage_and_a_dead_actor(s3):
    url = f"{s3.url}/runs/spec"
    with started("search", saved(slowly(6)), "--storage", f"{s3.url}/runs") as driver:
        wait_for(lambda: trials(url, lambda trial: trial.weights))
        os.kill(int(Path("diary").read_text().split()[-2]), signal.SIGKILL)
        run = selfreg_ray.open_run(url)
        assert run.state == "running"
        assert selfreg_ray.load_model(run.export(f"{s3.url}/early")).classes
        with pytest.raises(InputError, match="in use by another driver"):
            selfreg_ray.resume(url, method=SCRIPTED)
        s3.relay.down = True
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(6)
        s3.relay.down = False
        assert driver.wait() == 0, Path("output.txt").read_text()
    run = selfreg_ray.open_run(url)
    assert [(trial.state, trial.epochs) for trial in run.trials] == [("complete", 4)] * 6
    assert sum(trial.restarts for trial in run.trials) == 1
    secret = GUARDS["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in run.folder.read(name) for name in run.folder.names())


@pytest.mark.slow
def test_a_run_copied_to_a_bucket_works_from_there(s3):
    drive(tiny("source_only", {"trials": 2}, lr={"low": 0.01, "high": 0.1}))
    url = f"{s3.url}/copy"
    s3.fs.put("run/", f"{url}/", recursive=True)
    shutil.rmtree("run")
    selfreg("resume", url, "--trials", 3)
    assert len(json.loads(selfreg("status", url, "--json").stdout)["trials"]) == 3
    selfreg("report", url, "--to", f"{s3.url}/report.html")
    selfreg("export", url, "--to", "model")
    assert b"Learning curves" in s3.fs.cat(f"{s3.url}/report.html")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "actor"])
def test_a_two_worker_trial_goes_on_when_a_process_dies(victim):
    with started(
        "search",
        saved(slowly(1, {"workers": 2}) | {"search": {"trials": 1, "confirm": 0}}),
        "--set",
        "params.pause=0.5",
    ) as driver:
        wait_for(lambda: trials("runs/spec", lambda trial: trial.checkpoint))
        if victim == "worker":
            os.kill(int(Path("diary").read_text().split()[-2]), signal.SIGKILL)
        else:
            kill([p for p in family(driver.pid) if "".join(p.cmdline()).startswith("ray::Trial")])
        assert driver.wait() == 0, Path("output.txt").read_text()
    (trial,) = trials("runs/spec")
    assert (trial.state, trial.epochs, trial.restarts) == ("complete", 4, 1)
    assert diary()[0.5, 0] == 1


@pytest.mark.slow
def test_trials_that_stop_early_leave_nothing_behind():
    import io

    import ray

    from selfreg_ray.runtime.cluster import connected

    def busy():
        titles = (
            "".join(process.cmdline())
            for process in family(os.getpid())
            if process.status() != "zombie"
        )
        return [
            title
            for title in titles
            if title.startswith(
                ("ray::Trial", "ray::RayTrainWorker", "ray::TrainController", "ray::_Mailbox")
            )
        ]

    with connected(None, None, io.StringIO()):
        free = ray.cluster_resources()["CPU"]
        alone = selfreg_ray.search(scripted({"trials": 30, "sampler": "random"}, x=X, epochs=9))
        choices = {"choices": [0.7, 0.1, 0.2]}
        paired = selfreg_ray.search(
            scripted({"trials": 3}, {"workers": 2}, x=choices, epochs=9, pause=0.1)
        )
        stopped = [sum(trial.state == "pruned" for trial in run.trials) for run in (alone, paired)]
        assert stopped[1] == 2
        assert sum(stopped) >= 20
        wait_for(lambda: ray.available_resources().get("CPU") == free and not busy(), 60)


@pytest.mark.slow
def test_a_slot_that_idles_between_two_phases_keeps_its_process():
    search = {"trials": 3, "prune": False, "parallel": 2, "confirm": 1, "confirm_seeds": 2}
    run = selfreg_ray.search(scripted(search, x=X, pause=0.1, diary=os.path.abspath("diary")))
    assert run.manifest.confirmation
    assert len({line.split()[3] for line in Path("diary").read_text().splitlines()}) == 2


@pytest.mark.slow
def test_the_trainer_is_ray_trains_own():
    program = (
        "import json, sys, selfreg_ray\n"
        "from ray.train import RunConfig\n"
        "config = RunConfig(storage_path=sys.argv[1])\n"
        "trainer = selfreg_ray.trainer('spec.yaml', run_config=config)\n"
        "from ray.train.torch import TorchTrainer\n"
        "assert isinstance(trainer, TorchTrainer)\n"
        "result = trainer.fit()\n"
        "selfreg_ray.load_model(result.checkpoint.path)\n"
        "json.dump(result.metrics, open('metrics.json', 'w'))\n"
    )
    spec = tiny("fixbi", resources={"workers": 2})
    saved(spec)
    subprocess.run([SELFREG[0], "-c", program, Path("results").resolve()], check=True)
    metrics = json.loads(Path("metrics.json").read_text())
    assert (metrics["training"], metrics["epoch"]) == ("0000", 3)
    assert 0 < metrics["bnm"] <= 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adain", "fixbi", "dino", "cyclegan", "active"])
def test_quickstarts_run(name):
    run = selfreg_ray.search(f"quickstart-{name}")
    assert run.state == "finished"
    assert not [record.reason for record in run.records.values() if record.state == "failed"]
    assert selfreg_ray.load_model(run.export("model", run.front[0].id)).config["provenance"][
        "notes"
    ]


@pytest.mark.slow
def test_the_quickstart_beats_source_only_by_ten_points():
    run = selfreg_ray.search("quickstart")
    means = {contender.name: contender.mean for contender in run.manifest.test.contenders}
    assert means[run.best.id] > means["source-only"] + 0.1
