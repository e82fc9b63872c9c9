"""DICOM as scanners write it. pydicom's own test files and its decoding are the oracle."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset
from pydicom.pixels import apply_modality_lut

import kireji
from kireji.data.formats import dicom_seg, images, volumes
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import dicom_labels
from tests import exported
from tests.helpers import everything, source

FILES = Path(pydicom.__file__).parent / "data/test_files"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def series(folder, heights, tilt=0.0, uid="1.2.3.9", seed=0):
    """Makes slices from a real CT's header, each with its own height as its value, and noise."""
    folder.mkdir(parents=True, exist_ok=True)
    slices = []
    for number, height in enumerate(heights):
        one = copy.deepcopy(pydicom.dcmread(FILES / "CT_small.dcm"))
        noise = np.random.default_rng([seed, number]).integers(0, 900, (12, 16)) * (seed > 0)
        one.set_pixel_data((1024 + 10 * height + noise).astype(np.int16), "MONOCHROME2", 16)
        one.SeriesInstanceUID, one.PatientID, one.PixelSpacing = uid, uid, [2, 1]
        one.ImagePositionPatient = [5, -7, height]
        one.ImageOrientationPatient = np.round([1, 0, 0, 0, np.cos(tilt), -np.sin(tilt)], 8).tolist()
        one.save_as(folder / f"I{len(heights) - number}")
        slices.append(one)
    return slices


@pytest.mark.parametrize(
    "name",
    ["CT_small.dcm", "MR_small_RLE.dcm", "MR_small_jp2klossless.dcm", "MR_small_bigendian.dcm", "SC_rgb_rle.dcm"],
)
def test_single_frames_are_images(name):
    raster, stored = images.read_raster(FILES / name), pydicom.dcmread(FILES / name)
    np.testing.assert_array_equal(raster.values.squeeze(), apply_modality_lut(stored.pixel_array, stored))
    assert raster.spacing == tuple(stored.PixelSpacing) and raster.subject == stored.PatientID


def test_monochrome1_is_inverted(tmp_path):
    stored = pydicom.dcmread(FILES / "dicomdirtests/77654033/CR1/6154")
    assert stored.PhotometricInterpretation == "MONOCHROME1"
    values = images.read_raster(Path(stored.filename)).values
    assert np.corrcoef(values.ravel(), stored.pixel_array.ravel())[0, 1] < -0.999


def test_what_is_no_image_is_named():
    for name, kind in {"rtplan.dcm": "RT Plan", "test-SR.dcm": "SR Storage", "MR_truncated.dcm": "truncated"}.items():
        with pytest.raises(BadFile, match=kind):
            images.read_raster(FILES / name)


def test_a_scanners_own_series():
    folder = FILES / "dicomdirtests/98892001/CT5N"
    scan = volumes.open_volume(folder)
    assert list(volumes.walk(folder.parent, volumes.SUFFIXES)) == [folder]  # The other one holds two localizers.
    for path in folder.iterdir():
        stored = pydicom.dcmread(path)
        index = np.linalg.solve(scan.affine, [*np.multiply(stored.ImagePositionPatient, (-1, -1, 1)), 1])
        np.testing.assert_allclose(index, [0, 0, round(index[2]), 1], atol=1e-3)
        plane = scan.stored_voxels()[..., round(index[2])].T
        np.testing.assert_array_equal(plane, apply_modality_lut(stored.pixel_array, stored))


def test_other_files_in_a_series_are_passed_over_and_counted(tmp_path):
    series(tmp_path, range(5))
    others = ["rtplan.dcm", "rtdose.dcm", "rtstruct.dcm", "test-SR.dcm", "liver_1frame.dcm", "SC_rgb_rle.dcm"]
    for name in [*others, "dicomdirtests/98892001/CT2N/6293"]:
        shutil.copy(FILES / name, tmp_path)
    shutil.copy(FILES / "dicomdirtests/DICOMDIR", tmp_path / "DIRFILE")
    (tmp_path / "VERSION").write_text("1")
    scan = volumes.open_volume(tmp_path)
    assert (scan.stored_shape, scan.passed_over) == ((16, 12, 5), 8)
    assert [path for path, _ in kireji.Decathlon().list_inputs(tmp_path)] == [tmp_path]


@pytest.mark.parametrize("case", ["localizer_in_series", "index_file_in_series"])
def test_an_unmarked_localizer_or_an_index_stops_nothing(case, tmp_path):
    getattr(exported, case)(tmp_path)
    scan = volumes.open_volume(next((tmp_path / "new").iterdir()))
    np.testing.assert_array_equal(scan.stored_voxels(), exported.volume(99)[0])
    assert scan.passed_over == 1


@pytest.mark.parametrize("heights", [range(0, 12, 2), [0, 1, 2, 3, 5, 7, 9], [0, 4, 8, 9, 16, 23, 30]])
def test_slices_lie_at_their_positions_under_a_tilt_and_uneven_steps(heights, tmp_path):
    series(tmp_path / "head", heights, tilt := np.radians(18.5))
    scan = volumes.open_volume(tmp_path / "head")
    scan.save_labels(np.rint(scan.read()[..., 0]).astype(np.int16), tmp_path / "a.nii.gz")
    written = nibabel.load(tmp_path / "a.nii.gz")
    places = nibabel.affines.apply_affine(written.affine, [[0, 0, k] for k in range(written.shape[2])])
    np.testing.assert_allclose(places[[0, -1]], [[-5, 7, 0], [-5, 7, heights[-1]]], atol=1e-4)
    np.testing.assert_allclose(written.get_fdata()[0, 0], 10 * places[:, 2], atol=0.51)
    assert scan.raster().position_size["volume_ml"] == pytest.approx(2 * places[1, 2] * np.cos(tilt) / 1000)


def labels():
    """As `[columns, rows, slices]`: a ring, and a box on one slice."""
    mask = np.zeros((16, 12, 5), np.uint8)
    mask[2:9, 3:10, 1:4], mask[4:6, 5:7], mask[11:14, 1:3, 2] = 1, 0, 2
    return mask


def structure_set(slices, path):
    stored = pydicom.dcmread(FILES / "rtstruct.dcm", force=True)
    study = stored.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    study.RTReferencedSeriesSequence[0].SeriesInstanceUID = slices[0].SeriesInstanceUID
    boxes = [[(k, *box) for k in (1, 2, 3) for box in ((2, 9, 3, 10), (4, 6, 5, 7))], [(2, 11, 14, 1, 3)]]
    for roi, contours, name, drawn in zip(
        stored.StructureSetROISequence, stored.ROIContourSequence, ("ring", "box"), boxes, strict=False
    ):
        roi.ROIName, contours.ContourSequence = name, [Dataset() for _ in drawn]
        for contour, (k, left, right, top, bottom) in zip(contours.ContourSequence, drawn, strict=True):
            corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]]) - 0.5
            steps = np.reshape(slices[k].ImageOrientationPatient, (2, 3)) * [[1], [2]]
            contour.ContourGeometricType = "CLOSED_PLANAR"
            contour.ContourData = (corners @ steps + slices[k].ImagePositionPatient).round(4).ravel().tolist()
    stored.save_as(exported.made(path))


def segmentation(slices, path, kind):
    code = pydicom.sr.codedict.codes.SCT.Tissue
    described = [
        highdicom.seg.SegmentDescription(n, name, code, code, "MANUAL") for n, name in ((1, "ring"), (2, "box"))
    ]
    uids = (highdicom.UID(), 1, highdicom.UID(), 1)
    highdicom.seg.Segmentation(slices, labels().T, kind, described, *uids, *"abcd").save_as(exported.made(path))


@pytest.mark.parametrize("kind", ["RTSTRUCT", "BINARY", "FRACTIONAL", "LABELMAP"])
def test_dicom_labels_find_their_series(kind, tmp_path):
    for i in range(6):
        slices = series(tmp_path / f"p{i}/study/ct", range(0, 15, 3), tilt=0.2 * (i % 2), uid=f"1.2.3.{i}", seed=i + 1)
        path = tmp_path / f"p{i}/study" / ("ct/RS.dcm" if i % 3 else "labels/1-1.dcm")
        structure_set(slices, path) if kind == "RTSTRUCT" else segmentation(slices, path, kind)
    splits = kireji.Decathlon(dir=str(tmp_path)).load()
    assert splits.classes == ("background", "ring", "box") and splits.inferred["layout"] == "dicom"
    for _, mask in everything(splits, "eval_train", 1).values():
        np.testing.assert_array_equal(mask, labels()[::-1, ::-1])


def test_labels_of_uneven_slices_fill_the_planes_between(tmp_path):
    structure_set(series(tmp_path / "ct", [0, 1, 2, 5, 8]), tmp_path / "rs.dcm")
    scan = volumes.open_volume(tmp_path / "ct")
    ring = scan.as_stored(dicom_labels.read(tmp_path / "rs.dcm", scan).values)[2, 3, :, 0]
    assert ring.tolist() == [0, 1, 1, 1, 1, 1, 1, 0, 0]
    series(tmp_path / "other", range(50, 55))
    with pytest.raises(BadFile, match="do not lie in the slices"):
        dicom_labels.read(tmp_path / "rs.dcm", volumes.open_volume(tmp_path / "other"))


def test_a_segmentation_from_another_program(tmp_path):
    stored = pydicom.dcmread(FILES / "liver_1frame.dcm")
    corner = np.array(stored.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient)
    side = stored.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[0]
    affine = np.diag([-1, -1, 1, 1]) @ nibabel.affines.from_matvec(np.diag([side, side, 1]), corner - [0, 0, 1])
    scan = volumes.Scan(tmp_path, (512, 512, 3), affine)
    raster = dicom_labels.read(FILES / "liver_1frame.dcm", scan)
    assert [segment.name for segment in raster.segments] == ["Liver"]
    np.testing.assert_array_equal(scan.as_stored(raster.values)[:, :, 1, 0].T, stored.pixel_array)


@pytest.mark.parametrize("heights", [range(0, 15, 3), [0, 1, 2, 5, 8]])
def test_a_written_seg_refers_to_its_slices(heights, tmp_path):
    slices = series(tmp_path / "ct", heights, tilt=0.2)
    scan = volumes.open_volume(tmp_path / "ct")
    planes = np.abs(np.linspace(0, heights[-1], scan.stored_shape[2])[:, None] - heights).argmin(1)
    like = replace(scan.raster(), path=scan.path)
    dicom_seg.save(scan.oriented(labels()[..., planes]), {1: "ring", 2: "bôx"}, tmp_path / "seg.dcm", like)
    stored, found = pydicom.dcmread(tmp_path / "seg.dcm"), np.zeros_like(labels())
    assert [segment.SegmentLabel for segment in stored.SegmentSequence] == ["ring", "bôx"]
    for frame, about in zip(stored.pixel_array, stored.PerFrameFunctionalGroupsSequence, strict=True):
        uid = about.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        number = about.SegmentIdentificationSequence[0].ReferencedSegmentNumber
        found[..., [each.SOPInstanceUID for each in slices].index(uid)] += frame.T * number
    np.testing.assert_array_equal(found, labels())


def test_each_slice_is_decoded_once(tmp_path, monkeypatch):
    for i in range(6):
        structure_set(series(tmp_path / f"{i}", range(5), uid=f"1.2.3.{i}", seed=i + 1), tmp_path / f"{i}/RS.dcm")
    decoded, pixels = [], images.dicom.pixels
    monkeypatch.setattr(images.dicom, "pixels", lambda path: decoded.append(path) or pixels(path))
    source("unetr_msd", dir=tmp_path).load()
    assert len(decoded) == len(set(decoded)) == 30
