"""Measures each object of a prediction: its place, size, shape and intensities."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy

from kireji.data.formats.images import Raster, geotiff
from kireji.data.formats.volumes import Scan
from kireji.training.tasks import sizes

_MICROSCOPIC = 0.05
"""Below this many mm a pixel, lengths are in µm."""


def rows(mask: np.ndarray, original: Raster | None, classes: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields a row for each object. Places count the file's own pixels from 0, with x along its rows."""
    image = original.shown() if original else Raster(np.zeros((*mask.shape, 0)))
    values, spacing = image.values[..., : image.layout.bands], np.array(image.spacing or [1] * mask.ndim, float)
    if isinstance(scan := image.header, Scan):
        mask, values = scan.as_stored(mask), scan.as_stored(values)
        spacing = scan.unit * np.linalg.norm(scan.affine[:3, :3], axis=0)
    unit, in_mm = _unit(image)
    position_size, axes = dict(image.position_size), "yx" if mask.ndim == 2 else "xyz"
    if unit == "um":
        position_size["area_um2" if mask.ndim == 2 else "volume_um3"] = math.prod(spacing / in_mm) * image.shear
    to_map = geotiff.grid_of(image.header) if image.georeferenced else None

    ids = mask >> 8
    for number, box in enumerate(scipy.ndimage.find_objects(ids), 1):
        if not box:
            continue
        region = ids[box] == number
        places, inside = np.argwhere(region), values[box][region].astype(float)
        centre = places.mean(0) + [side.start for side in box]
        row = {"id": number, "pixels": len(places), "class": classes[mask[box][region][0] & 255]}
        row |= {name: size * len(places) for name, size in position_size.items()}
        row |= dict(sorted((f"centre_{axis}", at) for axis, at in zip(axes, centre.tolist(), strict=True)))
        if to_map is not None:
            row["map_x"], row["map_y"] = (f"{at:.12g}" for at in to_map @ [*centre[::-1] + 0.5, 1])
        for axis, side in sorted(zip(axes, box, strict=True)):
            row |= {f"min_{axis}": side.start, f"max_{axis}": side.stop - 1}
        row["touches_edge"] = int(any(s.start == 0 or s.stop == n for s, n in zip(box, mask.shape, strict=True)))
        row |= _shape(region, places, spacing / in_mm, unit)
        if inside.size:
            row |= {name: float(mean[0]) for name, mean in sizes.intensity_columns(inside.mean(0)[:, None]).items()}
            grey = inside.mean(1)
            extremes = {"min": grey.min(), "max": grey.max(), "std": grey.std(), "total": grey.sum()}
            row |= {f"{name}_intensity": float(value) for name, value in extremes.items()}
        yield row


def _unit(image: Raster) -> tuple[str, float]:
    """Returns the unit of lengths, and its size in mm."""
    if not image.spacing:
        return "pixels", 1
    return ("m", 1e3) if image.georeferenced else ("um", 1e-3) if min(image.spacing) < _MICROSCOPIC else ("mm", 1)


def _shape(region: np.ndarray, places: np.ndarray, steps: np.ndarray, unit: str) -> dict[str, float | None]:
    """Describes the ball of the same size and the ellipsoid of the same moments, and in 2-D the outline."""
    from skimage.measure import perimeter_crofton

    rank, size = region.ndim, len(places) * math.prod(steps)
    variances = np.linalg.eigvalsh(np.cov(places * steps, rowvar=False, ddof=0)).clip(0)
    minor, *_, major = (2 * np.sqrt((rank + 2) * variances)).tolist()
    ball = math.pi if rank == 2 else 4 / 3 * math.pi
    lengths = {"diameter": 2 * (size / ball) ** (1 / rank), "major_axis": major, "minor_axis": minor}
    if rank == 2 and math.isclose(*steps, rel_tol=0.01):
        lengths["perimeter"] = perimeter_crofton(region) * steps[0]
    shape: dict[str, float | None] = {f"{name}_{unit}": float(length) for name, length in lengths.items()}
    return shape | {"eccentricity": math.sqrt(1 - (minor / major) ** 2) if major else 0.0}
