import contextlib
import os
import shlex
import signal
import sys

import hypothesis
import pytest
import torch

from tests import servers

os.environ.update(servers.GUARDS)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA card")


@pytest.fixture(scope="session", autouse=True)
def _cache(tmp_path_factory):
    os.environ["SELFREG_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def s3():
    with servers.S3() as server:
        yield server


@pytest.fixture
def without_ray(monkeypatch):
    """For tests of what `search` and `resume` do to a run: their jobs run in this process."""
    from selfreg_ray.api import searching
    from selfreg_ray.planning.capacity import Node
    from selfreg_ray.runtime import tuner
    from selfreg_ray.runtime.cluster import Connection
    from tests.support import run_here

    alone = Connection(may_grow=False)
    monkeypatch.setattr(searching, "connected", lambda *_: contextlib.nullcontext(alone))
    monkeypatch.setattr(searching, "cluster_nodes", lambda: [Node(1, 0)])
    monkeypatch.setattr(searching, "require_visible", lambda *_: None)
    monkeypatch.setattr(tuner, "run_plan", lambda plan, *_: run_here(plan))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command line in this process. With `status=None`, returns that and all it printed."""
    from selfreg_ray import cli

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["selfreg", *shlex.split(line)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capsys.readouterr()
        if status is None:
            return ended.value.code or 0, printed.out + printed.err
        assert (ended.value.code or 0) == status, printed.err
        return printed.err if status else printed.out

    return run


@pytest.fixture
def disk():
    """A disk of 64 MiB."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(servers.small_disk("disk", 64))
        except PermissionError as error:
            pytest.skip(str(error))
        yield folder
