"""The encoder: a Vision Transformer without a head (Dosovitskiy et al., arXiv 2010.11929), in any rank."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import haiku as hk
import jax
import jax.numpy as jnp

from kireji.common.config import Amount, Count, Natural, Part, Rate, setting
from kireji.common.errors import UserError
from kireji.models.layers import kernels
from kireji.models.layers.initialize import Normal, Tree
from kireji.models.layers.linear import dense, dropout, embed_patches, parameter
from kireji.models.layers.norms import layer_norm
from kireji.models.layers.positions import resize_grid, sincos
from kireji.models.mode import Mode

SIZES = {"Ti": (192, 12, 3), "S": (384, 12, 6), "B": (768, 12, 12), "L": (1024, 24, 16)}
_FIXED_BY_WEIGHTS = (
    *("width", "heads", "mlp", "class_token", "registers", "positions", "antialias"),
    *("layer_scale", "qkv_bias", "gelu", "swiglu", "epsilon"),
)


class Features(NamedTuple):
    """An encoder's outputs for a batch.

    Example:
        >>> grid = np.zeros((2, 14, 14, 384))
        >>> kireji.Features(pooled=grid.mean((1, 2)), final=grid)
    """

    pooled: jax.Array
    """`[batch, width]`."""
    final: jax.Array
    """`[batch, *grid, width]`, or `[batch, visible, width]` for a subset of the patches."""
    hidden: tuple[jax.Array, ...] = ()
    """Earlier grids, first to last, for skip connections. They may be finer than the final one."""

    def mean(self) -> jax.Array:
        """Returns the mean over the final grid."""
        return jax.lax.collapse(self.final, 1, self.final.ndim - 1).mean(1)


@dataclass(frozen=True)
class Encoder(Part, kind="vit"):
    """A ViT without a head. Pretrained weights decide whatever is left at its default.

    Example:
        >>> kireji.Encoder(size="B", patch=8, stochastic_depth=0.1)
    """

    size: Literal["Ti", "S", "B", "L"] | None = None
    """Width, depth and heads by name. Without weights the default is S."""
    patch: Count = 16
    """The side of a patch. Pretrained weights are resized to it."""
    width: Count | None = None
    depth: Count | None = None
    """With pretrained weights, a smaller depth keeps the first blocks."""
    heads: Count | None = None
    mlp: Count | None = None
    """The MLP's hidden width; 4 × width by default."""
    class_token: bool = False
    positions: Literal["learned", "sincos"] = "learned"
    grid: tuple[Count, ...] = ()
    """The shape of the learned positions; by default the input's. They are resized for other inputs."""
    layer_scale: Amount | None = None
    """The first value of LayerScale (arXiv 2103.17239), or None for none."""
    qkv_bias: bool = True
    gelu: Literal["exact", "tanh"] = "exact"
    epsilon: Amount = 1e-6
    dropout: Rate = 0.0
    stochastic_depth: Rate = 0.0
    """The chance of skipping a branch of the last block. It rises linearly from the first."""
    remat: bool = setting(False, role="cosmetic")
    """Recompute each block in the backward pass, to save memory."""
    registers: Natural = field(default=0, kw_only=True)
    """Further learned tokens without a place (arXiv 2309.16588)."""
    swiglu: bool = field(default=False, kw_only=True)
    """Gate the MLP by SiLU, in place of GELU (arXiv 2002.05202)."""
    antialias: bool = field(default=False, kw_only=True)
    """Resize the learned positions with antialiasing."""

    def features(self, x: jax.Array, mode: Mode, visible: jax.Array | None = None) -> Features:
        """Encodes a batch. `visible` holds `[batch, count]` numbers of patches, and only those are computed."""
        final, hidden = self(x, mode) if visible is None else self(x, mode, visible)
        grid = [size // self.patch for size in x.shape[1:-1]] if visible is None else visible.shape[1:]
        first_patch = self.class_token + self.registers

        def on_grid(tokens: jax.Array) -> jax.Array:
            return tokens[:, first_patch:].reshape(tokens.shape[0], *grid, tokens.shape[-1])

        pooled = final[:, 0] if self.class_token else final[:, first_patch:].mean(1)
        return Features(pooled, on_grid(final), tuple(map(on_grid, hidden)))

    def pooled(self, x: jax.Array, mode: Mode, visible: jax.Array | None = None) -> jax.Array:
        """Computes `features(...).pooled` with less work: after the last attention, only a class token matters."""
        if not self.class_token or type(self) is not Encoder:  # A subclass may use any token.
            return self.features(x, mode, *([] if visible is None else [visible])).pooled
        with hk.name_scope("encoder"):
            return self.through_blocks(self._tokens(x, mode, visible), mode, wanted=1)[0][:, 0]

    def __call__(self, x: jax.Array, mode: Mode, visible: jax.Array | None = None) -> tuple[jax.Array, list[jax.Array]]:
        """Returns the final, normed tokens and each block's output, as `[batch, tokens, width]`."""
        with hk.name_scope("encoder"):
            return self.through_blocks(self._tokens(x, mode, visible), mode)

    def through_blocks(self, x: jax.Array, mode: Mode, wanted: int | None = None) -> tuple[jax.Array, list[jax.Array]]:
        """Runs the blocks on tokens, in the current Haiku scope. The last gives only the first `wanted` tokens."""
        _, depth, _, _ = self.dimensions
        hidden = []
        for index in range(depth):
            block = functools.partial(
                self._block, index=index, mode=mode, wanted=wanted if index == depth - 1 else None
            )
            x = (hk.remat(block) if self.remat and mode.train else block)(x)
            hidden.append(x)
        return layer_norm(x, self.epsilon, "norm"), hidden

    def attention(self, q: jax.Array, k: jax.Array, v: jax.Array, mode: Mode) -> jax.Array:
        """Computes softmax(q kᵀ / √d) v on `[batch, tokens, heads, d]`, in its block's Haiku scope."""
        return kernels.attention(q, k, v, mode)

    def merged(self, params: Tree) -> tuple["Encoder", Tree]:
        """Returns the encoder and the whole model's parameters to export. A subclass folds its adapters in here."""
        return self, params

    def some_patches(self, x: jax.Array, share: float, mode: Mode) -> jax.Array:
        """Draws a random `share` of each example's patches, for `visible`. It is at least one, and not all."""
        patches = math.prod(size // self.patch for size in x.shape[1:-1])
        count = max(min(round(share * patches), patches - 1), 1)
        return jax.vmap(lambda key: jax.random.permutation(key, patches)[:count])(mode.keys(x))

    def _tokens(self, image: jax.Array, mode: Mode, visible: jax.Array | None) -> jax.Array:
        self.check(image.shape[1:-1])
        width, _, _, _ = self.dimensions
        x = embed_patches(image, self.patch, width, mode, "patches").astype(jnp.float32)
        grid = x.shape[1:-1]
        if self.positions == "learned":
            learned = parameter("positions", "embedding", (*(self.grid or grid), width), Normal(0.02))
            x += resize_grid(learned, grid, self.antialias)
        else:
            x += sincos(grid, width)
        x = x.reshape(x.shape[0], math.prod(grid), width)
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], axis=1)
        if self.registers:
            x = _preceded(x, parameter("registers", "embedding", (self.registers, width), Normal(0.02)))
        if self.class_token:
            x = _preceded(x, parameter("class_token", "embedding", (width,), Normal(0.02))[None])
        return dropout(x, self.dropout, mode)

    def _block(self, x: jax.Array, index: int, mode: Mode, wanted: int | None) -> jax.Array:
        width, depth, heads, mlp = self.dimensions
        linear = functools.partial(dense, mode=mode, std=0.02)

        def added(x: jax.Array, y: jax.Array, name: str) -> jax.Array:
            # The residual stream stays float32: in bfloat16, a small branch would vanish beside a large token.
            y = dropout(y.astype(jnp.float32), self.dropout, mode)
            if self.layer_scale is not None:
                y *= parameter(name, "scale", (width,), Normal(0.0, self.layer_scale))
            y = dropout(y, self.stochastic_depth * index / max(depth - 1, 1), mode, whole_example=True)
            return x + y

        def attention_in(x: jax.Array) -> jax.Array:
            return linear(layer_norm(x, self.epsilon, "attention_norm"), 3 * width, name="qkv", bias=self.qkv_bias)

        def mlp_in(x: jax.Array) -> jax.Array:
            return linear(layer_norm(x, self.epsilon, "mlp_norm"), 2 * mlp if self.swiglu else mlp, name="mlp_in")

        def mlp_out(y: jax.Array) -> jax.Array:
            return linear(dropout(self._activated(y, mode), self.dropout, mode), width, name="mlp_out")

        with hk.name_scope(f"block_{index}"):
            qkv = kernels.lean(attention_in, x, mode)
            q, k, v = (y.reshape(*x.shape[:2], heads, width // heads) for y in jnp.split(qkv, 3, -1))
            y = self.attention(q, k, v, mode).reshape(x.shape)
            x = added(x[:, :wanted], linear(y[:, :wanted], width, name="attention_out"), "attention_scale")
            y = kernels.lean(mlp_in, x, mode)
            return added(x, kernels.lean(mlp_out, y, mode), "mlp_scale")

    def _activated(self, x: jax.Array, mode: Mode) -> jax.Array:
        if not self.swiglu:
            return kernels.gelu(x, self.gelu == "exact", mode)
        gate, values = jnp.split(x, 2, -1)
        return jax.nn.silu(gate) * values

    @property
    def dimensions(self) -> tuple[int, int, int, int]:
        """Width, depth, heads and MLP width."""
        width, depth, heads = SIZES[self.size or "S"]
        width = self.width or width
        return width, self.depth or depth, self.heads or heads, self.mlp or 4 * width

    def check(self, shape: tuple[int, ...]) -> None:
        if any(size % self.patch for size in shape):
            fits = ",".join(str(max(round(size / self.patch), 1) * self.patch) for size in shape)
            raise UserError(
                f"The patch size {self.patch} does not divide the input size {'×'.join(map(str, shape))}. "
                f"Try --data.size={fits}, or change --model.encoder.patch."
            )
        width, _, heads, _ = self.dimensions
        if width % heads and self.width and self.heads:
            raise UserError(f"--model.encoder.heads={heads} must divide the width, {width}.")

    def idle_keys(self) -> dict[str, str]:
        fixed = (
            dict.fromkeys(("grid", "antialias"), "the positions are not learned") if self.positions == "sincos" else {}
        )
        return fixed | ({"gelu": "SwiGLU takes its place"} if self.swiglu else {})

    def resolve(self, shape: tuple[int, ...], origin: "Encoder | None") -> Self:
        """Writes out every dimension, taking the architecture from `origin` if there is one."""
        resolved = self.matched(origin) if origin else self._written_out()
        resolved.check(shape)
        return replace(resolved, grid=self.grid or tuple(size // self.patch for size in shape))

    def matched(self, origin: "Encoder") -> Self:
        """Takes the architecture of pretrained weights. Only the depth may be less than theirs."""
        asked, origin = self._written_out() if self.size else self, origin._written_out()
        taken = {}
        for name in (*_FIXED_BY_WEIGHTS, "depth"):
            ours, theirs = getattr(asked, name), getattr(origin, name)
            if ours == getattr(Encoder, name):
                taken[name] = theirs
            elif ours != theirs and not (name == "depth" and ours < theirs):
                raise UserError(
                    f"model.encoder.{name} is {ours}, but the pretrained weights have {theirs}. "
                    f"Leave the encoder's size unset, give --model.encoder.{name}={theirs}, "
                    "or pass --model.pretrained=none."
                )
        return replace(asked, **taken)

    def _written_out(self) -> Self:
        width, depth, heads, mlp = self.dimensions
        return replace(self, width=width, depth=depth, heads=heads, mlp=mlp)


def _preceded(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.broadcast_to(tokens, (x.shape[0], *tokens.shape)), x], axis=1)
