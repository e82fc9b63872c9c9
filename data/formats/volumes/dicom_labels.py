"""Reads DICOM SEG and RTSTRUCT files as named regions on the grid of their scan."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from kireji.data.formats import segments
from kireji.data.formats.images import BadFile, Raster, dicom
from kireji.data.formats.volumes.scan import LPS_TO_RAS, Scan


def series_of(path: Path) -> set[str]:
    """Returns the UIDs of the series that the labels were drawn on."""
    found = dicom.header(path)
    with dicom.parsing(path):
        frames = found.get("ReferencedFrameOfReferenceSequence") or ()
        studies = [study for frame in frames for study in frame.get("RTReferencedStudySequence") or ()]
        series = [each for study in studies for each in study.get("RTReferencedSeriesSequence") or ()]
        return {str(each.SeriesInstanceUID) for each in (*series, *(found.get("ReferencedSeriesSequence") or ()))}


def read(path: Path, like: Scan) -> Raster:
    with dicom.parsing(path) as pydicom:
        found = pydicom.dcmread(path, force=True)
        regions = (_outlined if "StructureSetROISequence" in found else _painted)(found, _Grid(path, like))
        return segments.layered(((name, like.oriented(region)) for name, region in regions), like.shape, path)


class _Grid:
    """The stored grid of the scan that some labels belong to."""

    def __init__(self, path: Path, scan: Scan) -> None:
        self._path, self._scan, self.shape = path, scan, scan.stored_shape[:3]
        self._to_index = np.linalg.inv(np.diag([scan.unit] * 3 + [1]) @ scan.affine) @ LPS_TO_RAS

    def plane_of(self, points: np.ndarray) -> tuple[int, list[int], np.ndarray]:
        """Finds the plane that holds points in DICOM's mm. Returns its axis, its indices, and the points within it."""
        indices = points @ self._to_index[:3, :3].T + self._to_index[:3, 3]
        axis = 2 - int(np.ptp(indices, axis=0)[::-1].round(2).argmin())
        planes = self._scan.planes_at(axis, indices[:, axis].mean())
        if np.ptp(indices[:, axis]) > 0.5 or not planes:
            raise BadFile(f"{self._path}: its labels do not lie in the slices of {self._scan.path}")
        return axis, planes, np.delete(indices, axis, 1)


def _outlined(found: Any, grid: _Grid) -> Iterator[tuple[str, np.ndarray]]:
    """Fills each structure's contours. One inside another is a hole. Points and open lines have no inside."""
    from skimage.draw import polygon

    names = {int(roi.ROINumber): str(roi.ROIName or roi.ROINumber) for roi in found.StructureSetROISequence}
    for roi in found.ROIContourSequence:
        contours = [c for c in roi.get("ContourSequence") or () if c.ContourGeometricType.startswith("CLOSED")]
        region = np.zeros(grid.shape, bool)
        for contour in contours:
            axis, planes, points = grid.plane_of(np.array(contour.ContourData, float).reshape(-1, 3))
            for plane in (np.moveaxis(region, axis, 0)[index] for index in planes):
                plane[polygon(*points.round(3).T, plane.shape)] ^= True
        if contours:
            yield names[int(roi.ReferencedROINumber)], region


def _painted(found: Any, grid: _Grid) -> Iterator[tuple[str, np.ndarray]]:
    """Places each segment's frames. Fractions are cut at a half, and a label map holds the segments' numbers."""
    frames = found.pixel_array.reshape(-1, found.Rows, found.Columns)
    groups, is_map = found.PerFrameFunctionalGroupsSequence, found.SegmentationType == "LABELMAP"

    def about(frame: int, name: str) -> Any:
        return (groups[frame].get(name) or found.SharedFunctionalGroupsSequence[0].get(name))[0]

    of_segment = defaultdict(list)
    for frame in range(len(frames)):
        of_segment[is_map or about(frame, "SegmentIdentificationSequence").ReferencedSegmentNumber].append(frame)
    for segment in (segment for segment in found.SegmentSequence if segment.SegmentNumber):
        region, half = np.zeros(grid.shape, bool), found.get("MaximumFractionalValue", 1) / 2
        for frame in of_segment[is_map or segment.SegmentNumber]:
            marked = frames[frame] == segment.SegmentNumber if is_map else frames[frame] > half
            if not marked.any():
                continue
            across, down = np.reshape(about(frame, "PlaneOrientationSequence").ImageOrientationPatient, (2, 3))
            steps = np.array([down, across]) * np.reshape(about(frame, "PixelMeasuresSequence").PixelSpacing, (2, 1))
            corner = np.array(about(frame, "PlanePositionSequence").ImagePositionPatient, float)
            axis, planes, (origin, *ends) = grid.plane_of(corner + np.vstack([[0, 0], np.diag(marked.shape)]) @ steps)
            to_frame = np.linalg.inv(np.transpose(ends - origin) / marked.shape)
            for plane in (np.moveaxis(region, axis, 0)[index] for index in planes):
                options: dict[str, Any] = {"output_shape": plane.shape, "order": 0, "mode": "grid-constant"}
                plane |= scipy.ndimage.affine_transform(marked, to_frame, -to_frame @ origin, **options)
        yield str(segment.SegmentLabel), region
