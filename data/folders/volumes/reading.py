"""How a case's files become the network's input, in training and in `predict` alike."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np

from kireji.common.config import Count, Range
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data.folders.splitting import Paired
from kireji.data.folders.volumes import findings, legend
from kireji.data.folders.volumes.channels import ChannelFiles
from kireji.data.folders.volumes.survey import Opened, open_case
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile
from kireji.data.formats.resample import resample
from kireji.data.preparation import Preparation, Standardized
from kireji.data.source import Case

AFFINE_HINT = "If files that differ in their affine do line up voxel for voxel, add --data.ignore_affines=true."
_WRONG_UNIT = 100
"""A new input's spacing is this far from the run's only if its header has the wrong unit."""


@dataclass(frozen=True)
class VolumeFolder(Paired, abstract=True):
    size: tuple[Count, ...] = (96, 96, 96)
    channels: Count = 1
    """Taken from the files."""
    spacing: tuple[Annotated[float, Range(1e-12)], ...] = ()
    """The voxel size to resample to, in mm along R, A and S. By default the cases' median."""
    modalities: tuple[str, ...] = ()
    """One for each channel; by default as the data names them. CT is windowed, and anything else z-scored."""
    window: tuple[float, float] = (-175.0, 250.0)
    """The Hounsfield range that CT maps to [−1, 1]. The default shows soft tissue."""
    mask_values: tuple[int, ...] = ()
    """Each class's value in the label files, and so in predictions. By default from dataset.json, or the files."""
    channel_patterns: tuple[str, ...] = ()
    """How `predict` finds each channel's file, such as {id}_t1,{id}_t2. By default as in the training data."""
    ignore_affines: bool = False
    """Accept a label or channel whose affine differs from its image's, and lay it over that voxel for voxel."""

    target: ClassVar[Literal["mask", "none"]] = "mask"
    pixels: ClassVar = False
    rank: ClassVar = 3
    suffixes: ClassVar = volumes.SUFFIXES
    output_suffix: ClassVar = ".nii.gz"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.spacing) not in (0, 1, 3) or self.window[0] >= self.window[1]:
            raise UserError("--data.spacing takes one value or three, and --data.window takes LOW,HIGH.")

    @property
    def windowed(self) -> bool:
        return True

    def windows(self) -> tuple[tuple[float, float] | None, ...]:
        return tuple(self.window if self.is_ct(channel) else None for channel in range(self.channels))

    def preparation(self) -> Preparation:
        return Standardized(self.windows())

    def is_ct(self, channel: int) -> bool:
        return bool(self.modalities) and self.modalities[channel].upper() == "CT"

    def standardize(self, voxels: np.ndarray) -> np.ndarray:
        """In place. A z-score leaves out exact zeros, which in skull-stripped scans are most of the volume."""
        for channel in range(voxels.shape[-1]):
            values = voxels[..., channel]
            if self.is_ct(channel):
                centre, scale = sum(self.window) / 2, (self.window[1] - self.window[0]) / 2
                np.clip(values, *self.window, out=values)
            else:
                inside = values[values != 0]
                centre, scale = (float(inside.mean(dtype=np.float64)), float(inside.std())) if inside.size else (0, 0)
            values -= centre
            values /= scale or 1
        return voxels

    def inputs_of(self, case: Opened) -> np.ndarray:
        """The standardised voxels at `spacing`, in float16."""
        image = case.images[0]
        if case.channels != self.channels:
            names = (
                f", whose files are named {', '.join(self.channel_patterns)}" if len(self.channel_patterns) > 1 else ""
            )
            raise BadFile(f"{image.path}: it has {case.channels} channels, not {self.channels}{names}")
        scaled = np.multiply(image.shape, image.spacing / (self.spacing or image.spacing))
        shape = tuple(max(round(n), 1) for n in scaled)
        if math.prod(shape) * self.channels > volumes.MAX_VOXELS:
            raise BadFile(
                f"{image.path}: from its spacing of {findings.spelled(image.spacing)} to --data.spacing it would be "
                f"{shape}, over the limit of {volumes.MAX_VOXELS:,} voxels"
            )
        return resample(self.standardize(case.voxels()), shape).astype(np.float16, order="C")

    def list_inputs(self, given: Path, skip: tuple[str, ...] = ()) -> Iterator[tuple[Path, Path]]:
        """A DICOM series is one input, and so are the files of a case's channels."""
        root = Path(os.path.abspath(given if given.is_dir() else given.parent))
        paths = volumes.walk(given, skip) if given.is_dir() else [given]
        for path, case in ChannelFiles(self.channel_patterns).cases(paths):
            folder = case.parent.relative_to(root) if case.parent.is_relative_to(root) else Path()
            yield path, folder / (case.name + volumes.output_suffix(path))

    def is_prediction(self, path: Path) -> bool:
        return volumes.is_prediction(path)

    def read_case(self, path: Path) -> Case:
        """Where each channel is a file, `path` is any of them."""
        case = open_case(ChannelFiles(self.channel_patterns).beside(path))
        image = case.images[0]
        if case.misaligned and not self.ignore_affines:
            raise BadFile(f"{case.misaligned[0]}. {AFFINE_HINT}")
        if self.spacing and findings.is_far(image.spacing, self.spacing, _WRONG_UNIT):
            spacings = map(findings.spelled, (image.spacing, self.spacing))
            log.warning("%s has a spacing of %s, and the model %s. Check the unit in its header.", path, *spacings)
        restore = legend.decoder(self.mask_values).__getitem__ if self.mask_values else np.asarray
        return Case(self.inputs_of(case)[None], image.shape, image.save_labels, restore=restore)
