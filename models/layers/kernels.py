"""Operations that have a faster or leaner form on some platform. Each equals its plain form."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from kireji.common.console import log
from kireji.common.errors import brief
from kireji.common.processor import cpu_has_bfloat16
from kireji.models.mode import Mode

_WORTH_TRANSPOSING = 128
"""The least width at which a kernel gradient is bound by arithmetic, not by memory."""
_SUMMED = 16


def bfloat16_is_faster() -> bool:
    """Tells whether this is a TPU, a GPU since Ampere, or a CPU with bfloat16 instructions."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return cpu_has_bfloat16()
    capability = str(getattr(device, "compute_capability", "8"))
    return not capability[0].isdigit() or float(capability) >= 8


@contextlib.contextmanager
def at_precision(precision: str, mode: Mode) -> Iterator[None]:
    """Traces matmuls at a `train.precision`. Left alone, GPUs and TPUs round the inputs of a float32 matmul."""
    wanted = {"float32": "highest", "auto": "highest", "tf32": "high"}.get(precision)
    with jax.default_matmul_precision(wanted) if wanted and mode.is_on("gpu", "tpu") else contextlib.nullcontext():
        yield


def matmul(x: jax.Array, w: jax.Array, mode: Mode) -> jax.Array:
    """Computes `x @ w` over the last axis of `x`, in the precision of `mode`."""
    if not mode.is_on("cpu"):
        return x.astype(mode.dtype) @ w.astype(mode.dtype)
    rows = x.reshape(-1, len(w)).astype(jnp.float32)
    return _cpu_matmul(rows, w, jnp.bfloat16 if mode.bfloat16 else jnp.float32).reshape(*x.shape[:-1], w.shape[1])


def _product(formula: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """Multiplies in `dtype`, and returns float32."""
    a, b = a.astype(dtype), b.astype(dtype)
    if dtype == jnp.bfloat16 and has_onednn():
        # It would compute a float32 result in float32. The barrier keeps XLA from fusing float32 sums into this one.
        return jax.lax.optimization_barrier(jnp.einsum(formula, a, b)).astype(jnp.float32)
    if formula != "no,io->ni" and b.shape[1] % 1024 == 0 and has_onednn():
        # oneDNN's matmul runs at half speed when the rows of `b` are whole pages apart. Its convolution repacks them.
        return _onednn_conv((a.T if formula == "ni,no->io" else a)[None, None], b[None, None])[0, 0]
    return jnp.einsum(formula, a, b, preferred_element_type=jnp.float32)


def _kernel_gradient(x: jax.Array, g: jax.Array, dtype: Any) -> jax.Array:
    """Computes `x.T @ g`. The bfloat16 path takes no transposed left side, so the narrower is transposed first."""
    if dtype != jnp.bfloat16 or min(x.shape[1], g.shape[1]) < _WORTH_TRANSPOSING:
        return _product("ni,no->io", x, g, dtype)
    if x.shape[1] > g.shape[1]:
        return jax.lax.optimization_barrier(_kernel_gradient(g, x, dtype)).T
    return _product("in,no->io", jax.lax.optimization_barrier(x.astype(dtype).T), g, dtype)


# On a CPU, autodiff's kernel gradient costs a slow transposition, and leaves the fast bfloat16 path.
_cpu_matmul = jax.custom_vjp(functools.partial(_product, "ni,io->no"), nondiff_argnums=(2,))
_cpu_matmul.defvjp(
    lambda x, w, dtype: (_product("ni,io->no", x, w, dtype), (x.astype(dtype), w.astype(dtype))),
    lambda dtype, saved, g: (_product("no,io->ni", g, saved[1], dtype), _kernel_gradient(saved[0], g, dtype)),
)


def plain_conv(x: jax.Array, w: jax.Array, padding: Any = "SAME", dilation: tuple[int, ...] | None = None) -> jax.Array:
    space = "DHW"[5 - x.ndim :]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    return jax.lax.conv_general_dilated(x, w, (1,) * len(space), padding, None, dilation, layout)


@functools.cache
def has_onednn() -> bool:
    """Tells whether XLA runs this process's CPU convolutions on oneDNN, which depends on its version and flags."""
    with ThreadPoolExecutor(1) as thread:  # It knows nothing of the step that is being traced, nor of its mesh.
        device = jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])
        x = jax.ShapeDtypeStruct((3, 3, 8, 8), jnp.float32, sharding=device)
        program = thread.submit(lambda: jax.jit(plain_conv).lower(x, x).compile().as_text() or "").result()
    # A search for "onednn" alone would find this function's name, in the program's source locations.
    return 'custom_call_target="__onednn' in program


def conv(x: jax.Array, w: jax.Array, mode: Mode) -> jax.Array:
    """Applies a stride-1 convolution that keeps the spatial shape."""
    if x.ndim > 3 and mode.is_on("cpu"):
        dtype = jnp.bfloat16 if mode.bfloat16 and has_onednn() else x.dtype  # Eigen is slower in bfloat16.
        return _cpu_conv(x.astype(dtype), w.astype(dtype)).astype(x.dtype)
    return _by_slices(x, w, _margins(w)) if x.ndim == 5 and mode.is_on("plain") else plain_conv(x, w)


Margins = list[tuple[int, int]]


def _margins(w: jax.Array) -> Margins:
    return [((taps - 1) // 2, taps // 2) for taps in w.shape[:-2]]


def _by_slices(x: jax.Array, w: jax.Array, margins: Margins) -> jax.Array:
    """Computes a 3-D convolution as a 2-D one whose channels hold the depth taps, which Eigen runs faster."""
    y = plain_conv(jax.lax.collapse(x, 0, 2), jnp.concatenate(list(w), axis=-1), margins[1:])
    y = jnp.pad(y.reshape(*x.shape[:-1], y.shape[-1]), [(0, 0), margins[0], (0, 0), (0, 0), (0, 0)])
    parts = jnp.split(y, len(w), -1)
    return functools.reduce(jnp.add, (part[:, i : i + x.shape[1]] for i, part in enumerate(parts)))


def _onednn_conv(*arguments: Any, **options: Any) -> jax.Array:
    """Keeps XLA from fusing what follows into the convolution. A bias on a single position would abort the process."""
    return jax.lax.optimization_barrier(plain_conv(*arguments, **options))


def _fastest_conv(x: jax.Array, w: jax.Array, margins: Margins) -> jax.Array:
    return (_onednn_conv if has_onednn() else plain_conv if x.ndim == 4 else _by_slices)(x, w, margins)


def _conv_gradients(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    margins, turned = _margins(w), jnp.flip(w, range(w.ndim - 2)).swapaxes(-1, -2)
    dx = _fastest_conv(g, turned, [margin[::-1] for margin in margins])
    return dx, (_onednn_kernel_gradient if has_onednn() else _eigen_kernel_gradient)(x, g, margins)


def _onednn_kernel_gradient(x: jax.Array, g: jax.Array, margins: Margins) -> jax.Array:
    """Convolves `x` with `g`, with the examples as the channels to sum over, since oneDNN has no such gradient here.

    It needs many of those, so few examples are cut into strips. And it needs a long last axis in the result, so the
    channels of `x` join that axis, where a dilation steps over them.
    """
    (examples, height), channels = g.shape[:2], x.shape[-1]
    strips = max(n for n in range(1, math.ceil(_SUMMED / examples) + 1) if n == 1 or height % n == 0 and height > 2 * n)
    rows, x = height // strips, jnp.pad(x, [(0, 0), *margins, (0, 0)])
    x = jnp.stack([x[:, top : top + rows + sum(margins[0])] for top in range(0, height, rows)], 1)
    x = jnp.moveaxis(x.reshape(examples * strips, *x.shape[2:-2], -1), 0, -1)
    g = jnp.moveaxis(g.reshape(examples * strips, rows, *g.shape[2:]), 0, -2)
    taps = _onednn_conv(x[None], g, "VALID", dilation=(*[1] * (len(margins) - 1), channels))
    return taps.reshape(*(1 + sum(margin) for margin in margins), channels, g.shape[-1])


def _eigen_kernel_gradient(x: jax.Array, g: jax.Array, margins: Margins) -> jax.Array:
    if x.ndim == 4:
        return plain_conv(x.swapaxes(0, 3), jnp.moveaxis(g, 0, 2), margins).transpose(1, 2, 0, 3)
    count, padded = 1 + sum(margins[0]), jnp.pad(g, [(0, 0), margins[0][::-1], (0, 0), (0, 0), (0, 0)])
    taps = jnp.concatenate([padded[:, i : i + x.shape[1]] for i in reversed(range(count))], -1)
    flat = _eigen_kernel_gradient(jax.lax.collapse(x, 0, 2), jax.lax.collapse(taps, 0, 2), margins[1:])
    return jnp.stack(jnp.split(flat, count, -1))


# Autodiff's gradients have other layouts. Inside a loop, as in accumulation, a CPU runs those many times slower.
_cpu_conv = jax.custom_vjp(lambda x, w: _fastest_conv(x, w, _margins(w)))
_cpu_conv.defvjp(lambda x, w: (_fastest_conv(x, w, _margins(w)), (x, w)), _conv_gradients)


def gelu(x: jax.Array, exact: bool, mode: Mode) -> jax.Array:
    if mode.is_on("cpu") and has_onednn():
        # XLA would fuse it into the matmul before it, and hand the activated values to all other readers of `x` too.
        x = jax.lax.optimization_barrier(x)
    # `jax.nn.gelu` goes through erfc, which costs far more than erf.
    return 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2))) if exact else jax.nn.gelu(x)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, mode: Mode) -> jax.Array:
    """Applies softmax attention to `[batch, tokens, heads, head_width]`, fused where cuDNN can run it."""
    if mode.is_on("gpu") and q.dtype == jnp.bfloat16 and cudnn_takes(q.shape[1:]):
        return (fused_attention if mode.first_order else _fused_until_differentiated)(q, k, v)
    return _plain_attention(q, k, v)


def _plain_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=jnp.float32)
    return (jax.nn.softmax(logits).astype(v.dtype) @ v).swapaxes(1, 2)


def fused_attention(q: jax.Array, k: jax.Array, v: jax.Array, implementation: Any = "cudnn") -> jax.Array:
    """Calls cuDNN. Its gradient takes only even numbers of tokens, so an odd one is padded, and the padding masked."""
    attend = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    if not (q.shape[1] % 2 or k.shape[1] % 2):
        return attend(q, k, v)
    queries, keys = (jnp.full(x.shape[0], x.shape[1], jnp.int32) for x in (q, k))
    padded = (jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (q, k, v))
    return attend(*padded, query_seq_lengths=queries, key_value_seq_lengths=keys)[:, : q.shape[1]]


# cuDNN has one gradient and no other derivative. This form takes all of them from the plain kernel.
_fused_until_differentiated = jax.custom_jvp(lambda q, k, v: fused_attention(q, k, v))
_fused_until_differentiated.defjvp(lambda primals, tangents: jax.jvp(_plain_attention, primals, tangents))


@functools.cache
def cudnn_takes(shape: tuple[int, ...]) -> bool:
    """Tells whether cuDNN fuses attention of this shape. Its limits vary with version and GPU, so it tries."""

    def attempt() -> None:
        gradient = jax.grad(lambda x: fused_attention(x, x, x).sum())
        jax.jit(gradient).lower(jax.ShapeDtypeStruct((1, *shape), jnp.bfloat16)).compile()

    try:
        with ThreadPoolExecutor(1) as thread:  # It knows nothing of the step that is being traced, nor of its mesh.
            thread.submit(attempt).result()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        log.info("Attention on %s is not fused, since cuDNN refuses it: %s", shape, brief(error))
        return False
    return True


Parameters = dict[str, jax.Array]


def lean(layer: Callable[[jax.Array], jax.Array], x: jax.Array, mode: Mode) -> jax.Array:
    """Applies `layer`, cheap work that ends in a matmul, and repeats it in the backward pass to save memory."""
    return (hk.remat(layer) if mode.train and mode.is_on("cpu") else layer)(x)


def in_turn(x: jax.Array, parameters: Parameters, mode: Mode) -> tuple[jax.Array, Parameters]:
    """Returns a layer's input and parameters, such that the backward pass takes the parameters' gradients first.

    XLA would take them all at the end, and keep every layer's input and cotangent until then.
    """
    return _in_turn(x, parameters) if mode.train and mode.is_on("cpu") else (x, parameters)


def _note_the_trained(x: Any, parameters: dict[str, Any]) -> tuple[tuple[jax.Array, Parameters], dict[str, None]]:
    values = {name: parameter.value for name, parameter in parameters.items()}
    trained = dict.fromkeys(name for name, parameter in parameters.items() if parameter.perturbed)
    return (x.value, values), trained


def _wait_for_the_trained(trained: dict[str, None], cotangents: tuple[Any, dict[str, Any]]) -> tuple[Any, Any]:
    """Makes the input's gradient wait for those of the trained parameters. A frozen one's is never computed."""
    dx, gradients = cotangents
    for name in trained:
        dx = _after(gradients[name], dx)
    return dx, gradients


def _after(first: Any, x: Any) -> Any:
    """Makes `x` depend on `first`, by a write beyond its end, which is dropped."""
    if any(isinstance(array, SymbolicZero) or not array.size for array in (first, x)):
        return x
    nowhere = tuple(np.full(2, side) for side in x.shape)
    return x.at[nowhere].add(first.ravel()[0].astype(x.dtype), mode="drop")


_in_turn = jax.custom_vjp(lambda x, parameters: (x, parameters))
_in_turn.defvjp(_note_the_trained, _wait_for_the_trained, symbolic_zeros=True)
