"""Optimizers against Optax's own, rates by parameter, and states that resume."""

import shutil
from dataclasses import dataclass, replace

import chex
import jax
import numpy as np
import optax
import pytest

import kireji
from kireji import Optimizer
from kireji.training.optimizer import rates_by_step
from kireji.training.updater import Updater
from tests.helpers import checksums, record, tiny

RNG = np.random.default_rng(0)
PARAMS = {
    "layer": {"w": RNG.normal(size=(6, 4)).astype(np.float32), "b": RNG.normal(size=4).astype(np.float32)},
    "conv": {"w": RNG.normal(size=(2, 2, 3, 4)).astype(np.float32)},
}
KERNELS = {"layer": {"w": True, "b": False}, "conv": {"w": True}}
GRADS = [
    jax.tree.map(lambda x, scale=scale: np.float32(scale * RNG.normal(size=x.shape)), PARAMS) for scale in (5, 0.1)
]


def ours(optimizer, rates=(0.1, 0.1)):
    updater, params = Updater(optimizer, PARAMS), PARAMS
    state, update = updater.initial(params), jax.jit(updater.update)
    for grads, rate in zip(GRADS, rates, strict=True):
        params, state = update(grads, state, params, np.float32([rate, rate]), np.float32(1))
    return params


def theirs(transformation):
    params, state = PARAMS, transformation.init(PARAMS)
    for grads in GRADS:
        updates, state = jax.jit(transformation.update)(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adamw", optax.adamw(0.1, weight_decay=0.1, mask=KERNELS)),
        ("adam", optax.chain(optax.add_decayed_weights(0.1, KERNELS), optax.adam(0.1))),
        ("sgd", optax.chain(optax.add_decayed_weights(0.1, KERNELS), optax.sgd(0.1, 0.9))),
        ("lion", optax.lion(0.1, b2=0.999, weight_decay=0.1, mask=KERNELS)),
        ("lamb", optax.lamb(0.1, weight_decay=0.1, mask=KERNELS)),
        ("lars", optax.lars(0.1, 0.1, KERNELS, trust_ratio_mask=KERNELS)),
    ],
)
def test_built_in_optimizers_are_optaxs(name, reference):
    expected = theirs(optax.chain(optax.clip_by_global_norm(1), reference))
    chex.assert_trees_all_close(ours(Optimizer(name=name, weight_decay=0.1, clip=1)), expected, atol=1e-6)


def test_muon_follows_its_formula_on_matrices_and_convolutions():
    def orthogonalised(x):
        x = x / np.linalg.norm(x)
        for _ in range(5):
            gram = x.T @ x
            x = 3.4445 * x + x @ (-4.775 * gram + 2.0315 * gram @ gram)
        return x

    moved = ours(Optimizer(name="muon"), rates=(0.1, 0))
    for module in PARAMS:
        matrix = GRADS[0][module]["w"].reshape(-1, 4)
        expected = -0.1 * 0.2 * np.sqrt(max(matrix.shape)) * orthogonalised(matrix)
        np.testing.assert_allclose((moved[module]["w"] - PARAMS[module]["w"]).reshape(-1, 4), expected, atol=1e-5)
    assert (np.sign(moved["layer"]["b"] - PARAMS["layer"]["b"]) == -np.sign(GRADS[0]["layer"]["b"])).all()


def test_a_whole_optimizer_gets_each_steps_own_rate():
    class WholeLars(Optimizer):
        def transformation(self, learning_rate):
            return optax.lars(learning_rate)  # Its momentum holds earlier rates, so a factor at the end would differ.

    expected = theirs(optax.lars(lambda count: 3.0 - 2 * count))
    chex.assert_trees_all_close(ours(WholeLars(), rates=(3, 1)), expected, atol=1e-6)


def test_a_whole_optimizer_that_takes_another_rate_is_found_out():
    class Fixed(Optimizer):
        def transformation(self, learning_rate):
            return optax.sgd(self.learning_rate)

    assert not Updater(Fixed(), PARAMS).follows_the_rate() and Updater(Awkward(), PARAMS).follows_the_rate()


def test_schedules():
    def rates(steps=10, **options):
        return Optimizer(learning_rate=2, encoder_learning_rate=1, **options).rates(steps)

    linear = [1 / 3, 2 / 3, *(1 - np.arange(8) / 8)]
    np.testing.assert_allclose(rates(warmup=0.2, schedule="linear")[:, 1], linear, atol=1e-6)
    np.testing.assert_allclose(rates(warmup=0)[:, 0], 1 + np.cos(np.pi * np.arange(10) / 10), atol=1e-6)
    assert rates(1, warmup=1, schedule="constant").tolist() == [[2, 1]]
    assert rates_by_step(Optimizer(learning_rate=2, warmup=0), 10**9)(5 * 10**8) == pytest.approx([1, 1])


def test_a_table_of_rates_of_ones_own_is_used():
    class Table(Optimizer):
        def rates(self, steps):
            return np.arange(2 * steps).reshape(steps, 2)

    assert rates_by_step(Table(), 5)(3).tolist() == [6, 7]


PATHS = ["encoder/patches/w", "encoder/block_1/qkv/w", "encoder/block_10/qkv/b", "encoder/norm/scale", "head/w"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frozen_blocks": 2}, [0, 0, 1, 1, 1]),
        ({"frozen_blocks": 99}, [0, 0, 0, 1, 1]),
        ({"encoder_learning_rate": 0}, [0, 0, 0, 0, 1]),
        ({"encoder_learning_rate": 0, "multipliers": ("encoder/*/b=2", "*/w=3")}, [0, 0, 2, 0, 3]),
        ({"layer_decay": 0.5}, [0.5**11, 0.5**9, 1, 1, 1]),
        ({"multipliers": ("head/*=10", "*/w=0.5", "*/b=0")}, [0.5, 0.5, 0, 1, 5]),
    ],
)
def test_each_parameter_moves_by_its_multiplier(options, expected):
    params = {path.rpartition("/")[0]: {path.rpartition("/")[2]: np.ones(1, np.float32)} for path in PATHS}
    optimizer = Optimizer(name="sgd", learning_rate=1, **options)
    (trained, frozen), updater = optimizer.partition(params), Updater(optimizer, params)
    moved, _ = updater.update(trained, updater.initial(params), trained, optimizer.rates(1)[0], 0.0)
    after = [next(iter((moved | frozen)[module].values())).item() for module in params]
    assert 1 - np.array(after) == pytest.approx(expected)
    assert len(frozen) == expected.count(0)


@pytest.mark.parametrize(("rule", "message"), [("haed/*=2", "no parameter matches"), ("2", "PATTERN=FACTOR")])
def test_a_wrong_multiplier_is_refused(rule, message):
    with pytest.raises(kireji.UserError, match=message):
        Optimizer(multipliers=(rule,)).check(PARAMS)


@dataclass(frozen=True)
class Awkward(Optimizer):
    """Its state starts from the weights, and has a key, bfloat16, an infinity, an empty array and several counts."""

    noise: float = 0.01

    def transformation(self, learning_rate):
        return optax.chain(
            optax.add_noise(self.noise, 0.5, key=jax.random.key(1)),
            optax.GradientTransformation(lambda _: np.zeros(0), lambda updates, state, _: (updates, state)),
            optax.ema(0.5, accumulator_dtype="bfloat16"),
            optax.contrib.reduce_on_plateau(accumulation_size=100),
            optax.contrib.schedule_free(optax.adamw(lambda count: learning_rate), learning_rate),
        )


@pytest.mark.slow
def test_any_optax_state_resumes_exactly(tmp_path):
    experiment = tiny(replace(kireji.get("vit_fake"), optimizer=Awkward()), {"optimizer.noise": 0.02})
    whole = kireji.train(experiment, tmp_path / "whole", devices=1)
    assert whole.history[-1]["valid/loss"] < whole.history[1]["valid/loss"]
    cut = shutil.copytree(whole.workdir, tmp_path / "cut")
    shutil.rmtree(cut / "checkpoints/8")
    (cut / "summary.json").unlink()
    kireji.train(experiment, cut, devices=1)
    assert checksums(cut) == checksums(whole.workdir) and record(cut) == record(whole.workdir)
