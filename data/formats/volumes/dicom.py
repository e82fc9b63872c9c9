"""A DICOM series: a folder with one file for each slice, in any order and under any names."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from kireji.data import files
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import itk
from kireji.data.formats.volumes.scan import Scan

SUFFIXES = (".dcm", ".dicom", ".ima")
_SERIES, _POSITION = "0020|000e", "0020|0032"
_UNEVEN = 0.1
"""How far a slice may lie from its place on an even grid, in steps."""


class Series(Scan):
    """A folder of slices. Opening one reads every header, since ITK's series reader skips a damaged slice."""

    def __init__(self, path: Path) -> None:
        headers = {file: _header(file) for file in slices_in(path)}
        if len(headers) < 2:
            raise BadFile(f"{path}: it is a folder with {len(headers)} DICOM slices, not a volume")
        if (count := len({itk.tag(header, _SERIES) for header in headers.values()})) > 1:
            raise BadFile(f"{path}: it holds {count} DICOM series; give each a folder of its own")
        first = next(iter(headers.values()))
        for file, header in headers.items():
            turned = not np.allclose(header.GetDirection(), first.GetDirection(), atol=1e-3)
            if turned or header.GetSize() != (*first.GetSize()[:2], 1):
                raise BadFile(f"{file}: its size or orientation differs from the other slices'")
            if not itk.tag(header, _POSITION):
                raise BadFile(f"{file}: it has no ImagePositionPatient, so the slices have no order")

        normal = np.reshape(first.GetDirection(), (3, 3))[:, 2]
        heights = {file: float(normal @ header.GetOrigin()) for file, header in headers.items()}
        self._slices = sorted(heights, key=heights.__getitem__)
        affine = itk.affine_of(headers[self._slices[0]])
        affine[:3, 2] *= _step(path, np.sort(list(heights.values()))) / np.linalg.norm(affine[:3, 2])
        self.modality, self.subject = itk.tag(first, itk.MODALITY), itk.tag(first, itk.PATIENT)
        channels = (first.GetNumberOfComponents(),) if first.GetNumberOfComponents() > 1 else ()
        super().__init__(path, (*first.GetSize()[:2], len(headers), *channels), affine)

    def stored_voxels(self) -> np.ndarray:
        """Reads slice by slice, since each has its own rescaling and so perhaps its own type."""
        planes = []
        for file in self._slices:
            with itk.reading(file):
                planes.append(itk.voxels_of(itk.library().ReadImage(str(file))))
        return np.concatenate(planes, axis=2)


def slices_in(folder: Path) -> list[Path]:
    """Returns the DICOM files in a folder. Scanners often name them by a number or a UID, with no extension."""
    found = [path for path in files.visible(folder) if path.name.upper() != "DICOMDIR"]
    if named := [path for path in found if path.name.lower().endswith(SUFFIXES) and path.is_file()]:
        return named
    bare = [path for path in found if (not path.suffix or path.suffix[1:].isdigit()) and path.is_file()]
    return bare if any(map(_has_magic, bare)) else []


def is_series(folder: Path) -> bool:
    """Tells whether the folder's DICOM files are slices. If they have several frames, each is a volume."""
    found = slices_in(folder)
    for file in found:
        with contextlib.suppress(BadFile):
            return _header(file).GetSize()[2:] == (1,)
    return bool(found)


def _has_magic(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
    return False


def _header(file: Path) -> Any:
    with itk.reading(file):
        return itk.header_of(file)


def _step(folder: Path, heights: np.ndarray) -> float:
    """Returns the distance between slices, which must be even."""
    even, step = np.linspace(heights[0], heights[-1], len(heights), retstep=True)
    if np.abs(heights - even).max() >= _UNEVEN * step:
        gaps = np.diff(heights)
        raise BadFile(
            f"{folder}: its slices lie {gaps.min():.3g} to {gaps.max():.3g} mm apart, so some are missing or repeated"
        )
    return float(step)
