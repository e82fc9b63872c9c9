"""The validation examples on which two runs differ most, from the pictures that each has kept."""

import base64
import json
import zipfile
from dataclasses import dataclass

import numpy as np

from kireji.comparison.runs import Result
from kireji.training.evidence.record import Evidence

_SHOWN = 6


@dataclass(frozen=True)
class View:
    """One run's picture of an example."""

    score: float
    caption: str
    titles: list[str]
    """Of the panels after the input."""
    source: str


@dataclass(frozen=True)
class Difference:
    name: str
    metric: str
    views: list[View]


def largest(first: Result, second: Result) -> list[Difference]:
    """Empty unless both runs have scores and pictures of the same examples."""
    ours, theirs = (Evidence.read(run.workdir.evidence("valid")) for run in (first, second))
    if not (ours and theirs and ours.pairing == theirs.pairing):
        return []
    shared = [name for name, column in ours.scores.items() if name in theirs.scores and column.dtype.kind == "f"]
    best_by = first.manifest.best_metric.removeprefix("valid/")
    if not (metric := next((name for name in (best_by, "loss", *shared) if name in shared), None)):
        return []
    scores = ours.scores[metric], theirs.scores[metric]
    try:
        with zipfile.ZipFile(first.workdir.album) as one, zipfile.ZipFile(second.workdir.album) as other:
            albums = [(album, _by_row(album)) for album in (one, other)]
            gaps = np.nan_to_num(np.abs(scores[0] - scores[1]))
            rows = sorted(albums[0][1].keys() & albums[1][1].keys(), key=lambda row: (-gaps[row], row))[:_SHOWN]
            views = {
                row: [
                    _view(album, files[row], column[row]) for (album, files), column in zip(albums, scores, strict=True)
                ]
                for row in rows
            }
    except (OSError, zipfile.BadZipFile):
        return []
    return [Difference(ours.names[row], metric, pair) for row, pair in views.items()]


def embedded(content: bytes, suffix: str) -> str:
    return f"data:image/{suffix};base64,{base64.b64encode(content).decode()}"


def _by_row(album: zipfile.ZipFile) -> dict[int, zipfile.ZipInfo]:
    return {int(entry.filename.partition(".")[0]): entry for entry in album.infolist()}


def _view(album: zipfile.ZipFile, entry: zipfile.ZipInfo, score: float) -> View:
    caption, *titles = json.loads(entry.comment)
    without_name = caption.rpartition("\n")[0]
    return View(score, without_name, titles, embedded(album.read(entry), entry.filename.partition(".")[2]))
