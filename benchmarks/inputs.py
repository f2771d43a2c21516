"""How the handling of images and captions scales."""

import concurrent.futures
import multiprocessing
import resource
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from skimage.data import astronaut

from benchmarks.baselines.dino import pil_views
from benchmarks.common import show, spread, timed
from selfreg_ray.data.draws import Draws
from selfreg_ray.methods.dino.views import MultiCrop
from selfreg_ray.runtime.cluster import WORKER_ENVIRONMENT, environment
from tests.support import CPU, drive, tiny

AREA = (0.05, 0.4)


def _alone(function, *arguments):
    """In a new process, with the allocator settings that a trial's process has."""
    context = multiprocessing.get_context("spawn")
    with (
        environment(WORKER_ENVIRONMENT),
        concurrent.futures.ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(function, *arguments).result()


def _crops(side, local, repeats):
    torch.set_num_threads(1)
    photo = Image.fromarray(astronaut()).resize((side, side))
    batch = torch.tensor(np.stack([photo] * 64)).permute(0, 3, 1, 2)
    views, batched = pil_views(side, local, 8, AREA), MultiCrop(side, local, 8)

    def ours():
        for seed in range(4):
            images, draws = batch.float().div_(255), Draws(seed, CPU)
            batched.global_views(images, draws)
            batched.local_views(images, draws, AREA)

    def theirs():
        for _ in range(4):
            torch.utils.data.default_collate([views(photo) for _ in range(64)])

    pairs = [(timed(ours)[0], timed(theirs)[0]) for _ in range(repeats + 1)][1:]
    show(
        "crops",
        pixels=side,
        ratio=spread([b / a for a, b in pairs]),
        images_a_second=[256 / min(column) for column in zip(*pairs, strict=True)],
    )


def crops(repeats):
    """Two global and eight local views of each image."""
    for side, local in ((32, 16), (96, 48)):
        _alone(_crops, side, local, repeats)


def _one_epoch(folder):
    peak = []

    def watch(record):
        memory = psutil.Process().memory_info()
        peak.append(memory.rss - memory.shared)

    data = {"source": folder, "test": None, "image_size": 32, "holdout": 0.1}
    spec = tiny(
        "source_only",
        {"checkpoint_every": 1},
        data=data,
        epochs=2,
        epoch_steps=None,
        batch_size=128,
    )
    return timed(drive, spec, f"{folder}-run", kill_if=watch)[0], max(peak) / 2**20


def many_images(repeats):
    """Listing, decoding and two epochs, on files of 32 pixels."""
    rng = np.random.default_rng(0)
    for count in (10_000, 100_000):
        for number in range(count):
            path = Path(f"set-{count}/{number % 10}/{number}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
        seconds, memory = _alone(_one_epoch, f"set-{count}")
        show("many-images", images=count, seconds=seconds, private_mib=memory)


def _select(count):
    from selfreg_ray.methods.active import selection

    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in row) for row in rng.zipf(1.3, (count, 50)) % 20_000]
    labels = rng.integers(5, size=count)

    def select():
        vectors, start = (
            selection.caption_vectors(texts, 3000),
            selection.initial_items(labels, 10, rng),
        )
        return selection.caption_order(vectors, labels, start, 5, 2050)

    seconds, order = timed(select)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    show("captions", captions=count, chosen=len(order), seconds=seconds, peak_mib=peak)


def captions(repeats):
    """TF-IDF and the paper's twenty rounds, on generated texts of 50 words."""
    _alone(_select, 100_000)
