"""Folders in the layout of the Medical Segmentation Decathlon (Antonelli et al., arXiv 2106.05735)."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np

from common.config import Count, Fraction, Range
from common.errors import UserError
from data import files
from data.cache.decoded import attempt_all, hashed, refuse, stamps
from data.cache.patches import Store
from data.examples import Batch
from data.formats import nifti
from data.formats.images import BadFile, resize_mask
from data.formats.resample import resample
from data.preparation import Preparation, Standardized
from data.shapes import generated
from data.source import Case, Source, Splits
from data.splitting import held_out

_LAYOUT = "It must hold dataset.json, with the imagesTr/ and labelsTr/ files that this lists."


@dataclass(frozen=True)
class Decathlon(Source, kind="decathlon"):
    """NIfTI volumes. Validation and test are carved from the labelled cases. `size` is the patch."""

    size: tuple[Count, ...] = (96, 96, 96)
    channels: Count = 1
    """Taken from dataset.json."""
    spacing: tuple[Annotated[float, Range(1e-6)], ...] = ()
    """The voxel size to resample to, in mm along R, A and S. By default the cases' median."""
    modalities: tuple[str, ...] = ()
    """One for each channel; by default from dataset.json. CT is windowed, and anything else z-scored."""
    window: tuple[float, float] = (-175.0, 250.0)
    """The Hounsfield range that CT maps to [−1, 1]. The default shows soft tissue."""
    foreground: Fraction = 0.5
    """The share of training patches that are centred on a labelled structure."""
    valid_fraction: Annotated[float, Range(0.0001, 0.5)] = 0.1
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.15

    target: ClassVar = "mask"
    pixels: ClassVar = False
    rank: ClassVar = 3
    suffixes: ClassVar = nifti.SUFFIXES
    output_suffix: ClassVar = ".nii.gz"

    @property
    def windowed(self) -> bool:
        return True

    def load(self) -> Splits:
        pairs, classes, modalities = _read_description(self.folder(_LAYOUT) / "dataset.json")
        if self.classes and len(self.classes) != len(classes):
            raise UserError(
                f"dataset.json has {len(classes)} classes, but data.classes has {len(self.classes)}. Try unetr_msd."
            )
        if len(self.spacing) not in (0, 1, 3) or self.window[0] >= self.window[1]:
            raise UserError("--data.spacing takes one value or three, and --data.window takes LOW,HIGH.")
        spacings = [
            v.spacing
            for v in attempt_all(nifti.Volume, [image for image, _ in pairs], "Reading headers")
            if isinstance(v, nifti.Volume)
        ]
        spacing = self.spacing or tuple(np.median(spacings or [[1.0] * 3], axis=0).round(4).tolist())
        modalities = self.modalities or modalities
        inferred = {"spacing": spacing, "modalities": modalities, "channels": len(modalities)}
        source = replace(self, classes=self.classes or classes, **inferred)  # type: ignore[arg-type]
        key = (stamps(path for pair in pairs for path in pair), spacing, modalities, self.window, len(classes))
        store = Store("volumes", key, pairs, source._decode, at_once=2)

        names = [files.stem(image, nifti.SUFFIXES) for image, _ in pairs]
        test = held_out(names, self.test_fraction)
        valid = np.zeros_like(test)
        valid[~test] = held_out(np.array(names)[~test].tolist(), self.valid_fraction / (1 - self.test_fraction))
        train, whole = ~(valid | test), store.whole(names)
        patches = store.patches(names, self.size, self.foreground).select(train)
        counts = store.counts(np.flatnonzero(train), len(classes))
        return Splits(
            patches,
            whole.select(valid),
            whole.select(test),
            source.classes,
            store.content,
            whole.select(train),
            counts,
            inferred,
        )  # type: ignore[arg-type]

    def generate(self) -> Splits:
        def convert(pixels: np.ndarray) -> np.ndarray:
            return self.standardize(pixels.astype(np.float32))

        classes, sizes = self.default_classes(), {"train": 256, "valid": 2, "test": 2}
        train, valid, test = generated(self.size, self.channels, classes, self.target_type, sizes, convert)
        return Splits(train, valid, test, classes)

    def preparation(self) -> Preparation:
        return Standardized(tuple(self.window if self.is_ct(channel) else None for channel in range(self.channels)))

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

    def _inputs(self, volume: nifti.Volume) -> np.ndarray:
        if volume.channels != self.channels:
            raise BadFile(f"{volume.path}: it has {volume.channels} channels, not {self.channels}")
        scaled = np.multiply(volume.shape, volume.spacing / (self.spacing or volume.spacing))
        shape = tuple(max(round(n), 1) for n in scaled)
        if math.prod(shape) * self.channels > nifti.MAX_VOXELS:
            raise BadFile(
                f"{volume.path}: at the spacing {self.spacing} it would be {shape}, "
                f"over the limit of {nifti.MAX_VOXELS:,} voxels"
            )
        return resample(self.standardize(volume.read()), shape).astype(np.float16, order="C")

    def _decode(self, pair: tuple[Path, Path]) -> Batch:
        image, label = map(nifti.Volume, pair)
        if label.shape != image.shape or label.channels != 1:
            raise BadFile(f"{label.path}: its shape is {label.image.shape}, but its image's is {image.image.shape}")
        if not label.same_grid(image):
            raise BadFile(f"{label.path}: its affine differs from its image's, so the two do not line up")
        inputs, values = self._inputs(image), label.read()[..., 0]
        targets = np.rint(values).clip(0, len(self.classes) - 1).astype(np.uint8, order="C")
        if (strays := values[np.abs(values - targets) > 1e-3]).size:
            shown = ", ".join(f"{value:g}" for value in np.unique(strays)[:5])
            raise BadFile(
                f"{label.path}: it has the labels {shown}, but dataset.json lists 0 to {len(self.classes) - 1}"
            )
        return {
            "inputs": inputs,
            "mask": resize_mask(targets, inputs.shape[:-1]),
            "targets": targets,
            "hash": hashed(*pair),
        }

    def is_prediction(self, path: Path) -> bool:
        try:
            return nifti.Volume(path).image.header["descrip"] == nifti.SIGNATURE
        except BadFile:
            return False

    def read_case(self, path: Path) -> Case:
        volume = nifti.Volume(path)
        return Case(self._inputs(volume)[None], volume.shape, volume.save_labels)


def _read_description(path: Path) -> tuple[list[tuple[Path, Path]], tuple[str, ...], tuple[str, ...]]:
    """The labelled pairs, the classes and the modalities."""
    try:
        description = json.loads(path.read_bytes())
        cases = [(case["image"], case["label"]) for case in description["training"]]
        labels = {int(number): str(name) for number, name in description["labels"].items()}
        modalities = description.get("modality") or {"0": "MRI"}
        modalities = tuple(str(modalities[number]) for number in sorted(modalities, key=int))
    except FileNotFoundError:
        raise UserError(f"--data.dir: {path.parent} has no dataset.json. {_LAYOUT}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f'{path} cannot be read ({error!r}). It needs "labels": {{"0": "background", ...}}, '
            '"modality": {"0": "CT"} and "training": [{"image": ..., "label": ...}, ...].'
        ) from error
    pairs = {(path.parent / image.replace("\\", "/"), path.parent / label.replace("\\", "/")) for image, label in cases}
    pairs = {pair for pair in pairs if not pair[0].name.startswith(".")}
    if len(pairs) < 2 or not 0 < max(labels, default=0) < 255:
        refuse([f"{path}: it must list at least two cases, and labels from 0 to at most 254"], "Mend it.")
    return sorted(pairs), tuple(labels.get(number, f"unused_{number}") for number in range(max(labels) + 1)), modalities
