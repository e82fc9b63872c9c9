"""One or more numbers for each image."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import Range
from kireji.common.errors import UserError
from kireji.data.examples import Batch
from kireji.data.source import Source, Splits
from kireji.training.tasks import writing
from kireji.training.tasks.base import Loss, Picture, Stats, Task
from kireji.training.tasks.metrics import mean_of_present, ratio
from kireji.training.tasks.writing import Write

_CAPTION_VALUES = 4


@dataclass(frozen=True)
class ScaledSquaredError(Loss, kind="scaled_squared_error"):
    """Computes the mean squared error, with each value in units of its standard deviation.

    Example:
        >>> kireji.ValueRegression(losses=(kireji.ScaledSquaredError(),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return jnp.square(outputs - batch["targets"]).mean(-1)


@dataclass(frozen=True)
class ScaledAbsoluteError(Loss, kind="scaled_absolute_error"):
    """Computes the mean absolute error, with each value in units of its standard deviation.

    Example:
        >>> kireji.ValueRegression(losses=(kireji.ScaledAbsoluteError(),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return jnp.abs(outputs - batch["targets"]).mean(-1)


@dataclass(frozen=True)
class ValueRegression(Task, kind="value_regression"):
    """Learns numbers, standardised. MAE, RMSE, R² and predictions are in the data's own units.

    Example:
        >>> kireji.ValueRegression(mean=(40.0,), std=(12.0,))
    """

    losses: tuple[Loss, ...] = (ScaledSquaredError(),)
    mean: tuple[float, ...] = ()
    """Of each value. By default over the training examples."""
    std: tuple[Annotated[float, Range(1e-37)], ...] = ()

    target: ClassVar = "values"
    scores: ClassVar = ("mae", "rmse", "r2", "loss")
    lower_is_better: ClassVar = ("mae", "rmse", "loss")
    file_each: ClassVar = False

    def outputs(self, source: Source) -> int:
        return len(_names(source))

    def resolve(self, splits: Splits) -> Self:
        count = len(splits.classes) or 1
        for key, given in {"mean": self.mean, "std": self.std}.items():
            if len(given) not in (0, count):
                raise UserError(f"--task.{key} needs one number for each value: {', '.join(splits.classes) or 1}.")
        if (self.mean and self.std) or not (splits.train and (targets := splits.train.some_targets())):
            return self
        values = np.concatenate([np.reshape(array, (-1, count)) for array in targets], dtype=np.float64)
        std = np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
        return replace(self, mean=self.mean or tuple(values.mean(0).tolist()), std=self.std or tuple(std.tolist()))

    def loss(self, outputs: jax.Array, batch: Batch) -> dict[str, jax.Array]:
        """Standardises the targets before the terms get them."""
        mean, std = self._scale
        return super().loss(outputs, batch | {"targets": (batch["targets"].reshape(outputs.shape) - mean) / std})

    def decide(self, outputs: jax.Array) -> jax.Array:
        mean, std = self._scale
        return outputs * std + mean

    @property
    def _scale(self) -> tuple[jax.Array, jax.Array]:
        return jnp.array(self.mean or 0.0), jnp.array(self.std or 1.0)

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        return {
            "true": batch["targets"].reshape(outputs.shape),
            "predicted": self.decide(outputs),
            "loss": self.loss(outputs, batch)["loss"],
        }

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        """Scores each value by itself, then averages. A value that never varies has no R²."""
        true = stats["true"].astype(np.float64)
        errors = stats["predicted"] - true
        squared = np.square(errors).mean(0)
        by_value = {"mae": np.abs(errors).mean(0), "rmse": np.sqrt(squared), "r2": 1 - ratio(squared, true.var(0))}
        metrics = {score: float(mean_of_present(values)) for score, values in by_value.items()}
        if len(names := _names(source)) > 1:
            for score, values in by_value.items():
                metrics |= {f"{score}/{name}": float(value) for name, value in zip(names, values, strict=True)}
        return metrics

    def by_example(self, stats: Stats, source: Source) -> Stats:
        columns = {"mae": np.abs(stats["predicted"] - stats["true"]).mean(-1)} | super().by_example(stats, source)
        for number, name in enumerate(_names(source)):
            columns |= {f"{which}/{name}": stats[which][:, number] for which in ("true", "predicted")}
        return columns

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        lines = []
        for column, name in enumerate(_names(source)[:_CAPTION_VALUES]):
            lines.append(f"{name}: {np.ravel(example['targets'])[column]:.6g}")
            if prediction is not None:
                lines.append(f"predicted: {prediction[column]:.6g}")
        return Picture(example["inputs"], "\n".join(lines))

    def exported(self, outputs: jax.Array, source: Source) -> dict[str, jax.Array]:
        return {"values": self.decide(outputs)}

    def writer(self, output: Path, source: Source) -> contextlib.AbstractContextManager[Write]:
        return writing.table(output, _names(source), np.ravel)


def _names(source: Source) -> tuple[str, ...]:
    """Returns the values' names, which a source gives as its classes."""
    return source.class_names() or ("value",)
