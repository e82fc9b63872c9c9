"""Reads volumes: decides their spacing and modalities from the whole folder, then standardises and resamples each."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data.cache import centre_of
from kireji.data.folders.readers import usual
from kireji.data.folders.readers.base import Reader, Survey
from kireji.data.formats import volumes
from kireji.data.formats.images import BadFile, Raster
from kireji.data.formats.resample import resample
from kireji.data.formats.volumes import dicom_labels
from kireji.data.preparation import Preparation, Standardized
from kireji.data.source import Case

Window = tuple[float, float]
SOFT_TISSUE = (-175.0, 250.0)
_ODD, _WRONG_UNIT = 5, 100
"""A spacing that is this many times larger or smaller than the usual one is an outlier, or is in another unit."""
_MOST_SAMPLES = 100_000


class VolumeReader(Reader, kind="volumes"):
    """Reads NIfTI, NRRD, DICOM, TIFF stacks and their like. A subclass's `read` gives `[x, y, z]` or `[..., channels]`.

    Example:
        >>> class Npz(kireji.VolumeReader, kind="npz"):
        ...     suffixes, output_suffix = (".npz",), ".npz"
        ...
        ...     def read(self, path):
        ...         stored = np.load(path)
        ...         return kireji.Raster(stored["voxels"], spacing=tuple(stored["mm"]))
        ...
        ...     def write(self, mask, path, like):
        ...         np.savez(path, voxels=mask, mm=np.load(like)["mm"])
    """

    suffixes = volumes.SUFFIXES
    output_suffix = ".nii.gz"
    rank, pixels, noun, size = 3, False, "volume", (96, 96, 96)
    uses = ("window", "spacing", "modalities", "ignore_affines")
    at_once = 2

    def read(self, path: Path) -> Raster:
        return volumes.open_volume(path).raster()

    def write(self, mask: np.ndarray, path: Path, like: Path) -> None:
        keys = self.keys
        values = range(len(keys.classes)) if keys.class_values is None else keys.class_values.tolist()
        names = {
            value: name for value, name in zip(values, keys.classes, strict=False) if value and keys.target == "mask"
        }
        volumes.open_volume(like).save_labels(mask, path, names)

    def takes(self, paths: Sequence[Path]) -> bool:
        return self.suffixes != volumes.SUFFIXES or volumes.are_volumes(paths, self.keys.target_type.dense)

    def is_input(self, path: Path) -> bool:
        return not volumes.holds_dicom_labels(path)

    def walk(self, folder: Path, skip: tuple[str, ...] = ()) -> Iterator[Path]:
        return volumes.walk(folder, self.suffixes, skip)

    def files_of(self, path: Path, headers: bool = False) -> list[Path]:
        return volumes.files_of(path, headers)

    def output_suffix_of(self, path: Path) -> str:
        return volumes.WRITTEN_AS.get(path.suffix.lower(), self.output_suffix)

    def open_mask(self, path: Path, like: Raster) -> Raster:
        if isinstance(like.header, volumes.Scan) and volumes.holds_dicom_labels(path):
            return dicom_labels.read(path, like.header)
        return super().open_mask(path, like)

    def open_all(self, paths: Sequence[Path]) -> Raster:
        raster = super().open_all(paths)
        if raster.values.dtype.kind == "f" and (bad := np.count_nonzero(~np.isfinite(raster.values))):
            raise BadFile(f"{raster.path}: it has {bad:,} NaN or infinite voxels")
        return raster

    def aligned(self, raster: Raster, like: Raster) -> Raster:
        scan, first = raster.header, like.header
        if isinstance(scan, volumes.Scan) and isinstance(first, volumes.Scan) and not first.same_grid(scan):
            stored_alike = scan.stored_shape[:3] == first.stored_shape[:3]
            is_placed = scan.has_position and first.has_position
            if (stored_alike or raster.shape == like.shape) and is_placed and not self.keys.ignore_affines:
                raise BadFile(
                    f"{raster.path}: its affine differs from its image's {scan.difference(first)}; "
                    "if the two line up voxel for voxel, add --data.ignore_affines=true"
                )
            if stored_alike:
                raster = replace(raster, values=first.oriented(scan.as_stored(raster.values)))
            elif raster.segments is not None and is_placed and raster.shape != like.shape:
                raster = _placed(raster, scan, first)
        if raster.shape != like.shape:
            raise BadFile(f"{raster.path}: its shape is {raster.shape}, but its image's is {like.shape}")
        return raster

    def measure(self, raster: Raster, mask: Raster | None) -> dict[str, Any]:
        voxels = raster.values
        inside = voxels[mask.values[..., 0] != 0] if mask else voxels[:0]
        sample = inside[:: 1 + len(inside) // _MOST_SAMPLES].astype(np.float32)
        return {
            "modalities": raster.modalities or ("",) * voxels.shape[-1],
            "labelled": np.percentile(sample, [5, 95], axis=0).T.tolist() if len(sample) else [],
            "levels": [usual.levels(channel) for channel in np.moveaxis(voxels, -1, 0)],
            "passed_over": raster.passed_over,
            "blank": bool((voxels.min((0, 1, 2)) == voxels.max((0, 1, 2))).any()),
        }

    def decide(self, surveys: Sequence[Survey], channel_names: tuple[str, ...]) -> dict[str, Any]:
        keys = self.keys
        in_headers = Counter(tuple(survey.stats["modalities"]) for survey in surveys).most_common(1)[0][0]
        modalities = keys.modalities or channel_names or tuple(modality or "unknown" for modality in in_headers)
        if len(modalities) != len(in_headers):
            origin = "--data.modalities" if keys.modalities else "dataset.json, or {channel},"
            raise UserError(
                f"{origin} names {len(modalities)} channels "
                f"({', '.join(modalities)}), but the volumes have {len(in_headers)}. "
                "Give --data.modalities a name for each."
            )
        if len(keys.window) > 2:
            raise UserError("--data.window takes one LOW,HIGH for volumes.")
        spacings = np.array([survey.spacing or (1, 1, 1) for survey in surveys])
        if keys.windowed:
            spacing = np.median(spacings, axis=0)
        else:  # One scale for all, at which the largest fits: sizes keep their meaning, and nothing is cut off.
            spacing = (spacings * [survey.shape for survey in surveys]).max(0) / keys.size
        decided: dict[str, Any] = {
            "spacing": keys.spacing or tuple(map(_rounded, spacing)),
            "modalities": modalities,
            "channels": len(modalities),
            "window": keys.window or SOFT_TISSUE,
        }
        reader = replace(self, keys=replace(keys, **decided))
        reader._report_spacing(surveys, spacings)
        reader._report_channels(surveys)
        if others := sum(survey.stats["passed_over"] for survey in surveys):
            log.info(
                "DICOM:      %d files in the series' folders are no slices: indexes, reports or localizers", others
            )
        if not keys.usual_sides:
            decided["usual_sides"] = usual.span(survey.shape for survey in surveys)
            decided["usual_spacings"] = usual.span(survey.spacing for survey in surveys)
            levels = [reader._ct_levels(survey.stats) for survey in surveys if not reader.misfit(survey)]
            decided["usual_values"] = usual.values_of(levels, decided["window"]) if levels[0] else ()
        kept = {key: getattr(keys, key) for key in ("usual_sides", "usual_spacings", "usual_values")}
        return kept | decided

    def misfit(self, survey: Survey) -> str | None:
        count = len(survey.stats["modalities"])
        return None if count == self.keys.channels else f"it has {count} channels, not {self.keys.channels}"

    def unlike(self, shape: tuple[int, ...], spacing: tuple[float, ...], stats: dict[str, Any]) -> str | None:
        keys = self.keys
        if keys.usual_spacings and not spacing and "spacing" not in keys.allow:
            return "it gives no voxel size. Save it with one, or if that is the run's, add --data.allow=spacing"
        if not keys.usual_values or "window" in keys.allow:
            return None
        if cause := usual.unlike_values(self._ct_levels(stats), keys.window, keys.usual_values):
            return (
                f"{cause}. Convert them to Hounsfield units, or give what stands for {keys.window[0]:g} and "
                f"{keys.window[1]:g} HU as --data.window=LOW,HIGH. If they are right, add --data.allow=window"
            )
        return None

    def _ct_levels(self, stats: dict[str, Any]) -> usual.Levels:
        """Returns the levels of the channels that are windowed. A z-score makes the others' unit irrelevant."""
        return [levels for levels, window in zip(stats["levels"], self.windows(), strict=False) if window]

    def case(self, raster: Raster) -> Case:
        keys, path, count = self.keys, raster.path, raster.values.shape[-1]
        spacing = raster.spacing or (tuple(np.broadcast_to(keys.spacing, 3)) if keys.usual_spacings else (1, 1, 1))
        if count != keys.channels:
            named = f", whose files are named {', '.join(keys.channel_patterns)}" * (len(keys.channel_patterns) > 1)
            raise BadFile(f"{path}: it has {count} channels, not {keys.channels}{named}")
        wanted = np.broadcast_to(keys.spacing or spacing, 3)
        shape = tuple(max(round(n), 1) for n in np.multiply(raster.shape, spacing / wanted))
        resampled = f"from its spacing of {spelled(spacing)} to the run's {spelled(wanted)} it would be {shape}"
        if math.prod(shape) * count > volumes.MAX_VOXELS:
            raise BadFile(f"{path}: {resampled}, over the limit of {volumes.MAX_VOXELS:,} voxels")
        if np.divide(wanted, spacing).min() > _WRONG_UNIT and "spacing" not in keys.allow:
            raise BadFile(f"{path}: {resampled}; mend the unit in its header, or add --data.allow=spacing")

        voxels = raster.values.astype(np.float32)
        if keys.windowed:
            inputs = resample(self.standardize(voxels), shape)
        else:
            empty = np.array([window[0] if window else 0 for window in self.windows()], np.float32)
            inputs = self.standardize(centre_of(resample(voxels, shape, antialias=True) - empty, keys.size) + empty)
        save = functools.partial(self.write, like=path)  # type: ignore[arg-type]
        return Case(inputs.astype(np.float16, order="C")[None], raster.shape, save, original=raster)

    def preparation(self, resizing: Preparation) -> Preparation:
        return Standardized(self.windows())

    def imitate(self, pixels: np.ndarray) -> np.ndarray:
        return self.standardize(pixels.astype(np.float32))

    def windows(self) -> tuple[Window | None, ...]:
        """Returns the window of each channel that is CT, and None for the others."""
        low, high = self.keys.window or SOFT_TISSUE
        modalities = self.keys.modalities or ("",) * self.keys.channels
        return tuple((low, high) if modality.upper() == "CT" else None for modality in modalities)

    def standardize(self, voxels: np.ndarray) -> np.ndarray:
        """Windows or z-scores each channel in place. A z-score leaves out zeros, which fill a skull-stripped scan."""
        for values, window in zip(np.moveaxis(voxels, -1, 0), self.windows(), strict=False):
            if window:
                centre, scale = sum(window) / 2, (window[1] - window[0]) / 2
                np.clip(values, *window, out=values)
            else:
                inside = values[values != 0]
                centre, scale = (float(inside.mean(dtype=np.float64)), float(inside.std())) if inside.size else (0, 0)
            values -= centre
            values /= scale or 1
        return voxels

    def _report_spacing(self, surveys: Sequence[Survey], spacings: np.ndarray) -> None:
        finest, median, coarsest = (spelled(f(spacings, axis=0)) for f in (np.min, np.median, np.max))
        found = f"{median} in every case" if finest == coarsest else f"{finest} to {coarsest}, with the median {median}"
        log.info("Spacing:    %s; --data.spacing sets what they are resampled to", found)
        factors = np.exp(np.abs(np.log(spacings / np.median(spacings, axis=0))).max(1))
        lines = np.array([f"{s.entry.name}: {spelled(row)}" for s, row in zip(surveys, spacings, strict=True)])
        if wrong := lines[factors > _WRONG_UNIT].tolist():
            what = f"The spacing of these cases is over {_WRONG_UNIT} times off the median, {median}:{bullets(wrong)}"
            self.keys.doubt("spacing", f"{what}\nMend the unit in their headers, or remove them.", "If it is right")
        elif odd := lines[factors > _ODD].tolist():
            log.warning("The spacing of these cases is far from the median, %s:%s", median, bullets(odd))

    def _report_channels(self, surveys: Sequence[Survey]) -> None:
        if blank := [survey.entry.name for survey in surveys if survey.stats["blank"]]:
            log.warning("These cases have a channel with one value throughout:%s", bullets(blank))
        spacing = spelled(np.broadcast_to(self.keys.spacing, 3))
        for channel, (modality, window) in enumerate(zip(self.keys.modalities, self.windows(), strict=True)):
            how = "z-scored over each case's non-zero voxels (CT in --data.modalities is windowed)"
            how = f"{window[0]:g} to {window[1]:g} HU mapped to [−1, 1] (--data.window)" if window else how
            log.info("%-12s%s at %s, %s", f"Channel {channel}:", modality, spacing, how)
            ranges = {s.entry.name: s.stats["labelled"][channel] for s in surveys if s.stats["labelled"][channel:]}
            outside = [
                f"{name}: {low:.0f} to {high:.0f}"
                for name, (low, high) in ranges.items()
                if window and (high <= window[0] or low >= window[1])
            ]
            if outside:
                self.keys.doubt(
                    "window",
                    f"In {len(outside)} of {len(surveys)} cases, nearly all labelled voxels of channel {channel} lie "
                    f"outside the window, and so look alike:{bullets(outside, 5)}\n"
                    "Check that the files hold Hounsfield units, or choose another with --data.window=LOW,HIGH.",
                    "If that is meant",
                )


def _placed(mask: Raster, scan: volumes.Scan, image: volumes.Scan) -> Raster:
    """Lays segments that were saved on a grid of their own, such as one cropped to them, on their image's."""
    values = image.resampled(mask.values, scan)
    before, after = (
        np.count_nonzero(v) * abs(np.linalg.det(s.affine)) for v, s in ((mask.values, scan), (values, image))
    )
    if after < before / 2 and scan.unit == image.unit or before and not after:
        raise BadFile(f"{mask.path}: most of its segments lie outside {image.path}")
    return replace(mask, values=values)


def spelled(spacing: Sequence[float] | np.ndarray) -> str:
    """Writes a voxel size in the unit that suits it."""
    unit, name = next(((u, n) for u, n in ((1, "mm"), (1e-3, "µm")) if max(spacing) >= u / 10), (1e-6, "nm"))
    return "×".join(f"{side / unit:.4g}" for side in spacing) + f" {name}"


def _rounded(side: float) -> float:
    """Rounds to a tenth of a micron. That is too coarse for a microscope's voxels, which keep six digits."""
    return float(np.round(side, 4)) if side >= 0.1 else float(f"{side:.6g}")
