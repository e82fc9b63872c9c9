"""A trained model, as Python uses it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.config import override
from kireji.common.errors import UserError
from kireji.data.augment.encoding import network_inputs, normalize
from kireji.data.objects import Objects
from kireji.data.source import Case
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.inference.certainty import Certainty
from kireji.training.inference.predictor import Predictor
from kireji.training.network import Network, Weights
from kireji.training.tasks import object_table

_FAR_OUTSIDE = 10
"""A float this many times beyond the range of normalised pixels has not been normalised."""


class Prediction(NamedTuple):
    values: np.ndarray
    """As the task's `infer` gives them, so a mask holds class numbers."""
    certainty: Certainty | None
    confidence: float


@dataclass(frozen=True)
class Trained:
    """Runs a trained model. `kireji.load` returns one.

    Its methods take `[batch, *space, channels]`: pixels as whole numbers, or floats that are normalised.

    Example:
        >>> logits = kireji.load("runs/first")(batch["inputs"])
    """

    experiment: Experiment
    weights: Weights
    origin: str
    """Which weights these are, in words."""
    has_head: bool = True

    @functools.cached_property
    def predictor(self) -> Predictor:
        return self.predictor_on(Devices())

    def predictor_on(self, devices: Devices) -> Predictor:
        return Predictor(Network(self.experiment), devices)

    def changed(self, keys: Mapping[str, Any]) -> Self:
        """Returns the same weights under other settings."""
        return replace(self, experiment=override(self.experiment, keys))

    @functools.cached_property
    def _on_device(self) -> Weights:
        with jax.ensure_compile_time_eval():  # The first call may come from inside `jit`.
            return jax.device_put(self.weights)

    @functools.cached_property
    def _placed(self) -> Weights:
        return self.predictor.placed(self._on_device)

    @functools.cached_property
    def _features(self) -> Any:
        return jax.jit(self.predictor.features)

    def __call__(self, inputs: Any) -> np.ndarray:
        """Computes the raw outputs, as a NumPy array."""
        return np.asarray(self.apply(inputs))

    def apply(self, inputs: Any) -> jax.Array:
        """Computes the raw outputs. It is a pure function, for `jit`, `grad` and `vmap`."""
        self.require_head()
        return self.predictor.compiled(self._on_device, self._checked(inputs))

    def outputs(self, inputs: Any) -> dict[str, jax.Array]:
        """Computes all that the model gives, with the raw outputs under `main`."""
        self.require_head()
        return self.predictor.outputs(self._on_device, self._checked(inputs))

    def features(self, inputs: Any, *, grid: bool = False) -> jax.Array:
        """Computes `[batch, width]` before the head or decoder, or with `grid`, `[batch, *grid, width]`. It is pure."""
        features = self._features(self._on_device, self._checked(inputs))
        return features.final if grid else features.pooled

    def normalize(self, pixels: Any) -> jax.Array:
        """Turns pixels of any type into the floats that the network takes, which `grad` can differentiate by."""
        data, pixels = self.experiment.data, jnp.asarray(pixels)
        is_whole = jnp.issubdtype(pixels.dtype, jnp.integer)
        return (
            network_inputs(pixels, data)
            if is_whole or not data.pixels
            else normalize(pixels / np.iinfo(data.pixel_type).max, data)
        )

    def predict(self, file: str | Path, *, probabilities: bool = False) -> np.ndarray:
        """Predicts one file's class probabilities, mask or reconstruction. A file unlike the run's is refused.

        Args:
            file: An image, a volume, or the folder of a DICOM series. A volume's result has its axes in RAS order,
                as `nibabel.as_closest_canonical` turns them.
            probabilities: In place of a mask, return `[*space, classes]` on the file's grid.
        """
        data = self.experiment.data
        case = data.read_case(Path(file))
        if not (probabilities and data.target_type.dense):
            return data.in_own_values(self.infer(case))
        certainty = self.assess(case, probabilities=True).certainty
        assert certainty
        return np.concatenate(list(certainty.probabilities(case.shape)))

    def measure(self, file: str | Path) -> list[dict[str, Any]]:
        """Segments a file, and returns its rows of `measurements.csv`: each class's size, intensity and confidence."""
        task, data = self.experiment.task, self.experiment.data
        mask, certainty, _ = self.assess(case := data.read_case(Path(file)))
        if not (rows := task.measurements(mask, case, certainty, data)):
            raise UserError(f"The {task.kind} task predicts no masks, so there is nothing to measure.")
        return rows

    def objects(self, file: str | Path) -> list[dict[str, Any]]:
        """Finds a file's objects, and returns their rows of `objects.csv`. `predict` gives the same ids."""
        data = self.experiment.data
        if not isinstance(data.target_type, Objects):
            raise UserError("This run does not tell objects apart. Train --experiment=unetr_instances.")
        case = data.read_case(Path(file))
        return list(object_table.rows(self.infer(case), case.original, data.classes))

    def infer(self, case: Case, observe: Certainty | None = None) -> np.ndarray:
        self.require_head()
        task, data = self.experiment.task, self.experiment.data
        model = self._tiling if case.tiled and not data.windowed else self
        prediction = case.restore(model.predictor.whole(model._placed, case.inputs, case.shape, observe))
        if task.served_as in ("mask", "maps") and case.original and (no_data := case.original.no_data) is not None:
            return np.where(no_data, np.uint8(max(task.background_of(data), 0)), prediction)
        return prediction

    def assess(self, case: Case, probabilities: bool = False) -> Prediction:
        """Does `infer`, and says how certain that is. With `probabilities`, a mask's certainty can give those."""
        task, data = self.experiment.task, self.experiment.data
        values = self.infer(case, certainty := task.certainty(data, keep=probabilities))
        if certainty and certainty.shape != case.inputs.shape[1:-1]:  # A user's `infer` has gone its own way.
            certainty = None
        if probabilities and data.target_type.dense and not certainty:
            raise UserError(f"--probabilities: the {task.kind} task gives none.")
        return Prediction(values, certainty, task.confidence(values, certainty, data))

    @functools.cached_property
    def _tiling(self) -> "Trained":
        return self.changed({"data.tiles": True})

    def require_head(self) -> None:
        if not self.has_head:
            raise UserError(f"The {self.origin} have no head, so they give only `features`.")

    def check_shape(self, shape: tuple[int, ...]) -> None:
        data = self.experiment.data
        if len(shape) != data.rank + 2 or shape[-1] != data.channels:
            raise UserError(
                f"The {self.origin} take a batch shaped like {(1, *data.size, data.channels)}, not {shape}."
            )
        self.experiment.model.check(shape[1:-1])

    def _checked(self, inputs: Any) -> Any:
        inputs = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
        self.check_shape(inputs.shape)
        values = inputs.to_concrete_value() if isinstance(inputs, jax.core.Tracer) else inputs
        if self.experiment.data.pixels and values is not None and jnp.issubdtype(inputs.dtype, jnp.floating):
            self._refuse_raw_floats(np.asarray(values, np.float32))
        return inputs

    def _refuse_raw_floats(self, values: np.ndarray) -> None:
        mean, std = np.array(self.experiment.data.mean), np.array(self.experiment.data.std)
        whitest = np.max(np.maximum(np.abs(1 - mean), np.abs(mean)) / std)
        if values.size and values.max() > _FAR_OUTSIDE * whitest:
            raise UserError(
                f"Floats are taken as normalised, but these reach {values.max():g}. "
                "Pass pixels as whole numbers, or through the model's `normalize`."
            )
