"""Users' own folders: untidy ones equal clean ones, and broken ones get one message."""

import json
import re
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import kireji
from data.formats import images
from tests.helpers import EXACT, TINY, everything, ok, photo, refused, save, source

NAMES = [(label, f"{label[0]} é.{i}") for label in ("cat", "dog") for i in range(10)]


def classes_folder(root, place=lambda label, stem: f"{label}/{stem}.png"):
    for seed, (label, stem) in enumerate(NAMES):
        save(photo(seed), root / place(label, stem), "PNG")
    return root


def loaded(experiment, root, **keys):
    """What training would see, without the names."""
    splits = source(experiment, dir=root, size=16, **keys).load()
    parts = ["eval_train", *list(splits.present())[1:]]
    return [name.lower() for name in splits.classes], {
        part: list(everything(splits, part, 1).values()) for part in parts
    }


def message(experiment, root, **keys):
    with pytest.raises(kireji.UserError) as error:
        source(experiment, dir=root, size=16, **keys).load()
    return str(error.value)


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    ("form", "change", "levels"),
    [
        ("BMP", lambda x: (x, {}), 0),
        ("TIFF", lambda x: (x.convert("CMYK"), {}), 0),
        ("WEBP", lambda x: (x, {"lossless": True}), 0),
        ("PNG", lambda x: (x.convert("RGBA"), {}), 0),
        ("PNG", lambda x: (x.quantize(256), {}), 4),
        ("JPEG", lambda x: (x.convert("CMYK"), {"quality": 98}), 2),
        ("JPEG", turned, 3),
        ("PNG", turned, 0),
        ("TIFF", turned, 0),
    ],
)
def test_any_format_under_any_name(form, change, levels, tmp_path):
    image, options = change(photo(0))
    assert (
        np.abs(images.read_image(save(image, tmp_path / "a.JPG", form, **options)) - np.asarray(photo(0), int)).mean()
        <= levels
    )


@pytest.mark.parametrize(
    ("form", "dtype", "top"),
    [
        ("PNG", np.uint16, 65535),
        ("PNG", np.uint16, 4095),
        ("TIFF", ">u2", 4095),
        ("TIFF", np.float32, 1),
        ("PNG", np.uint8, 255),
    ],
)
def test_deep_grey_images_keep_their_contrast(form, dtype, top, tmp_path):
    grey = np.asarray(photo(0).convert("L"))
    found = images.read_image(save((grey / 255 * top).astype(dtype), tmp_path / "a", form))
    assert found.shape == (40, 48, 3) and np.abs(found[..., 1] - grey.astype(int)).max() <= 1


def test_an_untidy_class_folder_equals_a_clean_one(tmp_path, capsys):
    clean = loaded("vit_folder", classes_folder(tmp_path / "clean"))
    assert re.search(r"cat +8 +2", capsys.readouterr().err)
    untidy = classes_folder(
        tmp_path / "untidy", lambda label, stem: unicodedata.normalize("NFD", f"{label.upper()}/{stem}.JPeG")
    )
    for junk in (
        ".DS_Store",
        "CAT/Thumbs.db",
        "CAT/._a.jpg",
        "__MACOSX/CAT/a.jpg",
        ".ipynb_checkpoints/a.png",
        "notes.csv",
    ):
        (untidy / junk).parent.mkdir(parents=True, exist_ok=True)
        (untidy / junk).write_text("junk")
    (untidy / "DOG").rename(tmp_path / "elsewhere")
    (untidy / "DOG").symlink_to(tmp_path / "elsewhere")
    (untidy / "CAT/loop").symlink_to(untidy)
    np.testing.assert_equal(loaded("vit_folder", untidy), clean)


def test_split_folders_and_leaks(tmp_path, capsys):
    split = {"0": "Validation", "1": "TEST"}
    root = classes_folder(
        tmp_path,
        lambda label, stem: (
            f"{split.get(stem[-1], 'train')}/{label.title() if stem[-1] in split else label}/{stem}.png"
        ),
    )
    save(photo(0), root / "train/cat/copy.png")
    splits = source("vit_folder", dir=root, size=16).load()
    assert splits.classes == ("cat", "dog") and [len(s) for s in splits.present().values()] == [17, 2, 2]
    assert re.search(r"(?s)identical.*train/cat/copy.png \(train\), Validation/Cat/c é.0.png", capsys.readouterr().err)
    save(photo(50), root / "Validation/bird/b.png")
    assert "Validation/bird/b.png: bird" in message("vit_folder", root)


@pytest.mark.parametrize(
    ("header", "row", "encoding", "newline"),
    [
        ("\ufeffFile;LABEL", "{stem}.png;{label}", "utf-8", "\r\n"),
        ("My pets, 2026\n\nlabel,Image ID,age", '{label} , "{stem}",3\n,,', "utf-8", "\n"),
        ("sep=;\nFilename;Class", "IMAGES\\{stem}.PNG;{label}", "cp1252", "\r\n"),
        ("path\tcategory", "./images/{stem}.png\t{label}", "utf-16", "\r"),
    ],
)
def test_a_spreadsheets_table_equals_a_clean_one(header, row, encoding, newline, tmp_path):
    root = classes_folder(tmp_path, lambda label, stem: f"images/{stem}.png")
    (root / "labels.csv").write_text("file,label\n" + "".join(f"images/{stem}.png,{label}\n" for label, stem in NAMES))
    clean = loaded("vit_folder", root)
    (root / "labels.csv").write_text(
        "\n".join([header, *(row.format(stem=s, label=c) for c, s in NAMES[::-1])]), encoding, newline=newline
    )
    np.testing.assert_equal(loaded("vit_folder", root), clean)
    assert clean[0] == ["cat", "dog"] and len(clean[1]["valid"]) == 4


def test_groups_stay_together_and_folds_cover_everything(tmp_path):
    root = classes_folder(tmp_path, lambda label, stem: f"images/{stem}.png")
    (root / "a.csv").write_text(
        "file,label,Patient\n" + "".join(f"{stem},{label},{stem[-1]}\n" for label, stem in NAMES)
    )
    for keys in ({"group_column": "patient"}, {"group_pattern": r"\.(\d)\.png"}):
        folds = [
            list(everything(source("vit_folder", dir=root, size=16, fold=fold, **keys).load(), "valid"))
            for fold in range(5)
        ]
        assert len({name for fold in folds for name in fold}) == 20
        assert all(len(fold) == 4 and len({name[-5] for name in fold}) == 2 for fold in folds)
    assert "does not match" in message("vit_folder", root, group_pattern="slide")
    with (root / "a.csv").open("a") as file:
        file.write("gone.png,cat,1\nc é.0,dog,0\nc é.1,,1\n")
    assert re.search(r"line 22: no files.*\n.*line 23.*both.*\n.*line 24.*no label", message("vit_folder", root))


def test_unreadable_images_are_listed_or_skipped(tmp_path, capsys):
    root = classes_folder(tmp_path)
    (root / "cat/empty.jpg").touch()
    (root / "cat/link.jpg").symlink_to("nowhere")
    save(photo(0), root / "dog/pages.tif", save_all=True, append_images=[photo(1)])
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    (root / "dog/vast.png").write_bytes(
        b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )
    assert re.search(
        r"(?s)empty.jpg.*link.jpg.*pages.tif.*several pages.*vast.png.*100,000,000 pixels.*skip_unreadable",
        message("vit_folder", root),
    )
    assert sum(map(len, source("vit_folder", dir=root, size=16, skip_unreadable=True).load().present().values())) == 20
    assert "Skipping 4 unreadable" in capsys.readouterr().err


def mask(seed, classes=3):
    return np.random.default_rng(seed).integers(0, classes, (5, 6), np.uint8).repeat(8, 0).repeat(8, 1)


def masks_folder(root, encode=lambda m: m, classes=3, place="masks/{}.png", pictures="images/{}.png"):
    for i in range(10):
        save(photo(i), root / pictures.format(f"a.{i}"))
        save(encode(mask(i, classes)), root / place.format(f"a.{i}"))
    return root


COLOURS = np.uint8([[0, 0, 0], [0, 200, 0], [200, 0, 0]])


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    return image


@pytest.mark.parametrize(
    ("classes", "encode"),
    [
        (3, lambda m: with_palette(m, COLOURS[::-1])),
        (3, lambda m: with_palette((m + m[0, 0]) % 3, np.roll(COLOURS, m[0, 0], 0))),
        (3, lambda m: COLOURS[m]),
        (
            3,
            lambda m: np.dstack(
                [COLOURS[m] + 9 * (m == 0)[..., None].astype(np.uint8), 255 * (m > 0).astype(np.uint8)]
            ),
        ),
        (3, lambda m: np.dstack([m] * 3)),
        (3, lambda m: m.astype(np.uint16)),
        (3, lambda m: m + 1),
        (3, lambda m: np.uint8([0, 128, 255])[m]),
        (2, lambda m: m * 255),
        (2, lambda m: m > 0),
        (2, lambda m: m > 0 if m[0, 0] else m),
        (2, lambda m: with_palette(1 - m, np.uint8([[255] * 3, [0] * 3]))),
        (2, lambda m: np.dstack([m * 255] * 3)),
    ],
)
def test_masks_in_any_spelling_equal_indices(classes, encode, tmp_path):
    untidy = masks_folder(tmp_path / "untidy", encode, classes, "Masks/{}_MASK.PNG", "IMAGES/{}.bmp")
    clean = loaded("unetr_folder", masks_folder(tmp_path / "clean", classes=classes))
    np.testing.assert_equal(loaded("unetr_folder", untidy), clean)
    np.testing.assert_array_equal(clean[1]["valid"][0][1].max(), classes - 1)
    inferred = source("unetr_folder", dir=untidy, size=16).load()
    np.testing.assert_equal(loaded("unetr_folder", untidy, classes=inferred.classes, **inferred.inferred), clean)


def test_255_among_indices_is_ignored(tmp_path):
    classes, found = loaded("unetr_folder", masks_folder(tmp_path, lambda m: np.where(m == 2, 255, m)))
    assert len(classes) == 2 and set(np.unique(found["valid"][0][1])) == {0, 1, 255}


def test_every_bad_mask_is_named_in_one_message(tmp_path):
    root = masks_folder(tmp_path, lambda m: 255 * m, 2)
    (root / "masks/a.1.png").unlink()
    save(255 * mask(2, 2)[:-1], root / "masks/a.2.png")
    save(255 * np.roll(mask(3, 2), 3), root / "masks/a.3.png", "JPEG")
    (root / "images/a.4.png").write_bytes(b"junk")
    assert re.search(
        r"\(4\):\n.*a.1.png: it has no mask\n.*a.2.png: it is 48×39.*\n.*a.3.png.*JPEG smear.*\n.*a.4.png: it is not",
        message("unetr_folder", root),
    )


def test_instance_ids_and_stray_values(tmp_path):
    sizes = iter([3, 4, 5, 6, 7, 8, 9, 3, 4, 5])
    root = masks_folder(tmp_path, lambda m: (np.arange(m.size).reshape(m.shape) % next(sizes)).astype(np.uint8))
    assert "a.6.png: its 9 values look like instance ids" in message("unetr_folder", root)
    assert "a.6.png: it has the values 8" in message("unetr_folder", root, classes=list("abcdefgh"))
    assert len(loaded("unetr_folder", root, classes=list("abcdefghi"))[0]) == 9


def test_a_wrong_layout_shows_the_right_one(tmp_path):
    assert "DIR/masks/1.png" in message("unetr_folder", classes_folder(tmp_path / "classes"))
    assert "unetr_folder" in message("vit_folder", masks_folder(tmp_path / "masks"))
    assert "DIR/cat/1.jpg" in message("vit_folder", tmp_path / "classes/cat")
    assert "--data.dir" in refused("--experiment=vit_folder", "--model.pretrained=none", f"--workdir={tmp_path}/run")


def test_large_images_train_on_crops_and_score_against_the_original_mask(tmp_path):
    from data.formats.tfds_store import tensorflow

    for i in range(5):
        labels = np.zeros((60 + i, 70), np.uint8)
        labels[10 + i : 25, 30:50] = 1
        save(
            np.where(labels[..., None], np.uint8([250, 20, 20]), photo(i, labels.shape)) // 2,
            tmp_path / f"data/images/{i}.png",
        )
        save(255 * labels, tmp_path / f"data/masks/{i}.png")
    flags = [
        "--experiment=unetr_folder",
        f"--data.dir={tmp_path}/data",
        "--model.pretrained=none",
        *TINY,
        EXACT,
        "--model.encoder.patch=4",
        "--model.features=4",
        "--data.size=16",
    ]
    ok("show", *flags, f"--output={tmp_path}/batch.png")
    assert Image.open(tmp_path / "batch.png").width > 1000
    rare = ["--task.balance_classes=true", "--task.losses.focal.weight=1"]
    assert (
        "cut into 16×16 crops"
        in ok(
            *flags, *rare, "--train.steps=60", "--train.eval_every=60", "--devices=1", f"--workdir={tmp_path}/run"
        ).err
    )
    model = kireji.load(tmp_path / "run")
    assert model.experiment.data.mask_values == ("0", "255") and model.experiment.task.class_weights[1] > 5
    (name,) = everything(model.experiment.data.load(), "valid", 1)
    truth, guess = (
        np.asarray(Image.open(tmp_path / "data" / name.replace("images", "masks"))) // 255,
        model.predict(tmp_path / "data" / name),
    )
    expected = jaccard_score(truth.ravel(), guess.ravel(), average="macro")
    assert (
        json.loads((tmp_path / "run/summary.json").read_text())["valid/mean_iou"] == pytest.approx(expected)
        and expected > 0.6
    )
    ok("export", f"--workdir={tmp_path}/run", f"--output={tmp_path}/saved", "--format=saved_model")
    served = tensorflow().saved_model.load(str(tmp_path / "saved"))
    np.testing.assert_array_equal(served.serve(images.read_image(tmp_path / "data" / name)[None])["mask"][0], guess)


@pytest.mark.parametrize("order", "<>")
def test_twelve_bit_colour_keeps_its_contrast(order, tmp_path):
    import tifffile

    deep = np.rint(np.asarray(photo(0)) / 255 * 4095).astype(np.uint16)
    tifffile.imwrite(
        tmp_path / "a.tif", deep, photometric="rgb", byteorder=order, compression="zlib" if order == "<" else None
    )
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 48, 40, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in deep)),
        b"IEND",
    ]
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    )
    for name in ("a.tif", "a.png"):
        np.testing.assert_array_equal(images.read_image(tmp_path / name), photo(0))
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png", white=65535), np.rint(deep / 257))


@pytest.mark.parametrize("place", ["seg_{split}/{label}", "{label}/{split}", "{split}/{split}/{label}"])
def test_splits_do_not_pass_for_classes(place, tmp_path):
    root = classes_folder(
        tmp_path, lambda c, stem: f"{place.format(label=c, split='test' if stem[-1] == '0' else 'train')}/{stem}.png"
    )
    assert "DIR/train/cat/1.jpg" in message("vit_folder", root)


def test_what_is_left_out_is_said_and_predictions_are_no_labels(tmp_path, capsys):
    clean = loaded("vit_folder", classes_folder(tmp_path))
    (tmp_path / "predictions.csv").write_text("file,label\ncat/c é.0.png,dog\n")
    (tmp_path / "notes.csv").write_text("file,diagnosis\n")
    (tmp_path / "cat/phone.HEIC").touch()
    np.testing.assert_equal(loaded("vit_folder", tmp_path), clean)
    assert re.search(r"(?s)1 .heic.*notes.csv has no header", capsys.readouterr().err)


def test_a_competitions_layout_and_copies_on_one_side(tmp_path, capsys):
    for i in range(20):
        save(photo(i // 2), tmp_path / f"train/{i}.png")
    save(photo(99), tmp_path / "test/0.png")
    (tmp_path / "train.csv").write_text("id,label\n" + "".join(f"{i},{i // 10}\n" for i in range(20)))
    (tmp_path / "test.csv").write_text("id\n0\n")
    assert {split: len(found) for split, found in loaded("vit_folder", tmp_path)[1].items()} == {
        "eval_train": 16,
        "valid": 4,
    }
    assert "identical" not in (err := capsys.readouterr().err) and "1 images have no row" in err


def test_a_folder_of_test_images_alone_can_be_scored(tmp_path):
    splits = source("vit_folder", dir=classes_folder(tmp_path / "test").parent, size=16, classes="ant,cat,dog").load()
    assert list(splits.present()) == ["test"] and set(splits.test.labels) == {1, 2}


@pytest.mark.parametrize(
    ("encode", "cause"),
    [
        (lambda m: m * (255 if m[0, 0] else 1), "0 and 255 where others have 0 and 1"),
        (lambda m: Image.fromarray(255 * m[::2, ::2]).resize((48, 40), Image.Resampling.BILINEAR), "or a resize"),
        (lambda m: 0 * m, "No mask marks anything"),
    ],
)
def test_naming_the_classes_switches_no_check_off(encode, cause, tmp_path):
    for classes in ("", "background,tumour"):
        assert cause in message("unetr_folder", masks_folder(tmp_path, encode, 2), classes=classes)
