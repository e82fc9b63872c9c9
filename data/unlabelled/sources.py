"""Folders of images or volumes that have no targets at all, for pretraining."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np

from kireji.common.config import Count, Range
from kireji.common.errors import UserError
from kireji.data.cache import centre_of
from kireji.data.examples import Batch, Threaded
from kireji.data.folders import nnunet
from kireji.data.folders.folder import Folder
from kireji.data.folders.readers.volumes import VolumeReader
from kireji.data.shapes import SIZES, generated
from kireji.data.source import Splits
from kireji.data.unlabelled import folder

_NO_TARGET = np.float32(0)


@dataclass(frozen=True)
class UnlabelledImages(Folder, kind="unlabelled_images"):
    """Every image or volume below `dir`. Folders named like splits are taken as those.

    Images are resized. Of a volume, training takes random patches of `size`, and scoring the central one.

    Example:
        data = kireji.UnlabelledImages(dir="photos")
    """

    folds: Annotated[int, Range(2)] | None = 20

    target: ClassVar = "none"
    scored_whole: ClassVar = False

    @property
    def windowed(self) -> bool:
        return not self.pixels

    def load_files(self) -> Splits:
        if self.unlabelled or self.labelled:
            raise UserError("This data has no labels at all. Give one folder, as --data.dir, and no --data.labelled.")
        root = self.folder("It may hold either images or volumes, at any depth.")
        surveys, unreadable = self.survey(folder.entries_of(self, root, folder.list_inputs(self, root, "data.dir")))
        described = description.channels if (description := nnunet.describe(root)) else ()
        fits = surveys and len(described) == len(surveys[0].stats.get("modalities", ()))
        inferred, surveys = self.decide(surveys, unreadable, channel_names=described if fits else ())
        names, _, store = folder.decode(replace(self, **inferred), root, [survey.entry.image for survey in surveys])
        patches = store.patches(names, self.size, foreground=0).without_targets()

        def make(index: int, rng: np.random.Generator | None) -> Batch:
            inputs = patches.make(index, rng)["inputs"] if rng else centre_of(store.column(index, "inputs"), self.size)
            return {"inputs": inputs, "targets": _NO_TARGET}

        examples, assignment = Threaded(make, names), self.assign(surveys, np.zeros(len(names), int))
        return self.divided(surveys, assignment, examples, examples, content=store.content, inferred=inferred)

    def generate(self) -> Splits:
        shapes = ("a", "b", "c")
        train, valid, test = generated(
            self.size, self.channels, shapes, self.target_type, SIZES, self.file_reader.imitate
        )
        return Splits(train, valid, test)


@dataclass(frozen=True)
class UnlabelledVolumes(UnlabelledImages, kind="unlabelled_volumes"):
    """`UnlabelledImages` with the reader of volumes, whatever else the folder holds."""

    reader: str | None = "volumes"
    size: tuple[Count, ...] = VolumeReader.size
    channels: Count = 1
