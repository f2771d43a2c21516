"""The batched augmentation against torchvision's, on Pillow images where DINO uses those."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from scipy.stats import ks_2samp
from skimage.data import astronaut
from torchvision import transforms
from torchvision.transforms import functional as reference

from selfreg_ray.data import colour, geometry
from selfreg_ray.data.draws import Draws
from selfreg_ray.methods.dino.views import MultiCrop
from tests.support import CPU, close

PHOTO = reference.to_pil_image(astronaut()).resize((96, 96))
IMAGES = reference.to_tensor(PHOTO)[None]


@pytest.mark.parametrize("area", [(0.05, 0.4), (0.4, 1.0)])
def test_boxes_are_distributed_as_random_resized_crops(area):
    torch.manual_seed(0)
    boxes = geometry.crop_boxes(Draws(0, CPU), 2000, 2, 96, area).flatten(0, 1)
    expected = [
        transforms.RandomResizedCrop.get_params(PHOTO, area, (3 / 4, 4 / 3)) for _ in range(4000)
    ]
    for found, wanted in zip(boxes.T, np.transpose(expected), strict=True):
        assert ks_2samp(found, wanted).pvalue > 0.001


@pytest.mark.parametrize("size", [12, 48, 128])
def test_crops_equal_antialiased_bicubic(size):
    noise = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    boxes = geometry.crop_boxes(Draws(1, CPU), 1, 4, 96, (0.1, 1))
    mirror = torch.tensor([[False, True, False, True]])
    crops = geometry.resized_crops(noise, boxes, size, mirror)[0]
    for crop, box, flipped in zip(crops, boxes[0].int().tolist(), mirror[0], strict=True):
        expected = reference.resized_crop(
            noise[0], *box, [size] * 2, transforms.InterpolationMode.BICUBIC, True
        )
        close(crop, (expected.flip(2) if flipped else expected).clamp(0, 1), 1e-4)


@pytest.mark.parametrize("shift", [-0.4, -0.1, 0, 0.07, 0.5])
def test_hue_turns_as_in_hsv(shift):
    close(
        colour.shift_hue(IMAGES, torch.full((1, 1, 1, 1), shift)),
        reference.adjust_hue(IMAGES, shift),
        1e-4,
    )


@pytest.mark.parametrize(
    ("kind", "name"), list(enumerate(["brightness", "contrast", "saturation"]))
)
def test_jitter_equals_torchvisions(kind, name):
    strengths = tuple(0.4 * (index == kind) for index in range(4))
    draws = Draws(3, CPU)
    draws.chance(1, 1)
    factor = 1 + 0.4 * float(draws.uniform(1, 4, 1, 1, low=-1, high=1)[0, kind])
    expected = getattr(reference, f"adjust_{name}")(IMAGES, factor)
    close(
        colour.colour_jitter(IMAGES, *colour.draw_jitter(Draws(3, CPU), 1, strengths)),
        expected,
        1e-4,
    )


def test_blur_is_gaussian():
    expected = gaussian_filter(IMAGES.numpy(), (0, 0, 1.5, 1.5), truncate=8)
    found = geometry.gaussian_blur(IMAGES, torch.tensor([1.5]))
    close(found[..., 9:-9, 9:-9], expected[..., 9:-9, 9:-9], 1e-4)


def test_local_views_have_the_statistics_of_dinos_pipeline():
    from benchmarks.baselines.dino import pil_view

    def statistics(views):
        edges = views.diff(dim=3).abs().mean((1, 2, 3))
        return views.mean((1, 2, 3)), views.std((1, 2, 3)), views.std(1).mean((1, 2)), edges

    torch.manual_seed(0)
    view = pil_view(32, (0.05, 0.4), blur=0.5, solarise=0, blur_scale=96 / 224)
    expected = torch.stack([view(PHOTO) for _ in range(1500)])
    crops = MultiCrop(96, 32, 5)
    batches = [
        crops.local_views(IMAGES.expand(10, -1, -1, -1), Draws(n, CPU), (0.05, 0.4))
        for n in range(30)
    ]
    for found, wanted in zip(
        statistics(torch.cat(batches).flatten(0, 1)), statistics(expected), strict=True
    ):
        assert float(found.mean()) == pytest.approx(float(wanted.mean()), rel=0.06)
        assert float(found.std()) == pytest.approx(float(wanted.std()), rel=0.1)


def test_matched_contrast_has_the_partners_colour_and_spread():
    others = 0.3 * torch.rand(1, 3, 96, 96) + torch.tensor([0.1, 0.5, 0.2]).view(3, 1, 1)
    matched = colour.match_contrast(IMAGES, others)
    close(matched.mean((2, 3)), others.mean((2, 3)), 1e-5)
    close(matched.var((2, 3)).mean(), others.var((2, 3)).mean(), 1e-5)
    assert colour.match_contrast(0 * IMAGES, others).isfinite().all()


@pytest.mark.parametrize("pixels", [1, 3 * 2 * 16**2])
def test_views_do_not_depend_on_how_many_are_made_at_once(pixels, monkeypatch):
    images, crops = torch.rand(20, 3, 24, 24), MultiCrop(16, 8, 3)
    whole = crops.global_views(images, Draws(0, CPU))
    monkeypatch.setattr("selfreg_ray.methods.dino.views.CACHED_PIXELS", pixels)
    close(crops.global_views(images, Draws(0, CPU)), whole, 1e-4)
