"""A volume's geometry, in the canonical RAS orientation whatever order its file stores the axes in."""

import math
from pathlib import Path

import numpy as np

from kireji.data.formats.images import BadFile

MAX_VOXELS = 2**29


class Scan:
    """An opened volume. A format's subclass reads the header, and implements `stored_voxels`."""

    modality = subject = ""
    """As the header gives them, if it does."""
    qform: np.ndarray | None = None
    """NIfTI's second affine, or its only one."""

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
        voxels = self.stored_voxels()
        if voxels.dtype.kind not in "buif":
            raise BadFile(f"{self.path}: its voxels are {voxels.dtype}, not real numbers")
        voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
        return self.oriented(voxels.reshape(*voxels.shape[:3], self.channels))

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

    def save_labels(self, labels: np.ndarray, path: Path) -> None:
        """Writes RAS `labels` on this volume's own grid."""
        self.write(self.as_stored(labels), path)

    def write(self, labels: np.ndarray, path: Path) -> None:
        """Writes `labels`, which are in the stored order. By default as NIfTI."""
        import nibabel

        in_millimetres = np.diag([self.unit] * 3 + [1]) @ self.affine
        image = nibabel.Nifti1Image(labels, in_millimetres, dtype=labels.dtype)
        image.header.set_xyzt_units("mm")
        nibabel.save(image, path)

    def _axes(self) -> str:
        import nibabel

        return "".join(nibabel.orientations.ornt2axcodes(self._orientation))
