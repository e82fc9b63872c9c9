"""nibabel's reading of a NIfTI file is the oracle for the same volume in every other format."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

import kireji
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile
from tests.helpers import everything, source
from tests.medical import box, write_nifti, write_series

OBLIQUE = nibabel.affines.from_matvec(
    Rotation.from_euler("xyz", [100, 5, 170], degrees=True).as_matrix() * [0.5, 0.75, 2], [10, -20, 30]
)
FORMATS = ["a.nrrd", "packed.nrrd", "a.nhdr", "a.mha", "packed.mha", "a.mhd", "a.mgz", "a.img", "series", "bare"]


def converted(nifti, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.suffix:
        return write_series(path, SimpleITK.ReadImage(nifti), "IM{}" if path.name == "bare" else "{}.dcm")
    if path.suffix in (".mgz", ".img"):
        nibabel.save(nibabel.load(nifti), path)
    else:
        SimpleITK.WriteImage(SimpleITK.ReadImage(nifti), path, useCompression=path.stem == "packed")
    return path


@pytest.fixture
def original(tmp_path):
    return write_nifti(tmp_path / "original.nii", box(0)[0], OBLIQUE)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_anatomy_and_takes_a_prediction_on_its_own_grid(name, original, tmp_path):
    scan = volumes.open_volume(path := converted(original, tmp_path / name))
    canonical = nibabel.as_closest_canonical(nibabel.load(original))
    np.testing.assert_array_equal(scan.read()[..., 0], canonical.get_fdata())
    np.testing.assert_allclose(scan.spacing, canonical.header.get_zooms(), rtol=1e-5)
    assert scan.same_grid(volumes.open_volume(original))

    saved = tmp_path / f"prediction{kireji.Decathlon().file_reader.output_suffix_of(path)}"
    scan.save_labels((scan.read()[..., 0] > 80).astype(np.uint16) * 500, saved)
    found, wanted = SimpleITK.ReadImage(saved), SimpleITK.ReadImage(original)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(found).T, box(0, [500], np.uint16)[1])
    for geometry in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(found, geometry)(), getattr(wanted, geometry)(), atol=1e-4)


DAMAGE = {
    "cut": lambda data: data[: len(data) * 3 // 4],
    "junk": lambda data: b"not a volume" * 40,
    "empty": lambda data: b"",
    "flipped": lambda data: data[:-200] + bytes([data[-200] ^ 4]) + data[-199:],
}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, damage) for name in FORMATS for damage in ("cut", "junk", "empty")),
        *((name, "flipped") for name in ("packed.nrrd", "packed.mha", "a.mgz")),
    ],
)
def test_a_damaged_file_gets_one_message_that_names_it(name, damage, original, tmp_path, capfd):
    path = converted(original, tmp_path / name)
    file = volumes.files_of(path)[-1]
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.raises(BadFile) as error:
        volumes.open_volume(path).read()
    assert str(error.value).startswith(f"{file if path.is_dir() else path}: ") and "\n" not in str(error.value)
    assert capfd.readouterr() == ("", "")


def test_a_series_must_be_one_and_whole(original, tmp_path):
    image = SimpleITK.ReadImage(original)
    folder = write_series(tmp_path / "gap", image)
    (folder / f"{np.random.default_rng(0).permutation(6)[2]}.dcm").unlink()
    with pytest.raises(BadFile, match="gap: its slices lie 2 to 4 mm apart"):
        volumes.open_volume(folder)
    write_series(write_series(tmp_path / "two", image), image, "b{}.dcm", "1.2.4")
    with pytest.raises(BadFile, match="two: it holds 2 DICOM series"):
        volumes.open_volume(tmp_path / "two")
    with pytest.raises(BadFile, match="one DICOM slice; give the folder"):
        volumes.open_volume(tmp_path / "two/0.dcm")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [None, "images/{id}/*.dcm"])
def test_dicom_series_pair_with_nifti_labels_and_name_their_modality(pattern, tmp_path):
    for i in range(4):
        converted(write_nifti(tmp_path / "a.nii", box(i)[0], OBLIQUE), tmp_path / f"data/images/p{i}")
        write_nifti(tmp_path / f"data/labels/p{i}.nii.gz", box(i)[1], OBLIQUE)
    data = source("unetr_msd", dir=tmp_path / "data", images=pattern)
    splits = data.load()
    assert splits.inferred["modalities"] == ("CT",)
    for inputs, targets in everything(splits, "eval_train", 1).values():
        np.testing.assert_array_equal(inputs[..., 0] > 0.2, targets)
    found = [(path.name, str(name)) for path, name in data.list_inputs(tmp_path / "data/images")]
    assert found == [(f"p{i}", f"p{i}.nii.gz") for i in range(4)]
    series = (tmp_path / "data/images/p1").rename(tmp_path / "1.2.840")
    assert [str(name) for _, name in data.list_inputs(series)] == ["1.2.840.nii.gz"]


def test_each_multi_frame_dicom_file_is_a_volume(tmp_path):
    voxels = (box(0)[0] + 100).astype(np.uint16)
    for name in "ab":
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(voxels.T), tmp_path / f"{name}.dcm")
    assert list(volumes.walk(tmp_path, volumes.SUFFIXES)) == [tmp_path / "a.dcm", tmp_path / "b.dcm"]
    np.testing.assert_array_equal(volumes.open_volume(tmp_path / "a.dcm").read()[::-1, ::-1, :, 0], voxels)


def test_nrrd_gives_its_unit_and_its_channels(tmp_path):
    voxels = np.arange(48, dtype=np.uint8).reshape(2, 2, 3, 4)
    header = (
        "NRRD0004\ntype: uchar\ndimension: 4\nsizes: 2 2 3 4\nkinds: list domain domain domain\nspace: RAS\n"
        'space directions: none (4,0,0) (0,4,0) (0,0,40)\nspace units: "nm" "nm" "nm"\nencoding: raw\n\n'
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + voxels.tobytes("F"))
    scan = volumes.open_volume(tmp_path / "a.nrrd")
    np.testing.assert_allclose(scan.spacing, [4e-6, 4e-6, 4e-5])
    np.testing.assert_array_equal(scan.read(), np.moveaxis(voxels, 0, -1))


def test_rewriting_the_voxels_of_a_detached_header_is_noticed(tmp_path):
    for i in range(4):
        for folder, array in zip(("images", "masks"), box(i), strict=True):
            converted(write_nifti(tmp_path / "a.nii", array), tmp_path / f"data/{folder}/{i}.mhd")
    data = source("unetr_msd", dir=tmp_path / "data")
    before = data.load().content
    (tmp_path / "data/images/0.raw").write_bytes(box(9)[0].tobytes("F"))
    assert data.load().content != before


@pytest.mark.parametrize("name", ["example4d.nii.gz", "anatomical.nii", "test.mgz", "tiny.mnc", "small.mnc"])
def test_the_files_that_come_with_nibabel(name):
    from nibabel.testing import data_path

    canonical = nibabel.as_closest_canonical(nibabel.Nifti1Image.from_image(nibabel.load(data_path / name)))
    voxels = volumes.open_volume(data_path / name).read()
    np.testing.assert_allclose(voxels.squeeze(), canonical.get_fdata(), rtol=1e-6)
