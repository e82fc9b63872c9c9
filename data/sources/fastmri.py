"""fastMRI's HDF5 files, single-coil or multi-coil, read a slice at a time."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from xml.etree import ElementTree

import numpy as np

from kireji.common.cache import cached_json, digest
from kireji.common.config import Count, Fraction, Range
from kireji.common.console import log
from kireji.common.errors import UserError, brief
from kireji.data import files, shapes
from kireji.data.cache import run_all, stamps
from kireji.data.examples import Batch, Threaded
from kireji.data.formats import kspace
from kireji.data.formats.images import BadFile
from kireji.data.preparation import Preparation, Slices
from kireji.data.source import Case, Source, Splits
from kireji.data.splitting import held_out

_LAYOUT = "It must hold singlecoil_train/ and singlecoil_val/, or their multicoil_ twins, with fastMRI's .h5 files."
_LONGEST_SIDE = 4096


@dataclass(frozen=True)
class FastMRI(Source, kind="fastmri"):
    """Reads fastMRI. The sorted validation files are halved into valid and test, as in AlgoPerf.

    Example:
        >>> kireji.FastMRI(dir="fastmri", acceleration=8, centre_fraction=0.04)
    """

    size: tuple[Count, ...] = (320, 320)
    channels: Annotated[int, Range(1, 1)] = 1
    coils: Literal["singlecoil", "multicoil"] | None = None
    """By default whichever the folder has."""
    acceleration: Annotated[float, Range(1)] = 4.0
    centre_fraction: Fraction = 0.08
    """The share of the columns, at the centre of k-space, that is always kept."""
    mask: Literal["random", "equispaced"] = "random"
    """Masks are new each epoch in training, and fixed for each volume in evaluation."""

    target: ClassVar = "image"
    pixels: ClassVar = False
    suffixes: ClassVar = (".h5", ".hdf5")
    output_suffix: ClassVar = ".h5"
    not_augmentable: ClassVar = "its masks are its augmentation"

    def __post_init__(self) -> None:
        if self.centre_fraction * self.acceleration > 1:
            raise UserError(
                "--data.centre_fraction alone keeps more columns than --data.acceleration allows. Lower one."
            )

    def default_classes(self) -> tuple[str, ...]:
        return ()

    def preparation(self) -> Preparation:
        return Slices(kspace.CLIP)

    def load(self) -> Splits:
        root = self.folder(_LAYOUT)
        for coils in [self.coils] if self.coils else ["singlecoil", "multicoil"]:
            folders = [files.child(root, f"{coils}_{split}", f"knee_{coils}_{split}") for split in ("train", "val")]
            train, held = (list(files.walk(folder, self.suffixes)) if folder else [] for folder in folders)
            if train or held:
                break
        else:
            raise UserError(f"--data.dir: {root} has no fastMRI files. {_LAYOUT}")
        volumes = _index(train + held)
        if not held:
            chosen = held_out([path.name for path in train], 0.2)
            train, held = list(compress(train, ~chosen)), list(compress(train, chosen))
        if any(np.greater(shape, self.size).any() for _, _, shape in volumes.values()):
            log.warning("Targets are cropped to --data.size, so these are not the official scores.")
        half = math.ceil(len(held) / 2)
        train_split, valid, test = (self._slices(paths, volumes) for paths in (train, held[:half], held[half:]))
        return Splits(train_split, valid, test, content=digest(list(volumes.values())), inferred={"coils": coils})

    def _slices(self, paths: list[Path], volumes: dict[Path, list[Any]]) -> Threaded:
        """Makes one example of each slice, so hosts get equal shares however the volumes differ."""
        places = [(group, number) for group, path in enumerate(paths) for number in range(volumes[path][0])]

        def make(index: int, rng: np.random.Generator | None) -> Batch:
            group, number = places[index]
            with _opened(path := paths[group]) as file:
                data, target = _finite(file["kspace"][number], path), _finite(file[_target_key(file)][number], path)
            return self._example(data, target, volumes[path][1], group, rng or _fixed(path.name))

        return Threaded(make, [f"{paths[group].name}#{number}" for group, number in places])

    def _example(
        self, data: np.ndarray, target: np.ndarray, peak: float, group: int, rng: np.random.Generator
    ) -> Batch:
        zero_filled = kspace.magnitude(data * self._mask(rng, data))
        image = kspace.centre_crop(zero_filled, kspace.centre_crop(target, self.size).shape)
        example = kspace.example(image, kspace.centre_crop(target, image.shape), peak, self.size)
        return example | {"group": np.int32(group)}

    def _mask(self, rng: np.random.Generator, data: Any) -> np.ndarray:
        return kspace.column_mask(rng, data.shape[-1], self.acceleration, self.centre_fraction, self.mask)

    def generate(self) -> Splits:
        def make(fixed: np.random.Generator, index: int, rng: np.random.Generator | None) -> Batch:
            target = shapes.draw(fixed, self.size, 1, tuple("abcd"))["inputs"][..., 0] / np.float32(255)
            data = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(target), norm="ortho"))
            return self._example(data, target, 1.0, index // 8, rng or _fixed(str(index // 8)))

        return Splits(*shapes.in_splits(make))

    def read_case(self, path: Path) -> Case:
        """Reads a file. One with a `mask` is undersampled already, and any other gets its evaluation mask."""
        with _opened(path) as file:
            data = file["kspace"]
            mask = np.ravel(file["mask"]) != 0 if "mask" in file else self._mask(_fixed(path.name), data)
            wanted = _size_in_header(file)
            images = (kspace.magnitude(_finite(plane, path) * mask) for plane in data)
            slices = np.stack([kspace.centre_crop(image, wanted or self.size).copy() for image in images])
        tiles = kspace.Tiles(slices, self.size)
        shape = wanted or slices.shape[1:]

        def restore(outputs: np.ndarray) -> np.ndarray:
            return np.stack([kspace.pad(image, shape)[..., 0] for image in tiles.joined(outputs)])

        return Case(tiles.inputs, shape, _save, restore=restore)


def _size_in_header(file: Any) -> tuple[int, ...] | None:
    """Returns the rows and columns that the file's ISMRMRD header asks of a reconstruction, if it has one."""
    if "ismrmrd_header" not in file:
        return None
    try:
        header = ElementTree.fromstring(np.ravel(file["ismrmrd_header"][()])[0])
        if (matrix := header.find(".//{*}reconSpace/{*}matrixSize")) is None:
            return None
        size = tuple(int(matrix.findtext(f"{{*}}{axis}", "")) for axis in "xy")
    except (ElementTree.ParseError, ValueError, TypeError) as error:
        raise BadFile(f"{file.filename}: its `ismrmrd_header` cannot be read ({brief(error)})") from error
    if not all(0 < side <= _LONGEST_SIDE for side in size):
        raise BadFile(f"{file.filename}: its `ismrmrd_header` asks for images of {size[0]}×{size[1]}")
    return size


def _fixed(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode(errors="replace")))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            if "kspace" not in file or file["kspace"].ndim not in (3, 4) or file["kspace"].dtype.kind != "c":
                raise BadFile(f"{path}: it has no complex `kspace` of slices × [coils ×] rows × columns")
            yield file
    except (OSError, ValueError, KeyError) as error:
        raise BadFile(f"{path}: it is truncated or not a fastMRI file ({brief(error)})") from error


def _finite(values: np.ndarray, path: Path) -> np.ndarray:
    if not np.isfinite(values).all():
        raise BadFile(f"{path}: it has NaN or infinite values")
    return values


def _target_key(file: Any) -> str:
    key = "reconstruction_esc" if file["kspace"].ndim == 3 else "reconstruction_rss"
    if key not in file or len(file[key]) != len(file["kspace"]):
        raise BadFile(f"{file.filename}: it has no `{key}` for each slice, so it can only be predicted")
    return key


def _index(paths: list[Path]) -> dict[Path, list[Any]]:
    """Returns each volume's number of slices, its maximum and its targets' shape."""

    def describe(path: Path) -> tuple[int, float, tuple[int, ...]]:
        with _opened(path) as file:
            target = file[_target_key(file)]
            peak = file.attrs["max"] if "max" in file.attrs else np.max(target)
            return len(target), float(_finite(peak, path)), target.shape[1:]

    def describe_all() -> list[Any]:
        return run_all(describe, paths, "Indexing volumes", "Download or remove them.")

    return dict(zip(paths, cached_json("fastmri", ("volumes", stamps(paths)), describe_all), strict=True))


def _save(reconstruction: np.ndarray, path: Path) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file["reconstruction"] = reconstruction
