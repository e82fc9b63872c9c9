"""NIfTI, and the other formats that nibabel reads: FreeSurfer's MGZ, MINC and Analyze."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.errors import brief
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes.scan import Scan

_FORMATS = {".nii.gz": "NIfTI", ".nii": "NIfTI", ".mgz": "MGZ", ".mgh": "MGH", ".mnc": "MINC", ".img": "Analyze"}
SUFFIXES = tuple(_FORMATS)
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # By NIfTI's codes for metres and microns.
_HALVES = {".img": ".hdr", ".hdr": ".img"}


class NibabelScan(Scan):
    """A file that nibabel reads. Opening one reads only its header."""

    def __init__(self, path: Path) -> None:
        import nibabel

        with _reading(path):
            self.image: Any = nibabel.load(path, mmap=False)
            header, unit = self.image.header, 1.0
            if isinstance(self.image, nibabel.Nifti1Pair):
                unit = _MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)
                with contextlib.suppress(ValueError):  # It only adds to a message.
                    self.qform = header.get_qform() if header["qform_code"] else self.image.affine
            super().__init__(path, self.image.shape, self.image.affine, unit)

    def stored_voxels(self) -> np.ndarray:
        with _reading(self.path):
            return np.asarray(self.image.dataobj)

    def as_nifti(self, values: np.ndarray) -> Any:
        """Puts the values under this file's header, if it is NIfTI."""
        import nibabel

        if not isinstance(self.image, nibabel.Nifti1Image):
            return super().as_nifti(values)
        image = type(self.image)(values, self.affine, self.image.header, dtype=values.dtype)
        image.header["cal_min"] = image.header["cal_max"] = 0  # The scan's display range would hide the labels.
        image.header["descrip"] = b""
        return image


def other_half(path: Path) -> list[Path]:
    """Returns the second file of an Analyze pair."""
    return [path.with_suffix(_HALVES[path.suffix])] if path.suffix in _HALVES else []


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (BadFile, MemoryError):
        raise
    except FileNotFoundError as error:
        raise BadFile(f"{path}: {error.filename or 'it'} does not exist") from error
    except Exception as error:  # Each of nibabel's parsers fails in its own way.
        kind = next((name for suffix, name in _FORMATS.items() if path.name.lower().endswith(suffix)), "NIfTI")
        raise BadFile(f"{path}: it is truncated or not a valid {kind} file ({brief(error)})") from error
