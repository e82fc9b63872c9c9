"""Tables of one class an image: however they are saved, they give the right labels or a message."""

import re
import zipfile

import pytest

import kireji
from kireji.data.folders.table import ENCODING, read_table
from tests.folders import message
from tests.helpers import photo, save
from tests.tables import COUNT, labels, load, names, pictures, tabled, workbook

OK_BAD = ["ok", "bad"] * 5
ROWS = [("file", "label"), *((f"p{i}.png", label) for i, label in enumerate(OK_BAD))]


def batches(root):
    """Folders that would pass for classes."""
    for i in range(COUNT):
        save(photo(i, (8, 8)), root / f"batch{i // 5}/p{i}.png")
    return root


def test_a_workbook_wins_over_folders_wherever_its_table_lies(tmp_path):
    shifted = [("Name", "Inspection, 2026"), (), *((None, *row) for row in ROWS)]
    workbook(batches(tmp_path) / "Labels.XLSX", notes=[("name",), ("by eye",)], data=shifted)
    (tmp_path / "~$Labels.XLSX").write_text("Excel's lock")
    (tmp_path / "notes.csv").write_text("anything")
    assert labels(tmp_path) == OK_BAD
    assert labels(tmp_path, use_table=False) == ["batch0"] * 5 + ["batch1"] * 5


def test_sheets_are_splits_or_one_is_named(tmp_path):
    workbook(pictures(tmp_path) / "a.xlsx", Train=ROWS[:9], Val=[ROWS[0], *ROWS[9:]])
    assert names(load("vit_folder", tmp_path).valid) == ["images/p8.png", "images/p9.png"]
    workbook(tmp_path / "a.xlsx", first=ROWS, second=[ROWS[0], *((file, f"{label}2") for file, label in ROWS[1:])])
    assert re.search("first, second.*data.sheet", message("vit_folder", tmp_path))
    tabled(tmp_path, "file,label", OK_BAD)
    assert labels(tmp_path, sheet="Second") == ["ok2", "bad2"] * 5


@pytest.mark.parametrize("damage", ["cut", "empty", "text", "sheet"])
def test_a_damaged_workbook_gets_one_message_that_names_it(damage, tmp_path):
    path = workbook(batches(tmp_path) / "labels.xlsx", data=ROWS)
    if damage == "sheet":
        with zipfile.ZipFile(path) as book:
            members = {name: book.read(name) for name in book.namelist()}
        with zipfile.ZipFile(path, "w") as book:
            for name, content in members.items():
                book.writestr(name, content[:-300] if "sheet1" in name else content)
    else:
        path.write_bytes({"cut": path.read_bytes()[:-200], "empty": b"", "text": b"file,label\n"}[damage])
    assert f"{path} is damaged" in message("vit_folder", tmp_path)


def test_an_older_workbook_is_not_passed_over_in_silence(tmp_path, capsys):
    (batches(tmp_path) / "labels.xls").touch()
    load("vit_folder", tmp_path)
    assert re.search("Warning.*labels.xls.*Save it as .xlsx", capsys.readouterr().err)


def test_the_encoding_is_named_and_never_guessed(tmp_path):
    tabled(tmp_path, "file,label", ["良品", "不良"], "b{i}/p{i}.png", encoding="shift_jis")
    assert re.search("labels.csv is not utf-8.*data.encoding=", message("vit_folder", tmp_path))
    assert labels(tmp_path, encoding="shift_jis") == ["良品", "不良"] * 5
    assert "no text encoding called 'jis9'" in message("vit_folder", tmp_path, encoding="jis9")


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("file,label", ["1", "2.0", "01", "2.00", "1E+00", "２"], ["1", "2"]),
        ("file;label", ["1,0", "2,0"], ["1", "2"]),
        ("file,label", ["1.1", "1.10"], ["1.1", "1.10"]),
        ("file,label", ["1E1", "10"], ["1E1", "10"]),
        ("file,label", ["not ok", "ok", "not\u00a0ok", "OK.", "not ok", "ok\0"], ["not ok", "ok"]),
        ("file,label", ['"crack, deep"', "none"], ["crack, deep", "none"]),
        ("image,MEL,NV,UNK", ["0.0,1.0,0.0", "1.0,0.0,0.0"], ["NV", "MEL"]),
        ("image,age,A+,A-", ["31,TRUE,FALSE", "40,false,true"], ["A+", "A-"]),
        ("image,NA,EU", ["x,", ",X"], ["NA", "EU"]),
    ],
)
def test_labels_however_they_are_spelled(header, cells, expected, tmp_path, capsys):
    assert labels(tabled(tmp_path, header, cells)) == expected * 5
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("file,label", ["ok", "crack, deep"], r"(?s)more cells.*line 3: p1.png,crack,deep.*quotation marks"),
        ("file,label", [*OK_BAD[:8], '"ok', "bad"], r"line 10: a quotation mark"),
        ("file,label", ["ok", "bad", "NA"], r"(?s)line 4.*no label \(NA\).*missing_labels=skip.*data.classes"),
        ("file,a,b", ["1,0", "0,1"] * 4 + ["1,1", "0,0"], r"line 10.*both 'a' and 'b'\n.*line 11.*no label"),
        ("file,a,b", ["1,0", "0,1"] * 4 + ["1,0", "0,2"], r"line 11.*'2' under b"),
        ("file,a,b", ["1,1", "0,1"], "vit_multilabel"),
        ("file,target", [f"{i}.5" for i in range(10)], "10 different numbers.*vit_regression.*num_classes=10"),
        ("file,age", [f"{20 + i}" for i in range(10)], "only: file, age.*vit_regression"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line_and_a_remedy(header, cells, expected, tmp_path):
    assert re.search(expected, message("vit_folder", tabled(tmp_path, header, cells)))


def test_a_missing_label_is_skipped_or_declared_a_class(tmp_path):
    tabled(tmp_path, "file,label", ["ok", "bad", "ok", "bad", "NA"])
    assert labels(tmp_path, missing_labels="skip") == OK_BAD[:8]
    assert labels(tmp_path, classes="ok,bad,NA").count("NA") == 2


@pytest.mark.parametrize("cells", [["a|b", "c"], ['"a,b"', '"b,a"'], ["a b", "a", "b"]])
def test_several_labels_in_a_cell_point_to_their_experiment(cells, tmp_path, capsys):
    refusal = message("vit_folder", tabled(tmp_path, "file,label", cells))
    assert re.search("several labels.*vit_multilabel.*data.allow=labels", refusal)
    load("vit_folder", tmp_path, allow="labels")
    assert re.search("Warning.*several labels.*vit_multilabel", capsys.readouterr().err)


def test_an_odd_label_among_numbers_is_refused(tmp_path):
    assert "'1?' is not plainly one" in message(
        "vit_folder", tabled(tmp_path, "file,label", ["0", "1", "0", "1", "1?"])
    )
    assert load("vit_folder", tmp_path, allow="labels").classes == ("0", "1", "1?")


def test_many_whole_numbers_train_as_classes_with_a_pointer(tmp_path, capsys):
    rows = "".join(f"p{i},{20 + i // 3}\n" for i in range(36))
    (pictures(tmp_path, count=36) / "ages.csv").write_text(f"id,target\n{rows}")
    assert len(load("vit_folder", tmp_path).classes) == 12
    assert "vit_regression" in capsys.readouterr().err
    load("vit_folder", tmp_path, num_classes=12)
    assert "vit_regression" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "file"),
    [
        ("images/p{i}.png", "D:\\study\\images\\p{i}.png"),
        ("images/p{i}.png", "\\\\server\\share\\raw\\P{i}.PNG"),
        ("s{i}/scan{i}.png", "/home/them/s{i}/scan{i}.png"),
        ("data/p{i}.png", "/mnt/data/data/p{i}.png"),
        ("images/p {i}.png", "file:///C:/my%20study/p%20{i}.png"),
        ("images/00{i}.png", "{i}"),
        ("images/00{i}.png", "{i}.0"),
        ("images/{i}.png", "0{i}.png"),
    ],
)
def test_files_are_found_by_the_longest_ending_or_by_number(place, file, tmp_path):
    assert labels(tabled(tmp_path, "file,label", OK_BAD, place, file)) == OK_BAD


def test_a_namesake_is_never_taken_for_a_missing_file(tmp_path):
    tabled(tmp_path, "file,label", OK_BAD, "site1/p{i}.png", "D:/study/site1/p{i}.png")
    for name in ("site2/other.png", "site1/07.png", "site2/007.png"):
        save(photo(50), tmp_path / name)
    with (tmp_path / "labels.csv").open("a") as file:
        file.write("D:/study/site2/p0.png,ok\nD:/study/site3/p0.png,ok\n7,ok\n")
    faults = r"line 12: no files match.*\n.*line 13: only site1/p0.png.*\n.*line 14: 2 files match"
    assert re.search(faults, message("vit_folder", tmp_path))


def test_a_table_of_groups_is_not_taken_for_labels(tmp_path):
    rows = "".join(f"p{i}.png,{i // 2}\n" for i in range(COUNT))
    (tabled(tmp_path, "file,label", OK_BAD) / "groups.csv").write_text(f"file,group\n{rows}")
    assert labels(tmp_path, group_table="groups.csv") == OK_BAD


def test_a_group_is_one_however_it_is_spelled(tmp_path):
    cells = [f"{label},{i // 2}{'.0' * (i % 2)}" for i, label in enumerate(OK_BAD)]
    tabled(tmp_path, "file,label,patient", cells)
    for fold in range(5):
        valid = names(load("vit_folder", tmp_path, group_column="patient", fold=fold).valid)
        assert len(valid) == 2 and len({int(name[-5]) // 2 for name in valid}) == 1


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("JPEGImages", "SegmentationClass"),
        ("images", "masks"),
        ("training/images", "training/1st_manual"),
        ("leftImg8bit/train/town", "gtFine/train/town"),
    ],
)
def test_a_segmentation_layout_points_to_its_experiment(images, masks, tmp_path):
    for folder in (images, masks):
        pictures(tmp_path, folder + "/{i}.png", 2)
    assert re.search("images and their masks.*unetr_auto", message("vit_folder", tmp_path))


@pytest.mark.parametrize(("image", "mask"), [("{i}.png", "{i}_mask.png"), ("images/{i}.png", "masks/{i}.png")])
def test_masks_inside_class_folders_are_left_out(image, mask, tmp_path, capsys):
    for place in (f"mask/{image}", f"no_mask/{image}", f"mask/{mask}"):
        pictures(tmp_path, place, 5)
    assert len(labels(tmp_path)) == 10
    assert "Leaving out 5 files that look like the masks" in capsys.readouterr().err
    assert len(labels(tmp_path, keep_masks=True)) == 15


def test_the_row_reader_finds_the_header_and_keeps_long_cells(tmp_path):
    runs = "1 2 " * 50_000 + "3 4"
    path = tmp_path / "runs.csv"
    path.write_text(f'Exported;today\n\n Image ID ;Encoded Pixels\n"a\nb";{runs}\n;\nc\n')
    table = read_table(path, ENCODING, [("imageid",), ("rle", "encodedpixels")])
    assert table.rows == [(4, ["a\nb", runs]), (7, ["c", ""])] and table.column("rle", "encoded_pixels") == 1
    with pytest.raises(kireji.UserError, match="runs.csv has no header with a column `patient`"):
        read_table(path, ENCODING, [("patient",)])


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,img_name,label", "{other},{i}.png,{label}"),
        ("id,fname,label", "row{i},{i},{label}"),
        ("id,image_url,label", "{i},https://example.org/upload{other}.png,{label}"),
    ],
)
def test_an_id_gives_way_to_a_column_that_names_the_files(header, row, tmp_path):
    rows = [row.format(i=i, other=COUNT - 1 - i, label="ab"[i % 2]) for i in range(COUNT)]
    (pictures(tmp_path, "images/{i}.png") / "labels.csv").write_text("\n".join([header, *rows]))
    assert labels(tmp_path) == ["a", "b"] * 5
