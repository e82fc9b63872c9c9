"""Writes each class's probabilities on an input's grid, from blocks of rows."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from kireji.data.formats.images import Raster, geotiff
from kireji.data.formats.volumes import Scan


def suffix_for(mask: Path, rank: int) -> str:
    return ".tif" if rank == 2 or mask.suffix == ".tif" else ".nii.gz"


def save(blocks: Iterator[np.ndarray], names: Sequence[str], path: Path, like: Raster) -> None:
    """Writes float32: a TIFF with a band for each class, or a volume with the classes along a fourth axis."""
    if len(like.shape) == 2:
        geotiff.save_bands(blocks, like.shape[0], names, path, like.header if like.georeferenced else ())
        return
    scan = like.header
    if not isinstance(scan, Scan):
        scan = Scan(path, like.shape, np.diag([*(like.spacing or (1, 1, 1)), 1.0]))
    with tempfile.TemporaryFile(dir=path.parent) as by_class:
        size, written = 4 * math.prod(like.shape), 0
        for block in blocks:
            for label in range(len(names)):
                by_class.seek(label * size + written)
                by_class.write(block[..., label].tobytes())
            written += block[..., 0].nbytes
        by_class.seek(0)
        volumes = (np.frombuffer(by_class.read(size), np.float32).reshape(like.shape) for _ in names)
        scan.save_channels(volumes, len(names), path)
