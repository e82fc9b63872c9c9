"""The contract of a reader, and the keys of a folder that readers follow."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np

from kireji.common.config import Count, Part, Range, setting
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.data import files
from kireji.data.folders.naming import FileEntry
from kireji.data.formats.images import Raster, intensity
from kireji.data.formats.images.raster import blamed
from kireji.data.preparation import Preparation
from kireji.data.source import Case, Source

Doubt = Literal[
    "leaks", "masks", "exif", "spacing", "window", "size", "erased_classes", "untrained_classes", "empty_split",
    "labels", "colour",
]  # fmt: skip


@dataclass(frozen=True)
class FileKeys(Source, abstract=True):
    """The keys that say how a folder's files are read. What is left open is decided from all the files, and stored."""

    reader: str | None = None
    """`images`, `volumes` or the kind of your own reader. By default the one that reads most of the files."""
    channel_patterns: tuple[str, ...] = setting((), role="cosmetic")
    """How `predict` finds each channel's file, such as {id}_t1,{id}_t2. By default as in the training data."""
    window: tuple[float, ...] = ()
    """LOW,HIGH: black and white in CT volumes and in deep images, where each band may have a pair of its own."""
    white: Annotated[float, Range(1e-9)] | None = None
    """Images: makes the window 0,WHITE."""
    bands: tuple[Count, ...] = ()
    """Images: the bands that become the channels, counted from 1, such as 4,3,2. By default all but alpha."""
    file_bands: Count | None = None
    """Images: how many bands each file must have, without alpha. By default as many as most of them have."""
    bits: Literal[8, 16] | None = None
    """Images: the depth of the network's pixels. By default 16 if the window holds over 256 levels."""
    scale_each_image: bool = False
    """Images: read each as a viewer shows it, with a deep one scaled by its own depth and not by one window."""
    eight_bits: Literal["pixels", "values", "refuse"] | None = setting(None, role="cosmetic")
    """Images: whether 8-bit files beside deep ones run from black to white, or hold values for `window`."""
    paper: bool = True
    """Images: lay transparent ones over white, as a viewer does. If not, their opacity is dropped."""
    exif: bool = True
    """Images: turn them as their EXIF orientation says. If not, they are taken as they are stored."""
    spacing: tuple[Annotated[float, Range(1e-12)], ...] = ()
    """Volumes: the voxel size to resample to, in mm along R, A and S. By default from the cases."""
    modalities: tuple[str, ...] = ()
    """Volumes: one for each channel; by default as the data names them. CT is windowed, and the others z-scored."""
    ignore_affines: bool = False
    """Volumes: lay a mask or channel whose affine differs from its image's over that voxel for voxel."""
    usual_values: tuple[float, ...] = setting((), role="cosmetic")
    """How bright the training files were within `window`. New files are checked by this and the next three."""
    usual_grey: bool = setting(False, role="cosmetic")
    """Whether none of them had colour."""
    usual_sides: tuple[float, ...] = setting((), role="cosmetic")
    """Their least and greatest side, in pixels."""
    usual_spacings: tuple[float, ...] = setting((), role="cosmetic")
    """Their least and greatest pixel size in mm, if all gave one."""
    allow: tuple[Doubt, ...] = setting((), role="cosmetic")
    """The doubts about the data that you have looked into. Each refusal names its own, and then becomes a warning."""

    def __post_init__(self) -> None:
        intensity.check_window(self.window)
        if len(self.spacing) not in (0, 1, 3):
            raise UserError("--data.spacing takes one value or three.")

    def at_scale_of(self, shape: Sequence[int], spacing: Sequence[float]) -> Self:
        """Returns the keys under which an image reaches the network at the scale of training, or raises `BadFile`."""
        return self

    def doubt(self, kind: Doubt, message: str, otherwise: str = "") -> None:
        """Refuses data that may give a wrong result, unless `allow` has `kind`.

        Args:
            message: What was seen, with the flag for one reading.
            otherwise: The condition under which `allow` is the other reading, if `message` has no flag for that.
        """
        if kind not in self.allow:
            flag = f" {otherwise}, add --data.allow={','.join((*self.allow, kind))}." if otherwise else ""
            raise UserError(message + flag)
        log.warning("%s", message)


@dataclass(frozen=True)
class Survey:
    """What one example's files hold. Every decision about a folder is made from the surveys of all its examples."""

    entry: FileEntry
    shape: tuple[int, ...]
    spacing: tuple[float, ...]
    position_size: dict[str, float]
    subject: str
    """As the header names it, if it does."""
    id: int
    signature: np.ndarray
    """`data/identity.py` defines both."""
    hash: str
    hash_with_mask: str
    """Of the bytes of the input's files, and of those and the mask's."""
    stats: dict[str, Any]
    """What `Reader.measure` gave."""
    masks: list[dict[str, Any]]


@dataclass(frozen=True)
class Reader(Part):
    """Reads one family of files. To add a format, subclass `ImageReader` or `VolumeReader`.

    A folder takes the reader whose `suffixes` most of its files have, for its masks too.

    Example:
        >>> kireji.MaskFolder(dir="scans", reader="volumes").file_reader.open(Path("scans/images/1.nii.gz"))
    """

    keys: FileKeys

    suffixes: ClassVar[tuple[str, ...]]
    """The endings of the files that it reads, in lower case."""
    output_suffix: ClassVar[str]
    """The ending of the files that `write` writes."""
    rank: ClassVar[int]
    pixels: ClassVar[bool]
    """Whether the inputs are pixels, which `data.mean` and `data.std` normalise."""
    noun: ClassVar[str]
    """What messages call an example."""
    size: ClassVar[tuple[int, ...]]
    """The default of `data.size`, for a source whose own default has another rank."""
    uses: ClassVar[tuple[str, ...]]
    """The keys that shape its inputs."""
    at_once: ClassVar[int | None] = None
    """How many examples to hold in memory while decoding. By default one for each core."""

    def read(self, path: Path) -> Raster:
        """Returns a file's own values. Any error that it raises is reported as that file's."""
        raise NotImplementedError

    def write(self, mask: np.ndarray, path: Path, like: Path) -> None:
        """Writes a predicted mask to `path`, on the grid of the input file `like`."""
        raise NotImplementedError

    def takes(self, paths: Sequence[Path]) -> bool:
        """Tells whether files that share one of its `suffixes` are for this reader. It opens few of them."""
        return True

    def walk(self, folder: Path, skip: tuple[str, ...] = ()) -> Iterator[Path]:
        """Yields what `read` can take below `folder`, but not in the folders `skip`."""
        return files.walk(folder, self.suffixes, skip)

    def files_of(self, path: Path, headers: bool = False) -> list[Path]:
        """Returns the files that hold the values of `path`, and with `headers` all others that it needs."""
        return [path]

    def is_input(self, path: Path) -> bool:
        """Tells whether something that `walk` gave can be predicted."""
        return True

    def output_suffix_of(self, path: Path) -> str:
        return self.output_suffix

    @property
    def code(self) -> list[object]:
        """Identifies `read` for a cache key, so that editing it decodes the files again."""
        code = inspect.unwrap(self.read).__code__
        return [self.kind, code.co_code.hex(), code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]]

    def open(self, path: Path, like: Raster | None = None) -> Raster:
        """Returns `read(path)` with a channel axis, on the grid of `like`, which it must fit."""
        with blamed(str(path)):
            raster = self.read(path)
            if raster.values.ndim not in (self.rank, self.rank + 1) or not raster.values.size:
                raise ValueError(f"its shape is {raster.values.shape}, not {self.rank} axes and one of channels")
        values = raster.values.reshape(*raster.values.shape[: self.rank], -1)
        raster = replace(raster, values=values, path=path)
        return self.aligned(raster, like) if like else raster

    def open_mask(self, path: Path, like: Raster) -> Raster:
        """Returns a mask on the grid of its image."""
        return self.open(path, like)

    def open_all(self, paths: Sequence[Path]) -> Raster:
        """Returns the files of one example's channels as one raster."""
        first = self.open(paths[0])
        return Raster.stacked([first, *(self.open(path, first) for path in paths[1:])]) if paths[1:] else first

    def aligned(self, raster: Raster, like: Raster) -> Raster:
        """Returns a mask or a further channel on the grid of `like`, or raises `BadFile`."""
        raise NotImplementedError

    def measure(self, raster: Raster, mask: Raster | None) -> dict[str, Any]:
        """Returns what `decide` needs to know of one example, as JSON values."""
        raise NotImplementedError

    def decide(self, surveys: Sequence[Survey], channel_names: tuple[str, ...]) -> dict[str, Any]:
        """Fills in the keys that were left open, and says what it decided. The dataset may name its channels."""
        raise NotImplementedError

    def misfit(self, survey: Survey) -> str | None:
        """Returns why an example does not fit the decided keys, if it does not."""
        raise NotImplementedError

    def unlike(self, shape: tuple[int, ...], spacing: tuple[float, ...], stats: dict[str, Any]) -> str | None:
        """Returns why the trained model would misread a new example, if it would. `measure` gave the `stats`."""
        return None

    def case(self, raster: Raster) -> Case:
        """Prepares what `open_all` gave as the network takes it, in training and in `predict` alike."""
        raise NotImplementedError

    def preparation(self, resizing: Preparation) -> Preparation:
        """Returns what `case` does to a file's values, for an export to repeat. The source gives its `resizing`."""
        raise NotImplementedError

    def imitate(self, pixels: np.ndarray) -> np.ndarray:
        """Turns generated uint8 pixels into inputs like those of `case`, for `--data.fake`."""
        return pixels
