"""Translates a JAX function of one example into ONNX nodes that take a batch of any length.

Whatever does not depend on the input is computed here, and becomes a constant. Every other value gets a leading batch
axis, so the examples cannot affect each other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from kireji.common.errors import UserError
from kireji.training.inference.exports.steps import Ops, Value

Shape = tuple[int, ...]
_ELEMENTWISE = {
    **{name: name.title() for name in "add sub mul div neg max min pow abs sign exp log sqrt tanh erf".split()},  # noqa: SIM905
    **{name: name.title() for name in "sin cos tan atan floor ceil and or xor not".split()},  # noqa: SIM905
    "logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual",
}  # fmt: skip
_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "max", "min", "prod")}
_IN_OTHER_TERMS: dict[str, Callable[..., Any]] = {
    "add_any": lambda a, b: a + b,
    "ne": lambda a, b: ~(a == b),
    "square": lambda x: x * x,
    "integer_pow": lambda x, y: functools.reduce(jnp.multiply, [x] * y) if y > 0 else x ** float(y),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "erfc": lambda x, **_: 1 - jax.lax.erf(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "exp2": lambda x, **_: jnp.exp(math.log(2) * x),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "reduce_or": lambda x, axes, **_: x.astype(float).max(axes) > 0,
    "reduce_and": lambda x, axes, **_: x.astype(float).min(axes) > 0,
    "argmin": lambda x, axes, index_dtype: jax.lax.argmax(-x, axes[0], index_dtype),
    "stack": lambda *xs, axis: jnp.concatenate([jnp.expand_dims(x, axis) for x in xs], axis),
    "unstack": lambda x, axis: [jax.lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])],
    "split": lambda x, sizes, axis: [
        jax.lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ],
}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat", "remat2")
_RESHAPES = ("reshape", "squeeze", "stop_gradient", "copy", "name")
_MOVES = {
    "gather": (0,),
    "dynamic_slice": (0,),
    "tile": (0,),
    "pad": (0, 1),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
}
"""Operations that only move values, with the places of those values among their operands."""


@dataclass(frozen=True)
class Batched:
    """A value of `shape` for each example. The tensor `name` holds them as `[batch, *stored]`."""

    name: Value
    shape: Shape
    dtype: Any
    stored: Shape


def translate(ops: Ops, function: Callable[..., Any], inputs: Value, shape: Shape) -> Any:
    """Adds the nodes of `function`, which takes float32 `[1, *shape]` and gives a tree of `[1, ...]` arrays."""
    translator = _Translator(ops, inputs)
    results = translator.traced(function, Batched(inputs, (1, *shape), np.float32, shape))
    return jax.tree.map(lambda x: translator.tensor(x, x.shape[1:], batched=True), results)


class _Translator:
    """Has a method for each JAX primitive that needs more than a table. It is named after that, with an underscore."""

    def __init__(self, ops: Ops, inputs: Value) -> None:
        self.ops, self.batch = ops, ops.Shape(inputs, end=1)

    def traced(self, function: Callable[..., Any], *arguments: Any) -> Any:
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments)
        program, results = jax.make_jaxpr(function, return_shape=True)(*shapes)
        return jax.tree.unflatten(jax.tree.structure(results), self.called(program, arguments))

    def called(self, program: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = dce_jaxpr(getattr(program, "jaxpr", program), True, instantiate=True)[0]
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *arguments], strict=True)
        )

        def read(variable: Any) -> Any:
            aval = variable.aval
            return np.asarray(variable.val, aval.dtype) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            results = self.applied(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, results if equation.primitive.multiple_results else [results], strict=True)
        return list(map(read, jaxpr.outvars))

    def applied(self, equation: Any, operands: list[Any]) -> Any:
        name, params, out = equation.primitive.name, equation.params, equation.outvars[0].aval
        if name in _CALLS:
            return self.called(params.get("jaxpr") or params["call_jaxpr"], operands)
        if name == "scan":
            return self.traced(functools.partial(_unrolled, **params), *operands)
        if not any(isinstance(x, Batched) for x in operands):
            return equation.primitive.bind(*operands, **params)
        if name in _RESHAPES and not params.get("dimensions" if name == "reshape" else ""):
            return replace(operands[0], shape=out.shape)
        if name in _IN_OTHER_TERMS:
            return self.traced(functools.partial(_IN_OTHER_TERMS[name], **params), *operands)
        if name in _ELEMENTWISE:
            return self.elementwise(out, getattr(self.ops, _ELEMENTWISE[name]), *operands)
        if name in _REDUCTIONS:
            reduce = functools.partial(self.ops.apply, _REDUCTIONS[name], keepdims=0)
            return self.along(out, operands[0], params["axes"], reduce)
        method = getattr(self, f"_{name}".replace("-", "_"), None)
        if result := method and method(out, *operands, **params):
            return result
        if name in _MOVES and all(n in _MOVES[name] for n, x in enumerate(operands) if isinstance(x, Batched)):
            return self.moved(equation, operands, _MOVES[name])
        raise UserError(f"This model cannot be written as ONNX, for its `{name}` step. Use --format=saved_model.")

    def tensor(self, x: Any, shape: Shape, batched: bool = False) -> Any:
        """Returns `[batch, *shape]`. A constant lacks the batch axis, and is left to broadcasting, unless `batched`."""
        if isinstance(x, Batched):
            return x.name if x.stored == shape else self.ops.Reshape(x.name, [-1, *shape])
        x = np.asarray(x).reshape(shape)
        return self.ops.Expand(x, self.ops.Concat(self.batch, np.ones(x.ndim, np.int64), axis=0)) if batched else x

    def elementwise(self, out: Any, operator: Callable[..., Value], *operands: Any) -> Batched:
        # The batch takes the place of a leading 1 wherever it can. Runtimes recognise their patterns in that form.
        first, rank = int(out.shape[:1] == (1,)), len(out.shape)
        tensors = (self.tensor(x, (x.shape or (1,) * rank * isinstance(x, Batched))[first:]) for x in operands)
        return Batched(operator(*tensors), out.shape, out.dtype, out.shape[first:])

    def along(self, out: Any, x: Batched, axes: Sequence[int], operator: Callable[..., Value]) -> Batched:
        """Applies an operator that takes a tensor, and the axes that it changes."""
        if not len(axes):
            return x
        first = int(x.shape[0] == 1 and 0 not in axes)
        name = operator(self.tensor(x, x.shape[first:]), [int(axis) + 1 - first for axis in axes])
        return Batched(name, out.shape, out.dtype, out.shape[first:])

    def moved(self, equation: Any, operands: list[Any], moving: Shape) -> Batched:
        """Runs an operation on the numbers of its values, and gathers by the result."""
        data, params, out = [operands[n] for n in moving], dict(equation.params), equation.outvars[0].aval
        sizes = [math.prod(x.shape) for x in data]
        for n, end, size in zip(moving, np.cumsum(sizes), sizes, strict=True):
            operands[n] = np.arange(end - size, end, dtype=np.int32).reshape(operands[n].shape)
        if params.get("fill_value") is not None:
            data.append(np.array(params["fill_value"], out.dtype))
            params["fill_value"], sizes = sum(sizes), [*sizes, 1]
        places = np.asarray(equation.primitive.bind(*operands, **params), np.int64)
        joined = self.ops.Concat(*(self.tensor(x, (n,), True) for x, n in zip(data, sizes, strict=True)), axis=1)
        return Batched(self.ops.Gather(joined, places, axis=1), out.shape, out.dtype, out.shape)

    def _convert_element_type(self, out: Any, x: Batched, **_: Any) -> Batched:
        return replace(x, name=self.ops.cast(x.name, out.dtype), dtype=out.dtype)

    def _round(self, out: Any, x: Batched, rounding_method: Any) -> Batched:
        if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            return self.elementwise(out, self.ops.Round, x)
        return self.traced(lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)

    def _rem(self, out: Any, a: Any, b: Any) -> Batched:
        return self.elementwise(out, functools.partial(self.ops.Mod, fmod=1), a, b)

    def _scatter_mul(self, out: Any, x: Any, places: Any, factors: Any, **params: Any) -> Batched | None:
        """Scales fixed places by fixed factors, as the flip of a vector does."""
        if isinstance(places, Batched) or isinstance(factors, Batched):
            return None
        scales = jax.lax.scatter_mul_p.bind(np.ones(out.shape, out.dtype), places, factors, **params)
        return self.elementwise(out, self.ops.Mul, x, scales)

    def _scatter_add(self, out: Any, x: Any, places: Any, terms: Any, **params: Any) -> Batched | None:
        if isinstance(places, Batched) or isinstance(terms, Batched):
            return None
        offsets = jax.lax.scatter_add_p.bind(np.zeros(out.shape, out.dtype), places, terms, **params)
        return self.elementwise(out, self.ops.Add, x, offsets)

    def _select_n(self, out: Any, chosen: Any, *cases: Any) -> Batched | None:
        return self.elementwise(out, self.ops.Where, chosen, *cases[::-1]) if chosen.dtype == bool else None

    def _broadcast_in_dim(self, out: Any, x: Batched, broadcast_dimensions: Shape, **_: Any) -> Batched:
        sides = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = replace(x, shape=tuple(sides.get(axis, 1) for axis in range(len(out.shape))))
        if x.shape == out.shape:
            return x
        return self.elementwise(out, lambda x: self.ops.Expand(x, out.shape[out.shape[0] == 1 :]), x)

    def _transpose(self, out: Any, x: Batched, permutation: Shape) -> Batched:
        if sorted(long := [axis for axis in permutation if x.shape[axis] > 1]) == long:
            return replace(x, shape=out.shape)
        axes = permutation[x.shape[0] == 1 and permutation[0] == 0 :]
        return self.along(out, x, axes, lambda x, axes: self.ops.Transpose(x, perm=[0, *axes]))

    def _concatenate(self, out: Any, *parts: Any, dimension: int) -> Batched:
        first = int(out.shape[0] == 1 and dimension > 0)
        tensors = (self.tensor(x, x.shape[first:], batched=True) for x in parts if x.shape[dimension])
        return Batched(self.ops.Concat(*tensors, axis=dimension + 1 - first), out.shape, out.dtype, out.shape[first:])

    def _slice(self, out: Any, x: Batched, start_indices: Shape, limit_indices: Shape, strides: Any) -> Batched:
        axes = np.flatnonzero(np.not_equal(x.shape, out.shape))
        starts, ends, steps = np.array([start_indices, limit_indices, strides or [1] * len(x.shape)], np.int64)[:, axes]
        return self.along(out, x, axes.tolist(), lambda x, axes: self.ops.Slice(x, starts, ends, axes, steps))

    def _rev(self, out: Any, x: Batched, dimensions: Shape) -> Batched:
        back = np.full(len(dimensions), -1)
        return self.along(out, x, dimensions, lambda x, axes: self.ops.Slice(x, back, back * 2**62, axes, back))

    def _pad(self, out: Any, x: Any, value: Any, padding_config: Any) -> Batched | None:
        if isinstance(value, Batched) or np.any((margins := np.array(padding_config, np.int64))[:, 2]):
            return None
        axes = np.flatnonzero(margins.any(1))
        return self.along(out, x, axes.tolist(), lambda x, at: self.ops.Pad(x, margins[axes, :2].T.ravel(), value, at))

    def _argmax(self, out: Any, x: Batched, axes: Shape, **_: Any) -> Batched:
        return self.along(
            out, x, axes, lambda x, at: self.ops.cast(self.ops.ArgMax(x, axis=at[0], keepdims=0), out.dtype)
        )

    def _cumsum(self, out: Any, x: Batched, axis: int, reverse: bool) -> Batched:
        return self.along(out, x, [axis], lambda x, axes: self.ops.CumSum(x, axes[0], reverse=int(reverse)))

    def _dot_general(self, out: Any, a: Any, b: Any, dimension_numbers: Any, **_: Any) -> Batched:
        (summed_a, summed_b), (shared_a, shared_b) = dimension_numbers

        def grouped(x: jax.Array, shared: Shape, summed: Shape, is_left: bool) -> jax.Array:
            free = [axis for axis in range(x.ndim) if axis not in (*shared, *summed)]
            groups = [shared] * bool(shared) + ([free, summed] if is_left else [summed, free])
            sides = [math.prod(x.shape[axis] for axis in group) for group in groups]
            return x.transpose([axis for group in groups for axis in group]).reshape(sides).astype(out.dtype)

        a, b = self.traced(
            lambda a, b: (grouped(a, shared_a, summed_a, True), grouped(b, shared_b, summed_b, False)), a, b
        )
        product = self.ops.MatMul(self.tensor(a, a.shape), self.tensor(b, b.shape))
        return Batched(product, out.shape, out.dtype, (*a.shape[:-1], b.shape[-1]))

    def _conv_general_dilated(self, out: Any, x: Any, w: Any, **params: Any) -> Batched | None:
        if isinstance(w, Batched) or params["batch_group_count"] > 1:
            return None
        layout, kernel_layout, out_layout = params["dimension_numbers"]
        x = self.traced(lambda x: x.transpose(layout[0], *layout[2:], layout[1]), x)
        margins = np.array(params["padding"])
        if max(params["lhs_dilation"]) > 1 or margins.min() < 0:
            gaps = [(*margin, step - 1) for margin, step in zip(params["padding"], params["lhs_dilation"], strict=True)]
            x, margins = self.traced(lambda x: jax.lax.pad(x, 0.0, [(0, 0, 0), *gaps, (0, 0, 0)]), x), 0 * margins
        options = {"strides": params["window_strides"], "dilations": params["rhs_dilation"]}
        options |= {"pads": margins.T.ravel().tolist(), "group": params["feature_group_count"]}
        order = (out_layout[0], *out_layout[2:], out_layout[1])
        kernel, shape = np.transpose(np.asarray(w), kernel_layout), tuple(out.shape[axis] for axis in order)
        y = self.channels_first(x, shape, lambda x: self.ops.Conv(x, kernel, **options))
        return self.traced(lambda y: y.transpose(np.argsort(order)), y)

    def _reduce_window_max(self, out: Any, x: Batched, **window: Any) -> Batched | None:
        return self.pooled(out, x, self.ops.MaxPool, **window)

    def _reduce_window_sum(self, out: Any, x: Batched, **window: Any) -> Batched | None:
        def summed(x: Value, **options: Any) -> Value:
            size = float(math.prod(window["window_dimensions"]))
            return self.ops.Mul(self.ops.AveragePool(x, count_include_pad=1, **options), size)

        return self.pooled(out, x, summed, **window)

    def pooled(self, out: Any, x: Batched, operator: Callable[..., Value], **window: Any) -> Batched | None:
        sides, strides, margins = window["window_dimensions"], window["window_strides"], np.array(window["padding"])
        if max(sides[0], sides[-1], strides[0], strides[-1], *window["base_dilation"], *window["window_dilation"]) > 1:
            return None
        options = {"kernel_shape": sides[1:-1], "strides": strides[1:-1], "pads": margins[1:-1].T.ravel().tolist()}
        return self.channels_first(x, out.shape, functools.partial(operator, **options))

    def channels_first(self, x: Batched, shape: Shape, operator: Callable[[Value], Value]) -> Batched:
        """Applies an operator of `[images, channels, *space]` to `[images, *space, channels]`, giving `shape`."""
        last = len(shape) - 1
        y = operator(self.ops.Transpose(self.tensor(x, x.shape[1:]), perm=[0, last, *range(1, last)]))
        y = self.ops.Transpose(y, perm=[0, *range(2, last + 1), 1])
        if shape[0] == 1:
            return Batched(y, shape, x.dtype, shape[1:])
        return Batched(self.ops.Reshape(y, [-1, *shape]), shape, x.dtype, shape)


def _unrolled(*operands: jax.Array, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[jax.Array]:
    """Does a `scan` step by step."""
    ranks = zip(operands, jaxpr.in_avals, strict=True)
    sliced = [x.ndim > aval.ndim for x, aval in ranks]
    carried = params["num_carry"] if "num_carry" in params else len(params["ft_out"].unpack()[0])
    whole = [x for x, is_sliced in zip(operands, sliced, strict=True) if not is_sliced]
    constants, carry, rows = whole[: len(whole) - carried], whole[len(whole) - carried :], list[Any]()
    for step in range(length)[:: -1 if reverse else 1]:
        results = jaxpr_as_fun(jaxpr)(*constants, *carry, *(x[step] for x in operands[len(whole) :]))
        carry, rows = results[:carried], [*rows, results[carried:]]
    return [*carry, *map(jnp.stack, zip(*rows[:: -1 if reverse else 1], strict=True))]
