"""Mixup (arXiv 1710.09412) and CutMix (arXiv 1905.04899) across the global batch.

`key` is the same on every device and host, and so are the weights and the box.
"""

import jax
import jax.numpy as jnp

Pair = tuple[jax.Array, jax.Array]


def roll(x: jax.Array, axis_name: str | None) -> jax.Array:
    """Rolls the global batch by one row. Only each device's last row travels."""
    last = x[-1:]
    if axis_name:
        devices = jax.lax.axis_size(axis_name)
        last = jax.lax.ppermute(last, axis_name, [(i, (i + 1) % devices) for i in range(devices)])
    return jnp.concatenate([last, x[:-1]])


def mixup(
    key: jax.Array, inputs: jax.Array, targets: jax.Array, alpha: float, count: int, axis_name: str | None
) -> Pair:
    """Blends each example with the `count − 1` before it, by Dirichlet weights, largest first."""
    weights = jnp.sort(jax.random.dirichlet(key, jnp.full(count, alpha)), descending=True)

    def blend(x: jax.Array) -> jax.Array:
        total = weights[0] * x
        for i in range(1, count):
            x = roll(x, axis_name)
            total += weights[i] * x
        return total

    return blend(inputs), blend(targets)


def cutmix(
    key: jax.Array, inputs: jax.Array, targets: jax.Array, alpha: float, axis_name: str | None, dense: bool = False
) -> Pair:
    """Pastes a box from the example before. `dense` targets are pasted too, and others mix by the box's true area."""
    share_key, centre_key = jax.random.split(key)
    shape = inputs.shape[1:-1]
    side = jax.random.beta(share_key, alpha, alpha) ** (1 / len(shape))
    centre = jax.random.uniform(centre_key, (len(shape),))
    spans = [jnp.abs((jnp.arange(n) + 0.5) / n - centre[i]) < side / 2 for i, n in enumerate(shape)]
    box = jnp.stack(jnp.meshgrid(*spans, indexing="ij")).all(0)[..., None]
    share = box.mean()
    if dense:
        share = box if targets.ndim == inputs.ndim else box[..., 0]
    return jnp.where(box, roll(inputs, axis_name), inputs), (1.0 - share) * targets + share * roll(targets, axis_name)
