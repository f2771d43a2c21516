"""Stored files that are missing or cut cost only what they held."""

import shutil
from pathlib import Path

import pytest

import selfreg_ray
from selfreg_ray import InputError
from tests.support import SCRIPTED, drive, scripted

X = {"low": 0, "high": 1}


def contents(folder="run"):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("absent", ["records", "checkpoints", "records/0001.json"])
def test_a_half_copied_run_is_refused_and_left_as_it_is(absent):
    drive(scripted({"trials": 3}, x=X))
    Path("run/index.json").unlink()
    shutil.move(f"run/{absent}", "not-yet")
    before = contents()
    with pytest.raises(InputError, match=f"(?s)is not whole.*{absent}"):
        selfreg_ray.resume("run", trials=5, method=SCRIPTED)
    assert contents() == before


def test_only_our_own_leftovers_are_removed():
    drive(scripted())
    own = [Path("run/checkpoints", name) for name in ("notes.txt", "0000/my-copy.safetensors")]
    leftover = Path("run/checkpoints/0000/step-99.safetensors")
    for file in (*own, leftover):
        file.write_text("x")
    drive(scripted())
    assert [file.exists() for file in (*own, leftover)] == [True, True, False]
