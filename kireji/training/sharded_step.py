"""The same step with the optimizer's state and the EMA shared among the devices (ZeRO stage 1, arXiv 1910.02054).

Each device computes its gradients as under pmap. The update is written for whole arrays, and XLA splits it, so any
optimizer keeps its meaning. The state's arrays span all hosts, and have no axis of devices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from kireji.common.console import log
from kireji.data.examples import Batch
from kireji.models.layers.initialize import Tree
from kireji.training.hardware.devices import AXIS
from kireji.training.network import Weights
from kireji.training.resolve import Setup
from kireji.training.state import State
from kireji.training.step import Controls, Results, Step, StepAux, StepInputs

_WHOLE, _BY_DEVICE = PartitionSpec(), PartitionSpec(AXIS)


def step_of(setup: Setup) -> Step:
    assert setup.devices
    kind = ShardedStep if setup.experiment.train.shard_state else Step
    return kind(setup.network, setup.devices, setup.teachers)


class ShardedStep(Step):
    @functools.cached_property
    def shardings(self) -> State:
        """Where each array of the state lies."""
        spec = self.state_spec()
        whole = jax.tree.map(lambda _: self._on_mesh(_WHOLE), (spec.step, spec.weights))
        shared = jax.tree.map(lambda leaf: self._on_mesh(self._split(leaf)), (spec.optimizer, spec.ema))
        return State(*whole, *shared)

    @property
    def saves_alone(self) -> bool:
        return self.devices.host.total == 1

    def initial_state(self, weights: Weights) -> State:
        """Builds the first state on the CPU, if JAX has one, since it may not fit one accelerator."""
        has_cpu = "cpu" in (jax.config.jax_platforms or "cpu")  # type: ignore[attr-defined]
        with jax.default_device("cpu" if has_cpu else None):
            return super().initial_state(weights)

    def place(self, state: State) -> State:
        def placed(leaf: Any, sharding: NamedSharding) -> jax.Array:
            # A copy each, as in `Devices.replicate`.
            parts = sharding.addressable_devices_indices_map(np.shape(leaf))
            shards = [jax.device_put(np.array(leaf[part], order="C"), device) for device, part in parts.items()]
            return jax.make_array_from_single_device_arrays(np.shape(leaf), sharding, shards)

        self._warn_if_little_is_shared()
        return jax.tree.map(placed, state, self.shardings)

    def _warn_if_little_is_shared(self) -> None:
        leaves = jax.tree.leaves(self.state_spec().optimizer)
        whole, total = sum(leaf.size for leaf in leaves if self._axis(leaf) is None), sum(leaf.size for leaf in leaves)
        if whole > total / 2:
            log.warning(
                "%d%% of the optimizer's state stays whole, since %d devices divide none of its axes. Try 2, 4 or 8.",
                *(100 * whole // total, self.devices.count),
            )

    def fetch(self, state: State) -> State:
        """Gathers the state one array at a time. All hosts must call it together."""

        def within_reach(leaf: jax.Array) -> Any:
            is_here = leaf.is_fully_addressable or leaf.is_fully_replicated
            return leaf if is_here else multihost_utils.process_allgather(leaf, tiled=True)

        return self.devices.on_host(jax.tree.map(within_reach, state))

    def scored(self, state: State) -> Weights:
        copies = self._copies(state.scored)
        return multihost_utils.global_array_to_host_local_array(copies, self.devices.mesh, _BY_DEVICE)

    def is_finite(self, state: State) -> bool:
        return bool(jax.jit(State.is_finite, out_shardings=self._on_mesh(_WHOLE))(state))

    @functools.cached_property
    def program(self) -> Any:
        return jax.jit(self._advance, donate_argnums=0, out_shardings=(self.shardings, self._on_mesh(_BY_DEVICE)))

    def arguments(self, state: State, batch: Batch, controls: Controls) -> tuple[State, StepInputs]:
        _, inputs = super().arguments(state, batch, controls)
        if self.devices.host.total > 1:
            inputs = multihost_utils.host_local_array_to_global_array(inputs, self.devices.mesh, _BY_DEVICE)
        return state, inputs

    def _advance(self, state: State, inputs: StepInputs) -> tuple[State, Results]:
        trained, _ = self.experiment.optimizer.partition(state.weights.params)
        on_each_device = jax.shard_map(
            self._scattered_gradients,
            mesh=self.devices.mesh,
            in_specs=(_WHOLE, _BY_DEVICE),
            out_specs=(jax.tree.map(self._split, trained), StepAux(_WHOLE, _WHOLE, _BY_DEVICE)),  # type: ignore[arg-type]
            check_vma=False,
        )
        grads, aux = on_each_device(state._replace(optimizer={}), inputs)
        state, metrics = self.updated(state, grads, aux, inputs.controls.rates[0])
        requests = jax.tree.map(jnp.sum, inputs.controls.requests)
        return state, Results(self._for_each_device(metrics), self._for_each_device(requests), aux.pictures)

    def _scattered_gradients(self, state: State, inputs: StepInputs) -> tuple[Tree, StepAux]:
        """Reduce-scatters the gradient. The EMA is gathered only for an objective that calls it."""

        def summed(grad: jax.Array) -> jax.Array:
            if (axis := self._axis(grad)) is None:
                return jax.lax.psum(grad, AXIS)
            return jax.lax.psum_scatter(grad, AXIS, scatter_dimension=axis, tiled=True)

        grads, aux = self.gradients(state, jax.tree.map(lambda x: x[0], inputs))
        return jax.tree.map(summed, grads), aux._replace(pictures=jax.tree.map(lambda x: x[None], aux.pictures))

    def _axis(self, leaf: Any) -> int | None:
        """The first axis that the devices divide. An array without one stays whole."""
        return next((axis for axis, side in enumerate(leaf.shape) if side % self.devices.count == 0), None)

    def _split(self, leaf: Any) -> PartitionSpec:
        return _WHOLE if (axis := self._axis(leaf)) is None else PartitionSpec(*[None] * axis, AXIS)

    def _on_mesh(self, spec: PartitionSpec) -> NamedSharding:
        return NamedSharding(self.devices.mesh, spec)

    def _for_each_device(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self.devices.count, *x.shape)), tree)

    @functools.cached_property
    def _copies(self) -> Any:
        return jax.jit(self._for_each_device, out_shardings=self._on_mesh(_BY_DEVICE))
