import json

import h5py
import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

import kireji
from kireji.data.dataset import Dataset
from kireji.data.formats import kspace
from kireji.data.sources import fastmri
from tests.helpers import EXACT, TINY, everything, ok, source
from tests.medical import centred, crop, write_fastmri, write_scan


def zero_filled(data, name, target):
    mask = kspace.column_mask(fastmri._fixed(name), data.shape[-1], 4, 0.08, "random")
    image = np.abs(centred(np.fft.ifft2, data * mask))
    return crop(np.sqrt((image**2).sum(1)) if data.ndim == 4 else image, *target.shape[1:])


def official(pairs):
    ssims = [
        [structural_similarity(t, p, data_range=target.max()) for t, p in zip(target, image, strict=True)]
        for target, image in pairs
    ]
    return {
        "ssim": np.mean([np.mean(volume) for volume in ssims]),
        "slice_ssim": np.mean(np.concatenate(ssims)),
        "psnr": np.mean([peak_signal_noise_ratio(target, image, data_range=target.max()) for target, image in pairs]),
        "nmse": np.mean([np.linalg.norm(target - image) ** 2 / np.linalg.norm(target) ** 2 for target, image in pairs]),
    }


@pytest.mark.parametrize("pattern", ["random", "equispaced"])
@pytest.mark.parametrize(("acceleration", "fraction"), [(4, 0.08), (8, 0.04), (1, 0.08)])
def test_masks(pattern, acceleration, fraction):
    masks = np.array(
        [kspace.column_mask(np.random.default_rng(i), 368, acceleration, fraction, pattern) for i in range(200)]
    )
    centre = round(368 * fraction)
    assert masks[:, 184 - centre // 2 : 184 + centre // 2].all()
    assert masks.mean() == pytest.approx(1 / acceleration, rel=0.02)
    assert (np.ptp(np.diff(np.flatnonzero(masks[0, :150]))) <= 1) == (pattern == "equispaced" or acceleration == 1)


@pytest.mark.parametrize("coils", [0, 3])
def test_inputs_agree_with_numpy_and_masks_are_fixed_only_in_evaluation(coils, tmp_path):
    scans = write_fastmri(tmp_path, coils)
    splits = source("unetr_fastmri", dir=tmp_path, size=16).load()
    assert [len(split) for split in splits.present().values()] == [3, 7, 3]
    for name, (inputs, _) in (everything(splits, "valid") | everything(splits, "test")).items():
        file, number = name.split("#")
        image = zero_filled(scans[file][0], file, scans[file][1])[int(number)]
        expected = np.clip((image - image.mean()) / (image.std(ddof=1) or 1), -6, 6)
        np.testing.assert_allclose(crop(inputs[..., 0], *image.shape), expected, atol=1e-4)
    batch = next(Dataset(splits, 30, 1).train())
    assert len({image.tobytes() for image in batch["inputs"][batch["index"] == 1]}) > 5


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("fastmri")
    scans = write_fastmri(root / "data")
    model = [*TINY, EXACT, "--model.encoder.patch=4", "--model.stride=2", "--model.features=2"]
    sizes = [
        "--data.size=16",
        "--train.steps=4",
        "--train.batch_size=2",
        "--train.eval_batch_size=32",
        "--train.eval_every=4",
    ]
    ok("--experiment=unetr_fastmri", f"--data.dir={root}/data", *model, *sizes, "--devices=1", f"--workdir={root}/run")
    return root, scans


@pytest.mark.slow
def test_scores_agree_with_scikit_image_on_what_predict_writes(trained):
    root, scans = trained
    ok("predict", f"--workdir={root}/run", f"--input={root}/data/singlecoil_val", f"--output={root}/out")
    summary, valid = json.loads((root / "run/summary.json").read_text()), ("0.h5", "1.h5")
    outputs = [(scans[name][1], h5py.File(root / "out" / name)["reconstruction"][:]) for name in valid]
    baseline = [
        (scans[name][1], zero_filled(scans[name][0], name, scans[name][1]).astype(np.float32)) for name in valid
    ]
    for prefix, pairs in {"": outputs, "zero_filled_": baseline}.items():
        expected = official([(target.astype(float), image.astype(float)) for target, image in pairs])
        assert {name: summary[f"valid/{prefix}{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert summary["valid/psnr"] != summary["valid/zero_filled_psnr"]


@pytest.mark.slow
def test_a_test_file_is_predicted_with_its_own_mask(trained, tmp_path):
    data, _ = write_scan(tmp_path / "scan.h5", 0)
    with h5py.File(tmp_path / "scan.h5", "a") as file:
        del file["reconstruction_esc"], file.attrs["max"]
        file["mask"] = mask = (np.arange(21) % 2).astype(np.float32)
    image = crop(np.abs(centred(np.fft.ifft2, data * mask)), 16, 16)
    case = source("unetr_fastmri", size=16).read_case(tmp_path / "scan.h5")
    np.testing.assert_allclose(case.restore(case.inputs), image, atol=1e-9)
    assert kireji.load(trained[0] / "run").predict(tmp_path / "scan.h5").shape == (3, 16, 16)


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflows_xla")
def test_the_saved_model_takes_zero_filled_slices(trained, tmp_path):
    from kireji.data.formats.tfds_store import tensorflow

    root, scans = trained
    ok("export", f"--workdir={root}/run", f"--output={tmp_path}", "--format=saved_model")
    model = tensorflow().saved_model.load(str(tmp_path))
    for name, (data, target) in scans.items():
        served = model.serve(zero_filled(data, name, target)[..., None].astype(np.float32))["reconstruction"]
        np.testing.assert_allclose(
            served, kireji.load(root / "run").predict(root / "data/singlecoil_val" / name), atol=1e-8
        )


def test_bad_files_are_named(tmp_path):
    write_fastmri(tmp_path)
    data = source("unetr_fastmri", dir=tmp_path, size=16)
    with h5py.File(tmp_path / "singlecoil_val/0.h5", "a") as file:
        file["kspace"][1, 3, 3] = np.nan
    with pytest.raises(kireji.UserError, match="0.h5: it has NaN"):
        everything(data.load(), "valid")
    (tmp_path / "singlecoil_val/1.h5").write_bytes((tmp_path / "singlecoil_val/1.h5").read_bytes()[:3000])
    with h5py.File(tmp_path / "singlecoil_val/2.h5", "a") as file:
        del file["reconstruction_esc"]
    with pytest.raises(kireji.UserError, match=r"1.h5: it is truncated.*\n.*2.h5: it has no `reconstruction_esc`"):
        data.load()


@pytest.mark.parametrize("size", [(12, 10), (16, 16), (30, 21), (24, 25)])
def test_predictions_take_the_size_in_the_header(size, tmp_path):
    data, _ = write_scan(tmp_path / "scan.h5", 0, coils=2)
    with h5py.File(tmp_path / "scan.h5", "a") as file:
        file["mask"] = np.ones(21)
        file["ismrmrd_header"] = (
            '<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>'
            "<encodedSpace><matrixSize><x>32</x><y>21</y></matrixSize></encodedSpace>"
            f"<reconSpace><matrixSize><x>{size[0]}</x><y>{size[1]}</y></matrixSize></reconSpace>"
            "</encoding></ismrmrdHeader>"
        )
    image = np.sqrt((np.abs(centred(np.fft.ifft2, data)) ** 2).sum(1))
    case = source("unetr_fastmri", size=16).read_case(tmp_path / "scan.h5")
    assert case.inputs.shape[1:] == (16, 16, 1)
    np.testing.assert_allclose(
        case.restore(case.inputs), crop(np.pad(image, [(0, 0), (0, 0), (2, 2)]), *size), atol=1e-9
    )


def test_a_damaged_header_is_named(tmp_path):
    write_scan(tmp_path / "scan.h5", 0)
    with h5py.File(tmp_path / "scan.h5", "a") as file:
        file["ismrmrd_header"] = "<ismrmrdHeader><encoding>"
    with pytest.raises(kireji.UserError, match="scan.h5: its `ismrmrd_header` cannot be read"):
        source("unetr_fastmri", size=16).read_case(tmp_path / "scan.h5")
