"""What a source is: settings, a way to load its splits, and a way to read one new input."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import numpy as np

from common.config import Count, Part, Range
from common.errors import UserError
from data.examples import Examples
from data.formats import images


@dataclass(frozen=True)
class Splits:
    """A source's examples. A split that the files do not hold is None."""

    train: Examples | None
    valid: Examples | None
    test: Examples | None = None
    classes: tuple[str, ...] = ()
    content: str = ""
    """A hash of the examples' content, where the source has one."""
    eval_train: Examples | None = None
    """The training examples in their form for evaluation, where that differs."""
    counts: np.ndarray | None = None
    """Training pixels by class, for class weights. Labels are counted without it."""
    inferred: dict[str, object] | None = None
    """Settings of the source that the files decided. They are stored with the run."""

    def present(self) -> dict[str, Examples]:
        return {name: split for name in ("train", "valid", "test") if (split := getattr(self, name))}

    def fingerprint(self) -> dict[str, object]:
        """Split sizes and one hash of names, labels and content. Moving the files keeps it."""
        digest = hashlib.sha256(self.content.encode())
        for split in self.present().values():
            for start in range(0, len(split), 65_536):
                names = split.names[split.stored[start : start + 65_536]].tolist()
                digest.update(b"\0".join(n if isinstance(n, bytes) else ascii(n).encode() for n in names))
            if split.labels is not None:
                digest.update(split.labels.astype("<i8").tobytes())
        return {name: len(split) for name, split in self.present().items()} | {"hash": digest.hexdigest()[:20]}


@dataclass(frozen=True)
class Case:
    """One input file, ready for the network."""

    inputs: np.ndarray
    """`[slices, *space, channels]`; an image or a volume is one slice."""
    shape: tuple[int, ...]
    """The grid that the prediction is wanted on."""
    save: Callable[[np.ndarray, Path], None]
    """Writes a prediction on that grid, in the input's own format."""
    picture: np.ndarray | None = None
    """The image to draw an overlay on."""
    restore: Callable[[np.ndarray], np.ndarray] = np.asarray
    """Undoes, on a prediction, what was done to the inputs."""


@dataclass(frozen=True)
class Source(Part):
    """Where examples come from. A subclass implements `load`; the rest defaults to RGB images."""

    dir: str | None = None
    """The folder that holds the data."""
    fake: bool = False
    """Use generated data of the same shapes."""
    size: tuple[Count, ...] = (224, 224)
    """The network's input size. One number serves every axis."""
    channels: Count = 3
    classes: tuple[str, ...] = ()
    """The classes in label order; by default all that the data has. Classification can take a subset."""
    mean: tuple[float, ...] = ()
    """Subtracted from pixels in [0, 1]. By default the pretrained weights' own, or else 0.5."""
    std: tuple[Annotated[float, Range(1e-6)], ...] = ()
    """Divides them. 0.5 and 0.5 give the range [−1, 1]."""

    target: ClassVar[Literal["label", "mask", "image", "values"]] = "label"
    """Labels and masks hold class indices. An image has the input's shape, and values have none."""
    pixels: ClassVar[bool] = True
    """Whether `inputs` are uint8 pixels. If not, they are floats that the source has standardised."""
    rank: ClassVar[int] = 2
    suffixes: ClassVar[tuple[str, ...]] = images.SUFFIXES
    output_suffix: ClassVar[str] = ".png"

    @property
    def windowed(self) -> bool:
        """Whether evaluation takes whole examples of any size, by sliding window."""
        return False

    @property
    def has_classes(self) -> bool:
        return self.target in ("label", "mask")

    def load(self) -> Splits:
        raise NotImplementedError

    def default_classes(self) -> tuple[str, ...]:
        """The classes as far as they are known without the files."""
        return self.classes or ("class_0", "class_1", "class_2")

    def class_names(self) -> tuple[str, ...]:
        """The classes as predictions and pictures name them."""
        return self.classes

    def named_by(self, names: tuple[str, ...]) -> Self:
        """Offers the class names of a pretrained head to a source that has only codes."""
        return self

    def generate(self) -> Splits:
        """What `--data.fake` gives in place of `load`."""
        from data.sources.fake import shapes

        return shapes(self)

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """A decoded image as evaluation gives it to the network."""
        return image if self.windowed else images.resize(image, self.size)

    def read_image(self, file: Path) -> np.ndarray:
        return images.read_image(file, self.channels)

    def is_prediction(self, path: Path) -> bool:
        """Whether `predict` wrote this file, and so may replace it."""
        return images.is_saved_mask(path)

    def read_case(self, path: Path) -> Case:
        """Reads a file for `predict`."""
        image = self.read_image(path)
        return Case(self.prepare(image)[None], image.shape[:2], images.save_mask, image)

    def folder(self, layout: str) -> Path:
        """`dir`, which must exist. `layout` tells the user what belongs in it."""
        if self.dir is None:
            raise UserError(f"Pass --data.dir=FOLDER, or --data.fake=true to try without data. {layout}")
        if not (path := Path(self.dir).expanduser()).is_dir():
            raise UserError(f"--data.dir: there is no folder {path}. {layout}")
        return path
