"""Measures each class of a mask, in pixels and in physical units, and scores the error of those sizes."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from kireji.data.cache import count_classes
from kireji.data.formats.images import Raster
from kireji.data.formats.images.raster import UNITS
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks.metrics import mean_of_present, ratio

NAMES = tuple(name for names in UNITS.values() for name in names)
Columns = dict[str, np.ndarray]


def of_positions(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the size of one position of each example, if the batch has it."""
    return {name: batch[name] for name in NAMES if name in batch}


def errors(margins: np.ndarray, stats: Columns, classes: Mapping[int, str]) -> dict[str, Any]:
    """Returns each class's mean error of size: relative over the examples that have it, and absolute in any unit."""
    true, gaps = margins[:, 1], np.abs(margins[:, 2].astype(float) - margins[:, 1])
    found = {"size_error": mean_of_present(ratio(gaps, true), 0)}
    found |= {n.replace("_", "_error_"): (gaps * size[:, None]).mean(0) for n, size in of_positions(stats).items()}
    return {f"{score}/{name}": values[label] for score, values in found.items() for label, name in classes.items()}


def by_example(margins: np.ndarray, stats: Columns, classes: Mapping[int, str]) -> Columns:
    """Returns each class's true and predicted physical size, where those are known."""
    return {
        f"{side}_{unit}/{name}": margins[:, row, label] * size
        for unit, size in of_positions(stats).items()
        for label, name in classes.items()
        for row, side in ((1, "true"), (2, "predicted"))
    }


def measurements(
    mask: np.ndarray, original: Raster | None, certainty: Certainty | None, classes: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Returns a row for each class. What is not known is None, and positions with no data do not count."""
    mask = mask.astype(np.uint8, copy=False)
    if original is not None and (no_data := original.no_data) is not None:
        mask = np.where(no_data, np.uint8(len(classes)), mask)
    counts = count_classes(mask)[: len(classes)]
    size, unknown = original.position_size if original else {}, np.full(len(classes), np.nan)
    columns = {"pixels": counts} | {unit: counts * size.get(unit, np.nan) for unit in UNITS.get(mask.ndim, ())}
    means = mean_intensities(mask, original, len(classes)) if original else unknown[None]
    columns |= intensity_columns(means)
    return rows_of({"class": np.array(classes)} | columns | _ratings(certainty, range(len(classes))))


def with_regions(
    rows: list[dict[str, Any]], names: list[str], members: np.ndarray, certainty: Certainty | None
) -> list[dict[str, Any]]:
    """Adds a row for each region, and drops those of classes that no region tells apart."""
    rated = rows_of({"class": np.array(names)} | _ratings(certainty, len(rows) + np.arange(len(names))))
    unions = [_union(list(itertools.compress(rows, of))) | row for of, row in zip(members.T, rated, strict=True)]
    is_distinct = (members[:, None] == members).all(-1).sum(1) == 1
    return [row for row in itertools.compress(rows, is_distinct) if row["class"] not in names] + unions


def _ratings(certainty: Certainty | None, at: Any) -> Columns:
    unknown = np.full(len(at), np.nan)
    return {key: getattr(certainty, key)[at] if certainty else unknown for key in ("confidence", "expected_dice")}


def _union(rows: list[dict[str, Any]]) -> dict[str, Any]:
    pixels, joined = sum(row["pixels"] for row in rows), dict.fromkeys(rows[0])
    for key in rows[0]:
        if key in ("pixels", *NAMES) and rows[0][key] is not None:
            joined[key] = sum(row[key] for row in rows)
        elif key.startswith("mean_intensity") and any(row[key] is not None for row in rows):
            joined[key] = sum((row[key] or 0) * row["pixels"] for row in rows) / pixels
    return joined


def intensity_columns(means: np.ndarray) -> Columns:
    """Names the mean over the bands, and where there are several, each one's own."""
    bands = {f"mean_intensity_{number}": values for number, values in enumerate(means, 1) if len(means) > 1}
    return {"mean_intensity": means.mean(0)} | bands


def rows_of(columns: Columns) -> list[dict[str, Any]]:
    lines = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{name: cell if cell == cell else None for name, cell in zip(columns, line, strict=True)} for line in lines]


def mean_intensities(labels: np.ndarray, original: Raster, count: int) -> np.ndarray:
    """Returns `[bands, count]`: the mean of the file's own values under each label below `count`."""
    shown = original.shown()
    sums, counts = np.zeros((shown.layout.bands, count)), np.zeros(count)
    step = max(2**20 // labels[0].size, 1)
    for start in range(0, len(labels), step):  # `bincount` widens its inputs to 64 bits.
        part, values = labels[start : start + step].ravel(), shown.values[start : start + step]
        counts += np.bincount(part, minlength=count)[:count]
        for band, total in enumerate(sums):
            total += np.bincount(part, values[..., band].ravel(), count)[:count]
    return ratio(sums, np.broadcast_to(counts, sums.shape))
