"""Sets as people have them: each is read as it was meant, or refused with advice that works."""

import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from scipy.io import savemat

import selfreg_ray
from selfreg_ray import InputError
from selfreg_ray.data.roles import Role, open_images
from selfreg_ray.data.summary import SetSummary
from selfreg_ray.spec.load import load_spec, parse_yaml
from selfreg_ray.spec.schema import Source
from tests.data.test_readers import LABELLED, both, opened, pixels
from tests.support import class_folders, drive, picture, saved, tiny

NAMES = ["bars", "posts", "tiles"]


def grey(number):
    """Its pixels hold its number, so that it can be told from the others after any reading."""
    found = np.random.default_rng(number).integers(256, size=(12, 12), dtype=np.uint8)
    found[0, :3] = number, 0, 255
    return found


def encoded(array, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(array).save(file, kind, **options)
    return file.getvalue()


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def read_back(images):
    numbers = pixels(images)[:, 0, 0, 0].astype(int).tolist()
    assert all(
        abs(one[..., 0] - grey(n)).max() <= 1
        for n, one in zip(numbers, pixels(images), strict=True)
    )
    return sorted(zip(numbers, [images.classes[label] for label in images.labels], strict=True))


def answers(refusal):
    """The sets that the lines of spec in a refusal give."""
    return [
        parse_yaml(line)["source"] for line in re.findall(r"^  (source: .*)", str(refusal), re.M)
    ]


def readings(source, depth=0):
    """What is read, after following each piece of advice in turn."""
    try:
        return [open_images("data.source", Source(**source), LABELLED, 12)]
    except InputError as refusal:
        if not depth and not answers(refusal):
            raise
        return [
            found
            for answer in answers(refusal) * (depth < 3)
            for found in readings(answer, depth + 1)
        ]


FORMATS = {
    "png": lambda a: encoded(a),
    "BMP": lambda a: encoded(a, "BMP"),
    "tga": lambda a: encoded(a, "TGA"),
    "webp": lambda a: encoded(a, "WEBP", lossless=True),
    "16.png": lambda a: encoded(a.astype(np.uint16) * 257),
    "12.tif": lambda a: encoded(np.rint(a * (4095 / 255)).astype(np.uint16), "TIFF"),
    "float.tiff": lambda a: encoded(a.astype(np.float32) * 3.7, "TIFF"),
    "signed.tif": lambda a: encoded(a.astype(np.int32) * 8 - 1024, "TIFF"),
}
LAYOUTS = ["folders", "nested", "list", "csv", "ids", "one-hot", "jsonl", "split", "tar", "parquet"]


def write_set(root, layout, rows, suffix, delimiter):
    """`rows` are a number, a label and a file's content."""

    def table(name, header, lines):
        text = [delimiter.join(f'"{cell}"' for cell in line) for line in [header, *lines]]
        put(f"{root}/{name}", "\n".join(text))

    folder = {
        "folders": lambda n, label: label,
        "nested": lambda n, label: f"{label}/visit {n % 2}",
        "ids": lambda n, label: f"images_part_{n % 2}",
        "list": lambda n, label: f"site_{'ab'[n // 2 % 2]}",
    }.get(layout, lambda n, label: "pictures")
    files = [(f"{folder(n, label)}/im{n}.{suffix}", label, content) for n, label, content in rows]
    if layout == "tar":
        for shard in range(2):
            pairs = [((f"{n}.{suffix}", c), (f"{n}.cls", k.encode())) for n, k, c in rows[shard::2]]
            write_tar(f"{root}/shard-{shard:04}.tar", [member for pair in pairs for member in pair])
        return
    if layout == "parquet":
        columns = {
            "image": [{"bytes": c, "path": None} for *_, c in rows],
            "kind": [r[1] for r in rows],
        }
        Path(root).mkdir(parents=True)
        parquet.write_table(pyarrow.table(columns), f"{root}/0.parquet", row_group_size=5)
        return
    for path, _, content in files:
        put(f"{root}/{path}", content)
    classes = sorted({label for _, label, _ in rows})
    if layout == "list":
        put(f"{root}/list.txt", "".join(f"{path} {label}\r\n" for path, label, _ in files))
    elif layout == "csv":
        table("all.csv", ["file", "x", "y", "kind"], [[p, 1, len(c), k] for p, k, c in files])
    elif layout == "ids":
        table("meta.csv", ["kind", "name"], [[k, Path(p).stem] for p, k, _ in files])
    elif layout == "one-hot":
        table(
            "_all.csv", ["f", *classes], [[p, *(int(k == c) for c in classes)] for p, k, _ in files]
        )
    elif layout == "jsonl":
        lines = [json.dumps({"file_name": path, "label": label}) for path, label, _ in files]
        put(f"{root}/metadata.jsonl", "\n".join(lines))
    elif layout == "split":
        put(f"{root}/pictures/held.png", encoded(grey(200)))
        lines = [[p, k, "train"] for p, k, _ in files] + [["pictures/held.png", classes[0], "test"]]
        table("all.csv", ["file", "y", "part"], lines)


STRAYS = {
    "notes.txt": "Caf\xe9 photos, 1999".encode("cp1252"),
    ".DS_Store": b"\0",
    "README.md": b"See im0.png",
    "stats.json": b'{"mean": 0.5}',
    "docs/terms.pdf": b"%PDF",
    "sample_submission.csv": b"file,label\nim0.png,0\nim1.png,0\n",
}
WORDS = [
    "cat",
    "hot dog",
    "가방",
    "mask",
    "no_mask",
    "bullet_train",
    "test_tube",
    "007",
    "a.b",
    "y",
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layout=st.sampled_from(LAYOUTS),
    classes=st.lists(st.sampled_from(WORDS), min_size=2, max_size=3, unique=True),
    suffix=st.sampled_from(sorted(FORMATS)),
    inside=st.sampled_from(["", "/data", "/train"]),
    delimiter=st.sampled_from(",;\t"),
    strays=st.sets(st.sampled_from(sorted(STRAYS))),
)
def test_any_layout_gives_the_set_back_or_advice_that_does(
    layout, classes, suffix, inside, delimiter, strays
):
    rows = [(n, classes[n // 4], FORMATS[suffix](grey(n))) for n in range(4 * len(classes))]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        root = os.path.abspath(f"{scratch}/set")
        write_set(root + inside, layout, rows, suffix, delimiter)
        if inside == "/train":
            write_set(f"{root}/test", layout, [(201, *rows[0][1:])], suffix, delimiter)
        for name in strays:
            put(f"{root}/{name}", STRAYS[name])
        found = list(map(read_back, readings({"path": root})))
    assert [row[:2] for row in rows] in found


def flat(folder, count=9, name="{n}.png"):
    paths = [f"{folder}/{name.format(n=n)}" for n in range(count)]
    for number, path in enumerate(paths):
        put(path, encoded(grey(number)))
    return paths


def listed(name, classes, numbers, folder):
    lines = []
    for number, label in zip(numbers, classes, strict=True):
        class_folders(folder, [label], seed=len(folder))
        lines += [f"{folder}/{label}/{n}.png {number}\n" for n in range(4)]
    put(name, "".join(lines))
    return os.path.abspath(name)


def folders_by_label(images):
    return {
        images.classes[k]: Path(n).parent.name
        for k, n in zip(images.labels, images.names, strict=True)
    }


def test_numbered_classes_are_matched_by_their_folders_in_a_search_and_an_export():
    source, other = listed("a.txt", NAMES, [1, 2, 3], "a"), listed("b.txt", NAMES, [2, 3, 1], "bb")
    for test in (other, os.path.abspath("bb")):
        assert folders_by_label(both(source, test)["test"]) == dict(zip("123", NAMES, strict=True))
    run = drive(tiny("source_only", data={"source": source, "test": other}))
    model = selfreg_ray.load_model(run.export("model"))
    scores = model.evaluate("bb")
    assert model.evaluate("b.txt") == scores == scores | run.best.test | {"images": 12}
    with pytest.raises(InputError, match="'bars' is 2 here and 1 in the training data"):
        both(source, listed("c.txt", ["bars", "dots"], [2, 1], "ccc"))


def test_placeholders_are_never_labels():
    for part, table in (("train", "train"), ("test", "sample_submission")):
        rows = [
            f"{Path(p).name},{n % 3}\n"
            for n, p in enumerate(flat(f"set/{part}_images", name=part + "{n}.png"))
        ]
        put(f"set/{table}.csv", "image_id,label\n" + "".join(rows))
    assert opened("set").classes == ["0", "1", "2"]
    for path, message in (("set", "has no labels"), ("set/sample_submission.csv", "placeholders")):
        with pytest.raises(InputError, match=message):
            opened(path, split="test")


def test_a_column_of_parts_is_followed_and_a_split_that_does_nothing_is_refused():
    paths = flat("set")
    put(
        "all.csv",
        "file,y,split\n"
        + "".join(f"{p},{n % 2},{'test' if n < 2 else 'train'}\n" for n, p in enumerate(paths)),
    )
    assert [len(opened("all.csv", split=part)) for part in ("train", "test", "all")] == [7, 2, 9]
    put("folds.csv", "".join(f"{p},{n % 2},{n % 3}\n" for n, p in enumerate(paths)))
    fold = Source(path=os.path.abspath("folds.csv"), columns={"label": 2, "split": 3}, split=1)
    assert len(open_images("data.test", fold, LABELLED, 12)) == 3
    with pytest.raises(InputError, match="has no part called test"):
        open_images("data.test", Source(path=class_folders("plain"), split="test"), LABELLED, 12)


def test_a_column_called_y_is_not_taken_for_the_label_among_others():
    put(
        "all.csv",
        "file,x,y,species\n"
        + "".join(f"{p},1,{n},{NAMES[n % 3]}\n" for n, p in enumerate(flat("set"))),
    )
    with pytest.raises(InputError) as refusal:
        opened("all.csv")
    assert [answer["columns"]["label"] for answer in answers(refusal.value)] == [
        "x",
        "y",
        "species",
    ]


@pytest.mark.parametrize("mask", ["{c}/masks/{n}.png", "{c}/images/{n}_mask.png"])
def test_masks_are_told_from_images_by_their_look_as_well_as_their_name(mask):
    for number, name in enumerate(NAMES * 2):
        put(f"set/{name}/images/{number}.png", encoded(grey(number)))
        put("set/" + mask.format(c=name, n=number), encoded(np.uint8(grey(number) > 128) * 255))
    summary = SetSummary.of(opened("set"))
    assert (summary.classes, summary.skipped) == (dict.fromkeys(NAMES, 2), 6)
    assert len(opened(class_folders("faces", ["mask", "no_mask"]), Role())) == 8


def test_classes_may_be_named_like_parts():
    class_folders("set", ["bullet_train", "posts", "test_tube"])
    assert len(opened("set", Role())) == len(opened("set")) == 12
    class_folders("unsure", ["train", "test", "car"])
    with pytest.raises(InputError, match=r"(?s)could be parts.*split.*layout"):
        opened("unsure", Role())


def test_every_suffix_is_read_or_named_and_no_class_vanishes():
    class_folders("set")
    for name, kind in (("x.jfif", "JPEG"), ("x.avif", "AVIF"), ("x.jp2", "JPEG2000")):
        put(f"set/d/{name}", encoded(grey(0), kind))
    put("set/a/phone.HEIC", b"ftypheic")
    run = drive(tiny("source_only", data={"source": "set", "test": None}))
    assert run.manifest.data["source"].count == 15
    assert "a/phone.HEIC" in run.manifest.notes[0]
    put("set/e/phone.HEIC", b"ftypheic")
    with pytest.raises(InputError, match=r"e/phone\.HEIC: its class has only images"):
        opened("set")


def test_a_given_range_serves_the_search_and_the_export_and_nan_is_black(command):
    for number in range(12):
        scan = grey(number).astype(np.float32) * 4 - 100
        scan[5, 5] = np.nan
        put(f"set/{NAMES[number % 3]}/{number}.tif", encoded(scan, "TIFF"))
        plain = grey(number)
        plain[5, 5] = 0
        put(f"plain/{NAMES[number % 3]}/{number}.png", encoded(plain))
    with pytest.raises(InputError, match="run from -100 to 920") as refusal:
        opened("set")
    (source,) = answers(refusal.value)
    drive(tiny("source_only", data={"source": source, "test": None})).export("model")
    found = [json.loads(command(f"predict model {name} --json")) for name in ("set", "plain")]
    assert [row["probability"] for row in found[0]] == [row["probability"] for row in found[1]]


def test_a_turned_jpeg_with_a_mistyped_tag_is_read():
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "abc"
    # The maker's name becomes the resolution, which should be a number.
    content = encoded(grey(0)[:6], "JPEG", exif=exif).replace(b"\x01\x0f\0\x02", b"\x01\x1a\0\x02")
    assert b"\x01\x1a\0\x02" in content
    put("turned.jpg", content)
    with Image.open("turned.jpg") as image:
        upright = image.rotate(-90, expand=True).resize((12, 12), Image.Resampling.BILINEAR)
    assert (pixels(opened("turned.jpg", Role()))[0, ..., 0] == np.asarray(upright)).all()


def test_predict_and_onnx_prepare_a_large_jpeg_alike():
    import onnxruntime

    drive(tiny("source_only", lr=0.1, epoch_steps=20)).export("model", formats=["onnx"])
    picture("large.jpg", 0, side=500)
    with Image.open("large.jpg") as image:
        given = np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255
        assert (pixels(opened("large.jpg", Role(), 16))[0] == image.resize((16, 16), 2)).all()
    (logits,) = onnxruntime.InferenceSession("model/model.onnx").run(None, {"images": given})
    (row,) = selfreg_ray.load_model("model", device="cpu").predict("large.jpg")
    assert row["probability"] == pytest.approx(1 / np.exp(logits - logits.max()).sum(), abs=0.01)


def test_emnist_is_turned_back_and_rows_of_a_mat_file_become_squares():
    images, labels = np.stack([grey(n) for n in range(6)]), np.arange(6, dtype=np.uint8) % 3
    for kind, array in (("images-idx3", images.swapaxes(1, 2)), ("labels-idx1", labels)):
        head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        put(f"emnist-digits-train-{kind}-ubyte", head + array.tobytes())
    savemat("flat.mat", {"fea": images.reshape(6, -1) / 127.5 - 1, "gnd": labels[:, None]})
    for path in ("emnist-digits-train-images-idx3-ubyte", "flat.mat"):
        assert read_back(opened(path)) == [(n, str(n % 3)) for n in range(6)]


def test_paths_of_another_machine_are_found_under_images(command):
    class_folders("set", NAMES)
    rows = [f"/mnt/someone/set/{name}/{n}.png {name}\n" for name in NAMES for n in range(4)]
    put("lists/all.txt", "".join(rows))
    data = {"source": {"path": "lists/all.txt", "images": "set"}, "test": None}
    drive(tiny("source_only", data=data)).export("model")
    assert "images: 12" in command("evaluate model lists/all.txt --images set")
    assert "images: 12" in command("evaluate model '{path: lists/all.txt, images: set}'")


def test_a_short_list_touches_only_its_own_files(monkeypatch):
    put("list.txt", "".join(f"{path} {n}\n" for n, path in enumerate(flat("set")[:2])))
    picture("/".join([os.getcwd(), "far/0.png"]), 0)
    put("absolute.txt", f"{os.getcwd()}/far/0.png a\n{os.__file__}/../../../../no.png b\n")
    monkeypatch.setattr("selfreg_ray.data.reading.tree.Tree.scan", pytest.fail)
    assert len(opened("list.txt")) == 2
    with pytest.raises(InputError, match="lists 1 files that do not exist"):
        opened("absolute.txt")


def test_coco_beside_its_images_may_lack_a_class():
    drive(tiny("source_only", data={"source": class_folders("plain", NAMES), "test": None})).export(
        "model"
    )
    document = {
        "categories": [{"id": k, "name": name} for k, name in enumerate(["all", *NAMES])],
        "images": [{"id": n, "file_name": Path(p).name} for n, p in enumerate(flat("set"))],
        "annotations": [{"image_id": n, "category_id": n % 2 + 1} for n in range(9)],
    }
    put("set/_annotations.coco.json", json.dumps(document))
    model = selfreg_ray.load_model("model")
    assert (
        model.evaluate("set")["images"]
        == model.evaluate("set/_annotations.coco.json")["images"]
        == 9
    )


def test_classes_that_look_like_numbers_must_be_quoted():
    put("spec.yaml", "{method: probe, data: {source: {path: set, classes: [007, 10]}}}")
    with pytest.raises(InputError, match="put each name in quotes"):
        load_spec("spec.yaml")


def test_hugging_faces_parquet_gives_its_class_names_and_its_parts():
    described = json.dumps({"info": {"features": {"label": {"names": NAMES}}}})
    for part, numbers, label in (("train", range(6), lambda n: n % 3), ("test", [7], lambda n: -1)):
        images = [{"bytes": encoded(grey(n)), "path": f"{n}.png"} for n in numbers]
        table = pyarrow.table({"image": images, "label": list(map(label, numbers))})
        Path("set/data").mkdir(parents=True, exist_ok=True)
        table = table.replace_schema_metadata({"huggingface": described})
        parquet.write_table(table, f"set/data/{part}-00000-of-00001.parquet", row_group_size=4)
    assert read_back(opened("set")) == [(n, NAMES[n % 3]) for n in range(6)]
    assert len(opened("set", Role(), split="test")) == 1
    with pytest.raises(InputError, match="has no labels"):
        opened("set", split="test")


def test_shards_in_a_bucket_stream_to_the_same_images(s3, monkeypatch):
    rows = [(n, NAMES[n % 3], encoded(grey(n))) for n in range(12)]
    monkeypatch.setenv("SELFREG_CACHE_GIB", "0")
    for layout in ("tar", "parquet"):
        write_set(layout, layout, rows, "png", ",")
        s3.fs.put(f"{layout}/", f"{s3.url}/{layout}/", recursive=True)
        images = opened(f"{s3.url}/{layout}")
        assert images.streamed
        assert read_back(images) == [row[:2] for row in rows]


def test_processes_decode_as_threads_do(monkeypatch):
    expected = pixels(opened(class_folders("set")))
    monkeypatch.setenv("SELFREG_CACHE", "other")
    monkeypatch.setattr("selfreg_ray.data.decode.MANY_IMAGES", 1)
    assert (pixels(opened("set")) == expected).all()


def test_another_node_takes_the_listing_and_the_pixels_from_the_run(monkeypatch):
    from selfreg_ray.data.roles import fingerprint, open_roles
    from selfreg_ray.planning.preparation import prepare
    from selfreg_ray.store import exchange
    from selfreg_ray.store.files import Folder

    spec = load_spec(tiny("source_only", data={"source": class_folders("set"), "test": None}))
    search = prepare(spec, "spec")
    search.publish_data(Folder("run"))
    shutil.rmtree("set")
    monkeypatch.setenv("SELFREG_CACHE", "other")
    monkeypatch.setattr(exchange, "_run", [Folder("run")])
    found = open_roles(spec.data, {"source": LABELLED})["source"]
    assert fingerprint(found) == search.fingerprints["source"]
    assert (pixels(found) == pixels(search.data["source"])).all()


def test_copies_stay_on_one_side_of_the_hold_out_and_of_the_folds():
    for file in list(Path(class_folders("set", each=10)).rglob("*.png")):
        with Image.open(file) as image:
            image.save(file.with_suffix(".bmp"))
    for seed in range(5):
        trained, held = opened("set").split(0.3, seed)
        assert (len(held), set(Counter(held.looks.tolist()).values())) == (18, {2})
        assert not set(held.looks) & set(trained.looks)


def test_training_images_are_left_out_of_validation_and_test_scores():
    from selfreg_ray.planning.preparation import prepare

    data = {
        role: class_folders(role, seed=n) for n, role in enumerate(("source", "validation", "test"))
    }
    for role in ("validation", "test"):
        shutil.copy("source/a/0.png", f"{role}/a/seen.png")
    spec = tiny("source_only", data=data)
    assert len(prepare(load_spec(spec), "spec").data["validation"]) == 12
    run = drive(spec)
    assert all("1 of the 13" in note and "left out" in note for note in run.manifest.notes)
    model = selfreg_ray.load_model(run.export("model"))
    Path("test/a/seen.png").unlink()
    assert model.evaluate("test")["accuracy"] == run.best.test["accuracy"]
    with pytest.raises(InputError, match="12 of the 12 validation images are also in"):
        drive(spec, "other", {"data.validation": "source"})


def test_check_shows_what_was_read(command):
    class_folders("set/train", NAMES)
    class_folders("set/test", NAMES[:2], seed=1)
    put("set/train/bars/notes.pdf", b"")
    saved(tiny("source_only", data={"source": "set", "test": "set"}))
    found = json.loads(command("check spec.yaml --json"))["data"]
    assert [(f["images"], f["classes"], f["skipped"]) for f in found.values()] == [
        (12, dict.fromkeys(NAMES, 4), 1),
        (8, dict.fromkeys(NAMES[:2], 4), 0),
    ]
    text = command("check spec.yaml")
    assert "data.source: 12 images, read as class folders, the part train" in text
    assert "1 passed over, not images: bars/notes.pdf" in text
    with Image.open("spec-samples.png") as sheet:
        assert sheet.height == 5 * 82
