"""Names the formats of images and volumes that no built-in reader takes."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

_SUFFIXES = {
    "MATLAB": ".mat", "NumPy": ".npy .npz", "HDF5": ".h5 .hdf5 .hdf .ims", "netCDF": ".nc", "HEIF": ".heic .heif",
    "whole slide": ".svs .ndpi .mrxs .scn .vsi", "microscope": ".czi .nd2 .lif .lsm .oib .oir .dm3 .dm4 .mrc",
    "camera raw": ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2", "Photoshop": ".psd", "OpenEXR": ".exr", "FITS": ".fits",
    "shapefile": ".shp", "GeoJSON": ".geojson", "ImageJ ROI": ".roi", "video": ".mp4 .avi .mov .mkv",
}  # fmt: skip
FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
REMEDY = "Convert them to PNG, TIFF or NIfTI, or add a kireji.Reader for them."


def among(paths: Iterable[Path], read: tuple[str, ...]) -> Counter[str]:
    """Counts the files in each of these formats, but for those whose suffix is `read`."""
    return Counter(suffix for path in paths if (suffix := path.suffix.lower()) in FORMATS and suffix not in read)


def spelled(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {suffix} ({FORMATS[suffix]})" for suffix, count in counts.most_common())
