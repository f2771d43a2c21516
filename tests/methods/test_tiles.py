"""Large images go through the models that make images in tiles."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from selfreg_ray.methods import tiles
from tests.support import drive, tiny


@pytest.mark.parametrize("method", ["cyclegan", "adain"])
def test_tiles_give_nearly_what_the_whole_image_does(method, monkeypatch):
    from selfreg_ray.training.checkpoint import read_model

    run = drive(tiny(method, lr=0.01))
    model = read_model(run.folder, run.best.weights, torch.device("cpu"))
    noise = torch.rand(1, 3, 60, 80, generator=torch.Generator().manual_seed(0))
    image = functional.interpolate(noise, (301, 403), mode="bilinear")
    options = {"style": noise} if method == "adain" else {}
    whole = model.predict(image, **options)[0]["image"]
    for name, value in {
        "WHOLE_PIXELS": 300**2,
        "TILE": 100,
        "MARGIN": 32,
        "_SAMPLE_SIDE": 160,
    }.items():
        monkeypatch.setattr(tiles, name, value)
    tiled = model.predict(image, **options)[0]["image"]
    assert not torch.equal(tiled, whole)
    assert (tiled - whole).abs().max() < 0.05 < (whole - image).abs().max()


@pytest.mark.slow
def test_24_megapixels_are_translated_in_two_gibibytes():
    drive(tiny("cyclegan", width=8, epochs=1)).export("model")
    Image.fromarray(np.zeros((4000, 6000, 3), np.uint8)).save("large.jpg")
    program = (
        "import selfreg_ray\n"
        "selfreg_ray.load_model('model', device='cpu').predict('large.jpg', 'out')\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    kibibytes = int(subprocess.check_output([sys.executable, "-c", program]))
    assert kibibytes < 2 * 2**20
    with Image.open("out/large.png") as made:
        assert made.size == (6000, 4000)
