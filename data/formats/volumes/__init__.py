"""Volumes in any format: NIfTI and its like, NRRD, MetaImage, DICOM and TIFF stacks."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.formats.images.dicom import SUFFIXES as DICOM
from kireji.data.formats.images.dicom import kind_of
from kireji.data.formats.volumes import dicom, itk, nifti, tiff
from kireji.data.formats.volumes.scan import MAX_VOXELS, Scan

__all__ = ["MAX_VOXELS", "SUFFIXES", "WRITTEN_AS", "Scan", "files_of", "open_volume", "walk"]

_NOT_DICOM = (*nifti.SUFFIXES, *itk.SUFFIXES, *tiff.SUFFIXES)
SUFFIXES = (*_NOT_DICOM, *DICOM)
WRITTEN_AS = itk.WRITTEN_AS | {".tif": ".tif", ".tiff": ".tif"}


def open_volume(path: Path) -> Scan:
    """Reads the header of a file, or of a folder of DICOM slices."""
    if not path.exists():
        raise BadFile(f"{path}: it does not exist")
    if path.is_dir():
        return dicom.Series(path)
    if holds_dicom_labels(path):
        raise BadFile(f"{path}: it holds labels, and no scan")
    if path.name.lower().endswith(tiff.SUFFIXES):
        return tiff.TiffScan(path)
    if path.name.lower().endswith(itk.SUFFIXES) or is_dicom(path):
        return itk.ItkScan(path)
    return nifti.NibabelScan(path)


def is_dicom(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(DICOM) or dicom.is_bare(path) and dicom.starts_as_dicom(path)


def holds_dicom_labels(path: Path) -> bool:
    return path.is_file() and is_dicom(path) and kind_of(path) == "labels"


def are_volumes(paths: Sequence[Path], has_masks: bool) -> bool:
    """Tells whether files of one suffix hold volumes. TIFF and DICOM may hold either those or images."""
    name = paths[0].name.lower()
    if name.endswith(tiff.SUFFIXES):
        return tiff.are_stacks(paths, has_masks)
    return dicom.are_volumes(paths) if name.endswith(DICOM) else name.endswith(SUFFIXES)


def files_of(path: Path, headers: bool = False) -> list[Path]:
    """Returns `path` and the files that hold its voxels. With `headers`, also those that only describe them."""
    if path.is_dir():
        return dicom.files_in(path)
    return [path, *itk.data_files(path), *([*nifti.other_half(path), *tiff.spacing_files(path)] if headers else [])]


def walk(folder: Path, suffixes: tuple[str, ...], skip: tuple[str, ...] = ()) -> Iterator[Path]:
    """Does `files.walk` for volumes. A DICOM series is given as its folder, and reports and localizers not at all."""
    if (real := os.path.realpath(folder)) in skip:
        return
    kinds = {path: kind_of(path) for path in dicom.files_in(folder)} if DICOM[0] in suffixes else {}
    pictures = [path for path, kind in kinds.items() if kind == "image"]
    sample = dicom.sampled(pictures, 4)
    are_frames = bool(sample) and all(each.shape[2] > 1 for each in sample)
    is_useless = len(sample) > 0 and all(each.is_localizer for each in sample)
    if pictures and not (are_frames or is_useless):
        yield folder
    for path in files.visible(folder):
        if path in kinds:
            yield from [path] if kinds[path] == "labels" or kinds[path] == "image" and are_frames else []
        elif path.is_dir():
            yield from walk(path, suffixes, (*skip, real))
        elif path.name.lower().endswith(suffixes):
            yield path
