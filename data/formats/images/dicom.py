"""Reads one DICOM file: its header through pydicom, and its pixels through SimpleITK, which has every codec."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kireji.common.errors import brief
from kireji.data.formats.images import itk
from kireji.data.formats.images.raster import MAX_PIXELS, BadFile, Raster, too_large

SUFFIXES = (".dcm", ".dicom", ".ima")
Kind = Literal["image", "labels", "other"]
_LABELS = ("Segmentation Storage", "Label Map Segmentation Storage", "RT Structure Set Storage")


def has_magic(head: bytes) -> bool:
    return head[128:132] == b"DICM"


@contextlib.contextmanager
def parsing(path: Path) -> Iterator[Any]:
    """Yields pydicom. It parses a value when that is first used, so whatever fails inside is blamed on the file."""
    import pydicom

    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").disabled = True
    try:
        yield pydicom
    except BadFile:
        raise
    except Exception as error:
        raise BadFile(f"{path}: it is truncated or not a valid DICOM file ({brief(error)})") from error


def header(path: Path) -> Any:
    with parsing(path) as pydicom:
        found = pydicom.dcmread(path, stop_before_pixels=True, force=True)  # Old files have no preamble.
        if "SOPClassUID" not in found:
            raise ValueError("it has no SOP class")
        return found


def kind_of(path: Path) -> Kind:
    """Tells what a file holds, from its first bytes. A damaged one counts as an image, so that it is reported."""
    try:
        with parsing(path) as pydicom:
            with path.open("rb") as file:
                meta = pydicom.filereader.read_file_meta_info(path) if has_magic(file.read(132)) else {}
            uid = meta.get("MediaStorageSOPClassUID") or header(path).SOPClassUID
            is_known = uid.name != uid and uid.type == "SOP Class"
    except BadFile:
        return "image"
    if uid.name in _LABELS or uid == "1.2.840.10008.5.1.4.1.1.66.7":
        return "labels"
    is_image = "Image Storage" in uid.name or "Map Storage" in uid.name
    return "image" if is_image or not (is_known or uid.is_private and "Rows" not in header(path)) else "other"


def pixels(path: Path) -> np.ndarray:
    """Decodes `[columns, rows, frames]` and any colours: rescaled, and with MONOCHROME1 inverted."""
    with itk.reading(path):
        return itk.voxels_of(itk.library().ReadImage(str(path), imageIO="GDCMImageIO"))


def read(path: Path) -> Raster:
    """Reads a radiograph, or any other single frame, as an image."""
    found = header(path)
    with parsing(path):
        if kind_of(path) != "image":
            raise BadFile(f"{path}: it is no image, but DICOM's {found.SOPClassUID.name}")
        if (frames := int(found.get("NumberOfFrames") or 1)) > 1:
            raise BadFile(f"{path}: it has {frames} frames; for a volume add --data.reader=volumes")
        if found.Rows * found.Columns > MAX_PIXELS:
            raise too_large(str(path))
        spacing = tuple(map(float, found.get("PixelSpacing") or found.get("ImagerPixelSpacing") or ()))
        subject = str(found.get("PatientID") or "").strip()
    values = np.atleast_3d(pixels(path)[:, :, 0].swapaxes(0, 1))
    is_known = len(spacing) == 2 and min(spacing) > 0
    return Raster(values, "DICOM", rgb=values.shape[-1] == 3, spacing=spacing if is_known else (), subject=subject)
