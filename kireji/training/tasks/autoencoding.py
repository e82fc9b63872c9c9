"""The input itself, rebuilt. It takes any source, and reads no target."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.errors import UserError
from kireji.data.augment.encoding import denormalize, network_inputs
from kireji.data.cache import centre_of
from kireji.data.examples import Batch
from kireji.data.source import Source
from kireji.training.tasks.base import Forward, Picture, Stats, Task, displayed, fullest_slice


@dataclass(frozen=True)
class Autoencoding(Task, kind="autoencoding"):
    """Learns to rebuild the input, scored by `mse` in the network's units. A large input is scored at its centre.

    Example:
        >>> kireji.get("vit_mae").task == kireji.Autoencoding()
    """

    target: ClassVar = "any"
    scores: ClassVar = ("mse",)
    lower_is_better: ClassVar = ("mse",)

    def outputs(self, source: Source) -> int:
        return source.channels

    def is_dense(self, source: Source) -> bool:
        return True

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        return {"mse": jnp.square(outputs - batch["inputs"]).reshape(len(outputs), -1).mean(1)}

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        return forward(centre_of(inputs[0], source.size)[None])[0]

    def measure_example(self, prediction: np.ndarray, example: Batch, source: Source) -> Stats:
        return {"mse": np.square(prediction - _as_the_network_saw(example, source)).mean()}

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        return {"mse": float(stats["mse"].mean(dtype=np.float64))}

    def shortfall(self, scores: Stats) -> np.ndarray:
        return scores["mse"]

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        image = _as_the_network_saw(example, source)
        panels = {"input": image}
        if (hidden := example.get("outputs", {}).get("hidden")) is not None:
            panels["seen"] = np.where(hidden, image.mean(), image)
        if prediction is not None:
            panels["rebuilt"] = prediction
        if source.rank == 3:
            cut = fullest_slice(np.zeros(source.size))
            panels = {name: np.rot90(volume[cut]) for name, volume in panels.items()}
        strip = np.concatenate(list(panels.values()), axis=1)
        if source.pixels:
            strip = np.rint(255 * np.clip(denormalize(jnp.asarray(strip), source), 0, 1)).astype(np.uint8)
        return Picture(displayed(strip), ", ".join(panels))

    def writer(self, output: Path, source: Source) -> NoReturn:
        raise UserError("This run pretrained an encoder, and predicts nothing. Give its workdir as --model.pretrained.")


def _as_the_network_saw(example: Batch, source: Source) -> np.ndarray:
    return np.asarray(network_inputs(jnp.asarray(centre_of(example["inputs"], source.size)), source))
