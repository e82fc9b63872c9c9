"""What a source is: settings, a way to load its splits, and a way to read one new input."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np

from kireji.common.config import Count, Part, Range, setting
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.outputs import Output
from kireji.common.parts import is_own
from kireji.data import files, shapes
from kireji.data.examples import Batch, Examples, InMemory
from kireji.data.formats import images
from kireji.data.preparation import AsGiven, Preparation, Resized
from kireji.data.splitting import carve
from kireji.data.targets import Target, target_of

_CARVED = 0.1


@dataclass(frozen=True)
class Splits:
    """Holds a source's examples. A split that the files do not hold is None.

    Example:
        >>> kireji.Splits(train, valid, classes=("cat", "dog"))
    """

    train: Examples | None
    valid: Examples | None = None
    """If it is None, a tenth of `train` is held out."""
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
    groups: dict[str, str] | None = None
    """The patient or slide of each example, by its name. Intervals then resample whole groups."""
    withheld: Examples | None = None
    with_all_labels: "Splits | None" = None
    """`data.labelled` fills in these two: the training examples that lost their labels, and the splits before it."""
    can_be_divided: bool = False
    """Whether the source divides its examples itself, and would follow a run's `StoredSplit`."""
    regions: tuple[str, ...] = ()
    regions_class_order: tuple[int, ...] = ()
    """The defaults of the task's keys of these two names, where the dataset's labels overlap."""

    def present(self) -> dict[str, Examples]:
        return {name: split for name in ("train", "valid", "test") if (split := getattr(self, name))}

    def with_validation(self) -> "Splits":
        """Carves `valid` from the training examples, if there is none."""
        if self.valid or not self.train:
            return self
        train, _ = carve(self.train, _CARVED)
        eval_train, valid = carve(self.eval_train or self.train, _CARVED)
        return replace(self, train=train, valid=valid, eval_train=eval_train)

    def sizes(self) -> str:
        return ", ".join(f"{name} {len(split):,}" for name, split in self.present().items())

    def fingerprint(self) -> dict[str, object]:
        """Returns the sizes, and hashes of names, labels and content. Moving files or withholding labels keeps it."""
        if self.with_all_labels:
            return self.with_all_labels.fingerprint()
        sizes: dict[str, object] = {name: len(split) for name, split in self.present().items()}
        fingerprint = sizes | {"hash": self._identity()}
        if not self.content and (targets := self._some_targets()):
            fingerprint["targets"] = hashlib.sha256(b"".join(array.tobytes() for array in targets)).hexdigest()[:20]
        return fingerprint

    def _identity(self) -> str:
        digest = hashlib.sha256(self.content.encode())
        for split in self.present().values():
            for start in range(0, len(split), 65_536):
                names = split.names[split.stored[start : start + 65_536]].tolist()
                digest.update(b"\0".join(n if isinstance(n, bytes) else ascii(n).encode() for n in names))
            if split.labels is not None:
                digest.update(split.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:20]

    def _some_targets(self) -> list[np.ndarray]:
        # Computed training examples may be random, so only those that are evaluated can be compared.
        fixed = [split for split in self.present().values() if split is not self.train or isinstance(split, InMemory)]
        return [array for split in fixed if split.labels is None for array in split.some_targets()]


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
    original: images.Raster | None = None
    """The file's own values and geometry, on that grid."""
    tiled: bool = False
    """Whether it needs a sliding window, even if the run's own images were resized."""


@dataclass(frozen=True)
class Source(Part):
    """Loads a dataset's examples. A subclass implements `load`; the rest defaults to RGB images.

    Example:
        >>> class Digits(kireji.Source):
        ...     def load(self):
        ...         return kireji.Splits(kireji.InMemory({"inputs": x, "targets": y}), classes=("0", "1"))
    """

    dir: str | None = setting(None, role="path")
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
    normalize_by_dtype: bool = field(default=False, kw_only=True)
    """Normalise uint8 inputs and no others, whatever `pixels` says. Stored runs of format 1 may need it."""
    unlabelled: str | None = setting(None, role="path", kw_only=True)
    """A folder of inputs without labels, for an objective that learns from those."""
    labelled: Count | None = field(default=None, kw_only=True)
    """Keep the labels of this many training examples, or groups, chosen by name. The others become unlabelled."""
    score_seen: bool = field(default=False, kw_only=True)
    """Also score the examples that the weights, or their teachers, have trained on. Such scores are too good."""

    target: ClassVar[str | Target] = "label"
    """`label`, `mask`, `image`, `values`, `none`, or a `kireji.Target` of your own."""
    pixels: ClassVar[bool] = True
    """Whether `inputs` are whole numbers from 0 to 255, to be normalised. If not, they are taken as they are."""
    rank: ClassVar[int] = 2
    suffixes: ClassVar[tuple[str, ...]] = images.SUFFIXES
    output_suffix: ClassVar[str] = ".png"
    not_augmentable: ClassVar[str] = ""
    """Why augmentation would be wrong for this data, if it would."""
    published: ClassVar[bool] = False
    """Whether this built-in source reads a dataset that anyone can download."""

    @property
    def public(self) -> bool:
        """Whether pictures and names of its examples may be uploaded unasked. A user's subclass may read anything."""
        return not self.unlabelled and (self.fake or (self.published and not is_own(type(self))))

    @property
    def target_type(self) -> Target:
        return target_of(self.target, f"{self.kind} data")

    @property
    def windowed(self) -> bool:
        """Whether evaluation takes whole examples of any size, by sliding window."""
        return False

    @property
    def scored_whole(self) -> bool:
        """Whether evaluation predicts one example at a time, on the grid of its own targets."""
        return self.windowed

    @property
    def tile_scale(self) -> float:
        """The factor by which an image is resized before windows are cut from it."""
        return 1.0

    @property
    def pixel_type(self) -> type[np.unsignedinteger]:
        """Its maximum is white."""
        return np.uint8

    @property
    def has_classes(self) -> bool:
        return self.target_type.has_classes

    @property
    def class_values(self) -> np.ndarray | None:
        """Each class's number or RGB colour in predicted masks. With None, they hold class numbers from 0."""
        return None

    def in_own_values(self, prediction: np.ndarray) -> np.ndarray:
        """Turns a mask of class numbers into `class_values`. Any other prediction stays."""
        values = self.class_values
        return prediction if values is None or prediction.dtype.kind not in "iu" else values[prediction]

    def detected(self) -> Self:
        """Returns the source with what the types of its files decide, such as its rank. It opens no file."""
        return self

    def load(self) -> Splits:
        raise NotImplementedError

    def default_classes(self) -> tuple[str, ...]:
        """Returns the classes as far as they are known without the files."""
        return self.classes or ("class_0", "class_1", "class_2")

    def class_names(self) -> tuple[str, ...]:
        """Returns the classes as predictions and pictures name them."""
        return self.classes

    def named_by(self, names: tuple[str, ...]) -> Self:
        """Offers the class names of a pretrained head to a source that has only codes."""
        return self

    def head_rows(self, names: tuple[str, ...]) -> list[int] | None:
        """Finds each class's row in a pretrained head with these class names. None if the head cannot serve."""
        ours = self.class_names()
        if names == ours:
            return list(range(len(ours)))
        if not set(ours) <= set(names):
            # ImageNet's classes go by several names.
            return list(range(1000)) if len(names) == len(ours) == 1000 else None
        if repeated := [name for name in ours if names.count(name) > 1]:
            log.warning("The pretrained head has several classes called %r, so it is not used.", repeated[0])
            return None
        return [names.index(name) for name in ours]

    def generate(self) -> Splits:
        """Generates the splits of `--data.fake`, in place of `load`."""
        if not (self.has_classes or self.target_type.dense):
            raise UserError(f"--data.fake cannot make up the targets of {self.kind} data. Give it a `generate` method.")
        return self._generated(self.default_classes())

    def _generated(
        self, classes: tuple[str, ...], convert: Callable = np.asarray, sizes: dict[str, int] = shapes.SIZES
    ) -> Splits:
        """Draws shapes with masks or labels of `classes`. `convert` makes inputs of their pixels."""
        labels = 0 if self.target_type.dense else len(classes)

        def make(rng: np.random.Generator, index: int, _: object) -> Batch:
            example = shapes.draw(rng, self.size, self.channels, classes, index % labels if labels else None)
            return example | {"inputs": convert(example["inputs"])}

        return Splits(*shapes.in_splits(make, sizes, labels), classes)

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys that can have no effect, each with the reason."""
        return {} if self.pixels else dict.fromkeys(("mean", "std"), "this source does not give pixels")

    def preparation(self) -> Preparation:
        """Describes what `prepare` does, for an export to repeat."""
        if not self.pixels or type(self).prepare is not Source.prepare:
            return AsGiven(in_python=True)
        return AsGiven(scale=self.tile_scale) if self.windowed else Resized()

    def prepare(self, image: np.ndarray) -> np.ndarray:
        """Prepares a decoded image for the network, as evaluation does."""
        scaled = tuple(max(round(side * self.tile_scale), 1) for side in image.shape[:2])
        return images.resize(image, scaled if self.windowed else self.size)

    def read_image(self, file: Path) -> np.ndarray:
        return images.read_image(file, self.channels)

    def list_inputs(self, given: Path, skip: tuple[str, ...] = ()) -> Iterator[tuple[Path, Path]]:
        """Yields what `predict` reads in a file or folder, each with its output's name. `skip` are folders."""
        root = given if given.is_dir() else given.parent
        for path in files.walk(given, self.suffixes, skip) if given.is_dir() else [given]:
            yield path, path.parent.relative_to(root) / (files.stem(path, self.suffixes) + self.output_suffix)

    def files_of_input(self, path: Path) -> list[Path]:
        """Returns all the files that `read_case` uses for something that `list_inputs` gave."""
        return [path]

    def is_prediction(self, path: Path) -> bool:
        """Tells whether `predict` wrote this file, and nobody has changed it since."""
        return Output(path.parent, "predict", overwrite=False).wrote(path)

    def read_case(self, path: Path) -> Case:
        """Reads a file for `predict`."""
        image = self.read_image(path)
        return Case(self.prepare(image)[None], image.shape[:2], images.save_mask, image, original=images.Raster(image))

    def are_in_groups(self, names: Sequence[str], groups: Collection[str]) -> np.ndarray:
        """Tells for each unlabelled file whether it is of one of the groups: by default, if its path names one."""
        if not groups:
            return np.zeros(len(names), bool)
        any_group = "|".join(re.escape(files.folded(group)) for group in groups)
        as_a_word = re.compile(rf"(?<![^\W_])({any_group})(?![^\W_])")
        return np.array([bool(as_a_word.search(files.folded(name))) for name in names])

    def folder(self, layout: str) -> Path:
        """Returns `dir`, which must exist. `layout` tells the user what belongs in it."""
        if self.dir is None:
            raise UserError(f"Pass --data.dir=FOLDER, or --data.fake=true to try without data. {layout}")
        if not (path := Path(self.dir).expanduser()).is_dir():
            raise UserError(f"--data.dir: there is no folder {path}. {layout}")
        return path


def splits_of(source: Source) -> Splits:
    """Loads or generates a source's splits, and carves one for validation if it has none."""
    splits = source.generate() if source.fake else source.load()
    if not isinstance(splits, Splits):
        raise UserError(f"`load` of {source.kind} data must return kireji.Splits, not {type(splits).__name__}.")
    return splits.with_validation()
