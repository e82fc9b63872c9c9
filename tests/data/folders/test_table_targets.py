"""Tables of several labels an image, and of numbers."""

import re
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pytest

from kireji.data.folders.labels import spelling
from tests.folders import message
from tests.helpers import source
from tests.tables import COUNT, load, names, pictures, tabled, targets, workbook

MULTI, VALUES = "vit_multilabel", "vit_regression"
CAT_DOG = [[1, 1], [1, 0], [0, 1], [0, 0], [1, 1]] * 2


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Image Index,Finding Labels,Age", ["cat|dog,3", "cat,4", "dog,5", "No Finding,6", "Dog | cat,7"]),
        ("file,tags", ["cat dog", "cat", "dog", "", "dog  cat"]),
        ("file,animals", ['"cat, dog"', "cat", "dog", "none", '"dog,cat,"']),
        ("file,labels", ["\"['cat', 'dog']\"", "['cat']", "['dog']", "[]", "\"['dog', 'cat']\""]),
        ("file,label", ["cat;dog", "cat", "dog", "-", "dog;cat"]),
        ("file,cat,age,dog", ["1,3,1", "1.0,4,0.0", "0,5,1", "0,6,0", "1,7,1"]),
        ("file,cat,dog", ["1,1", "1,-1", "-1,1", "-1,-1", "1,1"]),
        ("file;cat;dog", ["x;x", "X;", ";x", ";", "x;x"]),
        ("file\tcat\tdog", ["yes\tYes", "yes\tno", "no\tyes", "no\tno", "TRUE\tTRUE"]),
    ],
)
def test_each_form_of_table_gives_the_same_labels(header, cells, tmp_path):
    assert targets(MULTI, tabled(tmp_path, header, cells)) == (("cat", "dog"), CAT_DOG)
    first = load(MULTI, tmp_path)
    stored = replace(source(MULTI, dir=tmp_path, size=16), classes=first.classes, **first.inferred)
    assert stored.load().fingerprint() == first.fingerprint()


def test_a_row_for_each_label_and_labels_with_spaces(tmp_path):
    rows = [f"p{i},{name}\n" for i in range(COUNT) for name in ("big cat", "big dog", "cat", "dog")[: 1 + i % 4]]
    (pictures(tmp_path) / "a.csv").write_text("id,label\n" + "".join(rows))
    classes, found = targets(MULTI, tmp_path)
    assert classes == ("big cat", "big dog", "cat", "dog") and [sum(row) for row in found[:4]] == [1, 2, 3, 4]
    assert targets(MULTI, tmp_path, classes="dog,big dog")[1][:4] == [[0, 0], [0, 1], [0, 1], [1, 1]]
    assert "Did you mean dog?" in message(MULTI, tmp_path, classes="dogs")


def test_a_table_in_each_splits_folder(tmp_path):
    for split, count in {"train": 4, "valid": 2, "test": 3}.items():
        rows = "".join(f"{i}.png, {i % 2}, 1\n" for i in range(count))
        (pictures(tmp_path, split + "/{i}.png", count) / split / "_classes.csv").write_text(f"filename, a, b\n{rows}")
    splits = load(MULTI, tmp_path, allow="leaks")
    assert splits.sizes() == "train 4, valid 2, test 3" and names(splits.valid) == ["valid/0.png", "valid/1.png"]


def test_a_cell_that_says_neither_yes_nor_no_is_not_guessed(tmp_path):
    tabled(tmp_path, "file,a,b", ["1,0", "0,1", "1,1", "1,", "-1,1"])
    assert re.search(r"(?s)line 5.*blank under b.*line 6.*-1 under a.*=skip.*=absent", message(MULTI, tmp_path))
    assert targets(MULTI, tmp_path, missing_labels="skip")[1] == [[1, 0], [0, 1], [1, 1]] * 2
    assert targets(MULTI, tmp_path, missing_labels="absent")[1][3:5] == [[1, 0], [0, 1]]


def test_a_rare_label_is_in_training_and_validation(tmp_path):
    tabled(tmp_path, "file,labels", ["common|rare"] * 2 + ["common"] * 8)
    for fold in range(2):
        valid = names(load(MULTI, tmp_path, folds=2, fold=fold).valid)
        assert len({"images/p0.png", "images/p1.png"} & set(valid)) == 1


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{
            "1,234.5": 1234.5,
            "1.234,5": 1234.5,
            "1\u00a0234,5": 1234.5,
            "1'234.5": 1234.5,
            "1.234.567": 1234567,
        }.items(),
        *{"1,23,456": 123456, "0,125": 0.125, "1234,567": 1234.567, ".5": 0.5, "5.": 5, "１２．５": 12.5}.items(),
        *{"−3": -3, "(3.5)": -3.5, "3-": -3, "+3": 3, "1,5E-03": 0.0015, "-$1,200.50": -1200.5, "12 kg": 12}.items(),
    ],
)
def test_a_number_has_one_value_whatever_its_table_does(text, value):
    assert [spelling.parse_number(text).value(mark) for mark in (None, ".", ",")] == [value] * 3


@pytest.mark.parametrize("text", ["<5", "about 3", "1/2", "1-2", "12:30", "2026-01-02", "1.2.3", "1 2", "inf", "--1"])
def test_what_is_not_one_number_is_none(text):
    assert spelling.parse_number(text) is None


@pytest.mark.parametrize(
    ("header", "cells", "keys", "expected"),
    [
        ("file;kg", ["1.250", "2,5"], {}, [1250, 2.5]),
        ("file;kg", ["1.250", "2.5"], {}, [1.25, 2.5]),
        ("file;kg", ["1,250", "2"], {"decimal": "point"}, [1250, 2]),
        ("file;kg", ["1,250", "2"], {"decimal": "comma"}, [1.25, 2]),
        ("file,kg", ["1.250", "2.500"], {}, [1.25, 2.5]),
    ],
)
def test_a_number_with_two_readings_is_settled_aloud(header, cells, keys, expected, tmp_path, capsys):
    assert targets(VALUES, tabled(tmp_path, header, cells), **keys) == (("kg",), [[value] for value in expected] * 5)
    assert keys or f"1.250 is read as {expected[0]}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("file;kg", ["2", "1.250"], "line 3: '1.250' may be 1.25 or 1250.*data.decimal=point"),
        ("file,kg", ["2", '"1,250"'], "line 3: '1,250' may be 1250 or 1.25"),
        ("file;kg", ["2.5", "2,5", "1,250"], "line 4: '1,250' may be"),
        ("file,kg", ["2,5"], "more cells than its header"),
        ("file,mass", ["2 kg", "3 kg", "900 g"], "line 4.*'900 g'.*the unit kg"),
        ("file,target", ["2", "3", "<1"], "line 4.*'<1' under target, which is not a number"),
        ("file,target", ["2", "1e99"], "line 3.*not a number"),
        ("file,target", ["2", "NaN", "#DIV/0!", ""], r"(?s)line 3.*line 4.*line 5.*missing_labels=skip"),
        ("file,age,weight", ["2,3"], "several columns of numbers: age, weight.*data.label_column"),
        ("file,label", ["cat"], "no column of numbers.*vit_auto"),
    ],
)
def test_a_doubtful_number_is_refused(header, cells, expected, tmp_path):
    assert re.search(expected, message(VALUES, tabled(tmp_path, header, cells)))


def test_ids_are_not_taken_for_the_value(tmp_path):
    tabled(tmp_path, "file,PatientID,site_id,fold,acid", ["7,1,0,2.5", "8,2,1,3"])
    assert targets(VALUES, tmp_path) == (("acid",), [[2.5], [3]] * 5)


def test_a_workbooks_numbers_are_taken_as_they_are_stored(tmp_path):
    rows = [(i, "note", 1.125 + i, -i) for i in range(COUNT)]
    workbook(pictures(tmp_path, "images/00{i}.png") / "a.xlsx", data=[("id", "label", "x", "y"), *rows])
    assert targets(VALUES, tmp_path, label_columns="y,x") == (("y", "x"), [[y, x] for *_, x, y in rows])
    assert targets(VALUES, tmp_path, classes="x")[1] == [[x] for *_, x, _ in rows]


@pytest.mark.parametrize(("experiment", "header"), [(VALUES, "file,target"), (MULTI, "file,a")])
def test_one_changed_target_changes_the_fingerprint(experiment, header, tmp_path):
    before = load(experiment, tabled(tmp_path, f"{header},split", ["1,train"] * 8 + ["1,val", "0,val"]))
    after = load(experiment, tabled(tmp_path, f"{header},split", ["1,train"] * 8 + ["0,val", "0,val"]))
    assert before.sizes() == after.sizes() and before.fingerprint() != after.fingerprint()


def test_validation_takes_its_share_of_each_range_of_values(tmp_path):
    (pictures(tmp_path, count=100) / "a.csv").write_text("id,value\n" + "".join(f"p{i},{i}\n" for i in range(100)))
    valid = load(VALUES, tmp_path).valid
    assert np.histogram(valid.arrays["targets"][valid.stored], 4, (0, 100))[0].tolist() == [5] * 4


def test_a_formula_with_no_saved_result_is_not_a_blank(tmp_path, capsys):
    rows = [[f"p{i}", "cat" if i else '=IF(TRUE,"","dog")', "=1+1"] for i in range(COUNT)]
    path = workbook(pictures(tmp_path) / "labels.xlsx", a=[["file", "labels", "notes"], *rows])
    assert "row 2: images/p0.png has no label (a formula with no saved result)" in message(MULTI, tmp_path)
    assert "11 formulas with no saved result, such as B2" in capsys.readouterr().err

    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name) for name in book.namelist()}
    with zipfile.ZipFile(path, "w") as book:  # As Excel saves a result of empty text.
        for name, content in parts.items():
            book.writestr(name, content.replace(b'<c r="B2">', b'<c r="B2" t="str">'))
    assert targets(MULTI, tmp_path) == (("cat",), [[0]] + [[1]] * 9)


def test_a_merged_cell_labels_all_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Pets"], ["file", "labels"], *([f"p{i}", "cat" if i < 4 else "dog"] for i in range(COUNT))]:
        book.active.append(row)
    for cells in ("A1:C1", "B3:B6", "B7:B14"):
        book.active.merge_cells(cells)
    book.save(pictures(tmp_path) / "labels.xlsx")
    assert targets(MULTI, tmp_path) == (("cat", "dog"), [[1, 0]] * 4 + [[0, 1]] * 6)


def test_numbers_between_spaces_are_labels_though_none_recurs(tmp_path):
    classes, found = targets(MULTI, tabled(tmp_path, "Id,Target", ["16 0", "7 1"]))
    assert classes == ("0", "1", "7", "16") and found[:2] == [[1, 0, 0, 1], [0, 1, 1, 0]]
