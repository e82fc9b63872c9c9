"""Reads every case once, so that each decision is made from the whole dataset and each fault is known at once."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from kireji.common.cache import cached
from kireji.data.cache.decoded import VERSION, attempt_all
from kireji.data.folders.entries import Entry
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile
from kireji.data.formats.volumes import Scan

_MOST_VALUES = 300
_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class Opened:
    """A case's files, all on the grid of its first."""

    images: list[Scan]
    label: Scan | None
    misaligned: list[str]
    """A line for each file that had another affine, and was laid over the first voxel for voxel."""

    @property
    def channels(self) -> int:
        return sum(image.channels for image in self.images)

    def voxels(self) -> np.ndarray:
        """`[*shape, channels]` in float32."""
        arrays = [image.read() for image in self.images]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)

    def labels(self) -> np.ndarray:
        """The label file's own values. Without a file, all are 0."""
        return self.label.read(exact=True)[..., 0] if self.label else np.zeros(self.images[0].shape, np.uint8)


def open_case(images: Sequence[Path], label: Path | None = None) -> Opened:
    first, *others = (volumes.open_volume(path) for path in [*images, *filter(None, [label])])
    scans, misaligned = [first], []
    for scan in others:
        is_label = len(scans) == len(images)
        whose = "its image's" if is_label else f"{first.path.name}'s"
        stored_alike = scan.stored_shape[:3] == first.stored_shape[:3]
        if not (stored_alike or scan.shape == first.shape) or (is_label and scan.channels != 1):
            raise BadFile(f"{scan.path}: its shape is {scan.stored_shape}, but {whose} is {first.stored_shape}")
        if not first.same_grid(scan):
            misaligned.append(f"{scan.path}: its affine differs from {whose} {scan.difference(first)}")
            scan = scan.laid_over(first) if stored_alike else scan
        scans.append(scan)
    return Opened(scans[: len(images)], scans[-1] if label else None, misaligned)


@dataclass(frozen=True)
class Survey:
    """What one case holds."""

    spacing: list[float]
    modalities: list[str]
    """For each channel, as its header gives it, or empty."""
    values: list[float]
    """The label's values in rising order. Of very many, the first and the last."""
    labelled: list[list[float]]
    """For each channel, the 5th and 95th percentile of the voxels that have a label other than 0."""
    blank: bool
    """Whether a channel has one value throughout."""
    misaligned: list[str]
    hash: str
    """Of the image's voxels, to find copies."""


def survey_all(key: object, entries: Sequence[Entry]) -> list[Survey | str]:
    """For each case its survey, or why it cannot be read. `key` must cover the files."""

    def build(folder: Path) -> None:
        results = attempt_all(_survey, entries, "Checking volumes", at_once=2)
        plain = [str(result) if isinstance(result, BadFile) else asdict(result) for result in results]
        (folder / "surveys.json").write_text(json.dumps(plain))

    stored = json.loads((cached("volume_surveys", (VERSION, key), build) / "surveys.json").read_text())
    return [found if isinstance(found, str) else Survey(**found) for found in stored]


def _survey(entry: Entry) -> Survey:
    case = open_case(entry.files, entry.mask)
    voxels, labels = case.voxels(), case.labels()
    marked = labels != 0
    inside = voxels[marked]
    sample = inside[:: 1 + len(inside) // _MOST_SAMPLES]
    digest = hashlib.sha256()
    for plane in np.moveaxis(voxels, 2, 0):
        digest.update(plane.tobytes("F"))
    return Survey(
        spacing=case.images[0].spacing.tolist(),
        modalities=[image.modality for image in case.images for _ in range(image.channels)],
        values=_values(np.append(np.unique(labels[marked]), [] if marked.all() else [0])),
        labelled=np.percentile(sample, [5, 95], axis=0).T.tolist() if len(sample) else [],
        blank=bool((voxels.min((0, 1, 2)) == voxels.max((0, 1, 2))).any()),
        misaligned=case.misaligned,
        hash=digest.hexdigest()[:24],
    )


def _values(found: np.ndarray) -> list[float]:
    """Labels that are stored as floats may be a rounding error off their whole number."""
    whole = np.rint(found)
    values = np.unique(np.where(np.abs(found - whole) <= 1e-3, whole, found)).tolist()
    kept = values[:_MOST_VALUES] + values[_MOST_VALUES:][-1:]
    return [int(value) if value == int(value) else value for value in kept]
