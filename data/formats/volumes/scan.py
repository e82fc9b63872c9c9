"""A volume's geometry, in the canonical RAS orientation whatever order its file stores the axes in."""

import gzip
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from kireji.data.formats.images import BadFile, Raster
from kireji.data.formats.images.raster import Segment
from kireji.data.formats.volumes import spool

MAX_VOXELS = 2**29
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])


class Scan:
    """An opened volume. A format's subclass reads the header, and implements `stored_voxels`."""

    modality = subject = ""
    """As the header gives them, if it does."""
    qform: np.ndarray | None = None
    """NIfTI's second affine, or its only one."""
    segments: tuple[Segment, ...] | None = None
    passed_over = 0
    has_spacing = has_position = True
    """Whether the file gives them. If not, its affine has 1 mm and the origin in their place."""

    def __init__(self, path: Path, shape: tuple[int, ...], affine: np.ndarray, unit: float = 1.0) -> None:
        """Checks the geometry. `affine` takes the stored indices to RAS positions, in units of `unit` mm."""
        import nibabel

        self.path, self.unit = path, unit
        self.stored_shape = shape = tuple(map(int, shape))
        if len(shape) < 3 or 0 in shape or sum(n > 1 for n in shape[3:]) > 1:
            raise BadFile(f"{path}: its shape is {shape}, not three axes and at most one of channels")
        if math.prod(shape) > MAX_VOXELS:
            raise BadFile(f"{path}: its shape {shape} is over the limit of {MAX_VOXELS:,} voxels; crop it")
        self.channels = math.prod(shape[3:])
        if not np.isfinite(affine).all() or np.isnan(orientation := nibabel.io_orientation(affine)).any():
            raise BadFile(f"{self.path}: its affine is singular, so it has no orientation")
        self.affine, self._orientation = affine, orientation
        order = np.argsort(orientation[:, 0])
        self.shape = tuple(self.stored_shape[axis] for axis in order)
        self.spacing = self.unit * np.linalg.norm(affine[:3, :3], axis=0)[order]
        self._canonical = affine @ nibabel.orientations.inv_ornt_aff(orientation, self.stored_shape[:3])

    def stored_voxels(self) -> np.ndarray:
        """Reads an array of `stored_shape`, in a type that loses nothing."""
        raise NotImplementedError

    def read(self) -> np.ndarray:
        """Reads `[*shape, channels]`."""
        voxels = spool.decoded(self.path, self.stored_voxels)
        if voxels.dtype.kind not in "buif":
            raise BadFile(f"{self.path}: its voxels are {voxels.dtype}, not real numbers")
        voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
        return self.oriented(voxels.reshape(*voxels.shape[:3], self.channels))

    def raster(self) -> Raster:
        return Raster(
            self.read(),
            spacing=tuple(self.spacing.tolist()) if self.has_spacing else (),
            shear=float(abs(np.linalg.det(self.unit * self.affine[:3, :3])) / self.spacing.prod()),
            modalities=(self.modality,) * self.channels,
            subject=self.subject,
            segments=self.segments,
            passed_over=self.passed_over,
            header=self,
        )

    def planes_at(self, axis: int, index: float) -> list[int]:
        """Returns the stored planes that a label drawn at this place along an axis belongs to."""
        return [round(index)] if 0 <= round(index) < self.stored_shape[axis] else []

    def resampled(self, labels: np.ndarray, other: "Scan") -> np.ndarray:
        """Lays the RAS `labels` of another scan on this one's grid by their positions, with 0 around them."""
        # Many tools write a label's numbers without their unit, so units count only where the sides show it.
        is_unitless = np.allclose(np.sort(self.spacing / self.unit), np.sort(other.spacing / other.unit), rtol=0.01)
        scale = np.diag([1 if is_unitless else self.unit / other.unit] * 3 + [1])
        to_theirs = np.linalg.inv(other._canonical) @ scale @ self._canonical
        options: dict[str, Any] = {"output_shape": self.shape, "order": 0, "mode": "grid-constant"}
        return np.stack(
            [scipy.ndimage.affine_transform(b, to_theirs, **options) for b in np.moveaxis(labels, -1, 0)], -1
        )

    def oriented(self, voxels: np.ndarray) -> np.ndarray:
        """Turns an array from the stored order of the axes to RAS."""
        import nibabel

        return nibabel.apply_orientation(voxels, self._orientation)

    def as_stored(self, voxels: np.ndarray) -> np.ndarray:
        """Undoes `oriented`."""
        from nibabel import orientations

        back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._orientation)
        return orientations.apply_orientation(voxels, back)

    def same_grid(self, other: "Scan") -> bool:
        """Tells whether the two cover the same positions, though they may store them in different orders."""
        tolerance = min(1e-2, self.spacing.min() / self.unit / 10)
        # Many tools write a label's numbers without their unit.
        scales = (1, other.unit / self.unit)
        alike = (np.allclose(self._canonical[:3], scale * other._canonical[:3], atol=tolerance) for scale in scales)
        return self.shape == other.shape and any(alike)

    def difference(self, other: "Scan") -> str:
        """Says how this volume's grid differs from the other's, in words."""
        corners = np.array([[*np.multiply(at, np.subtract(self.stored_shape[:3], 1)), 1] for at in np.ndindex(2, 2, 2)])
        moves = corners @ (self.unit * self.affine[:3] - other.unit * other.affine[:3]).T
        words = f"by up to {np.linalg.norm(moves, axis=1).max():.3g} mm"
        if self._axes() != other._axes():
            words += f", with the axes {self._axes()} for {other._axes()}"
        if self.qform is not None and other.qform is not None and np.allclose(self.qform, other.qform, atol=1e-2):
            words += ", though their qforms agree"
        return words

    def save_labels(self, labels: np.ndarray, path: Path, names: Mapping[int, str] | None = None) -> None:
        """Writes RAS `labels` on this volume's own grid, with each value's name where the format holds names."""
        self.write(self.as_stored(labels), path, names or {})

    def write(self, labels: np.ndarray, path: Path, names: Mapping[int, str]) -> None:
        """Writes `labels`, which are in the stored order. By default as NIfTI."""
        import nibabel

        nibabel.save(self.as_nifti(labels), path)

    def as_nifti(self, values: np.ndarray) -> Any:
        import nibabel

        image = nibabel.Nifti1Image(values, np.diag([self.unit] * 3 + [1]) @ self.affine, dtype=values.dtype)
        image.header.set_xyzt_units("mm")
        return image

    def save_channels(self, channels: Iterator[np.ndarray], count: int, path: Path) -> None:
        """Writes RAS float32 volumes along a fourth axis, with one in memory at a time. By default as NIfTI."""
        image = self.as_nifti(np.broadcast_to(np.float32(0), (*self.stored_shape[:3], count)))
        image.update_header()
        image.header.set_slope_inter(1, 0)
        with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as file:
            image.header.write_to(file)
            file.seek(image.header.get_data_offset())
            for channel in channels:
                for plane in self.as_stored(channel).T:
                    file.write(plane.astype(image.header.get_data_dtype()).tobytes())

    def _axes(self) -> str:
        import nibabel

        return "".join(nibabel.orientations.ornt2axcodes(self._orientation))
