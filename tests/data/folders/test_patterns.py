from pathlib import Path

import pytest

import kireji
from kireji.data.folders.patterns import Pattern, pair
from kireji.data.folders.proposals import advice, propose

SUFFIXES = (".png", ".jpg", ".tif", ".gif", ".nii", ".nii.gz")
ROOT = Path("root")


def paired(names, images, masks):
    return pair(ROOT, names, Pattern(images, SUFFIXES), Pattern(masks, SUFFIXES))


def pairs(pairing):
    return {entry.name: entry.mask.relative_to(ROOT).as_posix() for entry in pairing.entries}


@pytest.mark.parametrize(
    ("pattern", "name", "fields"),
    [
        ("{split}/images/{id}_*.tif", "Training/images/2_1_training.TIF", {"split": "Training", "id": "2_1"}),
        ("{group}_{id}.png", "p1_frame_2.png", {"group": "p1", "id": "frame_2"}),
        ("{id}_{channel}.*", "p1_f1_0000.nii.gz", {"id": "p1_f1", "channel": "0000"}),
        (".\\scans\\{id}", "scans/a.b.nii.gz", {"id": "a.b"}),
        ("{id}/{id}_t1.nii*", "c1/c1_t1.nii.gz", {"id": "c1"}),
        ("set [1] (a+b)/{id}.png", "set [1] (a+b)/x.png", {"id": "x"}),
        ("{id}/{id}_t1.nii", "c1/c2_t1.nii", None),
        ("*/{id}.png", "a/b/c.png", None),
        ("{id}.png", "a.png.jpg", None),
        ("{split}/{id}.png", "trainannot/a.png", None),
    ],
)
def test_fields(pattern, name, fields):
    assert Pattern(pattern, SUFFIXES).match(name) == fields


@pytest.mark.parametrize("pattern", ["images/*.png", "{id}/{split.png", "/data/{id}.png", "../{id}.png"])
def test_a_wrong_pattern_is_refused(pattern):
    with pytest.raises(kireji.UserError, match="The pattern"):
        Pattern(pattern)


def test_every_shared_field_pairs():
    names = ["x/val/p1/1.png", "x/val/p2/1.png", "x/train/p1/1.png", "x/extra/p1/1.png"]
    names += ["y/validation/P2/1.png", "y/validation/p1/1.png", "y/test/p1/1.png"]
    found = paired(names, "x/{split}/{group}/{id}.png", "y/{split}/{group}/{id}.png")
    assert pairs(found) == {"x/val/p1/1.png": "y/validation/p1/1.png", "x/val/p2/1.png": "y/validation/P2/1.png"}
    assert [(entry.split, entry.group) for entry in found.entries] == [("valid", "p1"), ("valid", "p2")]
    assert [entry.name for entry in found.unmasked] == ["x/train/p1/1.png"]
    assert found.unused == [ROOT / "y/test/p1/1.png"]
    assert found.unknown_split == ["x/extra/p1/1.png"]


def test_folders_of_any_depth_pair():
    names = ["x/1.jpg", "x/a/b/1.jpg", "y/1.png", "y/a/b/1.png"]
    assert pairs(paired(names, "x/**/{id}.*", "y/**/{id}.*")) == {"x/1.jpg": "y/1.png", "x/a/b/1.jpg": "y/a/b/1.png"}
    assert "several masks" in paired(names, "x/{id}.*", "y/**/{id}.*").problems[0]


def test_a_file_that_fits_both_patterns_belongs_to_the_more_specific():
    assert pairs(paired(["a.png", "a_m.png"], "{id}.png", "{id}_m.*")) == {"a.png": "a_m.png"}
    assert pairs(paired(["a.png", "a_raw.png"], "{id}_raw.png", "{id}.png")) == {"a_raw.png": "a.png"}


def test_channels_are_ordered_and_must_be_complete():
    found = paired(["a_10.nii", "a_2.nii", "a_seg.nii", "b_2.nii", "b_seg.nii"], "{id}_{channel}.nii", "{id}_seg.nii")
    assert found.channels == ("2", "10")
    assert [entry.files for entry in found.entries] == [(ROOT / "a_2.nii", ROOT / "a_10.nii")]
    assert found.problems == ["root/b_2.nii: its case has the channels 2, but the dataset has 2, 10"]


@pytest.mark.parametrize(
    ("image", "mask", "others"),
    [
        ("{s}/images/{i}_{s}.tif", "{s}/1st_manual/{i}_manual1.gif", []),
        ("{s}/0001TP_{i}.jpg", "{s}annot/0001TP_{i}.png", []),
        ("left/{s}/town{t}/town{t}_{i}_left.png", "gtFine/{s}/town{t}/town{t}_{i}_gtFine_ids.png", []),
        ("img/img00{i}.nii.gz", "label/label00{i}.nii.gz", []),
        ("photo_{i}.png", "gt_{i}.png", ["logo.png"]),
        ("case_{i}/imaging.nii.gz", "case_{i}/segmentation.nii.gz", []),
        ("B_{i}/B_{i}_flair.nii", "B_{i}/B_{i}_seg.nii", ["B_{i}/B_{i}_t1.nii", "B_{i}/B_{i}_t2.nii"]),
        ("B_Training_{i}/B_Training_{i}_flair.nii", "B_Training_{i}/B_Training_{i}_seg.nii", []),
    ],
)
def test_the_first_proposal_pairs_every_file_rightly(image, mask, others):
    values = [{"s": "train" if i < 8 else "test", "i": i + 10, "t": i % 3} for i in range(12)]
    names = sorted({name.format(**value) for value in values for name in (image, mask, *others)})
    found = paired(names, *propose(names, SUFFIXES, channels=True)[0])
    assert pairs(found) == {image.format(**value): mask.format(**value) for value in values}
    assert {len(entry.files) for entry in found.entries} == {3 if len(others) == 2 else 1}
    assert {entry.split for entry in found.entries} == ({"train", "test"} if "{s}" in image else {None})


def test_advice_can_be_pasted_into_a_shell():
    names = [f"my {kind}/{i}.png" for kind in ("photos", "truth") for i in "ab"]
    assert advice(names, SUFFIXES).endswith("--data.images='my photos/{id}.png' --data.masks='my truth/{id}.png'")
