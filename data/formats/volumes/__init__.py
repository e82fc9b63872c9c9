"""Volumes in any format: NIfTI, MGZ, MINC and Analyze through nibabel; NRRD, MetaImage and DICOM through SimpleITK."""

import os
from collections.abc import Iterator
from pathlib import Path

from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import dicom, itk, nifti
from kireji.data.formats.volumes.scan import MAX_VOXELS, Scan

__all__ = ["MAX_VOXELS", "SUFFIXES", "Scan", "files_of", "is_prediction", "open_volume", "output_suffix", "walk"]

SUFFIXES = (*nifti.SUFFIXES, *itk.SUFFIXES, *dicom.SUFFIXES)


def open_volume(path: Path) -> Scan:
    """Reads the header of a file, or of a folder of DICOM slices."""
    if not path.exists():
        raise BadFile(f"{path}: it does not exist")
    if path.is_dir():
        return dicom.Series(path)
    if path.name.lower().endswith((*itk.SUFFIXES, *dicom.SUFFIXES)):
        return itk.Volume(path)
    return nifti.Volume(path)


def files_of(path: Path, headers: bool = False) -> list[Path]:
    """`path` and the files that hold its voxels. With `headers`, also the second file of an Analyze pair."""
    if path.is_dir():
        return dicom.slices_in(path)
    return [path, *itk.data_files(path), *(nifti.other_half(path) if headers else [])]


def walk(folder: Path, skip: tuple[str, ...] = ()) -> Iterator[Path]:
    """As `files.walk`, for volumes. A DICOM series is given as its folder."""
    if (real := os.path.realpath(folder)) in skip:
        return
    is_series = dicom.is_series(folder)
    if is_series:
        yield folder
    suffixes = (*nifti.SUFFIXES, *itk.SUFFIXES) if is_series else SUFFIXES
    for path in files.visible(folder):
        if path.is_dir():
            yield from walk(path, (*skip, real))
        elif path.name.lower().endswith(suffixes):
            yield path


def output_suffix(path: Path) -> str:
    """A prediction keeps the format of NRRD and MetaImage, as one file. Any other is NIfTI."""
    return itk.WRITTEN_AS.get(path.suffix.lower(), ".nii.gz")


def is_prediction(path: Path) -> bool:
    try:
        return open_volume(path).is_prediction
    except BadFile:
        return False
