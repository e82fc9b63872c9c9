"""Several trained models as one: the mean of their raw outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax

from kireji.common.config import flatten, to_dict
from kireji.common.errors import UserError, bullets
from kireji.models.base import Outputs
from kireji.models.encoder import Features
from kireji.training.experiment import Experiment
from kireji.training.hardware.devices import Devices
from kireji.training.inference.predictor import Predictor, mean
from kireji.training.inference.trained import Trained
from kireji.training.network import Network, Weights

_MUST_AGREE = (
    "data.size", "data.channels", "data.classes", "data.mask_values", "data.tiles", "data.scale", "data.spacing",
    "data.modalities", "data.window", "data.white", "data.bands", "data.bits", "data.exif", "data.scale_each_image",
    "data.centre_crop", "task.kind", "task.mean", "task.std",
)  # fmt: skip
"""What shapes the inputs, or gives the outputs their meaning. Each member normalises its inputs by itself."""


@dataclass(frozen=True)
class Ensemble(Trained):
    """Averages its members. It has the first one's experiment, and the weights of each under its number."""

    members: tuple[Trained, ...] = ()

    @classmethod
    def of(cls, members: Sequence[Trained], names: Sequence[str]) -> Self:
        first = _deciding(members[0].experiment)
        for member, name in zip(members, names, strict=True):
            other = _deciding(member.experiment)
            keys = [key for key in first.keys() & other.keys() if first[key] != other[key]]
            if lines := [f"{key}: {first[key]} and {other[key]}" for key in sorted(keys)]:
                raise UserError(f"{names[0]} and {name} cannot be averaged, since they differ in:{bullets(lines)}")
        flat = {
            key.replace("/", f"/{number}/", 1): leaf
            for number, member in enumerate(members)
            for key, leaf in member.weights.flat().items()
        }
        origins = (f"{name}, {member.origin}" for member, name in zip(members, names, strict=True))
        origin = f"mean of {len(members)} models: {'; '.join(origins)}"
        return cls(members[0].experiment, Weights.from_flat(flat), origin, members=tuple(members))

    def predictor_on(self, devices: Devices) -> Predictor:
        return _Averaging(Network(self.experiment), devices, [member.predictor_on(devices) for member in self.members])

    def changed(self, keys: Mapping[str, Any]) -> Self:
        return replace(super().changed(keys), members=tuple(member.changed(keys) for member in self.members))


class _Averaging(Predictor):
    def __init__(self, network: Network, devices: Devices, members: list[Predictor]) -> None:
        super().__init__(network, devices)
        self._members = members

    def outputs(self, weights: Weights, inputs: jax.Array, rows: jax.Array | None = None) -> Outputs:
        """Averages the members' main outputs. Each mirrors along its own axes."""
        each = [member.outputs(_share(weights, number), inputs, rows) for number, member in enumerate(self._members)]
        return each[0] | {"main": mean([outputs["main"] for outputs in each])}

    def features(self, weights: Weights, inputs: jax.Array, rows: jax.Array | None = None) -> Features:
        raise UserError("An ensemble has no features of its own. Load one of its members.")


def _share(weights: Weights, number: int) -> Weights:
    prefix = f"{number}/"
    parts = ({name.removeprefix(prefix): tree[name] for name in tree if name.startswith(prefix)} for tree in weights)
    return Weights(*parts)


def _deciding(experiment: Experiment) -> dict[str, Any]:
    return {key: value for key, value in flatten(to_dict(experiment)).items() if key in _MUST_AGREE}
