import os
import signal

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
