"""Reads and writes TIFF stacks, with the spacing that ImageJ, OME or nnU-Net's JSON files give them."""

import contextlib
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kireji.data.formats.images import BadFile, tiff
from kireji.data.formats.images.raster import blamed
from kireji.data.formats.volumes.scan import Scan

SUFFIXES = (".tif", ".tiff", ".ome.tif", ".ome.tiff")


class TiffScan(Scan):
    """A stack of pages. Its columns, rows and pages are taken for R, A and S."""

    has_position = False

    def __init__(self, path: Path) -> None:
        with _opened(path) as file:
            series, steps = file.series[0], tiff.calibration(file)
            sizes, self._order = series.shape, _order(series)
            if not self._order:
                raise BadFile(f"{path}: its axes are {series.axes}, of the sizes {sizes}, so it is no single stack")
            tiff.check_whole(series, file, str(path))
        for beside in spacing_files(path):
            with blamed(str(beside)):
                steps = dict(zip("ZYX", map(float, json.loads(beside.read_bytes())["spacing"]), strict=True))
        self.has_spacing = len(steps) == 3
        sides = [steps[axis] if self.has_spacing else 1.0 for axis in "XYZ"]
        super().__init__(path, tuple(sizes[axis] for axis in self._order), np.diag([*sides, 1.0]))

    def stored_voxels(self) -> np.ndarray:
        with _opened(self.path) as file:
            return file.series[0].asarray(maxworkers=1).transpose(self._order)

    def write(self, labels: np.ndarray, path: Path, names: Mapping[int, str]) -> None:
        self._write(iter(labels.T), (1, *labels.T.shape), labels.dtype, path)

    def save_channels(self, channels: Iterator[np.ndarray], count: int, path: Path) -> None:
        pages = (page for channel in channels for page in channel.T)
        self._write(pages, (count, *self.shape[::-1]), np.dtype(np.float32), path)

    def _write(self, pages: Iterator[np.ndarray], shape: tuple[int, ...], dtype: np.dtype, path: Path) -> None:
        """Writes OME-TIFF, whose sizes are in µm."""
        import tifffile

        sizes = {f"PhysicalSize{axis}": 1e3 * side for axis, side in zip("XYZ", self.spacing.tolist(), strict=True)}
        about = {"axes": "CZYX", **(sizes if self.has_spacing else {})}
        options: dict[str, Any] = {"ome": True, "photometric": "minisblack", "compression": "zlib", "metadata": about}
        is_large = math.prod(shape) * dtype.itemsize > 2**31
        tifffile.imwrite(path, pages, shape=shape, dtype=dtype, bigtiff=is_large, **options)


def spacing_files(path: Path) -> list[Path]:
    """Returns nnU-Net's `CASE.json` beside `CASE.tif` or `CASE_0000.tif`, if there is one that gives a spacing."""
    for stem in (path.stem, re.sub(r"_\d{4}$", "", path.stem)) if path.name.lower().endswith(SUFFIXES) else ():
        if (beside := path.with_name(f"{stem}.json")).is_file() and b"spacing" in beside.read_bytes().replace(
            b"\0", b""
        ):
            return [beside]
    return []


def are_stacks(paths: Sequence[Path], has_masks: bool) -> bool:
    """Tells whether TIFFs are stacks. A bare array may hold bands instead, unless the masks are such arrays too."""
    folders: dict[Path, list[Path]] = {}
    for path in paths:
        folders.setdefault(path.parent, []).append(path)
    verdicts = []
    for path in (path for found in list(folders.values())[:16] for path in dict.fromkeys([*found[:2], found[-1]])):
        with contextlib.suppress(BadFile), _opened(path) as file:
            is_bare = file.series[0].kind == "shaped" and "Q" in file.series[0].axes and not spacing_files(path)
            verdicts.append(bool(_order(file.series[0])) and (has_masks or not is_bare))
    return bool(verdicts) and sum(verdicts) > 0.75 * len(verdicts)


def _order(series: Any) -> list[int]:
    """Returns the axes of the columns, rows, slices and any channels, or none if it is no single stack."""
    axes = series.axes
    slices = [at for at, axis in enumerate(axes) if axis in "ZIQ"]
    others = [at for at, axis in enumerate(axes) if axis not in "XY" and at not in slices[:1]]
    return [axes.index("X"), axes.index("Y"), slices[0], *others] if slices and "T" not in axes else []


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import tifffile

    logging.getLogger("tifffile").disabled = True  # It logs damage line by line, without the file's name.
    with blamed(str(path)), tifffile.TiffFile(path) as file:
        yield file
