"""Readers for files that hold all the images: MNIST's idx, SVHN's .mat and .npz."""

import gzip
import io
import math
import posixpath
import re
import zipfile
from typing import Any

import numpy as np

from selfreg_ray.data.depth import Extent, require_usual_range, to_bytes
from selfreg_ray.data.listing import Listing
from selfreg_ray.data.reading.request import Request
from selfreg_ray.errors import InputError

_IDX_IMAGES = re.compile(r"images([-.])idx3(-ubyte(?:\.gz)?)$")
_USUAL_RANGES = ((0, 1), (-1, 1), (0, 255))


def is_array_file(path: str) -> bool:
    return bool(_IDX_IMAGES.search(path)) or path.lower().endswith((".mat", ".npz"))


def read_arrays(fs: Any, path: str, request: Request) -> Listing:
    part = None
    try:
        if _IDX_IMAGES.search(path):
            images, labels = _idx(fs, path)
        elif path.lower().endswith(".mat"):
            images, labels = _mat(fs.cat_file(path))
        else:
            images, labels, part = _npz(fs.cat_file(path), request.part)
        listing = from_arrays(path, images, labels, request.source.range)
    except (ValueError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    return listing.but(layout=f"the arrays in {posixpath.basename(path)}", part=part)


def from_arrays(
    name: str,
    images: np.ndarray,
    labels: np.ndarray | None,
    given: tuple[float, float] | None = None,
) -> Listing:
    """`images` are N,H,W or N,H,W,C or N,C,H,W, or square grey ones as a row each."""
    if images.ndim == 2 and (side := math.isqrt(images.shape[1])) ** 2 == images.shape[1]:
        images = images.reshape(-1, side, side)
    if images.ndim == 4 and images.shape[3] not in (1, 3, 4) and images.shape[1] in (1, 3, 4):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if images.ndim != 3 and (images.ndim != 4 or images.shape[3] not in (3, 4)):
        raise ValueError(f"images have shape {images.shape}, not N,H,W or N,H,W,3")
    names = [f"{name}#{row}" for row in range(len(images))]
    texts = None if labels is None else _label_names(labels, len(images))
    return Listing(names, arrays=_eight_bit(images, given), labels=texts)


def _eight_bit(images: np.ndarray, given: tuple[float, float] | None) -> np.ndarray:
    """An array's type says little of its range, so the smallest usual one that fits is taken."""
    if images.dtype == np.uint8 or not images.size:
        return images
    low, high, white = extent = Extent.of(images)
    fitting = (ends for ends in _USUAL_RANGES if ends[0] <= low and high <= ends[1])
    if not (ends := given or next(fitting, None)):
        require_usual_range([extent])
    return to_bytes(images, *(ends or (0, white)))


def _label_names(labels: np.ndarray, count: int) -> list[str]:
    if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != count:
        raise ValueError(f"it has {count} images, but labels of shape {labels.shape}")
    if labels.dtype.kind == "f" and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    return list(map(str, labels.reshape(-1).astype(str)))


def _idx(fs: Any, path: str) -> tuple[np.ndarray, np.ndarray | None]:
    def read(path: str) -> np.ndarray:
        with fs.open(path, compression="infer") as file:
            content = file.read()
        if content[:3] != b"\0\0\x08" or len(content) < 4:
            raise ValueError("it does not start as an idx file of bytes does")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())

    labels = _IDX_IMAGES.sub(r"labels\1idx1\2", path)
    # EMNIST stores each image column by column.
    turned = posixpath.basename(path).lower().startswith("emnist")
    return read(path).swapaxes(1, 2) if turned else read(path), read(labels) if fs.exists(
        labels
    ) else None


def _mat(content: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        arrays = loadmat(io.BytesIO(content))
    except (MatReadError, NotImplementedError) as error:
        raise ValueError(error) from None
    if "fea" in arrays:
        return arrays["fea"], arrays.get("gnd")
    if "X" not in arrays or arrays["X"].ndim != 4:
        raise ValueError(
            "a .mat file holds X, shaped H,W,3,N, and y, as SVHN's do; or fea, with an image in "
            "each row, and gnd"
        )
    labels = arrays.get("y")
    if labels is not None and labels.min() >= 1 and labels.max() == 10:
        labels = labels % 10  # SVHN writes the digit 0 as 10.
    return arrays["X"].transpose(3, 0, 1, 2), labels


def _npz(content: bytes, split: str) -> tuple[np.ndarray, np.ndarray | None, str | None]:
    arrays = np.load(io.BytesIO(content), allow_pickle=False)
    keys = {key.lower(): key for key in arrays}

    def find(*names: str) -> np.ndarray | None:
        forms = [form for n in names for form in (f"{n}_{split}", f"{split}_{n}", n)]
        return next((arrays[keys[form]] for form in forms if form in keys), None)

    images = find("images", "x", "data")
    if images is None:
        raise ValueError(f"it has {', '.join(arrays)}, but no array called images or x")
    part = split if any(split in key.split("_") for key in keys) else None
    return images, find("labels", "y", "targets"), part
