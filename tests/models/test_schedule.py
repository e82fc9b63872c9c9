"""Steering XLA's schedule saves memory, and changes neither a result nor the work."""

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kireji.models.layers import kernels
from kireji.models.layers.linear import dense
from kireji.models.mode import Mode

STEERED, PLAIN = Mode(train=True), Mode(train=True, platform="plain")
DEPTH = 8
X = np.random.default_rng(0).normal(size=(512, 16)).astype(np.float32)


def loss_in(mode):
    def loss(x):
        for index in range(DEPTH):
            x = kernels.lean(lambda x, index=index: dense(jnp.tanh(x), 16, mode, f"layer_{index}", std=0.3), x, mode)
        return jnp.square(x).mean()

    return hk.without_apply_rng(hk.transform(loss))


@pytest.fixture(scope="module")
def params():
    return jax.jit(loss_in(PLAIN).init)(jax.random.key(0), X)


def test_first_and_second_gradients_are_the_plain_ones(params):
    def gradients(mode):
        first = jax.grad(loss_in(mode).apply, (0, 1))
        second = jax.grad(lambda params: jnp.square(first(params, X)[1]).sum())
        return jax.jit(lambda params: (first(params, X), second(params)))(params)

    chex.assert_trees_all_close(gradients(STEERED), gradients(PLAIN), rtol=1e-4, atol=1e-7)


def test_a_parameters_infinite_gradient_does_not_reach_the_input():
    def loss(x, w):
        x, parameters = kernels.in_turn(x, {"w": w}, STEERED)
        return x.sum() + jnp.sqrt(parameters["w"]).sum()

    dx, dw = jax.jit(jax.grad(loss, (0, 1)))(X, np.zeros(3, np.float32))
    np.testing.assert_array_equal(dx, np.ones_like(X))
    np.testing.assert_array_equal(dw, np.full(3, np.inf))


def test_an_input_of_integers_and_an_unused_parameter_pass():
    def loss(parameters, x):
        x, parameters = kernels.in_turn(x, parameters, STEERED)
        return (x * parameters["used"]).sum()

    gradients = jax.grad(loss)({"used": np.ones(3), "unused": np.ones(3)}, np.arange(3))
    np.testing.assert_array_equal([gradients["used"], gradients["unused"]], [[0, 1, 2], [0, 0, 0]])


def test_a_frozen_kernels_gradient_is_not_computed(params):
    def matmuls(argnums):
        return jax.jit(jax.grad(loss_in(STEERED).apply, argnums)).lower(params, X).compile().as_text().count(" dot(")

    assert (matmuls(argnums=1), matmuls(argnums=(0, 1))) == (2 * DEPTH, 3 * DEPTH)


def test_gradients_taken_in_turn_need_less_memory(monkeypatch):
    monkeypatch.setitem(globals(), "DEPTH", 16)  # The saving grows with the depth.
    params = jax.jit(loss_in(PLAIN).init)(jax.random.key(0), X)

    def temporaries():
        gradient = jax.jit(jax.grad(loss_in(STEERED).apply))
        return gradient.lower(params, X).compile().memory_analysis().temp_size_in_bytes

    in_turn = temporaries()
    monkeypatch.setattr(kernels, "in_turn", lambda x, parameters, mode: (x, parameters))
    assert in_turn < 0.8 * temporaries()
