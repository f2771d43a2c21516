"""Reads COCO's instances and captions files as one label and one text for each image."""

import json
import posixpath
from collections import Counter, defaultdict
from typing import Any

from selfreg_ray.data.listing import Listing, normal, stem
from selfreg_ray.data.reading.locating import find_listed
from selfreg_ray.data.reading.request import Request
from selfreg_ray.data.reading.tables import read_text
from selfreg_ray.errors import InputError
from selfreg_ray.spec.settings import hint


def is_coco(fs: Any, path: str) -> bool:
    try:
        document = _load(fs, path)
    except InputError:
        return False
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()


def read_coco(fs: Any, path: str, request: Request) -> Listing:
    source, (folder, name) = request.source, posixpath.split(path)
    instances = f"{folder}/{name.replace('captions', 'instances')}"
    captions = f"{folder}/{name.replace('instances', 'captions')}"
    if source.captions:
        captions = fs._strip_protocol(source.captions)
    try:
        document = _load(fs, instances)
        # Which images are read must not depend on labels that may not be read.
        everything = {image["id"]: "" for image in document["images"]}
        labels = _labels(document, request) if request.labelled else everything
        images = [image for image in document["images"] if image["id"] in labels]
        left = [image["file_name"] for image in document["images"] if image["id"] not in labels]
        files = [image["file_name"].replace("\\", "/") for image in images]
        texts = None
        if source.captions or (captions != instances and fs.exists(captions)):
            by_image = defaultdict(list)
            for note in _load(fs, captions)["annotations"]:
                by_image[note["image_id"]].append(note["caption"].strip())
            texts = [" ".join(sorted(by_image[image["id"]])) for image in images]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not in COCO's format: {error!r}") from None
    if not images:
        raise InputError(f"{path}: no image has exactly one class; set multi_label: rarest")
    # annotations/instances_train2017.json describes train2017/ or images/train2017/.
    part, above = stem(instances).partition("_")[2], posixpath.dirname(folder)
    places = [f"{above}/{part}", f"{above}/images/{part}", f"{above}/images"]
    given = source.images and fs._strip_protocol(source.images)
    root = given or next((place for place in places if fs.exists(f"{place}/{files[0]}")), None)
    listing = find_listed(fs, instances, files, root).but(
        labels=[labels[image["id"]] for image in images],
        captions=texts,
        layout=f"COCO's {posixpath.basename(instances)}",
    )
    return listing.skipping("with none or several of the classes", left)


def _load(fs: Any, path: str) -> Any:
    try:
        return json.loads(read_text(fs, path))
    except FileNotFoundError:
        raise InputError(f"no such file: {path}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _labels(document: Any, request: Request) -> dict[int, str]:
    source = request.source
    names = {category["id"]: normal(category["name"]) for category in document["categories"]}
    known = [name for name in request.known_classes or () if name in names.values()]
    chosen = set(map(normal, source.classes or known or names.values()))
    for name in sorted(chosen - set(names.values())):
        raise InputError(f"no class '{name}'; {hint(name, names.values())}")
    present = defaultdict(set)
    for note in document["annotations"]:
        if names[note["category_id"]] in chosen:
            present[note["image_id"]].add(names[note["category_id"]])
    counts = Counter(name for found in present.values() for name in found)
    return {
        image: min(found, key=lambda name: (counts[name], name))
        for image, found in present.items()
        if len(found) == 1 or source.multi_label == "rarest"
    }
