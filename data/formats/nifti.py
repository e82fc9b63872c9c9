"""NIfTI volumes, in the canonical RAS orientation whatever order the file stores its axes in."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import brief
from data.formats.images import BadFile

SUFFIXES = (".nii.gz", ".nii")
SIGNATURE = b"Predicted by Kireji"
MAX_VOXELS = 2**29
_MILLIMETRES = {"meter": 1000.0, "micron": 0.001}


class Volume:
    """Opening one reads only its header."""

    def __init__(self, path: Path) -> None:
        import nibabel

        self.path = path
        with self._reading():
            self.image: Any = nibabel.load(path, mmap=False)
            shape, self.affine = self.image.shape, self.image.affine
            if len(shape) < 3 or sum(n > 1 for n in shape[3:]) > 1:
                raise BadFile(f"{path}: its shape is {shape}, not three axes and at most one of channels")
            if math.prod(shape) > MAX_VOXELS:
                raise BadFile(f"{path}: its shape {shape} is over the limit of {MAX_VOXELS:,} voxels; crop it")
            self._orientation = nibabel.io_orientation(self.affine)
            if np.isnan(self._orientation).any():
                raise BadFile(f"{path}: its affine is singular, so it has no orientation")
            order = np.argsort(self._orientation[:, 0])
            unit = _MILLIMETRES.get(self.image.header.get_xyzt_units()[0], 1.0)
        self.shape = tuple(shape[axis] for axis in order)
        self.spacing = unit * np.linalg.norm(self.affine[:3, :3], axis=0)[order]
        self.channels = math.prod(shape[3:])

    def read(self) -> np.ndarray:
        """`[*shape, channels]` in float32."""
        import nibabel

        with self._reading():
            voxels = self.image.get_fdata(caching="unchanged", dtype=np.float32)
        if bad := voxels.size - np.count_nonzero(np.isfinite(voxels)):
            raise BadFile(f"{self.path}: it has {bad:,} NaN or infinite voxels")
        return nibabel.apply_orientation(voxels.reshape(*voxels.shape[:3], self.channels), self._orientation)

    def same_grid(self, other: "Volume") -> bool:
        """Whether the two cover the same positions, though they may store them in different orders."""
        return self.shape == other.shape and np.allclose(self._canonical_affine(), other._canonical_affine(), atol=1e-2)

    def save_labels(self, labels: np.ndarray, path: Path) -> None:
        """Writes canonical `labels` on this volume's own grid, with its affine."""
        import nibabel

        back = nibabel.orientations.ornt_transform(nibabel.orientations.axcodes2ornt("RAS"), self._orientation)
        image = type(self.image)(
            nibabel.apply_orientation(labels, back), self.affine, self.image.header, dtype=np.uint8
        )
        image.header["cal_min"] = image.header["cal_max"] = 0  # The scan's display range would hide the labels.
        image.header["descrip"] = SIGNATURE
        nibabel.save(image, path)

    def _canonical_affine(self) -> np.ndarray:
        import nibabel

        return self.affine @ nibabel.orientations.inv_ornt_aff(self._orientation, self.image.shape[:3])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        from nibabel.filebasedimages import ImageFileError
        from nibabel.spatialimages import HeaderDataError

        try:
            yield
        except FileNotFoundError as error:
            raise BadFile(f"{self.path}: it does not exist") from error
        except (OSError, EOFError, ValueError, TypeError, zlib.error, ImageFileError, HeaderDataError) as error:
            raise BadFile(f"{self.path}: it is truncated or not a NIfTI file ({brief(error)})") from error
