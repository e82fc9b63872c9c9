import chex
import jax
import numpy as np
import optax
import pytest

import kireji
from kireji import flags
from tests.helpers import UNETR, VIT
from training import resolve
from training.hardware import flops
from training.hardware.devices import Devices
from training.loop import compile_step, controls
from training.network import Network
from training.optimizer import Optimizer
from training.step import initial_state


def prepared(arguments, **keys):
    given = flags.split(arguments)[1]
    del given["devices"]
    experiment = resolve.checked(
        kireji.override(kireji.get(given.pop("experiment")), given | keys | {"train.precision": "float32"})
    )
    experiment, splits = resolve.with_data(resolve.with_weights(experiment, None))
    return Network(experiment), splits


def states(arguments, count=1, steps=2, rates=(0.1, 0.1), **keys):
    """The state before each step and after the last, and the last metrics."""
    (network, splits), devices = prepared(arguments, **keys), Devices(count)
    history = [initial_state(network.experiment, network.initial(None))]
    state, step = devices.replicate(history[0]), compile_step(network, devices)
    for _, batch in zip(range(steps), resolve.make_dataset(network.experiment, splits, devices).train(), strict=False):
        donated, (state, metrics) = state, step(state, devices.shard(batch), controls(devices, 0, np.float32(rates)))
        assert donated.weights.params["head"]["w"].is_deleted()
        history.append(devices.first(state))
    assert all((np.asarray(leaf) == np.asarray(leaf)[0]).all() for leaf in jax.tree.leaves(state)), "replicas differ"
    return history, devices.first(metrics)


def test_accumulation_equals_the_large_batch():
    keys = {"optimizer.name": "sgd", "model.encoder.dropout": 0.2, "augment.mixup": 0.5}
    (large, large_metrics), (split, split_metrics) = (
        states(VIT, **keys),
        states(VIT, 2, **keys, **{"train.accumulate": 2}),
    )
    chex.assert_trees_all_close((large[-1], large_metrics), (split[-1], split_metrics), atol=1e-5)
    assert (
        np.abs(large[-1].weights.params["encoder/patches"]["w"] - large[0].weights.params["encoder/patches"]["w"]).max()
        > 1e-4
    )


def test_a_frozen_encoder_stays_and_the_ema_follows_its_formula():
    history, _ = states(UNETR, 2, **{"optimizer.encoder_learning_rate": 0, "model.batch_norm.sync": False})
    first, last = history[0].weights.params, history[-1].weights.params
    assert {name for name in first if any((first[name][k] != last[name][k]).any() for k in first[name])} == {
        n for n in first if "encoder" not in n
    }
    assert "encoder" not in str(jax.tree.structure(history[-1].optimizer))
    expected = history[0].weights
    for decay, state in zip((1 / 10, 2 / 11), history[1:], strict=True):
        expected = jax.tree.map(lambda old, new, decay=decay: decay * old + (1 - decay) * new, expected, state.weights)
    assert expected.state
    chex.assert_trees_all_close(history[-1].ema, expected, atol=1e-6)


def test_the_encoder_takes_its_own_rate():
    history, _ = states(VIT, steps=3, rates=(0.1, 0.001))
    moved = jax.tree.map(lambda a, b: np.abs(a - b).max(), history[0].weights.params, history[-1].weights.params)
    assert moved["head"]["w"] > 0.1 and 0 < moved["encoder/patches"]["w"] < 0.003


def test_flops_follow_the_formula_and_freezing_skips_the_backward_pass():
    tokens, width, head = 4, 16, 2 * 16 * 4
    patches, block = 2 * tokens * 192 * width, 2 * tokens * (6 * width**2 + 2 * tokens * width)
    assert flops.step_flops(prepared(VIT)[0]) == 2 * patches + 3 * block + 3 * head
    assert flops.step_flops(prepared(VIT, **{"optimizer.encoder_learning_rate": 0})[0]) == patches + block + 2 * head


MASK = {"layer": {"w": True, "b": False}}


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adamw", optax.adamw(1.0, weight_decay=0.1, mask=MASK)),
        ("adam", optax.chain(optax.add_decayed_weights(0.1, MASK), optax.adam(1.0))),
        ("sgd", optax.chain(optax.add_decayed_weights(0.1, MASK), optax.sgd(1.0, 0.9))),
    ],
)
def test_optimizers_are_optaxs_and_start_from_zeros(name, reference):
    params = {"layer": {"w": np.float32([1, -2]), "b": np.float32([3])}}
    ours, reference = (
        Optimizer(name=name, weight_decay=0.1, clip=1).direction(),
        optax.chain(optax.clip_by_global_norm(1), reference),
    )
    our_state, their_state = ours.init(params), reference.init(params)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(our_state))
    for scale in (5.0, -0.1):
        grads = jax.tree.map(lambda x, scale=scale: scale * x + 0.1, params)
        (direction, our_state), (update, their_state) = (
            ours.update(grads, our_state, params),
            reference.update(grads, their_state, params),
        )
        chex.assert_trees_all_close(direction, jax.tree.map(np.negative, update), atol=1e-6)


def test_schedules():
    def rates(steps=10, **options):
        return Optimizer(learning_rate=2, encoder_learning_rate=1, **options).rates(steps)

    np.testing.assert_allclose(
        rates(warmup=0.2, schedule="linear")[:, 1], [1 / 3, 2 / 3, *(1 - np.arange(8) / 8)], atol=1e-6
    )
    np.testing.assert_allclose(rates(warmup=0)[:, 0], 1 + np.cos(np.pi * np.arange(10) / 10), atol=1e-6)
    assert rates(1, warmup=1, schedule="constant").tolist() == [[2, 1]]


def test_frozen_blocks():
    names = ["encoder/patches", "encoder/block_1/qkv", "encoder/block_10/qkv", "encoder/norm", "head"]
    assert list(Optimizer(frozen_blocks=2).partition(dict.fromkeys(names))[0]) == names[2:]
