"""Calls SimpleITK, and turns its errors into messages that name the file."""

import contextlib
import re
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kireji.data.formats.images.raster import BadFile

_FORMATS = {".nrrd": "NRRD", ".nhdr": "NRRD", ".mha": "MetaImage", ".mhd": "MetaImage"}
_ONE_READER = threading.Lock()  # The NRRD library collects its errors in a global.


def library() -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


def voxels_of(image: Any) -> np.ndarray:
    """Copies the voxels in the stored order, with any channels last."""
    view, rank = library().GetArrayViewFromImage(image), image.GetDimension()
    voxels = np.array(view)
    return voxels.transpose(*reversed(range(rank)), *range(rank, voxels.ndim))


def cause(error: Exception) -> str:
    """Returns the end of an ITK error, which follows a place in its source."""
    return re.sub(r"^.*ERROR: (\w+\(0x\w+\): )?", "", (str(error).strip() or "?").splitlines()[-1])[:200]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with _ONE_READER:
            yield
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        kind = _FORMATS.get(path.suffix.lower(), "DICOM")
        raise BadFile(f"{path}: it is truncated or not a valid {kind} file ({cause(error)})") from error
