"""Writes the outlines of an image's objects as GeoJSON, for QuPath and QGIS."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy

from kireji.data.formats.images import PALETTE, Raster, geotiff


def save(ids: np.ndarray, labels: Sequence[int], classes: Sequence[str], path: Path, like: Raster | None) -> None:
    """Writes a feature for each id, in pixels from the top left corner, or for a GeoTIFF in its coordinate system."""
    tags = like.header if like and like.georeferenced else ()
    grid, code = geotiff.grid_of(tags), geotiff.epsg_of(tags)
    crs = {"crs": {"type": "name", "properties": {"name": f"urn:ogc:def:crs:EPSG::{code}"}}} if code else {}
    with path.open("w") as file:
        file.write(json.dumps({"type": "FeatureCollection", **crs, "features": []})[:-2])
        boxes = ((number, box) for number, box in enumerate(scipy.ndimage.find_objects(ids), 1) if box)
        for written, (number, box) in enumerate(boxes):
            corner = np.array([box[1].start, box[0].start])
            found = [[_placed(ring + corner, grid) for ring in rings] for rings in _polygons(ids[box] == number)]
            geometry = {"type": "MultiPolygon", "coordinates": found}
            named = {"name": classes[labels[number]], "color": PALETTE[labels[number]].tolist()}
            feature = {
                "type": "Feature",
                "geometry": geometry if len(found) > 1 else {"type": "Polygon", "coordinates": found[0]},
                "properties": {"id": number, "name": str(number), "objectType": "detection", "classification": named},
            }
            file.write("," * bool(written) + "\n" + json.dumps(feature))
        file.write("\n]}\n")


def _polygons(region: np.ndarray) -> list[list[np.ndarray]]:
    """Returns each piece's closed outline and then its holes, as x and y. They run between the pixels' centres."""
    from skimage.measure import find_contours, points_in_poly

    outlines, holes = list[np.ndarray](), list[np.ndarray]()
    for contour in find_contours(np.pad(region, 1), 0.5, fully_connected="high"):
        ring = contour[:, ::-1] - 0.5
        turns = np.diff(ring, 2, axis=0).any(1)
        ring = ring[np.concatenate([[True], turns, [True]])]
        (outlines if _area(ring) > 0 else holes).append(ring)
    polygons = [[ring] for ring in sorted(outlines, key=_area)]
    for hole in holes:
        next(polygon for polygon in polygons if points_in_poly(hole[:1], polygon[0])[0]).append(hole)
    return polygons


def _area(ring: np.ndarray) -> float:
    return float(ring[:-1, 0] @ ring[1:, 1] - ring[1:, 0] @ ring[:-1, 1]) / 2


def _placed(ring: np.ndarray, grid: np.ndarray | None) -> list[list[float]]:
    return (ring if grid is None else (ring @ grid[:, :2].T + grid[:, 2]).round(9)).tolist()
