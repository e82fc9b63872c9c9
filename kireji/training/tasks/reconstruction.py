"""An image from an undersampled one, scored as fastMRI scores it."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from kireji.data.examples import Batch
from kireji.data.formats.kspace import CLIP
from kireji.data.source import Source
from kireji.training.tasks.base import Forward, Loss, Picture, Stats, Task, displayed
from kireji.training.tasks.metrics import mean_of_present, ratio

_WINDOW = 7


def _restored(outputs: jax.Array, batch: Batch) -> jax.Array:
    """Converts from the network's units to those of the targets, where the volume's maximum is 1."""
    return outputs * batch["std"] + batch["mean"]


def _mean_inside(values: jax.Array, inside: jax.Array) -> jax.Array:
    return jnp.where(inside, values, 0).sum((1, 2, 3)) / jnp.maximum(inside.sum((1, 2, 3)), 1)


def ssim(x: jax.Array, y: jax.Array, inside: jax.Array) -> jax.Array:
    """Computes each example's SSIM (Wang et al., 2004) for a range of 1: 7×7 uniform windows, sample covariance."""

    def mean(image: jax.Array) -> jax.Array:
        for axis in (1, 2):
            length = image.shape[axis] - _WINDOW + 1
            image = sum(jax.lax.slice_in_dim(image, i, i + length, axis=axis) for i in range(_WINDOW)) / _WINDOW  # type: ignore[assignment]
        return image

    mx, my, unbiased = mean(x), mean(y), _WINDOW**2 / (_WINDOW**2 - 1)
    variances, covariance = unbiased * (mean(x * x + y * y) - mx * mx - my * my), unbiased * (mean(x * y) - mx * my)
    similarity = (
        (2 * mx * my + 0.01**2) * (2 * covariance + 0.03**2) / ((mx * mx + my * my + 0.01**2) * (variances + 0.03**2))
    )
    return _mean_inside(similarity, mean(inside.astype(float)) > 0.999)


@dataclass(frozen=True)
class L1(Loss, kind="l1"):
    """Computes the mean absolute error, with the target standardised and clipped like the input.

    Example:
        >>> kireji.Reconstruction(losses=(kireji.L1(),))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        targets = jnp.clip((batch["targets"] - batch["mean"]) / jnp.maximum(batch["std"], 1e-12), -CLIP, CLIP)
        return _mean_inside(jnp.abs(outputs - targets), batch["inside"] & (batch["std"] > 0))


@dataclass(frozen=True)
class SSIM(Loss, kind="ssim"):
    """Computes 1 − SSIM.

    Example:
        >>> kireji.Reconstruction(losses=(kireji.L1(), kireji.SSIM(weight=0.5)))
    """

    def __call__(self, outputs: jax.Array, batch: Batch) -> jax.Array:
        return 1 - ssim(_restored(outputs, batch), batch["targets"], batch["inside"])


@dataclass(frozen=True)
class Reconstruction(Task, kind="reconstruction"):
    """Learns an image from an undersampled one. SSIM, PSNR and NMSE go by volume, beside a zero-filled baseline.

    Example:
        >>> kireji.Experiment(kireji.FastMRI(), kireji.UNETR(), kireji.Reconstruction())
    """

    losses: tuple[Loss, ...] = (L1(), SSIM())

    target: ClassVar = "image"
    scores: ClassVar = ("ssim", "psnr", "nmse", "slice_ssim", "loss")
    lower_is_better: ClassVar = ("nmse", "loss")

    def outputs(self, source: Source) -> int:
        return 1

    def measure(self, outputs: jax.Array, batch: Batch, source: Source) -> dict[str, jax.Array]:
        targets, inside = batch["targets"], batch["inside"]
        stats = {
            "group": batch["group"],
            "energy": _mean_inside(targets**2, inside),
            "loss": self.loss(outputs, batch)["loss"],
        }
        for prefix, image in {"": _restored(outputs, batch), "zero_filled_": batch["zero_filled"]}.items():
            stats |= {
                f"{prefix}ssim": ssim(image, targets, inside),
                f"{prefix}mse": _mean_inside((image - targets) ** 2, inside),
            }
        return stats

    def finish(self, stats: Stats, source: Source) -> dict[str, float]:
        _, volume, slices = np.unique(stats["group"], return_inverse=True, return_counts=True)
        by_volume = {name: np.bincount(volume, values) / slices for name, values in stats.items()}
        metrics: dict[str, np.ndarray | np.floating] = {}
        for prefix in ("", "zero_filled_"):
            error = by_volume[f"{prefix}mse"]
            metrics |= {
                f"{prefix}ssim": by_volume[f"{prefix}ssim"].mean(),
                f"{prefix}psnr": mean_of_present(10 * np.log10(ratio(np.ones_like(error), error))),
                f"{prefix}nmse": mean_of_present(ratio(error, by_volume["energy"])),
                f"{prefix}slice_ssim": stats[f"{prefix}ssim"].mean(dtype=np.float64),
            }
        return {name: float(value) for name, value in metrics.items()}

    def by_example(self, stats: Stats, source: Source) -> Stats:
        """Scores each slice."""
        psnr = 10 * np.log10(ratio(np.ones_like(stats["mse"]), stats["mse"]))
        scores = {"ssim": stats["ssim"], "psnr": psnr, "nmse": ratio(stats["mse"], stats["energy"])}
        return scores | {name: stats[name] for name in ("loss", "zero_filled_ssim")}

    def picture(self, example: Batch, prediction: np.ndarray | None, source: Source) -> Picture:
        panels = {"input": example["zero_filled"], "target": example["targets"]}
        if prediction is not None:
            output = prediction * example["std"] + example["mean"]
            panels = {"input": panels["input"], "output": output, "target": panels["target"]}
            panels["error x 4"] = 4 * np.abs(output - panels["target"])
        strip = np.concatenate(list(panels.values()), axis=1) / max(np.percentile(example["targets"], 99.5), 1e-12)
        return Picture(displayed((255 * strip.clip(0, 1)).astype(np.uint8)), ", ".join(panels))

    def infer(self, forward: Forward, inputs: np.ndarray, shape: tuple[int, ...], source: Source) -> np.ndarray:
        return np.concatenate([forward(image[None]) for image in inputs])
