import contextlib
import gc
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from selfreg_ray.data.images import holdout
from selfreg_ray.methods import Role, Step
from selfreg_ray.methods.workers import Workers
from selfreg_ray.store.cache import clear_cache
from tests.data.test_readers import opened, pixels
from tests.support import CPU, class_folders, drive, picture, same, tiny, weights


@pytest.fixture
def cache(monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE", "cache")
    return Path("cache/images")


@pytest.mark.parametrize("name", ["pixels", "index"])
@pytest.mark.parametrize(
    "harm", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"123456789", lambda b: b""]
)
def test_a_damaged_cache_entry_is_rebuilt(cache, name, harm):
    expected = pixels(opened(class_folders("set")))
    (file,) = cache.glob(f"*/{name}")
    file.write_bytes(harm(file.read_bytes()))
    assert (pixels(opened("set")) == expected).all()


def test_a_changed_file_is_decoded_again(cache):
    opened(class_folders("set"))
    new = picture("set/a/0.png", 99)
    assert any((image == new).all() for image in pixels(opened("set")))


def test_the_cache_keeps_to_its_bound_and_can_be_cleared(cache, monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE_GIB", str(12_000 / 2**30))
    for number in range(5):
        opened(class_folders(f"set{number}", seed=number))
    assert len(list(cache.glob("*/pixels"))) == 2
    assert clear_cache() > 10_000
    assert not list(cache.iterdir())


def test_what_is_in_use_outlasts_the_bound_and_clear_cache(cache, monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE_GIB", str(12_000 / 2**30))
    held = [opened(class_folders(f"set{number}", seed=number)) for number in range(3)]
    expected, files = list(map(pixels, held)), sorted(cache.glob("*/pixels"))
    assert [images.streamed for images in held] == [False, False, True]
    clear_cache()
    assert [opened(f"set{number}").streamed for number in range(3)] == [False, False, True]
    assert sorted(cache.glob("*/pixels")) == files
    assert all((pixels(one) == other).all() for one, other in zip(held, expected, strict=True))


def test_interrupted_decodes_count_towards_the_bound(cache, monkeypatch):
    monkeypatch.setenv("SELFREG_CACHE_GIB", str(12_000 / 2**30))
    monkeypatch.setattr("selfreg_ray.data.pixels.write_at", lambda *_: sys.exit())
    for number in range(5):
        with contextlib.suppress(SystemExit):
            opened(class_folders(f"set{number}", seed=number))
        gc.collect()
    assert 0 < sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) <= 12_000


def test_a_linked_file_that_changes_at_the_same_size_is_decoded_again(cache):
    picture("elsewhere.bmp", 0)
    Path("set").mkdir()
    Path("set/link.bmp").symlink_to(Path("elsewhere.bmp").resolve())
    opened("set", Role())
    dates = os.stat("elsewhere.bmp")
    new = picture("elsewhere.bmp", 1)
    os.utime("elsewhere.bmp", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert (pixels(opened("set", Role()))[0] == new).all()


def test_data_too_large_for_the_cache_streams_to_the_same_result(cache, monkeypatch):
    spec = tiny("source_only", data={"source": class_folders("set", each=8), "test": None})
    cached = drive(spec, "cached")
    shutil.rmtree("cache")
    shutil.copytree("set", "copy")
    monkeypatch.setenv("SELFREG_CACHE_GIB", "0")
    streamed = drive(spec, "streamed", {"data.source": "copy"})
    assert not list(cache.glob("*/pixels"))
    assert same(weights(streamed), weights(cached))


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=6), st.floats(0.01, 0.5), st.integers(0, 99)
)
def test_the_hold_out_is_stratified_and_seeded(counts, share, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    held = holdout(labels, share, seed)
    assert (held == holdout(labels, share, seed)).all()
    for label, count in enumerate(counts):
        taken = held[labels == label].sum()
        assert abs(taken - share * count) <= 1
        assert 0 < taken < count or count == 1 > taken


@pytest.mark.parametrize("batch", [5, 11, 30])
def test_every_batch_is_full_and_a_pass_shows_each_image_once(batch):
    images = opened(class_folders("set"))
    steps = [Step(index, 0, 0, batch, 0, Workers(CPU)).labelled(images) for index in range(12)]
    assert {len(labels) for _, labels in steps} == {batch}
    shown = torch.cat([found for found, _ in steps])
    for one_pass in shown.split(12):
        assert len(one_pass.unique(dim=0)) == 12
    assert not torch.equal(shown[:12], shown[12:24])


@pytest.mark.parametrize("method", ["source_only", "dino"])
def test_fewer_images_than_a_batch_train(method):
    data = {"source": class_folders("set", each=3), "test": class_folders("one", "a", 1)}
    run = drive(tiny(method, data=data, batch_size=32, epoch_steps=None))
    assert (run.best.state, run.best.epochs) == ("complete", 4)
    assert run.best.test
