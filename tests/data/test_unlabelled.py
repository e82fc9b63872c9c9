"""Which examples lose their labels, and which unlabelled files a run may see."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

import kireji
from kireji.data.folders.naming import is_named_like_a_mask
from kireji.training.resolve import set_up
from tests.folders import mask
from tests.helpers import photo, save
from tests.medical import write_nifti, write_pairs


def prepared(name, **keys):
    keys = {f"data.{key}": value for key, value in keys.items()}
    objective = {} if name == "vit_mae" else {"objective.kind": "self_training"}
    return set_up(kireji.override(kireji.get(name), keys | objective | {"model.pretrained": "none"}))


def names(examples):
    return {examples.name(index) for index in range(len(examples))}


@pytest.fixture
def patients(tmp_path):
    """Ten patients with two images each."""
    for i in range(20):
        save(photo(i), tmp_path / f"data/images/p{i // 2}_{i % 2}.png")
        save(mask(i), tmp_path / f"data/masks/p{i // 2}_{i % 2}.png")
    return {"dir": tmp_path / "data", "group_pattern": r"p\d+", "size": 32, "test_fraction": 0.2}


def test_whole_groups_keep_their_labels_and_the_rest_give_only_inputs(patients):
    two, three = (prepared("unetr_folder", **patients, labelled=count) for count in (2, 3))
    kept, whole = names(two.splits.train), two.splits.with_all_labels
    assert len(kept) == 4 and len({two.splits.groups[name] for name in kept}) == 2 and kept < names(three.splits.train)
    assert names(two.unlabelled.examples) == names(whole.train) - kept
    assert names(two.splits.test) == names(whole.test) and two.splits.fingerprint() == three.splits.fingerprint()
    assert next(two.training_data.train())["unlabelled"].keys() == {"inputs"}
    with pytest.raises(kireji.UserError, match="training has only 6 groups"):
        prepared("unetr_folder", **patients, labelled=7)


def test_each_class_keeps_a_label_in_turn():
    labels = prepared("vit_fake", labelled=9).splits.train.labels
    assert sorted(np.bincount(labels)) == [2, 2, 2, 3]


def test_copies_and_groups_of_held_out_examples_are_left_out_and_counted(patients, tmp_path, capsys):
    splits, more = prepared("unetr_folder", **patients, labelled=2).splits, tmp_path / "more"
    valid, test = splits.valid.name(0), splits.test.name(0)
    save(photo(100), more / "new.png")
    save(photo(101), more / f"{splits.groups[splits.train.name(0)]}_7.png")
    save(photo(102), more / f"{splits.groups[test]}_7.png")
    save(mask(0), more / "masks/new.png")
    shutil.copy(patients["dir"] / valid, more / "renamed.png")
    save(Image.open(patients["dir"] / test).resize((96, 80)), more / "larger.jpg", quality=90)

    setup = prepared("unetr_folder", **patients, labelled=2, unlabelled=more)
    assert names(setup.unlabelled.examples) - names(splits.withheld) == {
        "new.png",
        f"{splits.groups[splits.train.name(0)]}_7.png",
    }
    assert "left out: 2 copies of validation or test examples, 1 more of their groups" in capsys.readouterr().err

    batches = zip(range(10), setup.training_data.train(), strict=False)
    seen = {image.tobytes() for _, batch in batches for image in batch["unlabelled"]["inputs"]}
    assert len(seen) == 8 + 2 and setup.experiment.data.read_case(more / "new.png").inputs[0].tobytes() in seen


def test_no_unlabelled_examples_is_said_clearly(patients, tmp_path):
    (tmp_path / "empty").mkdir()
    for keys, message in [
        ({}, "needs unlabelled examples"),
        ({"unlabelled": tmp_path / "empty"}, "holds no file that ends in"),
        ({"unlabelled": tmp_path / "missing"}, "there is no folder"),
    ]:
        with pytest.raises(kireji.UserError, match=message):
            prepared("unetr_folder", **patients, **keys).unlabelled  # noqa: B018


def test_patches_of_a_withheld_volume_do_not_depend_on_its_labels(tmp_path):
    def unlabelled_patches():
        setup = prepared("unetr_msd", dir=tmp_path, size=(16, 16, 16), spacing=0.25, labelled=1)
        return setup, next(setup.training_data.train())["unlabelled"]["inputs"]

    write_pairs(tmp_path)
    setup, before = unlabelled_patches()
    for name in names(setup.splits.withheld):
        path = tmp_path / f"labelsTr/{name}.nii.gz"
        write_nifti(path, np.asarray(nibabel.load(path).dataobj)[::-1, ::-1, ::-1])
    np.testing.assert_array_equal(unlabelled_patches()[1], before)


def test_a_folder_for_pretraining_keeps_its_named_splits_and_skips_masks(tmp_path):
    for i in range(12):
        save(photo(i), tmp_path / f"{'test' if i < 2 else 'train'}/images/{i}.png")
        save(mask(i), tmp_path / f"train/masks/{i}.png")
    splits = prepared("vit_mae", dir=tmp_path, size=32).splits
    assert splits.sizes() == "train 9, valid 1, test 2" and names(splits.test) == {
        "test/images/0.png",
        "test/images/1.png",
    }


def test_a_folder_of_volumes_for_pretraining_gives_patches(tmp_path):
    setup = prepared("vit_mae", dir=write_pairs(tmp_path), size=(32, 16, 16), spacing=0.25)
    assert setup.experiment.data.kind == "unlabelled_volumes" and setup.splits.sizes() == "train 7, valid 1"
    patches = next(setup.dataset.train())["inputs"]
    assert patches.shape == (64, 32, 16, 16, 1) and len({patch.tobytes() for patch in patches}) > 32


def test_masks_are_told_by_whole_words():
    masks = "masks/a.png labelsTr/a.nii.gz 1st_manual/a.gif trainannot/a.png gt/a.png a_seg.nii.gz b/a-mask.PNG"
    inputs = "no_labels/a.png unannotated/a.png unmasked/a.png unlabelled/a.png Kvasir-SEG/a.jpg labelled/mask.png"
    inputs += " with_mask/a.png scans_no_masks/a.png"
    assert [
        name for name in f"{masks} {inputs}".split() if is_named_like_a_mask(Path(name), (".nii.gz",))
    ] == masks.split()


def test_a_table_gives_the_groups_of_unlabelled_files_and_names_those_that_it_lacks(patients, tmp_path, capsys):
    rows = [f"p{i // 2}_{i % 2}.png,g{i // 2}" for i in range(20)] + [f"scan{i}.png,g{i}" for i in range(10)]
    (patients["dir"] / "groups.csv").write_text("\n".join(["file,group", *rows]))
    for i in range(11):
        save(photo(100 + i), tmp_path / f"more/scan{i}.png")
    keys = patients | {"group_pattern": None, "group_table": "groups.csv", "unlabelled": tmp_path / "more"}
    setup = prepared("unetr_folder", **keys)
    trained_on = {setup.splits.groups[name].replace("g", "scan") + ".png" for name in names(setup.splits.train)}
    assert names(setup.unlabelled.examples) == trained_on | {"scan10.png"} and len(trained_on) == 6
    assert "give no group for 1 unlabelled files" in capsys.readouterr().err


def test_pretraining_draws_on_training_and_further_files_alike_but_not_on_a_runs_pictures(patients, tmp_path):
    save(photo(100), tmp_path / "more/p77.png")
    save(photo(101), tmp_path / "more/run/images/valid.png")
    for name in ("log.txt", "config.json"):
        (tmp_path / "more/run" / name).touch()
    setup = prepared("vit_mae", kind="mask_folder", **patients, labelled=1, unlabelled=tmp_path / "more")
    assert names(setup.unlabelled.examples) == names(setup.splits.with_all_labels.train) | {"p77.png"}
