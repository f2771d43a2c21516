"""Turns one image file into square 8-bit RGB pixels, as a viewer shows it."""

import hashlib
import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from selfreg_ray.data.listing import Listing
from selfreg_ray.store.files import is_local

MAX_PIXELS = 150_000_000
DIGEST_BYTES = 12

# MAX_PIXELS takes the place of Pillow's own warning, which starts lower.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class DecodeError(Exception):
    """Names the file and what is wrong with it."""


def read_image(listing: Listing, row: int, size: int | None) -> tuple[np.ndarray, bytes]:
    """H,W,3 pixels, resized to `size` by `size` if given, and a digest of the stored content."""
    return _read(listing, row, lambda image: _rgb(image, size), size)


def read_mask(listing: Listing, row: int, size: int) -> tuple[np.ndarray, bytes]:
    """H,W,1 pixels that are 1 on the foreground."""
    lossy = listing.names[row].lower().endswith((".jpg", ".jpeg", ".webp"))
    return _read(listing, row, lambda image: _foreground(image, size, lossy), None)


def in_parallel[T](listing: Listing, work: Callable[[int], T], rows: Sequence[int]) -> Iterator[T]:
    """Pillow and remote reads release the interpreter, so threads are enough."""
    if listing.arrays is not None:
        yield from map(work, rows)
        return
    threads = min(os.cpu_count() or 1, 16) if is_local(listing.fs) else 32
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(rows), 1024):
            yield from pool.map(work, rows[start : start + 1024])


def _read(
    listing: Listing, row: int, convert: Callable[[Image.Image], np.ndarray], size: int | None
) -> tuple[np.ndarray, bytes]:
    name = listing.names[row]
    too_large = f"{name}: past the limit of {MAX_PIXELS:,} pixels"
    if listing.arrays is not None:
        content = listing.arrays[row].tobytes()
        return convert(Image.fromarray(listing.arrays[row])), _digest(content)
    try:
        content = listing.fs.cat_file(name)
        image = Image.open(io.BytesIO(content))
        if image.width * image.height > MAX_PIXELS:
            raise DecodeError(too_large)
        if size:
            # JPEG decodes faster at a fraction of its size.
            image.draft(None, (2 * size, 2 * size))
        return convert(ImageOps.exif_transpose(image)), _digest(content)
    except Image.DecompressionBombError:
        raise DecodeError(too_large) from None
    except UnidentifiedImageError:
        raise DecodeError(f"{name}: {'not an image' if content else 'an empty file'}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise DecodeError(f"{name}: {error}") from None


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def _rgb(image: Image.Image, size: int | None) -> np.ndarray:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
        image = Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "L":
        image = image.convert("RGB")
    if size:
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(image.convert("RGB"))


def _foreground(image: Image.Image, size: int, lossy: bool) -> np.ndarray:
    soft = image.mode not in ("P", "1") and len(image.getcolors(32) or range(33)) > 32
    if len(image.getbands()) > 1:
        image = Image.fromarray(np.asarray(image.convert("RGB")).max(2))
    values = np.asarray(image.resize((size, size), Image.Resampling.NEAREST))
    # Class numbers and 0/1 masks count from 1; JPEG noise and soft edges are cut at half.
    return (values > (values.max() / 2 if lossy or soft else 0)).astype(np.uint8)[..., None]
