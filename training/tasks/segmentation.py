"""A class for each pixel or voxel."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from common.config import Natural, Range
from common.errors import UserError
from common.files import drafted
from data.augment import encode
from data.examples import IGNORE, Batch
from data.formats import images
from data.formats.resample import best_class
from data.source import Case, Source, Splits
from training.inference.windows import sliding_window
from training.tasks import writing
from training.tasks.base import Forward, Loss, Picture, Stats, displayed
from training.tasks.by_class import ClassTask
from training.tasks.losses import CrossEntropy, Jaccard
from training.tasks.metrics import class_scores, margins, mean_of_present, ratio, scores_from
from training.tasks.writing import Write


@dataclass(frozen=True)
class Segmentation(ClassTask, kind="segmentation"):
    """IoU comes from one confusion matrix over the split. Dice is taken by case, then averaged."""

    losses: tuple[Loss, ...] = (CrossEntropy(), Jaccard())
    background: Natural | None = None
    """The class that the mean Dice leaves out. By default the one named background, or else the first."""
    overlap: Annotated[float, Range(0, 0.9)] = 0.5
    """The share by which sliding windows overlap."""

    target: ClassVar = "mask"
    scores: ClassVar = ("mean_iou", "dice", "pixel_accuracy", "balanced_accuracy", "loss")
    served_as: ClassVar = "mask"

    def resolve(self, splits: Splits) -> Self:
        if self.background is not None and self.background >= len(splits.classes):
            names = ", ".join(f"{number} is {name}" for number, name in enumerate(splits.classes[:20]))
            raise UserError(f"--task.background={self.background} is not a class: {names}.")
        return super().resolve(splits)

    def idle_keys(self, source: Source) -> dict[str, str]:
        windows = {} if source.windowed else {"overlap": "this data is not predicted by sliding window"}
        return super().idle_keys(source) | windows

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        targets, classes = batch["targets"], outputs.shape[-1]
        outputs = jax.image.resize(outputs, (*targets.shape, classes), "linear", antialias=False)
        cells = jnp.where(targets == IGNORE, classes**2, targets.astype(int) * classes + outputs.argmax(-1))
        counts = jax.vmap(lambda cell: jnp.bincount(cell.ravel(), length=classes**2))(cells)
        loss = self.loss(outputs, batch | {"targets": encode(targets, source)})["loss"]
        return {"confusion": counts.reshape(-1, classes, classes), "loss": loss}

    def measure_whole(self, prediction: np.ndarray, targets: np.ndarray, source: Source) -> Stats:
        classes = len(source.classes)
        cells = (targets.astype(np.uint16) * classes + prediction)[targets != IGNORE]
        chunks = np.array_split(cells, 1 + len(cells) // 2**22)  # `bincount` widens its input to 64 bits.
        return {"confusion": np.sum([np.bincount(c, minlength=classes**2) for c in chunks], 0).reshape(classes, -1)}

    def condense(self, stats: Stats) -> tuple[Stats, Stats]:
        """A matrix an example would take classes² numbers, where Dice needs only its margins."""
        if (type(self).finish, type(self).confusion) != (Segmentation.finish, Segmentation.confusion):
            return stats, {}  # A subclass may read each example's matrix.
        rows = dict(stats)
        matrices = rows.pop("confusion")
        return rows | {"margins": margins(matrices)}, {"confusion": matrices.sum(0, np.int64)}

    def confusion(self, stats: Stats, source: Source) -> np.ndarray:
        return stats["confusion"].sum(0, np.int64)

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        confusion = self.confusion(stats, source)
        overall = class_scores(confusion)
        by_example = stats["margins"] if "margins" in stats else margins(stats["confusion"])
        dice = mean_of_present(scores_from(by_example)["dice"], axis=0)
        metrics = {
            "mean_iou": mean_of_present(overall["iou"]),
            "dice": mean_of_present(dice[np.arange(len(dice)) != self._background(source)]),
            "pixel_accuracy": ratio(confusion.trace(), confusion.sum()),
            "balanced_accuracy": mean_of_present(overall["recall"]),
        }
        for score, values in {"iou": overall["iou"], "dice": dice}.items():
            metrics |= {f"{score}/{name}": value for name, value in zip(source.classes, values, strict=True)}
        return {name: float(value) for name, value in metrics.items()}

    def _background(self, source: Source) -> int:
        named = (label for label, name in enumerate(source.classes) if name.casefold() == "background")
        # Where the masks' 0 is ignored, the first class is a real one, and there is no background.
        first = -1 if "0" in map(str, getattr(source, "ignore_values", ())) else 0
        return next(named, first) if self.background is None else self.background

    def decide(self, outputs: jax.Array) -> jax.Array:
        return _likeliest(outputs)

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        image = example["inputs"]
        masks = {"truth": example["targets"]} | ({} if prediction is None else {"prediction": prediction})
        masks = {name: images.resize_mask(mask, image.shape[:-1]) for name, mask in masks.items()}
        if source.rank == 3:  # Show the slice with the most to see.
            truth = masks["truth"]
            at = int(((truth != self._background(source)) & (truth != IGNORE)).sum((1, 2)).argmax())
            image, masks = np.rot90(image[at]), {name: np.rot90(mask[at]) for name, mask in masks.items()}
        return Picture(displayed(image), masks=masks)

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        if not source.windowed:
            return best_class(np.moveaxis(forward(inputs)[0], -1, 0), shape)
        labels = np.concatenate(list(sliding_window(forward, inputs[0], source.size, self.overlap, _likeliest)))
        return labels if labels.shape == shape else best_class((labels == c for c in range(labels.max() + 1)), shape)

    @contextlib.contextmanager
    def writer(self, output: Path, source: Source) -> Iterator[Write]:
        write_mask = writing.own_format(output)

        def write(case: Case, mask: np.ndarray, name: Path, saved: Path) -> None:
            write_mask(case, mask, name, saved)
            if case.picture is not None:
                with drafted(output / "overlays" / saved) as draft:
                    Image.fromarray(images.overlay(case.picture, mask)).save(draft)

        yield write


def _likeliest(logits: jax.Array) -> jax.Array:
    return logits.argmax(-1).astype(jnp.uint8)
