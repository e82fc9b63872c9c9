"""A DICOM series: a folder with one file for each slice, in any order and under any names, as a scanner exports it."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kireji.data import files
from kireji.data.formats.images import BadFile, dicom
from kireji.data.formats.volumes.scan import LPS_TO_RAS, Scan

_UNEVEN = 0.1
"""How far a slice may lie from its place on an even grid, in steps."""
_FEW = 3
"""Up to this many pictures that do not fit the slices are localizers or screenshots."""
_PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "RF", "XA", "XC", "OP", "ES")


class Slice(NamedTuple):
    """What one file's header says."""

    path: Path
    series: str
    modality: str
    subject: str
    shape: tuple[int, ...]
    """Columns, rows, frames and colours."""
    steps: np.ndarray | None
    """`[2, 3]`: from one column to the next, and from one row to the next, in mm along L, P and S."""
    position: np.ndarray
    is_localizer: bool

    @classmethod
    def of(cls, path: Path) -> "Slice":
        found = dicom.header(path)
        with dicom.parsing(path):
            shape = (found.Columns, found.Rows, int(found.get("NumberOfFrames") or 1), found.SamplesPerPixel)
            position, cosines = found.get("ImagePositionPatient"), found.get("ImageOrientationPatient")
            sides = np.array(found.get("PixelSpacing") or (1, 1), float)[::-1, None]
            steps = np.array(cosines, float).reshape(2, 3) * sides if position and cosines else None
            about = (str(found.get(key) or "").strip() for key in ("SeriesInstanceUID", "Modality", "PatientID"))
            series, modality, subject = about
            is_localizer = "LOCALIZER" in (found.get("ImageType") or ())
            return cls(path, series, modality, subject, shape, steps, np.array(position or (), float), is_localizer)

    def lies_like(self, other: "Slice") -> bool:
        assert self.steps is not None and other.steps is not None
        return self.shape == other.shape and np.allclose(self.steps, other.steps, atol=1e-3 * abs(self.steps).max())


class Series(Scan):
    """A folder of slices, placed by their positions. A tilt shears the grid, and uneven steps are resampled."""

    def __init__(self, path: Path) -> None:
        found = files_in(path)
        self.slices = _stack(path, [Slice.of(file) for file in found if dicom.kind_of(file) == "image"])
        self.passed_over, first = len(found) - len(self.slices), self.slices[0]
        assert first.steps is not None
        normal = np.cross(*first.steps) / (np.linalg.norm(np.cross(*first.steps)) or np.nan)
        self.slices.sort(key=lambda each: float(normal @ each.position))
        offsets = np.array([each.position for each in self.slices]) - self.slices[0].position
        heights, pixel = offsets @ normal, np.linalg.norm(first.steps, axis=1).min()
        planes = _planes(path, heights)
        along = normal if np.linalg.norm(offsets[-1] - heights[-1] * normal) < pixel / 4 else offsets[-1] / heights[-1]
        if (strayed := np.linalg.norm(offsets - heights[:, None] * along, axis=1)).max() > pixel:
            raise BadFile(f"{self.slices[strayed.argmax()].path}: it lies {strayed.max():.3g} mm beside the others")

        step, self._is_even = heights[-1] / (planes - 1), _are_even(heights)
        self.places = np.arange(planes, dtype=float) if self._is_even else heights / step
        """Where each slice lies, counted in planes of the grid."""
        affine = np.eye(4)
        affine[:3] = np.transpose([*first.steps, along * step, self.slices[0].position])
        self.modality, self.subject = first.modality, first.subject
        colours = first.shape[3:] if first.shape[3] > 1 else ()
        super().__init__(path, (*first.shape[:2], planes, *colours), LPS_TO_RAS @ affine)

    def stored_voxels(self) -> np.ndarray:
        """Reads slice by slice, since each has its own rescaling and so perhaps its own type."""
        planes = [dicom.pixels(each.path) for each in self.slices]
        if not self._is_even:
            between = ((int(at), int(np.ceil(at)), np.float32(at % 1)) for at in self._slice_of_each_plane())
            planes = [(1 - share) * planes[low] + share * planes[high] for low, high, share in between]
        return np.concatenate(planes, axis=2)

    def planes_at(self, axis: int, index: float) -> list[int]:
        if axis != 2 or self._is_even or not super().planes_at(axis, index):
            return super().planes_at(axis, index)
        return np.flatnonzero(self._slice_of_each_plane().round() == np.abs(self.places - index).argmin()).tolist()

    def _slice_of_each_plane(self) -> np.ndarray:
        return np.interp(np.arange(self.stored_shape[2]), self.places, np.arange(len(self.places)))


def _stack(folder: Path, pictures: Sequence[Slice]) -> list[Slice]:
    """Returns the slices of the folder's one volume, without localizers and pictures that have no position."""
    stacks: dict[str, list[list[Slice]]] = defaultdict(list)
    for picture in (picture for picture in pictures if picture.steps is not None and not picture.is_localizer):
        if alike := next((stack for stack in stacks[picture.series] if picture.lies_like(stack[0])), None):
            alike.append(picture)
        else:
            stacks[picture.series].append([picture])
    ranked = sorted((stack for series in stacks.values() for stack in series), key=len, reverse=True)
    if pictures and all(picture.steps is None for picture in pictures):
        raise BadFile(f"{pictures[0].path}: it has no ImagePositionPatient, so the slices have no order")
    if rivals := [stack for stack in ranked[1:] if len(stack) > _FEW or len(stack) == len(ranked[0])]:
        if (count := len({stack[0].series for stack in (ranked[0], *rivals)})) > 1:
            raise BadFile(f"{folder}: it holds {count} DICOM series; give each a folder of its own")
        raise BadFile(f"{rivals[0][0].path}: its size or orientation differs from that of {ranked[0][0].path.name}")
    if not ranked or len(ranked[0]) < 2:
        raise BadFile(f"{folder}: it is a folder with {len(ranked)} DICOM slices, not a volume")
    if several := [each for each in ranked[0] if each.shape[2] > 1]:
        raise BadFile(f"{several[0].path}: it has several frames, so it is no slice; move it out of the series")
    return ranked[0]


def _are_even(heights: np.ndarray) -> bool:
    even, step = np.linspace(0, heights[-1], len(heights), retstep=True)
    return bool(np.abs(heights - even).max() < _UNEVEN * step)


def _planes(folder: Path, heights: np.ndarray) -> int:
    """Returns the number of planes of an even grid that is as fine as the finest stretch of slices."""
    if _are_even(heights):
        return len(heights)
    gaps = np.diff(heights)
    neighbours = np.maximum(np.append(0, gaps[:-1]), np.append(gaps[1:], 0))
    if not gaps.min() > _UNEVEN * np.median(gaps) or (gaps > 1.5 * neighbours).any():
        raise BadFile(
            f"{folder}: its slices lie {gaps.min():.3g} to {gaps.max():.3g} mm apart, so some are missing or repeated"
        )
    return round(heights[-1] / np.maximum(gaps[:-1], gaps[1:]).min()) + 1


def files_in(folder: Path) -> list[Path]:
    """Returns the DICOM files in a folder. Scanners often name them by a number or a UID, with no extension."""
    found = [path for path in files.visible(folder) if path.name.upper() != "DICOMDIR"]
    bare = [path for path in found if is_bare(path) and path.is_file()]
    sound = set(filter(starts_as_dicom, bare))
    # Beside sound slices, a numbered file is a damaged one.
    sound |= {path for path in bare if sound and re.search(r"\d", path.name)}
    return [path for path in found if path in sound or path.name.lower().endswith(dicom.SUFFIXES) and path.is_file()]


def sampled(paths: Sequence[Path], most: int = 16) -> list[Slice]:
    """Reads the headers of a few of the files, as far as those are sound."""
    found = []
    for path in paths[:: 1 + len(paths) // most]:
        with contextlib.suppress(BadFile):
            found.append(Slice.of(path))
    return found


def are_volumes(paths: Sequence[Path]) -> bool:
    """Tells whether DICOM files are volumes or slices of them, and not pictures that each stand alone."""
    folders = sorted({path.parent for path in paths})
    for folder in folders[:: 1 + len(folders) // 8]:
        found = [each for each in sampled(files_in(folder)) if each.modality not in _PROJECTIONS]
        series = Counter(each.series for each in found if each.steps is not None)
        if any(each.shape[2] > 1 for each in found) or max(series.values(), default=0) > max(1, len(found) / 3):
            return True
    return False


def is_bare(path: Path) -> bool:
    return not path.suffix or path.suffix[1:].isdigit()


def starts_as_dicom(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return dicom.has_magic(file.read(132))
    return False
