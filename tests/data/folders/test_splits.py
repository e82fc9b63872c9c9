"""Subjects and copies stay on one side, and a split that would flatter the scores is refused."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
from PIL import Image

import kireji
from kireji.data import identity
from kireji.data.unlabelled import pool
from tests.folders import mask, message
from tests.helpers import photo, save, source
from tests.medical import box, write_series


def pairs(root, names, first=0):
    for seed, name in enumerate(names, first):
        save(photo(seed), root / f"images/{name}.png")
        save(mask(seed), root / f"masks/{name}.png")
    return root


def sides(root, experiment="unetr_folder", **keys):
    """Each example's split, by its name."""
    splits = source(experiment, dir=root, size=16, **keys).load()
    return {found.name(i): split for split, found in splits.present().items() for i in range(len(found))}


def divided(found, subject_of):
    return {subject_of(a) for a in found for b in found if subject_of(a) == subject_of(b) and found[a] != found[b]}


@pytest.mark.parametrize(
    "name",
    [
        "patient{0:03d}_frame{1:02d}",
        "sub-{0:02d}_ses-{1}_T1w",
        "Subject {0:02d}/{1}",
        "IMG_{0:02d}_jpg.rf.{1}a0b1c2",
        "TCGA_CS_49{0:02d}_1996_{1}",
        "mouse{0:02d}_slide{1}",
        "patient{0:02d}_{1}_jpg.rf.a0b1c2",
    ],
)
def test_subjects_in_names_stay_on_one_side(name, tmp_path, capsys):
    names = {name.format(person, i): person for person in range(10) for i in range(4)}
    found = sides(pairs(tmp_path, names), test_fraction=0.2)
    assert len(found) == 40 and set(found.values()) == {"train", "valid", "test"}
    assert (
        not divided(found, lambda file: names[file[7:-4]]) and "Subjects:   by the pattern" in capsys.readouterr().err
    )
    assert divided(sides(tmp_path, test_fraction=0.2, find_subjects=False), lambda file: names[file[7:-4]])


@pytest.mark.parametrize(
    "name", ["{2}", "cat_{2:03d}", "IMG_202001{0:02d}_1200{1}", "2007_{2:06d}", "tile_{0}_{1}", "patient{2}_frame{1}"]
)
def test_ordinary_names_show_no_subject(name, tmp_path):
    root = pairs(tmp_path, [name.format(i // 4, i % 4, i) for i in range(20)])
    assert source("unetr_folder", dir=root, size=16).load().groups is None


@pytest.mark.parametrize("name", ["n0{0}/n0{0}_{1}.png", "person_{0}/{1}.png"])
def test_a_prefix_that_is_the_class_shows_no_subject(name, tmp_path):
    for i in range(18):
        save(photo(i), tmp_path / name.format(i % 3, i))
    assert len(sides(tmp_path, "vit_folder")) == 18


@pytest.mark.parametrize("name", ["A{0}7_{1:03d}", "000{0}_00{1}", "B{0}/slice{1}"])
def test_names_that_may_show_a_subject_are_refused_with_both_flags(name, tmp_path):
    names = {name.format(person, i): person for person in range(6) for i in range(3)}
    grouping, alone = message("unetr_folder", pairs(tmp_path, names)).splitlines()[-2:]
    assert alone.strip() == "data.find_subjects=false" and len(sides(tmp_path, find_subjects=False)) == 18
    found = sides(tmp_path, group_pattern=shlex.split(grouping)[0].removeprefix("data.group_pattern="))
    assert not divided(found, lambda file: names[file[7:-4]])


def test_given_splits_that_share_most_prefixes_are_refused_too(tmp_path):
    pairs(tmp_path / "train", [f"A{person}7_{i}" for person in range(6) for i in range(2)])
    pairs(tmp_path / "val", [f"A{person}7_3" for person in range(2)], first=20)
    assert len(sides(tmp_path)) == 14
    pairs(tmp_path / "val", [f"A{person}7_3" for person in range(6)], first=20)
    assert "data.find_subjects=false" in message("unetr_folder", tmp_path)


def test_augmented_files_stay_with_their_original(tmp_path):
    found = sides(pairs(tmp_path, [f"{i}{end}" for i in range(10) for end in ("", "_flipped", "_rot90_aug2")]))
    assert len(found) == 30 and not divided(found, lambda name: name[7])


def test_a_column_of_patients_gives_the_subjects(tmp_path):
    for i in range(20):
        save(photo(i), tmp_path / f"{i}.png")
    rows = (f"{i},{'ab'[i % 2]},P{i // 2}" for i in range(20))
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,Patient ID", *rows]))
    assert not divided(sides(tmp_path, "vit_folder"), lambda name: int(name[:-4]) // 2)
    assert divided(sides(tmp_path, "vit_folder", find_subjects=False), lambda name: int(name[:-4]) // 2)


def test_the_patient_in_a_dicom_header_is_the_subject(tmp_path):
    for i in range(12):
        image = SimpleITK.GetImageFromArray(box(i)[0].T)
        write_series(tmp_path / f"{'ab'[i % 2]}/series{i}", image, patient=f"P{i // 2}")
    splits = source("vit_folder", dir=tmp_path, size=16).load()
    assert splits.groups == {f"{'ab'[i % 2]}/series{i}": f"p{i // 2}" for i in range(12)}


def test_unlabelled_series_of_a_scored_patient_are_left_out(tmp_path):
    for i in range(24):
        image = SimpleITK.GetImageFromArray(box(i)[0].T + np.random.default_rng(i).integers(0, 300, (6, 10, 8)))
        write_series(
            tmp_path / ("more" if i >= 12 else f"own/{'ab'[i % 2]}") / f"s{i}", image, patient=f"P{i % 12 // 2}"
        )
    data = source("vit_folder", dir=tmp_path / "own", size=16, unlabelled=tmp_path / "more")
    splits = data.load()
    pooled = pool.gather(replace(data, **splits.inferred), splits, "needed").examples
    assert len(pooled) == 12 - len(splits.valid) < 12


def test_copies_of_test_images_and_their_subjects_leave_training(tmp_path):
    pairs(tmp_path / "train", [f"im{i}" for i in range(20)])
    pairs(tmp_path / "test", ["same"])
    save(photo(1).resize((96, 80)), tmp_path / "test/images/again.jpg", quality=75)
    save(mask(1).repeat(2, 0).repeat(2, 1), tmp_path / "test/masks/again.png")
    found = sides(tmp_path)
    assert len(found) == 20 and not {"train/images/im0.png", "train/images/im1.png"} & found.keys()
    assert len(sides(tmp_path, allow="leaks")) == 22

    pairs(tmp_path / "b/train", [f"patient{i // 2}_{i}" for i in range(20)])
    pairs(tmp_path / "b/val", ["patient0_30"], first=30)
    assert [name for name in sides(tmp_path / "b") if "patient0" in name] == ["val/images/patient0_30.png"]
    pairs(tmp_path / "b/val", [f"patient{i}_4{i}" for i in range(8)], first=40)
    assert "data.find_subjects=false" in message("unetr_folder", tmp_path / "b")


def test_copies_join_their_groups_but_blank_images_do_not(tmp_path):
    for person in range(20):
        pairs(tmp_path, [f"p{person}_0"], first=person % 10)
        save(np.zeros((40, 48), np.uint8), tmp_path / f"images/p{person}_1.png")
        save(mask(0) * 0, tmp_path / f"masks/p{person}_1.png")
    found = sides(tmp_path, group_pattern=r"p\d+")
    assert not divided(found, lambda name: int(name[8:-6]) % 10) and list(found.values()).count("valid") == 8


def test_pictures_that_all_look_alike_are_no_copies():
    rng = np.random.default_rng(0)
    parts = [np.asarray(photo(0)) + rng.integers(0, 20, (40, 48, 3), np.uint8) for _ in range(40)]
    parts.append(parts[3] + np.uint8(1))
    ids, signatures = (np.array([f(part) for part in parts]) for f in (identity.content_id, identity.signature))
    assert (signatures @ signatures.T).min() > 0.99 and set(identity.copies(ids, signatures)) == {(3, 40), (40, 3)}


def test_an_id_ignores_the_format_but_no_pixel():
    grey = np.asarray(photo(0).convert("L"))
    changed = grey.copy()
    changed[3, 3] += 1
    forms = [grey[..., None], np.asarray(Image.fromarray(grey).convert("RGB")), changed[..., None]]
    first, second, third = map(identity.content_id, forms)
    assert first == second != third


def test_a_held_out_split_needs_foreground(tmp_path):
    pairs(tmp_path, [f"im{i}" for i in range(20)])
    for i in range(20):
        save(mask(i, 2) * (i == 7), tmp_path / f"masks/im{i}.png")
    assert "No validation mask marks anything" in message("unetr_folder", tmp_path)
    save(mask(8, 2), tmp_path / "masks/im8.png")
    found = sides(tmp_path)
    assert {found["images/im7.png"], found["images/im8.png"]} == {"train", "valid"}
    with pytest.raises(kireji.UserError, match="No validation mask"):
        sides(tmp_path, fold=2)
