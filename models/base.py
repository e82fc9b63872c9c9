"""What a model is."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax

from kireji.common.config import Part
from kireji.common.errors import UserError
from kireji.models.encoder import Encoder, Features
from kireji.models.layers.initialize import Tree
from kireji.models.layers.norms import BatchNorm
from kireji.models.mode import Mode

Outputs = dict[str, Any]
"""All that a model gives for a batch. The task reads the entry `main`."""


@dataclass(frozen=True)
class Model(Part):
    """A network's settings and its forward pass. A subclass implements `__call__` with any Haiku modules.

    Parameters in a Haiku scope named `encoder` take the encoder's learning rate.

    Example:
        >>> class Linear(kireji.Model):
        ...     def __call__(self, x, outputs, mode):
        ...         return kireji.dense(x.reshape(len(x), -1), outputs, mode, "head")
    """

    pretrained: str = "none"
    """Where the first weights come from: a hub name, a local folder, a workdir, an export or `none`."""

    pictured: ClassVar[tuple[str, ...]] = ()
    """The outputs to draw beside each example, such as an attention map."""
    probe_layer: ClassVar[str] = "head"
    """The linear layer that `train.probe_examples` fits."""

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array | Outputs:
        """Maps `[batch, *space, channels]` to `outputs` values an example, or a position.

        It may return a dict with those under `main`. Entries with one number an example are logged.
        """
        raise NotImplementedError

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        """Returns the features of `x` before the head or decoder. By default those of the encoder."""
        if not (encoders := self.encoders()):
            raise UserError(f"The {self.kind} model has no features: give it an Encoder field or a `represent` method.")
        return next(iter(encoders.values())).features(x, mode)

    def probe_inputs(self, x: jax.Array, mode: Mode) -> jax.Array:
        """Returns what `probe_layer` reads: `[batch, width]`, or `[batch, *grid, width]` for dense outputs."""
        raise UserError(f"--train.probe_examples: the {self.kind} model has no `probe_inputs` method.")

    def probe_outputs(self, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Arranges that layer's values as the outputs for inputs of `shape`, on a grid that divides it."""
        return values

    def merged(self, params: Tree) -> tuple["Model", Tree]:
        """Returns the model and the parameters to export. By default each encoder folds its adapters in."""
        model = self
        for name, encoder in self.encoders().items():
            plain, params = encoder.merged(params)
            model = replace(model, **{name: plain})  # type: ignore[arg-type]
        return model, params

    def encoders(self) -> dict[str, Encoder]:
        """Returns the fields that hold an `Encoder`. The first takes pretrained weights."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Encoder)}

    def check(self, shape: tuple[int, ...]) -> None:
        """Raises `UserError` if the network cannot take inputs of this spatial shape."""

    def idle_keys(self) -> dict[str, str]:
        """Returns the keys that can have no effect with the other settings, each with the reason."""
        reasons: dict[str, str] = {}
        for name, value in vars(self).items():
            if isinstance(value, Encoder | BatchNorm):
                reasons |= {f"{name}.{key}": reason for key, reason in value.idle_keys().items()}
        return reasons

    def resolve(self, shape: tuple[int, ...], origin: Any) -> Self:
        """Fills in what the input shape and the pretrained `Encoder` (or None) decide."""
        if not (origin and self.encoders()):
            return self
        name, encoder = next(iter(self.encoders().items()))
        return replace(self, **{name: encoder.matched(origin)})  # type: ignore[arg-type]
