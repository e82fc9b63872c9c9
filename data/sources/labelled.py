"""What all classification sources share: class subsets, carved splits and the evaluation crop."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from kireji.common.config import Range
from kireji.common.errors import UserError, suggest
from kireji.data.examples import Examples
from kireji.data.formats import images
from kireji.data.formats.resample import resample
from kireji.data.preparation import AsGiven, Preparation, Resized
from kireji.data.source import Source, Splits
from kireji.data.splitting import carve


@dataclass(frozen=True)
class Labelled(Source, abstract=True):
    """Images with one label each. A subclass implements `read_splits`."""

    num_classes: Annotated[int, Range(2)] | None = None
    """Keep only this many classes, the first ones. `classes` picks them by name. Labels are renumbered."""
    valid_fraction: Annotated[float, Range(0.0001, 0.5)] = 0.1
    """The share of training examples held out where the data has no validation split."""
    centre_crop: Annotated[float, Range(0.1, 1)] | None = None
    """Evaluate on a central square with this share of the short side. None resizes the whole image."""

    known_classes: ClassVar[int] = 10
    antialias: ClassVar[bool] = True

    def read_splits(self) -> Splits:
        """Returns the splits that the files hold, with all their classes."""
        raise NotImplementedError

    def default_classes(self) -> tuple[str, ...]:
        return self.classes or tuple(f"class_{i}" for i in range(self.num_classes or self.known_classes))

    def load(self) -> Splits:
        found = self.read_splits()
        classes = (self.classes or found.classes)[: self.num_classes]
        numbers = {name: number for number, name in enumerate(found.classes)}
        if unknown := [name for name in classes if name not in numbers]:
            raise UserError(f"--data.classes: this data has no class {unknown[0]!r}. {suggest(unknown[0], numbers)}")
        renumbered = np.full(len(found.classes) + 1, -1, np.int32)  # The spare place maps "no label", −1, to itself.
        renumbered[[numbers[name] for name in classes]] = np.arange(len(classes))

        def subset(examples: Examples | None) -> Examples | None:
            if not examples or examples.labels is None:
                return None
            if examples.labels.min() < -1 or examples.labels.max() >= len(found.classes):
                span = f"from {examples.labels.min()} to {examples.labels.max()}"
                raise UserError(f"The labels run {span}, but the data names {len(found.classes)} classes.")
            labels = renumbered[examples.labels]
            kept = examples.select(labels >= 0)
            kept.labels = labels[labels >= 0]
            return kept or None

        train, valid, test = subset(found.train), subset(found.valid), subset(found.test)
        if train and not valid:
            train, valid = carve(train, self.valid_fraction)
        return Splits(train, valid, test, classes, found.content)

    def preparation(self) -> Preparation:
        if type(self).prepare is not Labelled.prepare:
            return AsGiven(in_python=True)
        return Resized(self.centre_crop, self.antialias)

    def prepare(self, image: np.ndarray) -> np.ndarray:
        top, left, height, width = images.centre_box(image.shape[0], image.shape[1], self.centre_crop)
        image = image[top : top + height, left : left + width]
        return (
            images.resize(image, self.size) if self.antialias else np.rint(resample(image, self.size)).astype(np.uint8)
        )
