"""Uses an export: predictions and scores."""

import inspect
import json
import os
import posixpath
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from selfreg_ray.data.classes import Classes
from selfreg_ray.data.decode import decode_all
from selfreg_ray.data.depth import require_usual_range
from selfreg_ray.data.images import Images
from selfreg_ray.data.listing import Listing, some
from selfreg_ray.data.png import to_png
from selfreg_ray.data.questions import asking
from selfreg_ray.data.reading import list_images
from selfreg_ray.data.roles import classes_of, opened
from selfreg_ray.data.summary import unread_images
from selfreg_ray.errors import InputError
from selfreg_ray.methods import Model
from selfreg_ray.methods.context import inference_batch
from selfreg_ray.methods.registry import load_own
from selfreg_ray.spec.load import Given, load_source
from selfreg_ray.spec.schema import Source
from selfreg_ray.store.files import Folder
from selfreg_ray.store.records import FORMAT_VERSION
from selfreg_ray.store.run import RunFolder
from selfreg_ray.training.checkpoint import restore_model

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
# Images that keep their size are read, and written, so many at once.
FULL_SIZE_IMAGES = 16
Place = str | os.PathLike[str]


@dataclass(frozen=True)
class ExportedModel:
    """What `load_model` returns. `module` is the network, and `config` the export's JSON."""

    module: Model
    config: dict[str, Any]

    @property
    def classes(self) -> list[str] | None:
        """A classifier's class names, in the order of its logits."""
        return cast(list[str] | None, self.module.config.get("classes"))

    @torch.no_grad()
    def __call__(self, *images: Tensor) -> Tensor:
        """The outputs for float RGB in 0..1, shaped N,3,H,W."""
        return self.module(*(batch.to(self.module.device) for batch in images))

    @torch.no_grad()
    def predict(
        self,
        images: Given,
        to: Place | None = None,
        style: Place | None = None,
        reverse: bool = False,
    ) -> list[dict[str, Any]]:
        """One row for each image. Models that make images write them into the folder `to`."""
        options = self._options(style, reverse)
        target = Folder(to) if to else None
        if self.module.keeps_size != bool(target):
            need = "makes images; name a folder with" if not target else "has no use for"
            raise InputError(f"this model {need} --to")
        source = self._source(images)
        with asking("images", source):
            listing = list_images(source, "test", labelled=False)
        _warn_of_unread(listing)
        outputs = _output_names(listing)
        if target and (taken := set(outputs).intersection(target.names())):
            raise InputError(f"{target.url} already has {min(taken)}; name a new folder")
        rows: list[dict[str, Any]] = []

        def write(number: int) -> None:
            assert target
            target.write(outputs[number], to_png(rows[number].pop("image")))
            rows[number]["output"] = f"{target.url}/{outputs[number]}"

        with asking("images", source), ThreadPoolExecutor(FULL_SIZE_IMAGES) as writers:
            for batch in self._batches(listing):
                first, found = len(rows), self.module.predict(batch, **options)
                rows += [{"path": listing.names[n], **row} for n, row in enumerate(found, first)]
                del batch, found  # A large image should not wait in memory beside its result.
                if target:
                    list(writers.map(write, range(first, len(rows))))
        return rows

    def evaluate(
        self,
        data: Given,
        reference: Given | None = None,
        masks: Place | None = None,
        images: Place | None = None,
    ) -> dict[str, Any]:
        """Scores on a test set. `reference` is the labelled set that a backbone is probed with.

        `images` is the folder that the paths in a table start from.
        """
        probed = reference and self._open("reference", self._source(reference), "train", None)
        known = classes_of(probed or None)
        if self.classes:
            known = Classes(self.classes, self.config.get("class_folders", {}))
        scored = self._open("images", self._source(data, masks=masks, images=images), "test", known)
        return {**self.module.evaluate(scored, probed or None), "images": len(scored)}

    def _source(self, given: Given, **folders: Place | None) -> Source:
        """Images of more than 8 bits get the range that the training images had."""
        usual = {"range": self.config.get("preprocessing", {}).get("range")}
        return load_source(given, {k: v for k, v in (usual | folders).items() if v})

    def _open(self, name: str, source: Source, split: str, known: Classes | None) -> Images:
        role = self.module.test_role
        with asking(name, source):
            names = known.names if known else None
            listing = list_images(source, split, role.labels != "never", names)
            _warn_of_unread(listing)
            return opened(name, source, listing, role, self.module.load_size, known)

    def _options(self, style: Place | None, reverse: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"reverse": True} if reverse else {}
        if style:
            listing = list_images(self._source(style), "test", labelled=False)
            if len(listing) != 1:
                raise InputError(f"--style takes one picture, and {style} holds {len(listing)}")
            options["style"] = next(self._batches(listing))
        accepted = inspect.signature(self.module.predict).parameters
        for name in options.keys() - accepted.keys():
            raise InputError(f"this model has no use for --{name}")
        if "style" in accepted and not style:
            raise InputError("this model restyles images; name a picture with --style")
        return options

    def _batches(self, listing: Listing) -> Iterator[Tensor]:
        size = None if self.module.keeps_size else self.module.load_size
        count = inference_batch(size) if size else FULL_SIZE_IMAGES
        faults, extents = [], set()
        for start in range(0, len(listing), count):
            piece = listing.select(range(start, min(start + count, len(listing))))
            found = []
            for image in decode_all(piece, size):
                if isinstance(image, str):
                    faults.append(image)
                else:
                    found.append(image.pixels)
                    extents.add(image.extent)
            for (height, width, _), alike in groupby([] if faults else found, np.shape):
                pixels = torch.from_numpy(np.stack(list(alike))).permute(0, 3, 1, 2)
                for batch in pixels.split(count if size else max(2**18 // (height * width), 1)):
                    yield batch.to(self.module.device).float().div_(255)
        if faults:
            raise InputError(f"mend or remove these first:{some(sorted(faults), 100)}")
        require_usual_range(filter(None, extents))


def _warn_of_unread(listing: Listing) -> None:
    if unread := unread_images(listing):
        print(unread, file=sys.stderr)


def load_model(
    folder: Place, method: str | None = None, device: str | None = None, backbone: str | None = None
) -> ExportedModel:
    """Opens an export. `method` and `backbone` name your own code, if the model needs it."""
    files = RunFolder(folder)
    if not files.exists(WEIGHTS):
        advice = "name the folder that `selfreg export` wrote"
        advice = "that is a run; export it first" if files.exists("run.json") else advice
        raise InputError(f"{files.url} is not an exported model: {advice}")
    try:
        config = json.loads(files.read(CONFIG)) if files.exists(CONFIG) else {}
    except ValueError as error:
        raise InputError(f"{files.url}/{CONFIG} is damaged: {error}") from None
    if config.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{files.url} is from a later release; upgrade selfreg_ray")
    load_own(method, backbone)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return ExportedModel(
        restore_model(files.read(WEIGHTS), torch.device(device), files, WEIGHTS), config
    )


def _output_names(listing: Listing) -> list[str]:
    """The inputs' paths as PNG files. a.jpg and a.png together keep their suffixes."""
    root = posixpath.commonpath([posixpath.dirname(name) for name in listing.names])
    paths = [name[len(root) :].lstrip("/") for name in listing.names]
    stems = [posixpath.splitext(path)[0] for path in paths]
    return [f"{name}.png" for name in (stems if len(set(stems)) == len(stems) else paths)]
