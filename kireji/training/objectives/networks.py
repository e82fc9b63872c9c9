"""The networks that an objective can call while it works on one batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from kireji.common.errors import UserError, suggest
from kireji.data.augment.encoding import denormalize, normalize
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.models.base import Outputs
from kireji.models.encoder import Features
from kireji.models.layers.initialize import Tree
from kireji.models.mode import Mode
from kireji.training.hardware.devices import Devices
from kireji.training.inference.trained import Trained
from kireji.training.network import Network, Weights, by_example, logged
from kireji.training.objectives.base import Terms

T = TypeVar("T")
_ROWS_OF_A_VIEW = 2**21


@dataclass(frozen=True)
class Frozen:
    """A network in evaluation mode, whose weights get no gradient. It takes the inputs that the trained one takes."""

    model: Trained
    student_source: Source
    rows: jax.Array
    devices: Devices

    def __call__(self, inputs: jax.Array) -> Outputs:
        self.model.require_head()
        return self._pass(self.model.predictor_on(self.devices).outputs, inputs)

    def features(self, inputs: jax.Array) -> Features:
        return self._pass(self.model.predictor_on(self.devices).features, inputs)

    def _pass(self, function: Callable[..., T], inputs: jax.Array) -> T:
        return function(self.model.weights, self._its_own(inputs), _rows_for(inputs, self.rows))

    def _its_own(self, inputs: jax.Array) -> jax.Array:
        ours, theirs = self.student_source, self.model.experiment.data
        self.model.check_shape(inputs.shape)
        if ours.pixels and theirs.pixels and (ours.mean, ours.std) != (theirs.mean, theirs.std):
            return normalize(denormalize(inputs, ours), theirs)
        return inputs


class InTraining:
    """The trained network. Each call draws new dropout, and moves batch norm's running statistics."""

    def __init__(self, network: Network, weights: Weights, key: jax.Array, mode: Mode) -> None:
        assert mode.rows is not None
        self.network, self.weights, self.rows = network, weights, mode.rows
        self._key, self._mode, self._calls = key, mode, 0
        self._trace = get_opaque_trace_state()

    def __call__(self, inputs: jax.Array) -> Outputs:
        return by_example(self._pass(self.network.apply, inputs))

    def each(self, *views: jax.Array) -> list[Outputs]:
        """The outputs for each of several views, from one pass, in which batch norm sees them all."""
        outputs, examples = self(jnp.concatenate(views)), len(self.rows)

        def share(number: int, array: jax.Array) -> jax.Array:
            has_rows = array.shape[:1] == (len(views) * examples,)
            return array[number * examples : (number + 1) * examples] if has_rows else array

        return [jax.tree.map(functools.partial(share, number), outputs) for number in range(len(views))]

    def features(self, inputs: jax.Array) -> Features:
        return self._pass(self.network.features, inputs)

    def _pass(self, function: Callable[..., tuple[T, Tree]], inputs: jax.Array) -> T:
        key = jax.random.fold_in(self._key, self._calls) if self._calls else self._key
        # Under an objective's own `grad`, `jvp` or `vmap`, the trace is another than the step's.
        mode = replace(
            self._mode, rows=_rows_for(inputs, self.rows), first_order=get_opaque_trace_state() == self._trace
        )
        result, state = function(self.weights, key, inputs, mode)
        self.weights = self.weights._replace(state=state)
        self._calls += 1
        return result


class Networks:
    """The networks that an objective can call: the one in training, its EMA and any teachers."""

    def __init__(
        self, trained: InTraining, ema: Weights | None, teachers: dict[str, Trained], devices: Devices
    ) -> None:
        self.trained, self.experiment = trained, trained.network.experiment
        self._ema, self._teachers, self._devices = ema, teachers, devices

    @property
    def ema(self) -> Frozen:
        """The average of the trained network's weights. `train.mirror` is for scoring, and does not apply."""
        if not self._ema:
            raise UserError(f"The {self.experiment.objective.kind} objective needs an average. Set --train.ema=0.99.")
        unmirrored = replace(self.experiment, train=replace(self.experiment.train, mirror=False))
        return self._frozen(Trained(unmirrored, self._ema, "EMA weights"))

    def teacher(self, name: str) -> Frozen:
        """Returns one of the frozen networks that `Objective.teachers` names."""
        if name not in self._teachers:
            raise UserError(f"The objective's `teachers` has no {name!r}. {suggest(name, self._teachers)}")
        return self._frozen(self._teachers[name])

    def _frozen(self, model: Trained) -> Frozen:
        return Frozen(model, self.experiment.data, self.trained.rows, self._devices)

    def task_loss(self, outputs: Outputs, batch: Batch) -> Terms:
        """The task's `loss` and its terms, with the outputs that are single numbers."""
        terms, numbers = self.experiment.task.loss(outputs["main"], batch | {"outputs": outputs}), logged(outputs)
        for name in terms.keys() & numbers.keys():
            raise UserError(f"An output of the model and a loss term would both be logged as {name!r}. Rename one.")
        return terms | numbers


def _rows_for(inputs: jax.Array, rows: jax.Array) -> jax.Array | None:
    """Numbers the rows of views that were joined into one batch, so that each gets its own random draws."""
    views, rest = divmod(len(inputs), len(rows))
    if rest:
        return None
    return rows if views == 1 else jnp.concatenate([rows + view * _ROWS_OF_A_VIEW for view in range(views)])
