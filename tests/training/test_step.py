import chex
import jax
import numpy as np
import pytest

import kireji
from kireji import flags
from kireji.training.hardware import flops
from kireji.training.hardware.devices import Devices
from kireji.training.resolve import set_up
from kireji.training.sharded_step import step_of
from kireji.training.step import Controls
from tests.helpers import UNETR, VIT


def prepared(arguments, count=1, base=None, **keys):
    given = flags.split(arguments)[1]
    del given["devices"]
    base = base or kireji.get(given["experiment"])
    del given["experiment"]
    return set_up(kireji.override(base, given | keys | {"train.precision": "float32"}), Devices(count))


def states(arguments, count=1, steps=2, rates=(0.1, 0.1), base=None, **keys):
    """The state before each step and after the last, and the last metrics."""
    setup = prepared(arguments, count, base, **keys)
    step, devices = step_of(setup), setup.devices
    history = [step.initial_state(setup.first_weights())]
    state = step.place(history[0])
    for _, batch in zip(range(steps), setup.training_data.train(), strict=False):
        donated, (state, (metrics, _, _)) = state, step(state, devices.shard(batch), Controls(rates))
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(donated.weights.params))
        history.append(step.fetch(state))
    replicated = step.scored(state) if setup.experiment.train.shard_state else state
    assert all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(jax.device_get(replicated))), "replicas differ"
    return history, devices.first(metrics)


@pytest.mark.slow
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


@pytest.mark.slow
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
    assert flops.step_flops(prepared(VIT).network) == 2 * patches + 3 * block + 3 * head
    assert (
        flops.step_flops(prepared(VIT, **{"optimizer.encoder_learning_rate": 0}).network) == patches + block + 2 * head
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_a_sharded_state_keeps_the_meaning_of_an_optimizer_that_reads_whole_arrays(name):
    keys = {"optimizer.name": name, "optimizer.clip": 0.01, "train.ema": 0.9, "model.encoder.qkv_bias": False}
    (plain, metrics), (sharded, sharded_metrics) = (
        states(VIT, count, steps=3, rates=(0.01, 0.01), **keys, **{"train.shard_state": count > 1}) for count in (1, 4)
    )
    chex.assert_trees_all_close((plain[-1], metrics), (sharded[-1], sharded_metrics), atol=2e-5, rtol=1e-3)


def test_each_device_holds_its_share_of_the_optimizer_and_the_ema():
    setup = prepared(VIT, 4, **{"train.ema": 0.9, "train.shard_state": True})
    step = step_of(setup)
    state = step.place(step.initial_state(setup.first_weights()))
    shared = jax.tree.leaves((state.optimizer, state.ema))
    assert sum(x.addressable_shards[0].data.size for x in shared) / sum(x.size for x in shared) < 0.251


def test_devices_that_divide_little_of_the_state_are_named(capsys):
    keys = {"train.shard_state": True, "train.batch_size": 12, "model.encoder.mlp": 256}
    for count, is_warned in ((4, False), (3, True)):
        setup = prepared(VIT, count, **keys)
        step = step_of(setup)
        step.place(step.initial_state(setup.first_weights()))
        assert ("state stays whole" in capsys.readouterr().err) == is_warned
