"""Folders of images or volumes that have no targets at all, for pretraining."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from kireji.common.config import Range
from kireji.common.errors import UserError
from kireji.data.cache.decoded import stamps
from kireji.data.cache.patches import centre_of
from kireji.data.examples import Batch, Threaded
from kireji.data.folders import nnunet
from kireji.data.folders.entries import Entry, split_by_folder
from kireji.data.folders.pixels import PictureFolder
from kireji.data.folders.splitting import Folder
from kireji.data.folders.volumes import findings
from kireji.data.folders.volumes.channels import ChannelFiles
from kireji.data.folders.volumes.reading import VolumeFolder
from kireji.data.folders.volumes.survey import Survey, survey_all
from kireji.data.formats import volumes
from kireji.data.shapes import generated
from kireji.data.source import Splits
from kireji.data.unlabelled import folder

_LAYOUT = "It may hold either images or volumes, at any depth."
_NO_TARGET = np.float32(0)


@dataclass(frozen=True)
class UnlabelledImages(PictureFolder, kind="unlabelled_images"):
    """Every image below `dir`. Folders named like splits are taken as those."""

    folds: Annotated[int, Range(2)] = 20

    target: ClassVar = "none"

    def load(self) -> Splits:
        root = _root(self)
        paths = folder.list_inputs(self, root, "data.dir")
        source, inferred = self.decide_pixels(paths)
        return _divided(source, root, folder.decode(source, root, paths), inferred)

    def generate(self) -> Splits:
        return _generated(self)


@dataclass(frozen=True)
class UnlabelledVolumes(VolumeFolder, kind="unlabelled_volumes"):
    """Every volume below `dir`. Training takes random patches of `size`, and scoring the central one."""

    folds: Annotated[int, Range(2)] = 20

    target: ClassVar = "none"
    noun: ClassVar = "volume"

    @property
    def scored_whole(self) -> bool:
        return False

    def load(self) -> Splits:
        root = _root(self)
        surveys = self._survey(folder.list_inputs(self, root, "data.dir"))
        inferred = self._decide(list(surveys.values()), nnunet.describe(root))
        source = replace(self, **inferred)
        findings.say_channels(source.modalities, source.windows(), source.spacing)
        return _divided(source, root, folder.decode(source, root, list(surveys)), inferred)

    def generate(self) -> Splits:
        return _generated(self, lambda pixels: self.standardize(pixels.astype(np.float32)))

    def idle_keys(self) -> dict[str, str]:
        of_masks = ("images", "masks", "mask_values", "ignore_values", "foreground", "nonzero_is_foreground")
        return super().idle_keys() | dict.fromkeys(of_masks, "this source reads every volume, and no mask")

    def _survey(self, paths: Sequence[Path]) -> dict[Path, Survey]:
        channels = ChannelFiles(self.channel_patterns)
        entries = [Entry(path, path.name, None, channels=tuple(channels.beside(path))) for path in paths]
        files = (file for entry in entries for path in entry.files for file in volumes.files_of(path, headers=True))
        results = dict(zip(paths, survey_all(("unlabelled", stamps(files)), entries), strict=True))
        surveys = {path: result for path, result in results.items() if isinstance(result, Survey)}
        unreadable = [result for result in results.values() if isinstance(result, str)]
        self.usable([] if surveys else unreadable, unreadable if surveys else [])
        return surveys

    def _decide(self, surveys: list[Survey], description: nnunet.Description | None) -> dict[str, Any]:
        in_header = tuple(modality or "unknown" for modality in surveys[0].modalities)
        described = description.channels if description and len(description.channels) == len(in_header) else ()
        modalities = self.modalities or described or in_header
        spacing = self.spacing or findings.median_spacing(surveys)
        return {"spacing": spacing, "modalities": modalities, "channels": len(modalities)}


def _root(source: Folder) -> Path:
    if source.unlabelled or source.labelled:
        raise UserError("This data has no labels at all. Give one folder, as --data.dir, and no --data.labelled.")
    return source.folder(_LAYOUT)


def _divided(source: Folder, root: Path, decoded: folder.Decoded, inferred: dict[str, Any]) -> Splits:
    names, store = decoded.names, decoded.store
    entries = [Entry(root / name, name, split_by_folder(name)) for name in names]
    in_split = source.assign(entries, np.zeros(len(names), int), [case["hash"] for case in store.index])
    patches = store.patches(names, source.size, foreground=0).without_targets()

    def make(index: int, rng: np.random.Generator | None) -> Batch:
        inputs = patches.make(index, rng)["inputs"] if rng else centre_of(store.column(index, "inputs"), source.size)
        return {"inputs": inputs, "targets": _NO_TARGET}

    train, valid, test = (Threaded(make, names).select(mask) for mask in in_split.values())
    groups = source.groups_by_name(entries, names)
    return Splits(train, valid, test, content=store.content, inferred=inferred, groups=groups)


def _generated(source: Folder, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Splits:
    shapes = ("a", "b", "c")
    train, valid, test = generated(source.size, source.channels, shapes, source.target_type, convert=convert)
    return Splits(train, valid, test)
