"""Whose fault a failure is, and what follows from that."""

import os
import shutil
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch

import selfreg_ray
from selfreg_ray import InputError, SearchError
from selfreg_ray.methods import Step
from selfreg_ray.methods.workers import Workers
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease, is_held
from selfreg_ray.training.reports import Trained
from selfreg_ray.training.work import work
from tests.servers import family, fill, wait_for
from tests.support import (
    CPU,
    PROJECT,
    SCRIPTED,
    Killed,
    class_folders,
    drive,
    same,
    saved,
    scripted,
    selfreg,
    tiny,
    weights,
)
from tests.test_ray import X, slowly, started, trials


@pytest.fixture
def streamed(monkeypatch):
    """A spec whose images are read from their files at every step."""
    monkeypatch.setenv("SELFREG_CACHE_GIB", "0")
    data = {"source": class_folders("sets/source"), "test": class_folders("sets/test", seed=1)}
    return tiny(
        "source_only", {"trials": 3, "prune": False}, data=data, lr={"low": 0.01, "high": 1}
    )


@pytest.mark.parametrize("while_scoring", [False, True])
def test_data_that_is_away_is_waited_for(streamed, while_scoring):
    outages = []

    def worker(job, workers, stop):
        if job.scoring == while_scoring and job.record.id == "0001" and not outages:
            outages.append(threading.Timer(1.5, os.rename, ("away", "sets")))
            os.rename("sets", "away")
            outages[0].start()
        return work(job, workers, stop)

    run, straight = drive(streamed, worker=worker), drive(streamed, "straight")
    assert run.trials[1].restarts
    assert [(t.state, t.metrics, t.test) for t in run.trials] == [
        (t.state, t.metrics, t.test) for t in straight.trials
    ]


def test_a_search_that_an_outage_ends_says_so_first_and_resumes(
    streamed, without_ray, command, monkeypatch
):
    from selfreg_ray.planning.plan import Plan

    close = Plan._close

    def then_away(plan, record):
        close(plan, record)
        os.rename("sets", "away")

    with monkeypatch.context() as patch:
        patch.setattr(Plan, "_close", then_away)
        error = command(f"search {saved(streamed)} --set search.patience=1", status=1)
    assert "selfreg: The search is not finished" in error
    assert "not finished" in command("status runs/spec").splitlines()[2]
    assert not trials("runs/spec", lambda trial: trial.state == "failed")
    os.rename("away", "sets")
    run = selfreg_ray.resume("runs/spec")
    assert [(trial.state, bool(trial.test)) for trial in run.trials] == [("complete", True)] * 3


@pytest.mark.slow
def test_exits_hangs_crashes_and_dead_cards_each_fail_their_own_trial():
    reasons = {
        None: None,
        "exit": "SystemExit: 3",
        "hang": "it stalled",
        "segfault": "SIGSEGV",
        "assert": "device-side assert",
    }
    search = {"trials": 5, "stall": 5, "prune": False}
    spec = scripted(search, fault={"choices": list(reasons)}, diary=os.path.abspath("diary"))
    assert "is silent" in selfreg("search", saved(spec)).stderr
    for trial in trials("runs/spec"):
        reason = reasons[trial.params["fault"]]
        assert trial.state == ("failed" if reason else "complete")
        assert (reason or "") in (trial.reason or "")
        assert trial.weights or reason == "SIGSEGV"


@pytest.mark.slow
def test_a_process_whose_card_has_failed_gets_no_other_trial():
    search = {"trials": 3, "prune": False, "parallel": 1}
    x, diary = {"choices": [0.5, 0.6, 0.7]}, os.path.abspath("diary")
    with pytest.raises(SearchError, match="device-side assert"):
        selfreg_ray.search(scripted(search, x=x, fault="assert", diary=diary))
    assert len({line.split()[3] for line in Path(diary).read_text().splitlines()}) == 3


@pytest.mark.slow
def test_a_worker_that_cannot_import_torch_ends_the_search_with_the_cause():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import sys\nif any('default_worker' in word for word in sys.orig_argv):\n"
        "    sys.modules['torch'] = None\n"
    )
    env = {"PYTHONPATH": os.pathsep.join([os.path.abspath("site"), str(PROJECT)])}
    error = selfreg("search", saved(scripted({"patience": 60})), status=1, env=env).stderr
    assert "cannot train: ModuleNotFoundError" in error
    assert not trials("runs/spec", lambda trial: trial.finished)


@pytest.mark.slow
def test_a_full_disk_is_named_and_ctrl_c_leaves_a_run_that_resumes(disk):
    url = f"{disk}/spec"
    with started("search", saved(slowly(4)), "--storage", str(disk)) as driver:
        wait_for(lambda: trials(url, lambda trial: trial.checkpoint))
        filler = fill(disk)
        wait_for(lambda: fill(disk) and "No space left" in Path("output.txt").read_text(), 60)
        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(10) == 1
    filler.unlink()
    selfreg("resume", url, "--method", SCRIPTED)
    assert [(trial.state, trial.epochs) for trial in trials(url)] == [("complete", 4)] * 4


def test_a_disk_that_fills_during_a_decode_changes_no_result(disk, monkeypatch):
    from selfreg_ray.store.cache import Entry

    spec = tiny("source_only", data={"source": class_folders("set", each=30), "test": None})
    straight, reserve = drive(spec, "straight"), Entry.reserve
    monkeypatch.setenv("SELFREG_CACHE", str(disk / "cache"))
    monkeypatch.setattr(Entry, "reserve", lambda *given: (reserve(*given), fill(disk))[0])
    assert same(weights(drive(spec)), weights(straight))


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGHUP], ids=lambda how: how.name)
def test_a_driver_that_is_ended_leaves_no_process_and_no_folder(how):
    with started("search", saved(slowly(20))) as driver:
        wait_for(lambda: trials("runs/spec", lambda trial: trial.checkpoint))
        processes = family(driver.pid)[1:]
        (folder,) = [p.cmdline()[-1] for p in processes if "watchdog.py" in "".join(p.cmdline())]
        assert os.listdir(folder)
        driver.send_signal(how)
        driver.wait(10)
        alive = psutil.wait_procs(processes, 30)[1]
    assert [process for process in alive if process.status() != "zombie"] == []
    assert not os.path.exists(folder)


@pytest.mark.parametrize("cause", ["memory", "stage"])
def test_the_sampler_keeps_away_from_a_region_that_fails(cause):
    """The score rises towards the region, which is a third of the space."""

    def worker(job, workers, stop):
        if cause == "stage" and job.record.params.get("x", 0) > 0.67:
            return [Trained(state="failed", reason="its stage diverged")]
        return work(job, workers, stop)

    spec = scripted({"trials": 40}, x=X, fault="memory", faulty_above=0.67, epochs=1, epoch_steps=4)
    later = drive(spec, worker=worker).trials[10:]
    assert sum(trial.state == "failed" for trial in later) <= 12


def test_changed_code_is_refused_until_it_is_accepted(without_ray):
    shutil.copy(PROJECT / "tests/scripted.py", "own.py")
    own = Path("own.py")
    drive(scripted(x=X) | {"method": "own.py:Scripted"})
    own.write_text(own.read_text() + "# A comment changes nothing.\n")
    selfreg_ray.resume("run", trials=2, method="own.py:Scripted")
    own.write_text(own.read_text().replace("settings.x - 0.7", "settings.x - 0.2"))
    with pytest.raises(InputError, match=r"method has changed.*--accept-changes"):
        selfreg_ray.resume("run", trials=3, method="own.py:Scripted")
    run = selfreg_ray.resume("run", trials=3, method="own.py:Scripted", accept_changes=True)
    assert "may not compare" in run.manifest.notes[-1]


def test_a_stage_follows_the_content_of_its_weights_and_the_code(monkeypatch):
    from selfreg_ray.planning import preparation
    from selfreg_ray.spec.load import load_spec

    def stage():
        spec = load_spec(tiny("fixbi", weights="start.safetensors"))
        search = preparation.prepare(spec, "spec")
        return search.trial_records(search.starts[0], "0000")[0].id

    names = []
    for seed in (0, 0, 1):
        run = drive(tiny("source_only", {"seed": seed}), f"run-{len(names)}")
        Path("start.safetensors").write_bytes(run.folder.read(run.best.weights))
        names.append(stage())
    monkeypatch.setattr(preparation, "code_version", lambda *_: "other code")
    assert len({*names, stage()}) == 3
    assert names[0] == names[1]


OWN_OPTIMIZERS = """
import torch
from selfreg_ray.methods import ClassifierMethod

class Listed(ClassifierMethod):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.kept = {"all": [torch.optim.Adam(self.network.parameters(), 0.01)]}

    def step(self, step):
        return step.minimise(self.kept["all"][0], self.supervised_loss, *step.labelled(self.source))

class Hidden(ClassifierMethod):
    def step(self, step):
        optimizer = torch.optim.Adam(self.network.parameters())
        return step.minimise(optimizer, self.supervised_loss, *step.labelled(self.source))
"""


def test_an_optimizer_is_kept_wherever_it_is_held_or_the_method_is_refused():
    Path("own.py").write_text(OWN_OPTIMIZERS)
    spec = tiny("source_only") | {"method": "own.py:Listed"}
    with pytest.raises(Killed):
        drive(spec, kill_if=lambda record: record.epochs == 1)
    resumed, straight = drive(spec), drive(spec, "straight")
    assert resumed.best.history[-1].losses == straight.best.history[-1].losses
    with pytest.raises(InputError, match="an optimizer that a checkpoint would lose"):
        drive(spec | {"method": "own.py:Hidden"}, "hidden")


def test_a_superseded_driver_leaves_later_leases_alone():
    folder = Folder("run")
    first = Lease(folder, print).__enter__()
    folder.write("lease/1.json", b"")
    with Lease(folder, print):
        pass
    with Lease(folder, print):
        first.__exit__()
        assert is_held(folder)


def test_two_updates_with_one_optimizer_each_get_their_own_recording(monkeypatch):
    """On a card, `test_gpu.py` checks what the recordings compute."""
    from selfreg_ray.methods import context

    class FirstFunctionOnly:
        def __init__(self, phase):
            self.phase, self.function = phase, None

        def __call__(self, function, inputs, parameters):
            self.function = self.function or function
            return self.function(*inputs)

    monkeypatch.setattr(context, "Replay", FirstFunctionOnly)
    weight, replays = torch.zeros(1, requires_grad=True), {}
    optimizer = torch.optim.SGD([weight], 1)
    for index in range(2):
        step = Step(index, 0, 0, 1, 0, Workers(CPU), replays)
        step.minimise(optimizer, lambda: {"loss": weight.sum()})
        step.minimise(optimizer, lambda: {"loss": 10 * weight.sum()})
    assert float(weight.detach()) == -22


def test_texture_trains_with_a_load_size_above_the_image_size():
    assert drive(tiny("selfreg", data={"load_size": 20})).best.state == "complete"


def test_a_long_history_is_not_written_whole_at_every_epoch(monkeypatch):
    written, write = [], Folder.write

    def counting(folder, name, content, *more, **named):
        written.append(len(content) * name.endswith((".json", ".curves")))
        write(folder, name, content, *more, **named)

    monkeypatch.setattr(Folder, "write", counting)
    sizes = []
    for epochs in (150, 600):
        drive(scripted(epochs=epochs, epoch_steps=1), f"run-{epochs}")
        sizes.append(sum(written) - sum(sizes))
    assert sizes[1] < 4 * sizes[0]
