import errno
import json
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from selfreg_ray import InputError, SearchError
from selfreg_ray.store import files, lease
from selfreg_ray.store.files import Folder
from selfreg_ray.store.lease import Lease
from selfreg_ray.store.records import Epoch, Objective, Record, finite
from selfreg_ray.store.run import RunFolder
from tests.support import drive, same, scripted, tiny, weights

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.text(), VALUES, max_size=4), st.lists(st.floats(), max_size=4))
def test_a_record_comes_back_as_it_was_stored(params, scores):
    record = Record(
        id="0000",
        kind="trial",
        method="any",
        params=params,
        settings=params,
        seed=0,
        objectives=[Objective(name="score", mode="min")],
        history=[
            Epoch(number=n, metrics=finite({"score": s}), time=0) for n, s in enumerate(scores)
        ],
        created=0,
    )
    RunFolder("run").save(record)
    assert RunFolder("run").record("0000") == record
    json.loads(Path("run/records/0000.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("nth", range(3, 22, 2))
def test_a_crash_at_any_write_resumes_to_the_same_weights(nth, monkeypatch):
    spec, writes, replace = tiny("source_only", data={"test": None}), [], os.replace

    def crashing(*paths):
        writes.append(1)
        if len(writes) == nth:
            raise KeyboardInterrupt
        replace(*paths)

    monkeypatch.setattr(os, "replace", crashing)
    with pytest.raises(KeyboardInterrupt):
        drive(spec)
    resumed = drive(spec)
    assert same(weights(resumed), weights(drive(spec, "straight")))
    assert resumed.folder.names("checkpoints") == [resumed.best.weights]


def test_a_full_disk_leaves_the_old_file_and_is_waited_out(monkeypatch):
    Folder("run").write("file", b"old")
    seen = []

    def full(descriptor):
        seen.append(Path("run/file").read_bytes())
        if len(seen) < 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    Folder("run", patience=60).write("file", b"new")
    assert seen == [b"old"] * 3
    assert [(file.name, file.read_bytes()) for file in Path("run").iterdir()] == [("file", b"new")]


def test_a_stored_path_cannot_leave_the_run():
    run = drive(scripted())
    run.best.weights = "../elsewhere"
    with pytest.raises(InputError, match="leaves the folder"):
        run.export("model")


@pytest.mark.parametrize(
    ("protocol", "module", "extra"), [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")]
)
def test_a_missing_extra_is_named(protocol, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    # fsspec remembers a class that another test has made it import.
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, protocol, raising=False)
    with pytest.raises(InputError, match=f"needs the {extra} extra"):
        files.open_url(f"{protocol}://bucket")


@pytest.fixture(params=["disk", "s3"])
def folder(request):
    return Folder("run" if request.param == "disk" else request.getfixturevalue("s3").url + "/run")


def test_a_lease_keeps_out_a_second_driver_until_it_ends(folder):
    with Lease(folder, print), pytest.raises(InputError, match="in use by another driver"):
        Lease(folder, print).__enter__()
    assert not lease.is_held(folder)
    with Lease(folder, print):
        assert lease.is_held(folder)
        with pytest.raises(FileExistsError):
            folder.write(folder.names("lease")[0], b"", exclusive=True)


def test_a_silent_driver_elsewhere_is_replaced_and_may_write_no_more(folder, monkeypatch):
    assert lease.EXPIRE_SECONDS < 60
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 1)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lease, "_process_space", lambda: "another host")
        first = Lease(folder, print).__enter__()
    said = []
    with Lease(folder, said.append):
        assert "Waiting" in said[0]
        with pytest.raises(SearchError, match="another driver has taken over"):
            first.check()
        first.__exit__()
        assert lease.is_held(folder)
