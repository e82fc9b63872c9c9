"""Classifiers read drawings, radiographs, newer formats and lists without a header."""

import imagecodecs
import numpy as np
import openpyxl
import pytest
from PIL import Image

import kireji
from kireji.data.formats import images
from tests import exported
from tests.helpers import everything, source


def examples(root, experiment="vit_folder", **keys):
    splits = source(experiment, dir=root, size=64, **keys).load()
    return splits.classes, everything(splits, "eval_train") | everything(splits, "valid")


@pytest.mark.parametrize(("ink", "mode"), [(0, "RGBA"), (0, "LA"), (0, "P"), (255, "RGBA")])
def test_a_drawing_is_seen_on_paper(ink, mode, tmp_path):
    exported.ink_on_transparency(tmp_path)
    expected = {}
    for path in tmp_path.glob("*/*.png"):
        drawing = Image.new("RGBA", (64, 64), (ink,) * 3)
        drawing.putalpha(Image.open(path).getchannel("A"))
        drawing.convert(mode).save(path)
        paper = Image.new("RGBA", (64, 64), (255 - ink,) * 3)
        expected[f"{path.parent.name}/{path.name}"] = np.asarray(Image.alpha_composite(paper, drawing).convert("RGB"))
    np.testing.assert_equal({name: pixels for name, (pixels, _) in examples(tmp_path)[1].items()}, expected)


def test_radiographs_are_images(tmp_path):
    exported.radiographs_in_dicom(tmp_path)
    classes, found = examples(tmp_path)
    assert classes == ("normal", "opacity") and len(found) == 10
    pixels, label = found["images/p3.dcm"]
    assert label == 1 and np.corrcoef(pixels[..., 0].ravel(), exported.grey(3).ravel())[0, 1] > 0.9999


@pytest.mark.parametrize("suffix", [".jp2", ".jxl", ".avif", ".ppm", ".tga"])
def test_further_formats(suffix, tmp_path):
    path, pixels = tmp_path / f"a{suffix}", exported.photo(0)
    if suffix in (".jp2", ".jxl"):
        pixels = pixels * np.uint16(16)
        imagecodecs.imwrite(path, pixels, **({"reversible": True} if suffix == ".jp2" else {"lossless": True}))
    else:
        exported.save(pixels, path, quality=100, subsampling="4:4:4")
    assert suffix in images.SUFFIXES
    np.testing.assert_allclose(images.read_raster(path).values, pixels, atol=3 * (suffix == ".avif"))


LISTS = {
    "labels.csv": "{}  {}\n",
    "list.txt": "{} {}\r\n",
    "labels.tsv": "{}\t{}\t\n",
    "semicolons.csv": '"{}";"{}"\n\n',
    "commas.csv": "{}, {}\r",
    "sheet.xlsx": None,
}


@pytest.mark.parametrize("name", LISTS)
def test_a_list_needs_no_header(name, tmp_path):
    rows = [(f"images/my cell {i}.png", ("sick cell", "well")[i % 2]) for i in range(10)]
    for i, (file, _) in enumerate(rows):
        exported.save(exported.photo(i), tmp_path / file)
    (tmp_path / "README.txt").write_bytes("Données".encode("cp1252"))
    if LISTS[name]:
        (tmp_path / name).write_text("".join(LISTS[name].format(*row) for row in rows), "utf-8-sig", newline="")
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(tmp_path / name)
    classes, found = examples(tmp_path)
    assert {file: classes[label] for file, (_, label) in found.items()} == dict(rows)


def test_a_list_for_each_split_and_of_numbers(tmp_path):
    exported.table_without_header(tmp_path)
    assert examples(tmp_path)[0] == ("0", "1")
    (tmp_path / "labels.csv").unlink()
    for name, numbers in {"train.txt": range(7), "val.txt": range(7, 10)}.items():
        (tmp_path / name).write_text("".join(f"cell{i} {i / 4}\n" for i in numbers))
    valid = everything(source("vit_regression", dir=tmp_path, size=16).load(), "valid")
    assert {name: value.item() for name, (_, value) in valid.items()} == {
        f"images/cell{i}.png": i / 4 for i in (7, 8, 9)
    }
    (tmp_path / "train.txt").write_text("cell1 0.5\n", "utf-16")
    with pytest.raises(kireji.UserError, match="train.txt is not utf-8"):
        examples(tmp_path, "vit_regression")
