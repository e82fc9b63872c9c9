"""What the loop asks of a task."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import Amount, Part
from kireji.common.errors import UserError
from kireji.data.examples import Batch
from kireji.data.formats.images.intensity import viewable
from kireji.data.source import Case, Source, Splits
from kireji.data.targets import Target, target_of
from kireji.training.inference.certainty import Certainty
from kireji.training.tasks import calibration, writing
from kireji.training.tasks.writing import Write

Stats = dict[str, np.ndarray]
"""Statistics with one row for each example of a split."""
Forward = Callable[[np.ndarray], np.ndarray]
"""The trained network, from a batch of inputs as the source gives them to its outputs."""


@dataclass(frozen=True)
class Loss(Part):
    """Computes one term of the loss, which is logged as `train/<kind>`.

    Example:
        >>> class Squared(kireji.Loss):
        ...     def __call__(self, outputs, batch):
        ...         return ((outputs - batch["targets"]) ** 2).reshape(len(outputs), -1).mean(1)
    """

    weight: Amount = 1.0

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        """Returns one value for each example. `outputs` are the model's main ones.

        `batch["targets"]` holds class probabilities or the target, and `batch["outputs"]` all that the model gave.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Picture:
    """Shows one example: a uint8 image, with masks or other images beside it.

    Example:
        >>> kireji.Picture(example["inputs"], "a caption", masks={"prediction": prediction})
    """

    image: np.ndarray
    caption: str = ""
    masks: dict[str, np.ndarray] = field(default_factory=dict)
    """Class indices, each drawn over the image."""
    maps: dict[str, np.ndarray] = field(default_factory=dict)
    """Other arrays of any size and range. RGB ones are shown as they are, and the rest as heat over the image."""

    def __post_init__(self) -> None:
        # An array that holds no classes is an image or a map, wherever it was put.
        others = {name: array for name, array in self.masks.items() if not _is_mask(np.asarray(array))}
        object.__setattr__(self, "image", displayed(np.atleast_3d(self.image)))
        object.__setattr__(self, "masks", {name: mask for name, mask in self.masks.items() if name not in others})
        object.__setattr__(self, "maps", self.maps | others)

    def of(self, name: str) -> "Picture":
        """Adds the example's name to the caption."""
        return replace(self, caption=f"{self.caption}\n{name}".strip())


@dataclass(frozen=True)
class Task(Part):
    """Gives the loop its loss, metrics and predictions. A subclass writes `measure`, `finish` and `picture`.

    Example:
        >>> class Accuracy(kireji.Task):
        ...     target, scores = "label", ("accuracy",)
        ...
        ...     def measure(self, outputs, batch, source):
        ...         return {"right": outputs.argmax(-1) == batch["targets"]}
        ...
        ...     def finish(self, stats, source):
        ...         return {"accuracy": stats["right"].mean()}
        ...
        ...     def picture(self, example, prediction, source):
        ...         return kireji.Picture(example["inputs"])
        >>> Accuracy(losses=(kireji.CrossEntropy(),))
    """

    losses: tuple[Loss, ...] = ()
    """The loss is their weighted sum."""

    target: ClassVar[str | Target]
    """The `Source.target` that it learns from, or `any`."""
    scores: ClassVar[tuple[str, ...]]
    """The metrics that can pick the best checkpoint, the default first."""
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)
    file_each: ClassVar[bool] = True
    """Whether `predict` writes a file for each input."""
    served_as: ClassVar[Literal["outputs", "label", "mask", "maps"]] = "outputs"
    """What an export makes of `exported`: nothing, the likeliest class's name, or a mask or maps at full size."""
    tables: ClassVar[tuple[str, ...]] = ()
    beside_masks: ClassVar[tuple[str, ...]] = ()
    """The further tables that a dense task's `writer` writes, and the suffixes of its further files."""

    @property
    def target_type(self) -> Target:
        return target_of("none" if self.target == "any" else self.target, f"the {self.kind} task")

    @property
    def scored_whole(self) -> bool:
        """Whether its scores need each example's whole prediction on the host, whatever the source."""
        return False

    @property
    def is_tuned(self) -> bool:
        """Whether the end of a run fits keys to the validation outputs, by `tally` and `fitted`."""
        return False

    def sampler(self, shape: tuple[int, ...]) -> calibration.Sampler:
        """Returns the observer that keeps what `tally` needs of a whole example's outputs, which have this shape."""
        return calibration.Sampler(shape)

    def tally(self, outputs: np.ndarray, targets: np.ndarray, source: Source) -> np.ndarray:
        """Scores each candidate for those keys on a sample of a batch. The results are summed over the split."""
        return calibration.tally(outputs, targets)

    def fitted(self, sums: np.ndarray) -> dict[str, Any]:
        """Chooses the keys from that sum."""
        return {"temperature": temperature} if (temperature := calibration.fitted(sums)) else {}

    def outputs(self, source: Source) -> int:
        return len(source.classes)

    def is_dense(self, source: Source) -> bool:
        """Tells whether it takes outputs for each position of the input, not for the whole."""
        return source.target_type.dense

    def background_of(self, source: Source) -> int:
        """Returns the class that mean scores leave out, or −1."""
        return -1

    def resolve(self, splits: Splits) -> Self:
        """Fills in what the data decides."""
        return self

    def completed(self, outputs: dict[str, Any], source: Source) -> dict[str, Any]:
        """Derives what the task needs from all that the model gave."""
        return outputs

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """Computes `loss` and each of its terms, for each example."""
        used = [term for term in self.losses if term.weight]
        terms = {term.kind: term(outputs, batch) for term in used}
        for kind, values in terms.items():
            assert_one_each(values, len(outputs), f"The loss term {kind}")
        return {"loss": sum((term.weight * terms[term.kind] for term in used), 0 * batch["weights"]), **terms}

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        """Computes small statistics for each example of an evaluation batch. It runs on the device."""
        raise NotImplementedError

    def measure_whole(self, prediction: np.ndarray, targets: np.ndarray, source: Source) -> Stats:
        """Measures one whole example that `infer` predicted, on the host."""
        raise NotImplementedError

    def measure_example(self, prediction: np.ndarray, example: Batch, source: Source) -> Stats:
        """Calls `measure_whole`. A task that reads more of the example than its targets overrides this one."""
        return self.measure_whole(prediction, example["targets"], source)

    def tuned(self, stats: Stats, source: Source) -> dict[str, Any]:
        """Chooses the keys to change for the best checkpoint's predictions, given its validation statistics."""
        return {}

    def condense(self, stats: Stats) -> tuple[Stats, Stats]:
        """Splits a batch's statistics into rows to keep, and sums, which reach `finish` as one row a host."""
        return stats, {}

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        """Computes a split's metrics from the statistics of all its examples."""
        raise NotImplementedError

    def by_example(self, stats: Stats, source: Source) -> Stats:
        """Returns the columns of the table of examples, the main one first. By default each scalar statistic."""
        return {name: values for name, values in stats.items() if values.ndim == 1}

    def shortfall(self, scores: Stats) -> np.ndarray | float:
        """Rates how badly each example went, from `by_example`. The highest are pictured, and NaN never is."""
        return scores.get("loss", np.nan)

    def confusion(self, stats: Stats, source: Source) -> np.ndarray | None:
        """Counts examples or pixels by true class (rows) and predicted class, for a task with classes."""
        return None

    def decide(self, outputs: jax.Array) -> jax.Array:
        """Turns a batch's outputs into predictions. By default a `Target` decides, and with a string they stay."""
        return self.target.decide(outputs) if isinstance(self.target, Target) else outputs

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        """Draws one example, whose `outputs` are the model's other ones. `show` gives no prediction."""
        raise NotImplementedError

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        """Predicts one whole input, on a grid of `shape`."""
        if source.windowed:
            raise UserError(f"The {self.kind} task cannot predict by sliding window: it has no `infer` method.")
        return np.asarray(self.decide(jnp.asarray(forward(inputs))))[0]

    def certainty(self, source: Source, keep: bool) -> Certainty | None:
        """Returns an observer of one dense prediction's logits, if those give its confidence."""
        return None

    def confidence(self, prediction: np.ndarray, certainty: Certainty | None, source: Source) -> float:
        """Rates one prediction from 0 to 1, so that `predict` can name those to check. NaN gives no rating."""
        return math.nan

    def measurements(
        self, prediction: np.ndarray, case: Case, certainty: Certainty | None, source: Source
    ) -> list[dict]:
        """Returns one input's rows of `measurements.csv`."""
        return []

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        """Names what an export gives for a batch. By default the outputs, and the `prediction` if it differs."""
        decided = self.decide(outputs)
        return {"outputs": outputs} | ({} if decided is outputs else {"prediction": decided})

    def idle_keys(self, source: Source) -> dict[str, str]:
        """Lists the keys that can have no effect, each with the reason."""
        return {}

    def writer(self, output: Path, source: Source) -> contextlib.AbstractContextManager[Write]:
        """Opens the function that saves one prediction: to a file of its own if it is dense, or else to a table."""
        if source.target_type.dense:
            return contextlib.nullcontext(writing.files(output, source))
        return writing.table(output, None, np.ravel)


def _is_mask(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.dtype.kind in "iub"


def assert_one_each(values: jax.Array, examples: int, what: str) -> None:
    if (shape := getattr(values, "shape", ())) != (examples,):
        raise UserError(f"{what} must give one value an example, not the shape {shape}.")


def assert_row_each(arrays: dict[str, jax.Array], examples: int, what: str) -> None:
    for name, array in arrays.items():
        if (shape := getattr(array, "shape", ()))[:1] != (examples,):
            raise UserError(f"{what} must give a row an example, but {name} has the shape {shape}.")


def displayed(image: np.ndarray) -> np.ndarray:
    """Makes RGB uint8 from an image of any channel count, stretching standardised values to the full range."""
    if image.ndim == 4:  # A volume shows its middle slice.
        image = np.rot90(image[:, :, image.shape[2] // 2])
    if image.dtype in (np.uint8, np.uint16):
        return viewable(image)
    image = image if image.shape[-1] == 3 else np.repeat(image[..., :1], 3, -1)
    low, high = np.percentile(image.astype(np.float32), [0.5, 99.5])
    return (255 * np.clip((image - low) / max(high - low, 1e-12), 0, 1)).astype(np.uint8)


def fullest_slice(is_marked: np.ndarray) -> tuple[slice | int, ...]:
    """Finds the slice with the most to see. A flat volume is cut in its plane, or it would show as a strip."""
    is_flat = 2 * min(is_marked.shape) < max(is_marked.shape)
    axis = int(np.argmin(is_marked.shape)) if is_flat else 0
    marked = np.moveaxis(is_marked, axis, 0).sum((1, 2))
    at = int(marked.argmax()) if marked.any() else len(marked) // 2
    return (*[slice(None)] * axis, at)
