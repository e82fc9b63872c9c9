"""Folders of labelled images: untidy ones equal clean ones, and broken ones get one message."""

import re
import struct
import unicodedata
import zlib

import numpy as np
import pytest

from tests.folders import NAMES, classes_folder, loaded, message
from tests.helpers import everything, photo, save, source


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
    assert splits.classes == ("cat", "dog") and [len(s) for s in splits.present().values()] == [16, 2, 2]
    assert re.search(r"train/cat/copy.png \(train\), like Validation/Cat/c é.0.png", capsys.readouterr().err)
    assert len(source("vit_folder", dir=root, size=16, allow="leaks").load().train) == 17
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
    np.testing.assert_equal(loaded("vit_folder", root, encoding=encoding), clean)
    if encoding != "utf-8":
        assert re.search(r"labels.csv is not utf-8 text.*data.encoding=cp1252", message("vit_folder", root))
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
