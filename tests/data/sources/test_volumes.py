import gzip
import json

import nibabel
import numpy as np
import pytest
from sklearn.metrics import f1_score

import kireji
from kireji.data.dataset import Dataset
from kireji.data.folders.masks import Decathlon
from tests.helpers import EXACT, TINY, everything, ok, source
from tests.medical import write_decathlon, write_nifti


def cases(splits):
    return everything(splits, "eval_train", 1) | everything(splits, "valid", 1) | everything(splits, "test", 1)


def test_channels_spacing_and_intensities(tmp_path):
    splits = source("unetr_msd", dir=write_decathlon(tmp_path, ("CT", "T2")), window="0,150").load()
    assert splits.inferred.items() >= {"spacing": (1, 1, 1), "modalities": ("CT", "T2"), "channels": 2}.items()
    assert splits.classes == ("background", "bright", "dark") and len(found := cases(splits)) == 8
    assert (found["case_0"][0].shape, found["case_0"][1].shape) == ((12, 10, 6, 2), (6, 10, 6))
    ct, mri = np.moveaxis(nibabel.load(tmp_path / "imagesTr/case_1.nii.gz").get_fdata(), -1, 0)
    np.testing.assert_allclose(
        found["case_1"][0], np.stack([ct.clip(0, 150) / 75 - 1, (mri - mri.mean()) / mri.std()], -1), atol=2e-3
    )


def test_patches_favour_the_foreground_and_pad_with_ignore(tmp_path):
    def patches(**keys):
        return next(Dataset(Decathlon(dir=str(write_decathlon(tmp_path)), **keys).load(), 100, 1).train())["targets"]

    assert (
        patches(size=(2, 2, 2), foreground=1).any((1, 2, 3)).all()
        and patches(size=(2, 2, 2), foreground=0).any((1, 2, 3)).mean() < 0.6
    )
    assert ((patches(size=(8, 8, 8)) == 255).all((0, 1, 2)) == [1, 0, 0, 0, 0, 0, 0, 1]).all()


def test_every_bad_file_is_named_in_one_message(tmp_path):
    root = write_decathlon(tmp_path)
    (root / "imagesTr/case_1.nii.gz").write_bytes((root / "imagesTr/case_1.nii.gz").read_bytes()[:600])
    write_nifti(root / "labelsTr/case_2.nii.gz", np.zeros((12, 12, 7), np.uint8))
    write_nifti(root / "labelsTr/case_3.nii.gz", np.zeros((12, 13, 6), np.uint8), np.diag([1, 1, 2, 1]))
    write_nifti(root / "labelsTr/case_4.nii.gz", np.full((12, 14, 6), 3, np.uint8))
    write_nifti(root / "imagesTr/case_5.nii.gz", np.full((12, 15, 6), np.nan, np.float32))
    (root / "labelsTr/case_6.nii.gz").unlink()
    header = nibabel.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (root / "imagesTr/case_7.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(kireji.UserError) as error:
        source("unetr_msd", dir=root).load()
    causes = ["truncated", "its shape is", "affine differs", "the values 3", "NaN", "has no mask", "over the limit"]
    for number, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:8], causes, strict=True), 1):
        assert f"case_{number}.nii.gz" in line and cause in line


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    model = [
        *TINY,
        EXACT,
        "--model.encoder.patch=2",
        "--model.features=4",
        "--model.norm=batch",
        "--task.balance_classes=true",
        "--augment.rotate=0",
        "--augment.zoom=0",
    ]
    sizes = [
        "--data.size=8",
        "--train.steps=100",
        "--train.batch_size=2",
        "--train.eval_every=100",
        "--optimizer.learning_rate=0.03",
    ]
    ok(
        "--experiment=unetr_msd",
        f"--data.dir={write_decathlon(root / 'data')}",
        *model,
        *sizes,
        "--devices=1",
        f"--workdir={root}/run",
    )
    return root


@pytest.mark.slow
def test_dice_is_by_case_on_the_files_that_predict_writes(trained):
    ok("predict", f"--workdir={trained}/run", f"--input={trained}/data/imagesTr", f"--output={trained}/out")
    scores = []
    for name in everything(source("unetr_msd", dir=trained / "data").load(), "test", 1):
        truth, guess = (
            nibabel.load(trained / folder / f"{name}.nii.gz").get_fdata().ravel() for folder in ("data/labelsTr", "out")
        )
        scores.append(f1_score(truth, guess, labels=[1, 2], average=None))
    summary = json.loads((trained / "run/summary.json").read_text())
    assert [summary[f"test/dice{end}"] for end in ("", "/bright", "/dark")] == pytest.approx(
        [np.mean(scores), *np.mean(scores, 0)]
    )
    assert len(scores) == 2 and summary["test/dice"] > 0.7


@pytest.mark.slow
def test_another_orientation_gives_the_same_anatomy_on_its_own_grid(trained, tmp_path):
    original = nibabel.load(trained / "data/imagesTr/case_0.nii.gz")
    turned = original.as_reoriented([[2, -1], [0, 1], [1, -1]])
    (tmp_path / "in").mkdir()
    nibabel.save(original, tmp_path / "in/original.nii.gz")
    nibabel.save(turned, tmp_path / "in/turned.nii")
    ok("predict", f"--workdir={trained}/run", f"--input={tmp_path}/in", f"--output={tmp_path}/out")
    first, second = (nibabel.load(tmp_path / f"out/{name}.nii.gz") for name in ("original", "turned"))
    assert (
        second.shape == turned.shape
        and np.allclose(second.affine, turned.affine)
        and second.get_data_dtype() == np.uint8
    )
    np.testing.assert_array_equal(nibabel.as_closest_canonical(second).get_fdata(), first.get_fdata())
    assert set(np.unique(first.get_fdata())) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflows_xla")
def test_the_saved_model_slides_over_a_volume(trained, tmp_path):
    from kireji.data.formats.tfds_store import tensorflow

    ok("export", f"--workdir={trained}/run", f"--output={tmp_path}", "--format=saved_model")
    voxels = nibabel.load(path := trained / "data/imagesTr/case_7.nii.gz").get_fdata(dtype=np.float32)
    model = tensorflow().saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(
        model.serve(np.stack([voxels[::-1], voxels])[..., None])["mask"][1], kireji.load(trained / "run").predict(path)
    )


def test_the_hippocampus_sample(samples):
    by_person = source("unetr_hippocampus", dir=samples / "Task04_Hippocampus").load()
    people = [{(int(name[-3:]) + 1) // 2 for name in s.names[s.stored]} for s in by_person.present().values()]
    assert by_person.sizes() == "train 151, valid 23, test 31" and sum(map(len, people)) == len(set().union(*people))
    splits = source(
        "unetr_hippocampus", dir=samples / "Task04_Hippocampus", group_numbers=None, find_copies=False
    ).load()
    assert splits.fingerprint() == {"train": 153, "valid": 21, "test": 31, "hash": "7406acb03bc537ee25ee"}
    assert splits.inferred["spacing"] == (1, 1, 1)
