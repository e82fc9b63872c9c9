"""Labelled volumes, as the Medical Segmentation Decathlon (Antonelli et al., arXiv 2106.05735), nnU-Net or anyone
else lays them out: list the cases, survey them, decide, split, decode."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from kireji.common.config import Range
from kireji.common.console import log
from kireji.common.errors import UserError, bullets
from kireji.data import files
from kireji.data.cache.decoded import hashed, stamps
from kireji.data.cache.patches import Store
from kireji.data.examples import Batch
from kireji.data.folders import nnunet
from kireji.data.folders.class_names import values_in_order
from kireji.data.folders.entries import Entry
from kireji.data.folders.patterns import folders_of
from kireji.data.folders.splitting import Folder, report
from kireji.data.folders.volumes import findings, legend, listing
from kireji.data.folders.volumes.findings import Surveys
from kireji.data.folders.volumes.legend import Legend
from kireji.data.folders.volumes.listing import Listing
from kireji.data.folders.volumes.reading import AFFINE_HINT, VolumeFolder
from kireji.data.folders.volumes.survey import Survey, open_case, survey_all
from kireji.data.formats import volumes
from kireji.data.formats.images import resize_mask
from kireji.data.shapes import generated
from kireji.data.source import Splits
from kireji.data.splitting import held_out


@dataclass(frozen=True)
class Decathlon(VolumeFolder, kind="decathlon"):
    """Volumes with labels. `size` is the patch."""

    valid_fraction: Annotated[float, Range(0.0001, 0.5)] = 0.1
    """Where there is no validation split, and neither `folds` nor `fold` is given, carve one of this size."""
    test_fraction: Annotated[float, Range(0, 0.5)] = 0.15
    folds: Annotated[int, Range(2)] | None = None  # type: ignore[assignment]
    """The number of parts that `fold` picks from; by default 5."""
    label_rules: Literal[1, 2] = field(default=2, kw_only=True)
    """Runs of the first release have 1: `classes` renames the values in order, whatever dataset.json calls them."""

    noun: ClassVar = "volume"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.mask_values)) < len(self.mask_values):
            raise UserError("--data.mask_values names a value twice.")
        if self.classes and len(self.mask_values) not in (0, len(self.classes)):
            raise UserError(f"--data.mask_values needs a value for each of the {len(self.classes)} --data.classes.")
        if self.nonzero_is_foreground and self.mask_values:
            raise UserError("Give --data.nonzero_is_foreground or --data.mask_values, not both.")

    @property
    def fold_count(self) -> int:
        return self.folds or Folder.folds

    def held_for_validation(self, groups: Sequence[str], strata: Sequence[int]) -> np.ndarray:
        if self.folds or self.fold is not None:
            return super().held_for_validation(groups, strata)
        return held_out(groups, self.valid_fraction / (1 - self.test_fraction))

    def load(self) -> Splits:
        root = self.folder(listing.LAYOUT)
        if not (self.images or self.masks):
            root = nnunet.unwrapped(root)
        description = nnunet.describe(root)
        found = self._list(root, description)
        surveys, labels = self._survey(found, description)
        entries = list(surveys)
        classes = self._classes(labels, description)
        inferred = self._decide(found, surveys, labels, description)
        source = replace(self, **inferred)

        image_folders = folders_of(root, (path for entry in entries for path in entry.files))
        mask_folders = folders_of(root, (entry.mask for entry in entries if entry.mask))
        log.info(
            "Volumes:    %d images in %s and masks in %s, %s", len(entries), image_folders, mask_folders, found.origin
        )
        findings.say_channels(source.modalities, source.windows(), source.spacing)
        findings.say_spacing(surveys)
        findings.say_labels(labels, classes)
        findings.warn_of_outliers(surveys, source.windows())
        splits = self._split(root, found, surveys)

        key = (_stamps(entries), source.spacing, source.windows(), labels)
        store = Store("volumes", key, entries, lambda entry: source._decode(entry, labels), at_once=2)
        voxels = np.array([store.counts(np.array([case]), len(classes)) for case in range(len(entries))])
        report(entries, classes, voxels > 0, splits, voxels.sum(0), self.noun, refuse_untrained=False)
        names = [entry.case for entry in entries]
        train, valid, test = splits.values()
        whole = store.whole(names, [surveys[entry].spacing for entry in entries])
        return Splits(
            store.patches(names, self.size, self.foreground).select(train),
            whole.select(valid),
            whole.select(test),
            classes,
            content=store.content,
            eval_train=whole.select(train),
            counts=voxels[train].sum(0),
            inferred=inferred,
            groups=self.groups_by_name(entries, names),
        )

    def generate(self) -> Splits:
        def convert(pixels: np.ndarray) -> np.ndarray:
            return self.standardize(pixels.astype(np.float32))

        classes, sizes = self.default_classes(), {"train": 256, "valid": 2, "test": 2}
        train, valid, test = generated(self.size, self.channels, classes, self.target_type, sizes, convert)
        return Splits(train, valid, test, classes)

    def _list(self, root: Path, description: nnunet.Description | None) -> Listing:
        if description and description.cases and not (self.images or self.masks):
            found = listing.from_lists(root, description, self.given_splits)
        else:
            found = listing.from_patterns(root, self.images, self.masks, has_channels=bool(description))
        entries = [replace(entry, case=entry.id) for entry in found.entries]
        if self.missing_is_empty:
            entries = [entry if entry.mask and entry.mask.exists() else replace(entry, mask=None) for entry in entries]
            log.info("%d cases have no label file, and are taken as empty.", sum(not entry.mask for entry in entries))
        claimed = description.count if description else None
        counts = (len(entries), sum(entry.split in (None, "train") for entry in entries))
        if claimed is not None and claimed not in counts and not found.problems:
            log.warning("dataset.json says that there are %d training cases, but there are %d.", claimed, counts[1])
        return replace(found, entries=entries)

    def _survey(self, found: Listing, description: nnunet.Description | None) -> tuple[Surveys, Legend]:
        """The cases that can be used, and how to read their labels."""
        results = dict(zip(found.entries, survey_all(_stamps(found.entries), found.entries), strict=True))
        surveys = {entry: result for entry, result in results.items() if isinstance(result, Survey)}
        values = {value for survey in surveys.values() for value in survey.values}
        labels = self._legend(values, description)
        self._refuse_faults(found, results, labels)
        if overlaid := [line for survey in surveys.values() for line in survey.misaligned]:
            log.warning("These files are laid over their images voxel for voxel:%s", bullets(overlaid, 5))
        if len(surveys) < 2:
            raise UserError(f"--data.dir: training needs at least two cases, and {self.dir} has {len(surveys)}.")
        return surveys, labels

    def _legend(self, found: set[float], description: nnunet.Description | None) -> Legend:
        """How to read label files that together hold the values `found`."""
        named = description.labels if description else {}
        by_user = {legend.value_of(word, named) for word in self.ignore_values}
        if both := by_user & set(self.mask_values):
            raise UserError(f"{min(both)} is in both --data.mask_values and --data.ignore_values.")
        ignored = sorted({*by_user, *(description.ignore if description else ())} - set(self.mask_values))
        if self.nonzero_is_foreground:
            return Legend((0, 1), tuple(ignored), nonzero=True)
        labels = legend.infer(found, self.mask_values, list(named), ignored, len(self.classes))
        if named and not self.mask_values and self.label_rules > 1 and len(self.classes) == len(labels.values):
            own_names = dict(zip(labels.values, labels.names(named), strict=True))
            return replace(labels, values=values_in_order(self.classes, own_names))
        return labels

    def _refuse_faults(self, found: Listing, results: dict[Entry, Survey | str], labels: Legend) -> None:
        """One message names every fault, case by case, and then each flag that would get past one."""
        problems, skipped, hints = list(found.problems), [], []
        for entry, result in results.items():
            if not (self.missing_is_empty or (entry.mask and entry.mask.exists())):
                problems.append(f"{entry.mask}: it does not exist" if entry.mask else f"{entry.image}: it has no mask")
                hints.append("If a volume without a mask has nothing to mark, give --data.missing_is_empty=true.")
            elif isinstance(result, str) and self.skip_unreadable:
                skipped.append(result)
            elif isinstance(result, str):
                problems.append(result)
                hints.append("--data.skip_unreadable=true leaves out the cases that cannot be read.")
            elif result.misaligned and not self.ignore_affines:
                problems += result.misaligned
                hints.append(AFFINE_HINT)
            elif entry.mask and (strays := labels.strays(result.values)):
                shown = ", ".join(f"{value:.10g}" for value in strays[:5])
                problems.append(f"{entry.mask}: it has the labels {shown}, which belong to no class")
                hints.append(legend.HINT)
        self.usable(problems, skipped if not problems else [], " ".join(dict.fromkeys(hints)))

    def _classes(self, labels: Legend, description: nnunet.Description | None) -> tuple[str, ...]:
        names = labels.names(description.labels if description else {})
        if len(names) < 2:
            raise UserError("No label file marks anything: together they hold at most one value.")
        if self.classes and len(self.classes) != len(names):
            raise UserError(
                f"The data has {len(names)} classes, but --data.classes has {len(self.classes)}. "
                "Name them all, or try unetr_msd, which names none."
            )
        return self.classes or names

    def _decide(
        self, found: Listing, surveys: Surveys, labels: Legend, description: nnunet.Description | None
    ) -> dict[str, Any]:
        """The keys that the files decide."""
        in_headers = Counter(tuple(survey.modalities) for survey in surveys.values()).most_common(1)[0][0]
        named = (description.channels if description else ()) or found.channel_names
        if sorted(map(files.folded, named)) == sorted(map(files.folded, found.channel_names)):
            named = found.channel_names  # The files are stacked in their own order, which need not be the listed one.
        if len(named) != len(in_headers) and not (description and description.channels):
            named = ()
        modalities = self.modalities or named or tuple(modality or "unknown" for modality in in_headers)
        if len(modalities) != len(in_headers):
            origin = "--data.modalities" if self.modalities else "dataset.json"
            raise UserError(
                f"{origin} names {len(modalities)} channels ({', '.join(modalities)}), but the volumes have "
                f"{len(in_headers)}. Give --data.modalities a name for each."
            )
        inferred = {
            "spacing": self.spacing or findings.median_spacing(list(surveys.values())),
            "modalities": modalities,
            "channels": len(modalities),
        }
        if labels.values != tuple(range(len(labels.values))):
            inferred["mask_values"] = labels.values
        if found.channel_patterns:
            inferred["channel_patterns"] = self.channel_patterns or found.channel_patterns
        return inferred

    def _split(self, root: Path, found: Listing, surveys: Surveys) -> dict[str, np.ndarray]:
        entries = list(surveys)
        hashes = [survey.hash for survey in surveys.values()] if self.given_splits else range(len(entries))
        folds = (nnunet.folds(root) or found.folds) if self.given_splits else []
        splits = self.assign(entries, np.zeros(len(entries), int), hashes, folds)
        if not (self.group_pattern or self.group_table or entries[0].group):
            findings.warn_of_likely_groups(entries, splits)
        return splits

    def _decode(self, entry: Entry, labels: Legend) -> Batch:
        case = open_case(entry.files, entry.mask)
        inputs = self.inputs_of(case)
        targets = labels.encode(case.labels()) if entry.mask or 0 in labels.values else case.labels()
        return {
            "inputs": inputs,
            "mask": resize_mask(targets, inputs.shape[:-1]),
            "targets": targets,
            "hash": hashed(*(file for path in _paths(entry) for file in volumes.files_of(path))),
        }


def _paths(entry: Entry) -> list[Path]:
    return [*entry.files, *filter(None, [entry.mask])]


def _stamps(entries: Sequence[Entry]) -> list[object]:
    return [
        stamps(file for path in _paths(entry) for file in volumes.files_of(path, headers=True)) for entry in entries
    ]
