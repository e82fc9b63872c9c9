"""`train.watch`: statistics of each block in every step, and the layer in which a divergence began."""

import contextlib
import io
import math
from collections.abc import Iterable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.data.augment.encoding import network_inputs
from kireji.models.layers.initialize import Tree
from kireji.models.mode import Mode
from kireji.training.network import Network, Weights

PREFIX = "watch/"


def block_of(module: str) -> str:
    """Shortens `encoder/block_3/qkv` to `encoder/block_3`."""
    return "/".join(module.replace("/~", "").split("/")[:2])


def _by_block(tree: Tree, name: str | None = None) -> dict[str, list[jax.Array]]:
    blocks: dict[str, list[jax.Array]] = {}
    for module, leaves in tree.items():
        if chosen := [leaf for key, leaf in leaves.items() if name in (None, key)]:
            blocks.setdefault(block_of(module), []).extend(chosen)
    return blocks


def _norms(tree: Tree) -> dict[str, jax.Array]:
    return {block: jnp.sqrt(sum(jnp.square(x).sum() for x in leaves)) for block, leaves in _by_block(tree).items()}


def statistics(old: Weights, new: Weights, grads: Tree) -> dict[str, jax.Array]:
    """Measures a step, as `watch/<statistic>/<block>`. A frozen block has only the norm of its weights."""
    # The barrier keeps XLA from fusing these readers into the step, which could change its rounding.
    old, new = jax.lax.optimization_barrier((old, new))
    updates = {module: {n: new.params[module][n] - old.params[module][n] for n in grads[module]} for module in grads}
    weights, moved = _norms(new.params), _norms(updates)
    means, variances = _by_block(new.state, "mean"), _by_block(new.state, "variance")
    found = {
        "weight_norm": weights,
        "gradient_norm": _norms(grads),
        "update_norm": moved,
        "update_ratio": {block: norm / jnp.maximum(weights[block], 1e-12) for block, norm in moved.items()},
        "batch_norm_mean": {block: jnp.abs(jnp.concatenate(x, None)).mean() for block, x in means.items()},
        "batch_norm_variance": {block: jnp.concatenate(x, None).mean() for block, x in variances.items()},
    }
    return {f"{PREFIX}{name}/{block}": value for name, blocks in found.items() for block, value in blocks.items()}


def last_finite(old: Weights, new: Weights, metrics: dict[str, jax.Array]) -> Weights:
    """Keeps the weights from before a step that diverged, so that it can be replayed. The run ends either way."""
    is_finite = jnp.stack([jnp.isfinite(value) for value in metrics.values()]).all()
    return jax.tree.map(lambda after, before: jnp.where(is_finite, after, before), new, old)


def first_fault(network: Network, weights: Weights, batches: Iterable[Any], metrics: Mapping[str, float]) -> str:
    """Replays the forward pass one operation at a time. If that stays finite, the step's statistics tell the block."""
    layers: list[str] = []

    def note(get: Any, value: jax.Array, context: hk.GetterContext) -> jax.Array:
        layers.append(context.full_name.rpartition("/")[0])
        return get(value)

    def forward(x: jax.Array) -> None:
        with hk.custom_getter(note):
            network.experiment.model(x, network.outputs, Mode(train=True, bfloat16=network.bfloat16, platform="plain"))

    weights = jax.device_put(weights)
    for inputs in batches:
        layers.clear()
        x = network_inputs(inputs, network.experiment.data)
        if not jnp.isfinite(x).all():
            return "The inputs are not finite."
        try:
            with jax.debug_nans(True), jax.debug_infs(True), contextlib.redirect_stdout(io.StringIO()):
                hk.transform_with_state(forward).apply(*weights, jax.random.key(0), x)
        except FloatingPointError:
            place = f"in or just after {layers[-1]}" if layers else "before the first layer"
            return f"The first non-finite value arises {place}."
    if not math.isfinite(metrics["loss"]):
        return "Without augmentation, the network's outputs are finite. The fault may lie in the loss."
    blocks = list(dict.fromkeys(map(block_of, layers)))
    for name, in_order in (("gradient_norm", blocks[::-1]), ("update_norm", blocks), ("weight_norm", blocks)):
        for block in in_order:
            if not math.isfinite(metrics.get(f"{PREFIX}{name}/{block}", 0)):
                return f"The first non-finite {name.replace('_', ' ')} is that of {block}."
    return ""
