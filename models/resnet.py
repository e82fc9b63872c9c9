"""Haiku's ResNet v1.5 (He et al., arXiv 1512.03385) with our batch norm."""

from dataclasses import dataclass
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Count
from kireji.common.errors import UserError
from kireji.models.base import Model
from kireji.models.encoder import Features
from kireji.models.layers.initialize import ONES, ZEROS, Normal
from kireji.models.layers.norms import BatchNorm
from kireji.models.mode import Mode


@dataclass(frozen=True)
class ResNet(Model, kind="resnet"):
    """A ResNet classifier, ResNet-50 by default.

    Example:
        >>> kireji.ResNet(blocks=(3, 4, 23, 3))
    """

    blocks: tuple[Count, Count, Count, Count] = (3, 4, 6, 3)
    batch_norm: BatchNorm = BatchNorm()

    def __call__(self, x: jax.Array, outputs: int, mode: Mode) -> jax.Array:
        def stable_norm(call: Any, args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
            # Haiku's own takes E[x²] − E[x]² in the input's type, which fails in bfloat16.
            if isinstance(context.module, hk.BatchNorm) and context.method_name == "__call__":
                scale_init = ZEROS if context.module.scale_init is jnp.zeros else ONES
                with hk.name_scope(context.module.name, method_name="__call__"):
                    return self.batch_norm(args[0], mode, scale_init)
            return call(*args, **kwargs)

        def in_float32(create: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
            if len(shape) == 4:
                init = Normal((2 / (shape[0] * shape[1] * shape[2])) ** 0.5)
            return create(shape, jnp.float32, init)

        def as_asked(get: Any, value: jax.Array, context: Any) -> Any:
            return get(value.astype(context.original_dtype))

        network = hk.nets.ResNet(self.blocks, outputs, name="resnet")
        with hk.intercept_methods(stable_norm), hk.custom_creator(in_float32), hk.custom_getter(as_asked):
            return network(x.astype(mode.dtype), is_training=mode.train)

    def represent(self, x: jax.Array, mode: Mode) -> Features:
        grids = []

        def keep_grids(call: Any, args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
            if context.method_name == "__call__" and isinstance(context.module, hk.Linear):
                return args[0]  # The head is left out.
            result = call(*args, **kwargs)
            if context.method_name == "__call__" and isinstance(context.module, hk.nets.ResNet.BlockGroup):
                grids.append(result)
            return result

        with hk.intercept_methods(keep_grids):
            pooled = self(x, 1, mode)
        return Features(pooled, grids[-1], tuple(grids))

    def check(self, shape: tuple[int, ...]) -> None:
        if len(shape) != 2:
            raise UserError("ResNet takes 2-D images. Use a ViT or a UNETR for volumes.")
