"""Small sets for the quickstarts, made from pictures that scikit-learn and scikit-image ship."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from selfreg_ray.data.listing import Listing
from selfreg_ray.data.reading.arrays import from_arrays
from selfreg_ray.errors import InputError
from selfreg_ray.seeds import derive_seed
from selfreg_ray.spec.settings import hint

SIDE = 32
_PHOTOS = ("sklearn", "datasets/images", ("china.jpg", "flower.jpg"))
_PICTURES = (
    "skimage",
    "data",
    ("astronaut.png", "chelsea.png", "coffee.png", "color.png", "hubble_deep_field.jpg",
     "ihc.png", "motorcycle_left.png", "rocket.jpg", "brick.png", "grass.png", "gravel.png"),
)  # fmt: skip


@functools.cache
def generate(name: str, split: str) -> Listing:
    if name not in _SETS:
        raise InputError(f"no generated set '{name}'; {hint(name, _SETS)}")
    return _SETS[name](
        f"generated://{name}/{split}", split, np.random.default_rng(derive_seed(name, split))
    )


def _bundled(package: str, folder: str) -> Path:
    """Reading the files directly saves each process a second of imports."""
    spec: Any = find_spec(package)
    return Path(spec.origin).parent / folder


@functools.cache
def _pictures(package: str, folder: str, names: tuple[str, ...]) -> list[Image.Image]:
    return [Image.open(_bundled(package, folder) / name).convert("RGB") for name in names]


def _crops(
    source: tuple[str, str, tuple[str, ...]], count: int, side: int, rng: np.random.Generator
) -> np.ndarray:
    pictures, crops = _pictures(*source), []
    for index in range(count):
        picture = pictures[index % len(pictures)]
        span = int(side * rng.uniform(1, 3))
        left, top = (int(rng.integers(length - span)) for length in picture.size)
        crops.append(picture.crop((left, top, left + span, top + span)).resize((side, side)))
    return np.stack(crops) / 255  # type: ignore[arg-type]


def _ink(rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """The 8 by 8 handwritten digits (Alpaydin and Kaynak), enlarged, as N,H,W,1 in 0..1."""
    table = np.loadtxt(_bundled("sklearn", "datasets/data") / "digits.csv.gz", delimiter=",")
    table = np.random.default_rng(0).permutation(table)[rows]
    digits = np.pad(table[:, :64].reshape(-1, 8, 8) / 16, ((0, 0), (1, 1), (1, 1)))
    large = [Image.fromarray(digit.astype(np.float32)).resize((SIDE, SIDE)) for digit in digits]
    return np.stack(large).clip(0, 1)[..., None], table[:, 64]  # type: ignore[arg-type]


def _digits(name: str, split: str, rng: np.random.Generator) -> Listing:
    return from_arrays(name, *_ink(slice(1300) if split == "train" else slice(1300, None)))


def _textured_digits(name: str, split: str, rng: np.random.Generator) -> Listing:
    """Digits in light, textured ink over photos. The test digits are in no training set."""
    ink, labels = _ink(slice(1300) if split == "train" else slice(1300, None))
    ground = 0.75 * _crops(_PHOTOS, len(ink), SIDE, rng)
    colour = 0.65 + 0.35 * _crops(_PHOTOS, len(ink) + 1, SIDE, rng)[1:]
    return from_arrays(name, (ground + ink * (colour - ground)).clip(0, 1), labels)


def _picture_crops(name: str, split: str, rng: np.random.Generator) -> Listing:
    return from_arrays(name, _crops(_PICTURES, 330, 2 * SIDE, rng), None)


def _captioned_digits(name: str, split: str, rng: np.random.Generator) -> Listing:
    """Each caption says where on the page the digit's ink is."""
    ink, labels = _ink(slice(1300) if split == "train" else slice(1300, None))
    cells = ink[:, 4:-4, 4:-4, 0].reshape(-1, 3, 8, 3, 8).mean((2, 4)).reshape(-1, 9)
    places = [f"{v}_{h}" for v in ("top", "middle", "bottom") for h in ("left", "centre", "right")]
    amounts = np.array(["blank", "faint", "inked", "heavy"])[np.digitize(cells, [0.1, 0.3, 0.5])]
    captions = [" ".join(map("_".join, zip(row, places, strict=True))) for row in amounts]
    listing = from_arrays(name, ink, labels)
    return Listing(listing.names, arrays=listing.arrays, labels=listing.labels, captions=captions)


def _blobs(name: str, split: str, rng: np.random.Generator, striped: bool) -> Listing:
    """A brown or a striped ellipse on a greenish photo, with its mask."""
    count = 300 if split == "train" else 60
    y, x = np.indices((SIDE, SIDE))[:, None, :, :, None] / SIDE

    def drawn(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1, 1, 1))

    across = (x - drawn(0.35, 0.65)) / drawn(0.22, 0.35)
    inside = np.hypot(across, (y - drawn(0.35, 0.65)) / drawn(0.2, 0.3)) < 1
    coat = drawn(0.7, 1.1) * np.array([0.7, 0.3, 0.15])
    if striped:
        coat = 0.5 + 0.45 * np.sign(np.sin(np.pi * (x * SIDE + 0.5) / 2))
    ground = (0.25 + 0.6 * _crops(_PHOTOS, count, SIDE, rng)) * np.array([0.5, 1, 0.8])
    listing = from_arrays(name, np.where(inside, coat, ground), None)
    masks = from_arrays(f"{name}/masks", inside.astype(np.uint8), None)
    return Listing(listing.names, arrays=listing.arrays, masks=masks)


_SETS: dict[str, Callable[[str, str, np.random.Generator], Listing]] = {
    "digits": _digits,
    "textured-digits": _textured_digits,
    "captioned-digits": _captioned_digits,
    "pictures": _picture_crops,
    "plain-blobs": functools.partial(_blobs, striped=False),
    "striped-blobs": functools.partial(_blobs, striped=True),
}
