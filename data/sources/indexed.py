"""Any Python object with `__len__` and `__getitem__`, read by Grain's worker processes."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from kireji.common.config import Natural, setting
from kireji.common.errors import Fault, UserError, brief
from kireji.data.examples import Batch, Computed
from kireji.data.formats import images
from kireji.data.formats.images import intensity
from kireji.data.sampler import Plan
from kireji.data.source import Splits
from kireji.data.sources.labelled import Labelled

_SPLITS = (("train",), ("valid", "validation", "val"), ("test",))
_WORTH_WORKERS = 64  # Batches. Starting the workers takes seconds.


@dataclass(frozen=True)
class Indexed(Labelled, abstract=True):
    """Reads any object with `__len__` and `__getitem__`, which a subclass opens.

    Items are `(image, label)` pairs, or mappings with `image_key` and `label_key`.

    Example:
        >>> class Cifar(kireji.Indexed):
        ...     def open(self):
        ...         return {"train": torchvision.datasets.CIFAR10(self.dir)}
    """

    image_key: str = "image"
    label_key: str = "label"
    workers: Natural = setting(2, role="local")
    """Worker processes for each host; 0 reads in a thread of the main one."""
    window: tuple[float, float] | None = None
    """LOW,HIGH: black and white in 16-bit and float images. By default each PIL image is scaled by its own depth."""

    def open(self) -> Mapping[str, Any]:
        """Opens the objects by split: `train`, and optionally `valid` and `test`."""
        raise NotImplementedError

    def read_image(self, file: Path) -> np.ndarray:
        if self.window and (raster := images.read_raster(file)).deep:
            return self._pixels(np.where(raster.missing, np.nan, raster.values), str(file))
        return super().read_image(file)

    def read_splits(self) -> Splits:
        intensity.check_window(self.window or ())
        opened = self.open()
        names = [next((name for name in choices if name in opened), None) for choices in _SPLITS]
        if not any(names):
            raise UserError(f"The data has the splits {list(opened)}, but none is called train, valid or test.")
        splits = [self._examples(name, opened[name]) if name else None for name in names]
        first = opened[next(name for name in names if name)]
        label_feature = getattr(first, "features", {}).get(self.label_key)
        classes = getattr(label_feature, "names", None) or getattr(first, "classes", None)
        count = 1 + max(int(split.labels.max()) for split in splits if split and split.labels is not None)
        train, valid, test = splits
        return Splits(train, valid, test, tuple(map(str, classes or range(count))))

    def _pair(self, item: Any) -> tuple[Any, Any]:
        if not isinstance(item, Mapping):
            return item[0], item[1]
        if missing := {self.image_key, self.label_key} - item.keys():
            raise UserError(
                f"The items have no {missing.pop()!r}, but {list(item)}. Set --data.image_key and --data.label_key."
            )
        return item[self.image_key], item[self.label_key]

    def _pixels(self, image: Any, name: str) -> np.ndarray:
        """Converts a PIL image or a `[height, width, bands]` array to uint8 pixels."""
        if isinstance(image, Image.Image) and not (self.window and image.mode.startswith(("I", "F"))):
            return images.to_array(image, self.channels)
        values = np.atleast_3d(np.asarray(image))
        if values.dtype != np.uint8 and not self.window:
            raise UserError(
                f"{name} is {values.dtype}. Give PIL images or uint8 arrays, without transforms, "
                "or give the values that are black and white with --data.window=LOW,HIGH."
            )
        bands = values.shape[-1]
        if values.ndim != 3 or not (bands == self.channels or (bands <= 4 and self.channels in (1, 3))):
            raise UserError(
                f"{name} has the shape {values.shape}, not [height, width, --data.channels={self.channels}]."
            )
        if values.dtype != np.uint8:
            values = intensity.windowed(values, self.window or (), np.uint8, ~np.isfinite(values))
        if bands != self.channels:  # Grey or colour, with or without alpha.
            values = values[..., : 3 if bands >= 3 else 1]
        return intensity.with_channels(values, self.channels)

    def _examples(self, split: str, items: Any) -> "Workers":
        def make(index: int, _: object) -> Batch:
            try:
                image = self._pair(items[index])[0]
            except OSError as error:
                raise images.BadFile(f"{split}/{index}: it cannot be read ({brief(error)})") from error
            return {"inputs": self.prepare(self._pixels(image, f"{split}/{index}"))}

        if len(items):
            make(0, None)  # A wrong key or type shows now, not in a worker.
        # Hugging Face and torchvision can give the labels without decoding any image.
        listed = items[self.label_key] if hasattr(items, "column_names") else getattr(items, "targets", None)
        if listed is None:
            listed = [self._pair(items[index])[1] for index in range(len(items))]
        try:
            labels = np.array([-1 if label is None else int(label) for label in listed], np.int32)
        except ValueError as error:
            raise UserError(f"The labels of {split} must be class numbers: {error}.") from error
        examples = Workers(make, [f"{split}/{index}" for index in range(len(items))], labels)
        examples.workers = self.workers
        return examples


class Workers(Computed):
    workers = 0

    def stream(self, plan: Plan) -> Iterator[Batch]:
        if not self.workers or len(plan) < _WORTH_WORKERS:
            yield from super().stream(plan)
            return
        import grain

        batches = grain.MapDataset.range(len(plan)).map(lambda number: self.read(plan[number]))
        options = grain.MultiprocessingOptions(num_workers=self.workers)
        pipeline = batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(options, _settle_in)
        with contextlib.closing(iter(pipeline)) as iterator:
            try:
                yield from iterator
            except (RuntimeError, EOFError, OSError) as error:
                raise Fault(
                    f"A data worker failed: {brief(error)}\nIf it ran out of memory, lower --data.workers."
                ) from error


def _settle_in(worker: int, workers: int) -> None:
    """Makes a worker leave signals to the main process, which has to save first, and die when that does."""
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)

    def follow() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()


@dataclass(frozen=True)
class HuggingFace(Indexed, kind="hugging_face"):
    """Reads a folder with `datasets`: one from `save_to_disk`, Parquet files, or an image folder.

    Example:
        >>> kireji.HuggingFace(dir="beans", label_key="labels")
    """

    def open(self) -> Mapping[str, Any]:
        root = self.folder("It must hold a Hugging Face dataset.")
        try:
            import datasets
        except ImportError as error:
            raise UserError("This source needs the `datasets` package. Run: pip install datasets") from error
        datasets.disable_progress_bars()
        saved = (root / "dataset_dict.json").exists() or (root / "state.json").exists()
        try:
            found = datasets.load_from_disk(root) if saved else datasets.load_dataset(str(root))
        except (OSError, ValueError) as error:
            raise UserError(f"--data.dir: `datasets` cannot read {root}: {brief(error)}") from error
        return found if isinstance(found, Mapping) else {"train": found}
