"""What is said about a folder of volumes before training: what was decided, and which cases stand out."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kireji.common.console import log
from kireji.common.errors import bullets
from kireji.data.folders.entries import Entry
from kireji.data.folders.volumes.legend import Legend
from kireji.data.folders.volumes.survey import Survey

Window = tuple[float, float]
Surveys = dict[Entry, Survey]

FAR = 5
"""A spacing that is this many times the usual one, or this many times smaller, is an outlier."""
_UP_TO_A_NUMBER = re.compile(r"[^\W\d_]+[ ._-]?\d+(?=[ ._-]+\w*\d)")


def spelled(spacing: Sequence[float] | np.ndarray) -> str:
    """A voxel size in the unit that suits it."""
    unit, name = next(((u, n) for u, n in ((1, "mm"), (1e-3, "µm")) if max(spacing) >= u / 10), (1e-6, "nm"))
    return "×".join(f"{side / unit:.4g}" for side in spacing) + f" {name}"


def is_far(spacing: Sequence[float] | np.ndarray, usual: Sequence[float] | np.ndarray, factor: float = FAR) -> bool:
    ratios = np.divide(spacing, usual)
    return bool(max(ratios.max(), 1 / ratios.min()) > factor)


def say_channels(modalities: Sequence[str], windows: Sequence[Window | None], spacing: Sequence[float]) -> None:
    for channel, (modality, window) in enumerate(zip(modalities, windows, strict=True)):
        if window:
            how = f"{window[0]:g} to {window[1]:g} HU mapped to [−1, 1] (--data.window)"
        else:
            how = "z-scored over each case's non-zero voxels (CT in --data.modalities is windowed)"
        log.info("%-12s%s at %s, %s", f"Channel {channel}:", modality, spelled(np.broadcast_to(spacing, 3)), how)


def say_spacing(surveys: Surveys) -> None:
    spacings = np.array([survey.spacing for survey in surveys.values()])
    finest, median, coarsest = (spelled(f(spacings, axis=0)) for f in (np.min, np.median, np.max))
    found = f"{median} in every case" if finest == coarsest else f"{finest} to {coarsest}, with the median {median}"
    log.info("Spacing:    %s; --data.spacing sets what they are resampled to", found)


def say_labels(legend: Legend, classes: Sequence[str]) -> None:
    meanings = [f"{value} is {name}" for value, name in zip(legend.values, classes, strict=True)]
    if legend.nonzero:
        meanings[1] = f"any other value is {classes[1]}"
    meanings += [f"{value} is ignored" for value in legend.all_ignored]
    log.info("Labels:     %s; --data.mask_values and --data.ignore_values change this", ", ".join(meanings))


def warn_of_outliers(surveys: Surveys, windows: Sequence[Window | None]) -> None:
    median = np.median([survey.spacing for survey in surveys.values()], axis=0)
    if far := [f"{e.name}: {spelled(s.spacing)}" for e, s in surveys.items() if is_far(s.spacing, median)]:
        message = "The spacing of these cases is far from the median, %s. Check the units in their headers:%s"
        log.warning(message, spelled(median), bullets(far))
    if blank := [entry.name for entry, survey in surveys.items() if survey.blank]:
        log.warning("These cases have a channel with one value throughout:%s", bullets(blank))
    for channel, window in enumerate(windows):
        ranges = {
            entry.name: found.labelled[channel] for entry, found in surveys.items() if channel < len(found.labelled)
        }
        outside = [
            f"{name}: {low:.0f} to {high:.0f}"
            for name, (low, high) in ranges.items()
            if window and (high <= window[0] or low >= window[1])
        ]
        if window and outside:
            log.warning(
                "In %d of %d cases, nearly all labelled voxels of channel %d lie outside --data.window=%g,%g, and so "
                "look alike. Choose another window, or check that the files hold Hounsfield units:%s",
                *(len(outside), len(surveys), channel, *window, bullets(outside, 5)),
            )


def warn_of_likely_groups(entries: Sequence[Entry], splits: dict[str, np.ndarray]) -> None:
    """Names such as patient3_frame1 and patient3_frame2 that lie in different splits, where no groups are given."""
    starts = [_UP_TO_A_NUMBER.match(entry.case) for entry in entries]
    sides: dict[str, dict[str, str]] = defaultdict(dict)
    for split, chosen in splits.items():
        for place in np.flatnonzero(chosen).tolist():
            if start := starts[place]:
                sides[start[0]].setdefault(split, entries[place].case)
    divided = [list(names.values()) for names in sides.values() if len(names) > 1]
    patterns = {re.sub(r"\d+$", r"\\d+", start) for start in sides}
    if divided and all(starts) and len(sides) > len(splits):
        log.warning(
            "Names that begin alike, such as %s and %s, lie in different splits. If they are one person's, the scores "
            "will look better than they are; --data.group_pattern='%s' keeps them together.",
            *divided[0][:2],
            "|".join(sorted(patterns)),
        )


def median_spacing(surveys: Sequence[Survey]) -> tuple[float, ...]:
    return tuple(map(_rounded, np.median([survey.spacing for survey in surveys], axis=0)))


def _rounded(side: float) -> float:
    """To a tenth of a micron, which is too coarse for a microscope's voxels. Those keep six digits."""
    return float(np.round(side, 4)) if side >= 0.1 else float(f"{side:.6g}")
