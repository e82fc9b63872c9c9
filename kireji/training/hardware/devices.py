"""The one module that calls `jax.pmap` and exchanges values between hosts.

Replicated and sharded arrays both carry a leading axis over this host's devices.
"""

import functools
import io
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from kireji.common.errors import UserError
from kireji.data.sampler import Host

T = TypeVar("T")
U = TypeVar("U")
AXIS = "batch"


class Devices:
    """The devices that a run uses, on this host and over all hosts."""

    def __init__(self, limit: int | None = None, *, local: Sequence[Any] = (), platform: str | None = None) -> None:
        """Uses `limit` of this host's devices, or all. `local` names others, and `platform` picks other kernels."""
        self.limit = limit
        self.local = list(local or jax.local_devices())[:limit]
        self.platform = platform or self.local[0].platform
        self.host = Host(jax.process_index(), jax.process_count())
        self.lead = self.host.number == 0
        self.count = len(self.local) * self.host.total
        if limit and len(self.local) < limit:
            raise UserError(f"--devices={limit}, but JAX sees only {len(self.local)} here.")
        self._sharding = NamedSharding(Mesh(np.array(self.local), (AXIS,)), PartitionSpec(AXIS))

    def __str__(self) -> str:
        hosts = f" on {self.host.total} hosts" if self.host.total > 1 else ""
        return f"{self.count} × {self.local[0].device_kind}{hosts}"

    @property
    def lag(self) -> int:
        """How many steps the host may run ahead. On a CPU each would bring its own block of temporaries."""
        return 0 if self.local[0].platform == "cpu" else 2

    def pmap(self, function: Callable[..., T], donate: int | tuple[int, ...] = ()) -> Callable[..., T]:
        return jax.pmap(function, AXIS, devices=list(self.mesh.devices), donate_argnums=donate)

    @functools.cached_property
    def mesh(self) -> Mesh:
        """The devices of all hosts."""
        if self.host.total == 1:
            return self._sharding.mesh  # type: ignore[return-value]
        by_host = [jax.local_devices(host)[: len(self.local)] for host in range(self.host.total)]
        return Mesh(np.ravel(by_host), (AXIS,))

    def dividing(self, rows: int) -> "Devices":
        """The most devices that share `rows` evenly, with as many on every host. A user's limit stays."""
        counts = [count for count in range(1, len(self.local) + 1) if rows % (count * self.host.total) == 0]
        if self.limit or not counts:
            return self
        return Devices(local=self.local[: counts[-1]], platform=self.platform)

    def replicate(self, tree: T) -> T:
        def copies(leaf: Any) -> jax.Array:
            # A copy each: a CPU device can alias NumPy's memory, and the step writes into what it is donated.
            shards = [jax.device_put(np.array(leaf, order="C")[None], device) for device in self.local]
            return jax.make_array_from_single_device_arrays((len(shards), *np.shape(leaf)), self._sharding, shards)

        return jax.tree.map(copies, tree)

    def shard(self, batch: T) -> T:
        """Splits this host's batch over its devices."""
        split = jax.tree.map(lambda x: x.reshape(len(self.local), -1, *x.shape[1:]), batch)
        return jax.device_put(split, self._sharding)

    def spread(self, batch: np.ndarray) -> jax.Array:
        """Shards a batch's rows over this host's devices for `jit`, keeping its shape."""
        return jax.device_put(batch, self._sharding)

    def everywhere(self, tree: T) -> T:
        """Replicates arrays on this host's devices for `jit`, keeping their shapes."""
        return jax.device_put(tree, NamedSharding(self._sharding.mesh, PartitionSpec()))

    def one_replica(self, tree: T) -> T:
        """What the first device holds, with a leading axis of 1. Indexing the array itself would involve every host."""
        return jax.tree.map(lambda x: x.addressable_shards[0].data, tree)

    def first(self, tree: T) -> T:
        """A host copy of one replica."""
        return jax.tree.map(lambda x: x[0], self.on_host(self.one_replica(tree)))

    def on_host(self, tree: T) -> T:
        """A copy of arrays that this host's devices hold whole."""
        shares_memory = self.local[0].platform == "cpu"  # With the device, which the next step would overwrite.
        return jax.tree.map(lambda x: x.copy() if shares_memory else x, jax.device_get(tree))

    def rows(self, tree: T) -> T:
        """This host's rows of a sharded result."""
        return jax.tree.map(lambda x: np.asarray(x).reshape(-1, *x.shape[2:]), tree)

    def anywhere(self, flag: bool) -> bool:
        """Whether `flag` is set on any host. All hosts must ask together."""
        return flag if self.host.total == 1 else bool(multihost_utils.process_allgather(np.int32(flag)).any())

    def gather(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Every host's rows, joined, on every host. A host may have none."""
        if self.host.total == 1:
            return arrays
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        parts = [dict(np.load(io.BytesIO(message))) for message in self._exchange(buffer.getvalue())]
        parts = [part for part in parts if part]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def from_lead(self, work: Callable[[], T]) -> T:
        """Runs `work` on host 0. All hosts get its JSON result, or raise its `UserError`."""
        return self.arrays_from_lead(lambda: ((), work()), ())[1]

    def from_all(self, value: T) -> list[T]:
        """Every host's JSON value, on every host."""
        if self.host.total == 1:
            return [value]
        return [json.loads(message) for message in self._exchange(json.dumps(value).encode())]

    def arrays_from_lead(self, work: Callable[[], tuple[T, U]], spec: T) -> tuple[T, U]:
        """`from_lead` for work that gives arrays and a JSON value. `spec` tells the other hosts the arrays' shapes."""
        if self.host.total == 1:
            return work()
        arrays, value, refusal = spec, None, None
        if self.lead:
            try:
                arrays, value = work()
            except UserError as error:
                refusal = str(error)
        else:
            arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), spec)
        value, refusal = self.from_all((value, refusal))[0]
        if refusal:
            raise UserError(refusal)
        return multihost_utils.broadcast_one_to_all(arrays) if jax.tree.leaves(spec) else spec, cast(U, value)

    def _exchange(self, message: bytes) -> list[bytes]:
        sizes = multihost_utils.process_allgather(np.int32(len(message)))
        room = 1 << int(sizes.max()).bit_length()  # Few distinct sizes, so few compilations.
        padded = multihost_utils.process_allgather(np.frombuffer(message.ljust(room), np.uint8))
        return [row[:size].tobytes() for row, size in zip(padded, sizes, strict=True)]
