"""Volumes in any format: NIfTI, MGZ, MINC and Analyze through nibabel; NRRD, MetaImage and DICOM through SimpleITK."""

import os
from collections.abc import Iterator
from pathlib import Path

from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import dicom, itk, nifti
from kireji.data.formats.volumes.itk import WRITTEN_AS
from kireji.data.formats.volumes.scan import MAX_VOXELS, Scan

__all__ = ["MAX_VOXELS", "SUFFIXES", "WRITTEN_AS", "Scan", "files_of", "open_volume", "walk"]

SUFFIXES = (*nifti.SUFFIXES, *itk.SUFFIXES, *dicom.SUFFIXES)


def open_volume(path: Path) -> Scan:
    """Reads the header of a file, or of a folder of DICOM slices."""
    if not path.exists():
        raise BadFile(f"{path}: it does not exist")
    if path.is_dir():
        return dicom.Series(path)
    if path.name.lower().endswith((*itk.SUFFIXES, *dicom.SUFFIXES)):
        return itk.ItkScan(path)
    return nifti.NibabelScan(path)


def files_of(path: Path, headers: bool = False) -> list[Path]:
    """Returns `path` and the files that hold its voxels. With `headers`, also the second file of an Analyze pair."""
    if path.is_dir():
        return dicom.slices_in(path)
    return [path, *itk.data_files(path), *(nifti.other_half(path) if headers else [])]


def walk(folder: Path, suffixes: tuple[str, ...], skip: tuple[str, ...] = ()) -> Iterator[Path]:
    """Does `files.walk` for volumes. Where `suffixes` has DICOM's, a series is given as its folder."""
    if (real := os.path.realpath(folder)) in skip:
        return
    if is_series := dicom.SUFFIXES[0] in suffixes and dicom.is_series(folder):
        yield folder
    for path in files.visible(folder):
        if path.is_dir():
            yield from walk(path, suffixes, (*skip, real))
        elif (name := path.name.lower()).endswith(suffixes) and not (is_series and name.endswith(dicom.SUFFIXES)):
            yield path
