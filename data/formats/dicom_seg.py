"""Writes a mask as a DICOM SEG that refers to the slices it was predicted on."""

import importlib.metadata
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.errors import UserError, brief
from kireji.data.formats.images import PALETTE, BadFile, Raster, dicom
from kireji.data.formats.volumes import Scan
from kireji.data.formats.volumes.dicom import Series

_MAY_BE_BLANK = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID",
                 "StudyDate", "StudyTime", "ReferringPhysicianName")  # fmt: skip
"""The standard asks for these, but anonymisers remove them."""


def library() -> Any:
    try:
        import highdicom
    except ModuleNotFoundError as error:
        remedy = 'In a clone, run: pip install ".[dicom]"'
        raise UserError(f"--dicom_seg needs the extra kireji[dicom]: {error.name} is missing. {remedy}") from error
    warnings.filterwarnings("ignore", module="highdicom")
    return highdicom


def save(mask: np.ndarray, names: Mapping[int, str], path: Path, like: Raster) -> None:
    """Writes a segment for each of the named classes of `mask`, which was predicted for `like`."""
    highdicom, scan = library(), like.header
    assert like.path
    frames = scan.as_stored(mask).T if isinstance(scan, Scan) else mask[None]
    paths = [like.path]
    if isinstance(scan, Series):
        frames, paths = frames[scan.places.round().astype(int)], [each.path for each in scan.slices]
    numbers = np.zeros(256, np.uint8)
    numbers[list(names)] = np.arange(1, len(names) + 1)
    sources = [dicom.header(file) for file in paths]
    for source in sources:
        source.update({key: "" for key in _MAY_BE_BLANK if key not in source})
        if isinstance(scan, Series) and not source.get("FrameOfReferenceUID"):
            source.FrameOfReferenceUID = source.SeriesInstanceUID
        if isinstance(scan, Series) and not source.get("SliceThickness"):
            source.SliceThickness = f"{np.linalg.norm(scan.affine[:3, 2]):.6g}"
    version = next((found.version for found in importlib.metadata.distributions(name="kireji")), "0")
    try:
        highdicom.seg.Segmentation(
            sources,
            numbers[frames],
            "BINARY",
            [_described(number, label, name, version) for number, (label, name) in enumerate(names.items(), 1)],
            series_instance_uid=highdicom.UID(),
            series_number=300,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="Kireji",
            manufacturer_model_name="Kireji",
            software_versions=version,
            device_serial_number="0",
            series_description="Predicted segmentation",
            specific_character_set="ISO_IR 192",
        ).save_as(path)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        path.unlink(missing_ok=True)
        raise BadFile(f"{like.path}: its headers do not allow a DICOM SEG ({brief(error)})") from error


def _described(number: int, label: int, name: str, version: str) -> Any:
    """Describes a segment. A class has only a name, so it gets the general code for tissue."""
    from pydicom.sr.codedict import codes

    highdicom = library()
    return highdicom.seg.SegmentDescription(
        number,
        re.sub(r"[\\\s]+", " ", name)[:64],
        codes.SCT.Tissue,
        codes.SCT.Tissue,
        "AUTOMATIC",
        highdicom.AlgorithmIdentificationSequence("Kireji", codes.DCM.ArtificialIntelligence, version),
        display_color=highdicom.color.CIELabColor.from_rgb(*PALETTE[label or -1].tolist()),
    )
