"""Turns stored images into square 8-bit RGB pixels, as a viewer shows them."""

import hashlib
import io
import itertools
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from selfreg_ray.data.contents import batches, contents
from selfreg_ray.data.depth import Extent, to_bytes
from selfreg_ray.data.formats import FORMATS
from selfreg_ray.data.listing import Listing
from selfreg_ray.store.files import is_local

MAX_PIXELS = 150_000_000
DIGEST_BYTES = 12
# From so many images on, processes repay their start: small images keep the interpreter busy.
MANY_IMAGES = 20_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# MAX_PIXELS takes the place of Pillow's own warning, which starts lower.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Decoded(NamedTuple):
    # H,W,3, or for a mask H,W,1 with 1 on the foreground.
    pixels: np.ndarray
    # Of the stored content.
    digest: bytes
    # For an image of more than 8 bits whose range was not given.
    extent: Extent | None


def decode_all(listing: Listing, size: int | None, masks: bool = False) -> Iterator[Decoded | str]:
    """Each image in turn, resized to `size` if given, or a text that names it and its fault."""
    cores = min(os.cpu_count() or 1, 32)
    far = listing.stamps is not None and not is_local(listing.fs)
    if size and len(listing) >= MANY_IMAGES and not far:
        from joblib import Parallel, delayed

        pieces = batches(listing, int(np.clip(2**23 // size**2, 8, 2048)))
        pool = Parallel(cores, return_as="generator", batch_size=1, idle_worker_timeout=5)
        yield from itertools.chain.from_iterable(
            pool(delayed(_decode)(piece, size, masks) for piece in pieces)
        )
        return
    # Pillow and remote reads release the interpreter, so threads are enough.
    pieces = batches(listing, 1 if listing.stamps else 64)
    with ThreadPoolExecutor(32 if far else cores if listing.fs else 1) as threads:
        for window in itertools.batched(pieces, 256 if listing.stamps else 2 * cores):
            for found in threads.map(lambda piece: _decode(piece, size, masks), window):
                yield from found


def _decode(batch: Listing, size: int | None, masks: bool) -> list[Decoded | str]:
    found: list[Decoded | str] = []
    stored = contents(batch) if batch.arrays is None else batch.arrays
    for name, content in zip(batch.names, stored, strict=True):
        try:
            image = _opened(content)
            lossy = name.lower().endswith((".jpg", ".jpeg", ".webp"))
            pixels, extent = (
                (_foreground(image, size, lossy), None) if masks else _rgb(image, size, batch.range)
            )
        except Image.DecompressionBombError:
            found.append(f"{name}: past the limit of {MAX_PIXELS:,} pixels")
        except UnidentifiedImageError:
            found.append(f"{name}: {'not an image' if content else 'an empty file'}")
        except Exception as error:  # Each of Pillow's readers has errors of its own.
            found.append(f"{name}: {error}")
        else:
            raw = content.tobytes() if isinstance(content, np.ndarray) else content
            found.append(Decoded(pixels, hashlib.sha256(raw).digest()[:DIGEST_BYTES], extent))  # type: ignore[arg-type]
    return found


def _opened(content: bytes | np.ndarray | OSError) -> Image.Image:
    if isinstance(content, OSError):
        raise content
    if isinstance(content, np.ndarray):
        return Image.fromarray(content)
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.load()
    # `ImageOps.exif_transpose` also writes the other tags again, and fails on a mistyped one.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _rgb(
    image: Image.Image, size: int | None, given: tuple[float, float] | None
) -> tuple[np.ndarray, Extent | None]:
    extent = None
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image)
        extent = Extent.of(values)
        image = Image.fromarray(to_bytes(values, *(given or (0, extent.white))))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("RGB")), None if given else extent


def _foreground(image: Image.Image, size: int | None, lossy: bool) -> np.ndarray:
    soft = image.mode not in ("P", "1") and len(image.getcolors(32) or range(33)) > 32
    if len(image.getbands()) > 1:
        image = Image.fromarray(np.asarray(image.convert("RGB")).max(2))
    values = np.asarray(image.resize((size, size), Image.Resampling.NEAREST) if size else image)
    # Class numbers and 0/1 masks count from 1; JPEG noise and soft edges are cut at half.
    return (values > (values.max() / 2 if lossy or soft else 0)).astype(np.uint8)[..., None]
