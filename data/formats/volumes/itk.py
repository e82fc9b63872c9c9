"""NRRD, MetaImage and multi-frame DICOM files, through SimpleITK."""

import contextlib
import math
import re
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes.scan import Scan

WRITTEN_AS = {".nrrd": ".nrrd", ".nhdr": ".nrrd", ".mha": ".mha", ".mhd": ".mha"}
SUFFIXES = tuple(WRITTEN_AS)
MODALITY, PATIENT = "0008|0060", "0010|0020"
_FORMATS = {".nrrd": "NRRD", ".mha": "MetaImage"}
_LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
_MILLIMETRES = {"m": 1e3, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "micron": 1e-3, "microns": 1e-3, "nm": 1e-6}
_HEADER_END = re.compile(rb"^ElementDataFile *=.*\n|\ANRRD(?s:.*?)\n\r?\n", re.MULTILINE)
_BLOCK = 2**20
_ONE_READER = threading.Lock()  # The NRRD library collects its errors in a global.


def library() -> Any:
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


class ItkScan(Scan):
    """A file that SimpleITK reads. Opening one reads only its header."""

    def __init__(self, path: Path) -> None:
        with reading(path):
            self._reader = reader = header_of(path)
            self._text = _text_header(path)
        self.modality, self.subject = tag(reader, MODALITY), tag(reader, PATIENT)
        shape = (*reader.GetSize(), reader.GetNumberOfComponents())
        if reader.GetDimension() < 3:
            raise BadFile(f"{path}: it is a 2-D image of {reader.GetSize()}, not a volume")
        if path.suffix.lower() not in SUFFIXES and shape[2] == 1:
            raise BadFile(f"{path}: it is one DICOM slice; give the folder of its series")
        # SimpleITK takes every unit for a millimetre.
        named = re.search(r'"(.*?)"', self._text.fields.get("spaceunits") or self._text.fields.get("units", ""))
        unit = _MILLIMETRES.get(named[1], 1.0) if named else 1.0
        super().__init__(path, shape[:-1] if shape[-1] == 1 else shape, affine_of(reader), unit)

    def stored_voxels(self) -> np.ndarray:
        with reading(self.path):
            self._check_payload()
            return voxels_of(self._reader.Execute())

    def _check_payload(self) -> None:
        """Checks the voxels' length and checksum. ITK skips the checksum, and is noisy about a short file."""
        fields, detached = self._text.fields, data_files(self.path)
        if not fields or len(detached) > 1 or {"headersize", "lineskip"} & fields.keys():
            return
        file, start = (detached[0], 0) if detached else (self.path, self._text.length)
        if fields.get("encoding") in ("gzip", "gz") or fields.get("compresseddata", "").lower() == "true":
            _inflate(file, start)
        elif fields.get("binarydata", "").lower() == "true" and fields.get("elementdatafile", "").count(" ") == 0:
            sample = library().Image([1, 1], self._reader.GetPixelID(), 1).GetSizeOfPixelComponent()
            if missing := max(math.prod(self.stored_shape) * sample - (file.stat().st_size - start), 0):
                raise EOFError(f"{missing:,} bytes are missing")

    def write(self, labels: np.ndarray, path: Path) -> None:
        if path.suffix not in SUFFIXES:
            super().write(labels, path)
            return
        placed = _LPS_TO_RAS @ self.affine
        spacing = np.linalg.norm(placed[:3, :3], axis=0)
        image = library().GetImageFromArray(np.ascontiguousarray(labels.T))
        image.SetSpacing(spacing.tolist())
        image.SetDirection((placed[:3, :3] / spacing).ravel().tolist())
        image.SetOrigin(placed[:3, 3].tolist())
        try:
            library().WriteImage(image, str(path), useCompression=True)
        except RuntimeError as error:
            raise OSError(f"{path.parent}: {_cause(error)}") from error


def header_of(path: Path) -> Any:
    reader = library().ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def tag(header: Any, key: str) -> str:
    return header.GetMetaData(key).strip() if header.HasMetaDataKey(key) else ""


def affine_of(header: Any) -> np.ndarray:
    """Builds the RAS affine from ITK's origin, spacing and direction, which are in LPS."""
    rank, affine = header.GetDimension(), np.eye(4)
    affine[:3, :3] = np.reshape(header.GetDirection(), (rank, rank))[:3, :3] * header.GetSpacing()[:3]
    affine[:3, 3] = header.GetOrigin()[:3]
    return _LPS_TO_RAS @ affine


def voxels_of(image: Any) -> np.ndarray:
    """Copies the voxels in the stored order, with any channels last."""
    view, rank = library().GetArrayViewFromImage(image), image.GetDimension()
    voxels = np.array(view)
    return voxels.transpose(*reversed(range(rank)), *range(rank, voxels.ndim))


def data_files(path: Path) -> list[Path]:
    """Returns the files that hold the voxels of a detached header, as far as they exist."""
    if path.suffix.lower() not in (".mhd", ".nhdr") or not path.is_file():
        return []
    with contextlib.suppress(OSError):
        fields = _text_header(path).fields
        named = path.parent / (fields.get("elementdatafile") or fields.get("datafile", ""))
        return [named] if named.is_file() else []
    return []


class _TextHeader(NamedTuple):
    fields: dict[str, str]
    """By their names in lower case, without spaces."""
    length: int


def _text_header(path: Path) -> _TextHeader:
    """Returns the header of NRRD or MetaImage, for what SimpleITK does not pass on."""
    if path.suffix.lower() not in SUFFIXES:
        return _TextHeader({}, 0)
    with path.open("rb") as file:
        start = file.read(_BLOCK)
    length = found.end() if (found := _HEADER_END.search(start)) else len(start)
    lines = re.findall(r"^([\w ]+)(?:: |= ?)(.*)$", start[:length].decode(errors="replace"), re.MULTILINE)
    return _TextHeader({name.replace(" ", "").lower(): value.strip() for name, value in lines}, length)


def _inflate(path: Path, start: int) -> None:
    """Raises an error if the zlib or gzip stream at `start` is cut short or fails its checksum."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
    with path.open("rb") as file:
        file.seek(start)
        while not stream.eof:
            block = stream.unconsumed_tail or file.read(_BLOCK)
            if not stream.decompress(block, _BLOCK) and not block:
                raise EOFError("its compressed voxels end early")


def _cause(error: Exception) -> str:
    """Returns the end of an ITK error, which follows a place in its source."""
    return re.sub(r"^.*ERROR: (\w+\(0x\w+\): )?", "", (str(error).strip() or "?").splitlines()[-1])[:200]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with _ONE_READER:
            yield
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        kind = _FORMATS.get(WRITTEN_AS.get(path.suffix.lower(), ""), "DICOM")
        raise BadFile(f"{path}: it is truncated or not a valid {kind} file ({_cause(error)})") from error
