"""Regions: named unions of classes that may overlap, each learned with a sigmoid of its own.

A class is a pattern of regions, and its logit is the sum of theirs. So the likeliest class is the pattern that the
sigmoids favour most, and all that follows the network is as it is for classes.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from kireji.common.errors import UserError, suggest
from kireji.data.examples import Batch

_NEVER = -1e3


def name_of(region: str) -> str:
    return region.rpartition("=")[0].strip()


def classes_in(regions: Sequence[str], classes: Sequence[str], values: Sequence[str]) -> tuple[str, ...]:
    """Returns each region's class numbers, joined by `+`. `values` are those of the classes in the masks."""
    if len({name_of(region) for region in regions} - {""}) < len(regions):
        raise UserError("--task.regions takes distinct names, each with its classes: heart=1+2+3,left=2+3.")
    parts = ([part.strip() for part in region.rpartition("=")[2].split("+")] for region in regions)
    return tuple("+".join(str(class_of(part, classes, values)) for part in found) for found in parts)


def class_of(word: str, classes: Sequence[str], values: Sequence[str]) -> int:
    """Finds a class by its name, by its value in the masks, or as `#2` by its number."""
    numbers = [str(label) for label in range(len(classes))]
    values = values if len(values) == len(classes) and values[0][:1] in "#-0123456789" else numbers
    for words in (classes, values, [f"#{number}" for number in numbers]):
        if word in words:
            return list(words).index(word)
    raise UserError(f"--task.regions: no class has the name or value {word!r}. {suggest(word, [*classes, *values])}")


def membership(region_classes: Sequence[str], classes: int) -> np.ndarray:
    """Returns `[classes, regions]`, which is 1 where a class is part of a region."""
    return np.array([[str(label) in found.split("+") for found in region_classes] for label in range(classes)], int)


def class_logits(logits: jax.Array, members: np.ndarray, preferred: Sequence[int]) -> jax.Array:
    """Of classes with one pattern, only one is ever painted: the first of `preferred`, or else of them all."""
    first: dict[bytes, int] = {}
    for label in (*preferred, *range(len(members))):
        first.setdefault(members[label].tobytes(), label)
    bias = np.where(np.isin(range(len(members)), list(first.values())), 0, _NEVER).astype(np.float32)
    return (logits[..., None, :] * members).sum(-1) + bias


def mean_loss(loss: Callable[[jax.Array, Batch], dict], batch: Batch, members: np.ndarray) -> dict[str, jax.Array]:
    """Averages a loss on classes over the regions, each as the two classes outside and inside."""

    def of_region(logits: jax.Array, coarse: list[jax.Array], member: jax.Array) -> dict[str, jax.Array]:
        logits, *coarse = (jnp.stack([jnp.zeros_like(x), x], -1) for x in (logits, *coarse))
        targets = jnp.stack([(batch["targets"] * side).sum(-1) for side in (1 - member, member)], -1)
        return loss(logits, batch | {"targets": targets, "outputs": batch["outputs"] | {"coarse": coarse}})

    outputs = batch["outputs"]
    terms = jax.vmap(of_region, -1)(outputs["regions"], outputs.get("coarse", []), jnp.asarray(members))
    return {name: values.mean(0) for name, values in terms.items()}


def margins(confusion: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Counts each region's right, true and predicted positions, as `[..., 3, regions]`."""
    predicted = confusion @ members
    return np.stack([(predicted * members).sum(-2), confusion.sum(-1) @ members, predicted.sum(-2)], -2)
