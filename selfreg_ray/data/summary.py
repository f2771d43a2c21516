"""Shows a user what was read: in words, and as a sheet of samples."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel

from selfreg_ray.data.formats import UNREADABLE
from selfreg_ray.data.images import Images, LabelledImages
from selfreg_ray.data.listing import Listing

_NAMED_CLASSES, _NAMED_FILES = 40, 3
_SAMPLES, _SIDE, _TEXT_WIDTH = 10, 80, 200


class SetSummary(BaseModel):
    layout: str
    images: int
    # The number of images in each class. Empty if no labels were read.
    classes: dict[str, int]
    # How many files were not read, and a sentence for each reason.
    skipped: int
    reasons: list[str]

    @classmethod
    def of(cls, images: Images) -> "SetSummary":
        listing, counts = images.pixels.listing, {}
        if isinstance(images, LabelledImages):
            found = np.bincount(images.labels, minlength=len(images.classes)).tolist()
            counts = {name: n for name, n in zip(images.classes, found, strict=True) if n}
        return cls(
            layout=listing.layout + f", the part {listing.part}" * bool(listing.part),
            images=len(images),
            classes=counts,
            skipped=sum(map(len, listing.skipped.values())),
            reasons=[_passed_over(reason, names) for reason, names in listing.skipped.items()],
        )

    def lines(self, role: str) -> list[str]:
        counts = [f"{name} {count:,}" for name, count in self.classes.items()]
        if len(counts) > _NAMED_CLASSES:
            least, most = min(self.classes.values()), max(self.classes.values())
            counts[_NAMED_CLASSES:] = [f"and others; each has {least:,} to {most:,}"]
        return [
            f"data.{role}: {self.images:,} images, read as {self.layout}",
            *[f"  {len(self.classes):,} classes: {', '.join(counts)}"] * bool(counts),
            *(f"  {reason}" for reason in self.reasons),
        ]


def unread_images(listing: Listing) -> str | None:
    """Says which pictures are missing from a result because of their format."""
    names = listing.skipped.get(UNREADABLE)
    return f"{_passed_over(UNREADABLE, names)}. Convert them to JPEG or PNG." if names else None


def _passed_over(reason: str, names: list[str]) -> str:
    shown = ", ".join(names[:_NAMED_FILES]) + " and others" * (len(names) > _NAMED_FILES)
    return f"{len(names):,} passed over, {reason}: {shown}"


def sample_sheet(sets: Mapping[str, Images], image_size: int) -> bytes:
    """A PNG with a row for each class of each set, resized and cropped as for scoring."""
    rows: list[tuple[str, Images, np.ndarray]] = []
    for role, images in sets.items():
        if not isinstance(images, LabelledImages):
            rows.append((role, images, np.arange(len(images))))
            continue
        for label in np.unique(images.labels)[:_NAMED_CLASSES]:
            members = np.flatnonzero(images.labels == label)
            rows.append((f"{role}\n{images.classes[label]}", images, members))
    cell = _SIDE + 2
    sheet = Image.new("RGB", (_TEXT_WIDTH + _SAMPLES * cell, len(rows) * cell), "white")
    for row, (title, images, members) in enumerate(rows):
        text = f"{title}\n{len(members):,} images"
        ImageDraw.Draw(sheet).text((6, row * cell + 8), text, "black", font_size=15)
        edge = (images.pixels.shape[1] - image_size) // 2
        for column, pixels in enumerate(images.pixels.take(images.rows[members[:_SAMPLES]])):
            crop = Image.fromarray(pixels[edge : edge + image_size, edge : edge + image_size])
            how = Image.Resampling.NEAREST if image_size < _SIDE else Image.Resampling.BILINEAR
            sheet.paste(crop.resize((_SIDE, _SIDE), how), (_TEXT_WIDTH + column * cell, row * cell))
    file = io.BytesIO()
    sheet.save(file, "PNG")
    return file.getvalue()
