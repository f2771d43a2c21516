import gzip
import json
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from selfreg_ray import InputError
from selfreg_ray.data.roles import Role, fingerprint, open_images, open_roles
from selfreg_ray.spec.schema import Data, Source
from tests.support import CPU, class_folders, picture

LABELLED = Role(labels="required")
ROWS = [(f"images/{name}/{number}.png", name) for name in "abc" for number in range(4)]


def opened(path, role=LABELLED, size=12, split="train", **more):
    path = str(path) if "://" in str(path) else str(Path(path).absolute())
    return open_images("data.source", Source(path=path, **more), role, size, split)


def pixels(images):
    return (images.take(np.arange(len(images)), CPU) * 255).round().permute(0, 2, 3, 1).numpy()


def both(source, test):
    return open_roles(
        Data(source=source, test=test, image_size=12), {"source": LABELLED, "test": LABELLED}
    )


def test_a_test_set_keeps_the_sources_class_numbers():
    test = both(class_folders("source"), class_folders("test", "ac"))["test"]
    assert (test.classes, set(test.labels)) == (["a", "b", "c"], {0, 2})
    with pytest.raises(InputError, match=r"data\.test: the training data has no class 'd'"):
        both(class_folders("source"), class_folders("other", "ad"))


def test_a_folder_of_domains_is_not_read_as_classes():
    for seed, domain in enumerate(("amazon", "webcam")):
        class_folders(f"office/{domain}/images", seed=seed)
    with pytest.raises(InputError, match=r"office/amazon.*# only amazon"):
        opened("office")
    assert opened("office", classes=["amazon", "webcam"]).classes == ["amazon", "webcam"]
    assert len(opened("office", Role())) == 24


def test_what_systems_leave_behind_changes_nothing():
    clean = fingerprint(opened(class_folders("clean")))
    class_folders("untidy/images")
    for junk in (
        ".ipynb_checkpoints/0.png",
        "__MACOSX/a/0.png",
        "images/a/.ipynb_checkpoints/0.png",
    ):
        picture(f"untidy/{junk}", 9)
    for junk in ("._0.jpg", ".DS_Store", "Thumbs.db", "README.txt", "desktop.ini"):
        for folder in ("untidy", "untidy/images", "untidy/images/a"):
            Path(folder, junk).write_text("see 0.png")
    assert fingerprint(opened("untidy")) == clean


@pytest.mark.parametrize(
    ("name", "mode", "value", "shown"),
    [
        ("x.JPG", "RGB", (200, 100, 50), (200, 100, 50)),
        ("x.jpeg", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("x.webp", "RGB", (200, 100, 50), (200, 100, 50)),
        ("x.bmp", "1", 1, (255, 255, 255)),
        ("x.tiff", "I;16", 32896, (128, 128, 128)),
        ("x.png", "I;16", 16448, (64, 64, 64)),
        ("x.png", "L", 77, (77, 77, 77)),
        ("x.png", "P", (10, 200, 30), (10, 200, 30)),
        ("x.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("x.png", "LA", (0, 128), (127, 127, 127)),
    ],
)
def test_images_are_read_as_a_viewer_shows_them(name, mode, value, shown):
    Image.new(mode, (31, 17), value).save(name)
    np.testing.assert_allclose(pixels(opened(name, Role()))[0, 5, 5], shown, atol=3)


def test_exif_rotation_is_applied():
    upright, exif = picture("upright.png", 0), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("turned.png", exif=exif)
    assert (pixels(opened("turned.png", Role()))[0] == upright).all()


def test_names_in_either_unicode_form_and_links_give_the_same_classes():
    names = ["가방", "café au lait"]
    class_folders("source", [unicodedata.normalize("NFC", name) for name in names])
    class_folders("elsewhere", [unicodedata.normalize("NFD", name) for name in names])
    Path("test").mkdir()
    for folder in Path("elsewhere").iterdir():
        Path("test", folder.name).symlink_to(folder.resolve())
    Path("test", folder.name, "loop").symlink_to(Path("test").resolve().parent / "missing")
    found = both(*(str(Path(name).resolve()) for name in ("source", "test")))
    assert found["test"].classes == sorted(names)
    assert np.bincount(found["test"].labels).tolist() == [4, 4]


def test_classes_that_differ_in_spelling_are_named_as_a_pair():
    with pytest.raises(InputError, match=r"'Back_Pack' \(spelt 'back_pack' there\)"):
        both(
            class_folders("source", ["back_pack", "bike"]),
            class_folders("test", ["Back_Pack", "bike"]),
        )
    with pytest.raises(InputError, match="'Back_Pack' and 'back pack' differ only in spelling"):
        opened(class_folders("mixed", ["back pack", "Back_Pack"]))
    for number, typed in enumerate(["cat.", "\uff43\uff41\uff54"]):
        with pytest.raises(InputError, match="differ only in spelling"):
            opened(class_folders(f"typed{number}", ["cat", typed]))


def test_all_broken_files_are_named_at_once():
    source, test = class_folders("source"), class_folders("test")
    picture("source/a/cut.jpg", 0, side=64)
    Path("source/a/cut.jpg").write_bytes(Path("source/a/cut.jpg").read_bytes()[:900])
    Path("source/b/empty.png").touch()
    Path("source/d").mkdir()
    Path("test/a/page.jpg").write_text("<html>")
    with pytest.raises(InputError) as refusal:
        both(source, test)
    for fault in (
        "cut.jpg: image file is truncated",
        "empty.png: an empty file",
        "d: an empty class",
        "page.jpg: not an image",
    ):
        assert fault in str(refusal.value)


@pytest.mark.parametrize("side", [12_500, 60_000])
@pytest.mark.timeout(30)
def test_an_image_past_the_pixel_limit_is_refused_unread(side):
    picture("huge.png", 0)
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(InputError, match=r"huge\.png: past the limit of 150,000,000 pixels"):
        opened("huge.png", Role())


def table(line, header="", end="\n"):
    return header + "".join(
        line.format(path=path, label=label, n=n) + end for n, (path, label) in enumerate(ROWS)
    )


@pytest.mark.parametrize(
    "text",
    [
        table("{path} {label}"),
        table("{path}\t{label}  ", end="\r\n\r\n"),
        table("./{path} {label}", "path label\n").replace("images/", "images\\"),
        table("{path},{label}"),
        table("{path};{label}", "\ufeffsep=;\nFile;Label\r\n", "\r\n") + ";\r\n",
        table('"{label}", "{path}"', "My list\n\nclass,file\n"),
        table("{n},{path},{label}", ",path,species\n"),
        table("{path},{n},{label},", "path,width,label,\n"),
    ],
)
@pytest.mark.parametrize("folder", ["images", "my images"])
def test_lists_give_the_same_set_however_they_are_saved(text, folder):
    clean = fingerprint(opened(class_folders(folder)))
    Path("list.csv").write_bytes(text.replace("images", folder).encode())
    assert fingerprint(opened("list.csv")) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("{path},{n},{label}"), "several columns that could hold the label"),
        (
            table("{path} {label}") + "images/a/0.png b\n",
            "lines 1 and 13 give images/a/0.png different labels",
        ),
        (table("{path} {label}") + "images/a/9.png a\n", "lists 1 files that do not exist"),
        (table("{path} {label}").replace("3.png c", "3.png"), "no label:\n  line 12"),
        ("é" + table("{path} {label}"), "save it as UTF-8"),
    ],
)
def test_an_ambiguous_list_is_refused_with_its_cause(text, message):
    class_folders("images")
    Path("list.txt").write_bytes(text.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        opened("list.txt")


def test_parts_are_found_as_mnist_m_lays_them_out():
    for part, count in (("train", 4), ("test", 2)):
        for number in range(count):
            picture(f"m/m_{part}/{number}.png", [count, number])
        Path(f"m/m_{part}_labels.txt").write_text(
            "".join(f"{n}.png {n % 2}\n" for n in range(count))
        )
    assert [len(opened("m", split=split)) for split in ("train", "test")] == [4, 2]
    assert len(opened("m", Role())) == 4


def test_array_files_give_the_same_images():
    images = np.random.default_rng(0).integers(256, size=(10, 12, 12), dtype=np.uint8)
    labels = np.arange(10, dtype=np.uint8)
    Path("idx/raw").mkdir(parents=True)
    for name, array in (("images-idx3", images), ("labels-idx1", labels)):
        head = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
        Path(f"idx/raw/train-{name}-ubyte.gz").write_bytes(gzip.compress(head + array.tobytes()))
    colour = images[..., None].repeat(3, 3)
    savemat(
        "svhn.mat", {"X": colour.transpose(1, 2, 3, 0), "y": np.where(labels, labels, 10)[:, None]}
    )
    np.savez(
        "keras.npz", x_train=images / 255, y_train=np.eye(10), x_test=images[:2], y_test=labels[:2]
    )
    np.savez("torch.npz", images=colour.transpose(0, 3, 1, 2), labels=labels)
    for path in ("idx", "svhn.mat", "keras.npz", "torch.npz"):
        found = opened(path)
        assert found.classes == list("0123456789")
        assert (pixels(found) == colour[found.labels]).all()
    Path("cut.npz").write_bytes(Path("torch.npz").read_bytes()[:200])
    with pytest.raises(InputError, match=r"cut\.npz cannot be read"):
        opened("cut.npz")


def test_coco_and_a_csv_give_the_same_captioned_set():
    for number in range(4):
        picture(f"coco/train2017/{number}.png", number)
    images = [{"id": number, "file_name": f"{number}.png"} for number in range(4)]
    objects = [(0, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 1)]
    documents = {
        "instances": {
            "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "cup"}],
            "annotations": [{"image_id": image, "category_id": kind} for image, kind in objects],
        },
        "captions": {
            "annotations": [{"image_id": n, "caption": f"{w}, {n}"} for n in range(4) for w in "ba"]
        },
    }
    Path("coco/annotations").mkdir()
    for name, document in documents.items():
        text = json.dumps(document | {"images": images}, indent=1).replace("\n", "\r\n")
        Path(f"coco/annotations/{name}_train2017.json").write_text(text, "utf-8-sig")
    labels = ["person", "cup", "cup", "person"]
    rows = [f'train2017/{n}.png,{labels[n]},"{w}, {n}"\n' for n in range(4) for w in "ab"]
    Path("list.csv").write_text(
        "path,label,caption\n" + "".join(rows).replace("train", "coco/train")
    )
    captioned = Role(labels="required", captions=True)
    assert len(opened("coco", captioned)) == 3
    rarest = opened("coco/annotations/captions_train2017.json", captioned, multi_label="rarest")
    assert fingerprint(rarest) == fingerprint(opened("list.csv", captioned))


@pytest.mark.parametrize(("value", "suffix"), [(1, "png"), (255, "png"), (255, "jpg")])
def test_masks_of_ones_and_of_255_are_the_same(value, suffix):
    picture("set/horse/a.jpg", 0)
    mask = np.zeros((12, 12), np.uint8)
    mask[2:7, 3:9] = 1
    Path("set/mask").mkdir()
    Image.fromarray(mask * value).save(f"set/mask/a.{suffix}")
    assert (opened("set", Role()).take_masks(np.arange(1), CPU)[0].numpy() == mask).all()


def test_a_bucket_gives_the_same_set(s3):
    clean = fingerprint(opened(class_folders("images")))
    Path("list.txt").write_text(table("{path} {label}"))
    s3.fs.put(str(Path.cwd()) + "/", f"{s3.url}/set/", recursive=True)
    shutil.rmtree("images")
    for path in ("set/images", "set/list.txt"):
        assert fingerprint(opened(f"{s3.url}/{path}")) == clean


@pytest.mark.parametrize("name", ["sample_submission.csv", "predictions.csv"])
def test_a_table_of_the_test_images_is_never_trained_on(name):
    clean = fingerprint(opened(class_folders("set/train", ["cat", "dog"])))
    for number in range(6):
        picture(f"set/test/{number}.png", number)
    rows = [f"test/{number}.png,{['cat', 'dog'][number % 2]}\n" for number in range(6)]
    Path("set", name).write_text("path,label\n" + "".join(rows))
    assert fingerprint(opened("set")) == clean
    shutil.rmtree("set/train")
    picture("set/train/0.png", 9)
    with pytest.raises(InputError):
        opened("set")
