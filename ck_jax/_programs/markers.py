"""Primitives that tell the splitter what plain JAX could only spell out.

Each also lowers to that plain JAX, so a function that uses them runs anywhere.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec

from ck_jax._internals import (
    Zero,
    apply_primitive,
    bdim_at_front,
    defjvp,
    defjvp2,
    fancy_primitive_batchers,
    lower_fun,
    primitive_jvps,
    register_lowering,
)
from ck_jax._programs import casts, reducers
from ck_jax._programs.dtypes import needs_x64
from ck_jax._programs.shards import entries, varying_like


def _marker(
    name: str, reference: Callable[..., Any], abstract_eval: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(f"ck_{name}")
    primitive.def_impl(partial(apply_primitive, primitive))
    primitive.def_abstract_eval(abstract_eval)
    register_lowering(primitive, partial(_lower, reference))
    fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    return primitive


def _lower(reference: Callable[..., Any], ctx: Any, *values: Any, **params: Any) -> Any:
    with jax.enable_x64(needs_x64(aval.dtype for aval in (*ctx.avals_in, *ctx.avals_out))):
        return lower_fun(reference, multiple_results=False)(ctx, *values, **params)


def _batch(
    primitive: Primitive, axis: Any, args: Sequence[Any], dims: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    """Markers count their axes from the end, so a leading axis changes nothing."""
    if all(dim is None for dim in dims):
        return primitive.bind(*args, **params), None
    args = [
        bdim_at_front(x, dim, axis.size, mesh_axis=axis.explicit_mesh_axis)
        for x, dim in zip(args, dims, strict=True)
    ]
    rank = max(x.ndim for x in args)
    args = [lax.expand_dims(x, range(x.ndim, rank)) for x in args]
    return primitive.bind(*args, **params), 0


# Casts


def _cast_marker(name: str, reference: Callable[..., Any]) -> Primitive:
    return _marker(name, reference, lambda x, dtype: x.update(dtype=dtype, weak_type=False))


_convert_p = _cast_marker("convert", casts.convert)
defjvp(_convert_p, lambda t, x, dtype: t.astype(dtype))


def convert(x: jax.Array, dtype: Any) -> jax.Array:
    """The float `x` as the float `dtype`, rounded once."""
    if casts.needs_two_steps(x.dtype, dtype):
        return _convert_p.bind(x, dtype=jnp.dtype(dtype))
    return lax.convert_element_type(x, dtype)


_round_p = _cast_marker("round_for_good", casts.round_for_good)
defjvp(_round_p, lambda t, x, dtype: t.astype(dtype))


def round_for_good(x: jax.Array, dtype: Any) -> jax.Array:
    """The float32 `x` as a 16-bit float, by a cast that XLA cannot cancel against a later one."""
    return _round_p.bind(x, dtype=jnp.dtype(dtype))


def _saturate_jvp(primals: Any, tangents: Any, *, dtype: Any) -> tuple[jax.Array, Any]:
    y = saturate(primals[0], dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        return y, Zero(jax.typeof(y).to_tangent_aval())
    clamp = partial(casts.clamp_to_float, dtype=dtype)
    return y, jax.jvp(clamp, tuple(primals), tuple(tangents))[1]


_saturate_p = _cast_marker("saturate", casts.saturate)
primitive_jvps[_saturate_p] = _saturate_jvp


def saturate(x: jax.Array, dtype: Any) -> jax.Array:
    """`x` rounded to nearest even and clamped to the finite values of `dtype`."""
    return _saturate_p.bind(x, dtype=jnp.dtype(dtype))


# Correctly rounded division


def _divide(x: jax.Array, y: jax.Array) -> jax.Array:
    ones = jnp.ones_like(x / y)  # `where` needs its cases sharded alike
    # XLA would multiply by the reciprocal of a constant or broadcast divisor, barrier or not.
    return x / jnp.where(jnp.isnan(x * ones), x * ones, y * ones)


def _divide_on_nvidia(x: jax.Array, y: jax.Array) -> jax.Array:
    y = lax.optimization_barrier(y)  # or XLA casts an integer straight to float64, unrounded
    with jax.enable_x64(True):  # XLA's float32 division is approximate there
        return _divide(x.astype(jnp.float64), y.astype(jnp.float64)).astype(x.dtype)


true_divide_p = _marker("true_divide", _divide, lambda x, y: lax.div_p.abstract_eval(x, y)[0])
register_lowering(
    true_divide_p, lower_fun(_divide_on_nvidia, multiple_results=False), platform="cuda"
)
defjvp2(true_divide_p, lambda t, _, x, y: t / y, lambda t, out, x, y: t * (-out / y))


def true_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y` as IEEE 754 defines it, for floats of one type whose shapes broadcast."""
    return true_divide_p.bind(varying_like(x, y), varying_like(y, x))


# Statistics. Kernels compute them in whichever stable way suits their layout.


def _reduced(x: Any, *_: Any, axes: tuple[int, ...]) -> Any:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape, -x.ndim))
    along = (None if axis in axes else entry for axis, entry in enumerate(entries(x), -x.ndim))
    return x.update(shape=shape, sharding=x.sharding.update(spec=PartitionSpec(*along)))


def row_size(x: jax.Array, axes: tuple[int, ...]) -> Any:
    """How many elements a reduction over `axes` covers, as a number to divide by."""
    count = math.prod(x.shape[axis] for axis in axes)
    return float(count) if isinstance(count, int) else count


def _mean(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    return lax.div(x.sum(axes, keepdims=True), jnp.asarray(row_size(x, axes), x.dtype))


def _rough_mean(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The mean less its last bit, or some of its users would fuse the division into an FMA."""
    info = jnp.finfo(x.dtype)
    return lax.reduce_precision(_mean(x, axes=axes), info.nexp, info.nmant - 1)


def _rounded_mean(x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    estimate = _rough_mean(x, axes)
    correction = _rough_mean(x - estimate, axes)
    return estimate + reducers.finite_or_zero(correction)  # an infinite mean stays


def _mean_residual(x: jax.Array, mean: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    """This takes no pass of its own: XLA shares its sums with the other two moments."""
    estimate, count = _rough_mean(x, axes), row_size(x, axes)
    excess = (x - estimate).sum(axes, keepdims=True) - (mean - estimate) * count
    # Over millions of equal values, even the sum of those small differences is rounded.
    return jnp.where(_mean(jnp.square(x - mean), axes=axes) == 0, 0, excess / count)


def _variance(
    x: jax.Array, mean: jax.Array, residual: jax.Array, *, axes: tuple[int, ...]
) -> jax.Array:
    return jnp.maximum(_mean(jnp.square(x - mean), axes=axes) - jnp.square(residual), 0)


def _variance_jvp(
    t: jax.Array, x: jax.Array, mean: jax.Array, residual: jax.Array, *, axes: tuple[int, ...]
) -> jax.Array:
    # The centred values sum to zero, so the mean's tangent drops out. That saves a pass.
    return 2 * _mean((x - mean - residual) * t, axes=axes)


_mean_p = _marker("mean", _mean, _reduced)
_rounded_mean_p = _marker("rounded_mean", _rounded_mean, _reduced)
_mean_residual_p = _marker("mean_residual", _mean_residual, _reduced)
_variance_p = _marker("variance", _variance, _reduced)
defjvp(_mean_p, lambda t, x, axes: _mean(t, axes=axes))
defjvp(_rounded_mean_p, lambda t, x, axes: _mean(t, axes=axes))
defjvp(_mean_residual_p, lambda t, x, mean, axes: _mean(t, axes=axes), lambda t, x, mean, axes: -t)
defjvp(_variance_p, _variance_jvp, None, None)


def mean(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The mean over the negative `axes`, which stay with size 1."""
    return _mean_p.bind(x, axes=axes)


def rounded_mean(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The same, but the float nearest to the mean wherever the values lie close together."""
    return _rounded_mean_p.bind(x, axes=axes)


def mean_residual(x: jax.Array, mean: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """What `mean`, the `rounded_mean` of `x` over the same axes, lacks of the true mean."""
    return _mean_residual_p.bind(x, mean, axes=axes)


def variance(
    x: jax.Array, mean: jax.Array, residual: jax.Array, axes: tuple[int, ...]
) -> jax.Array:
    """The biased variance of `x`, given its `rounded_mean` and `mean_residual`."""
    return _variance_p.bind(x, mean, residual, axes=axes)


def _sum_exp_jvp(t: jax.Array, x: jax.Array, *, axes: tuple[int, ...]) -> jax.Array:
    peak = reducers.finite_or_zero(keep(lax.stop_gradient(x).max(axes, keepdims=True)))
    return (jnp.exp(x - peak) * t).sum(axes).reshape(peak.shape)  # whose transpose is no sum


_sum_exp_p = _marker("sum_exp", partial(reducers.sum_exp, keepdims=True), _reduced)
defjvp(_sum_exp_p, _sum_exp_jvp)


def sum_exp(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`reducers.sum_exp` over the negative `axes`. Its derivative takes the peak as a constant."""
    return _sum_exp_p.bind(x, axes=axes)


# Block maxima


def _block_max(x: jax.Array, *, block: int) -> jax.Array:
    *lead, width = x.shape
    count = -(-width // block)
    padding = [(0, 0)] * len(lead) + [(0, count * block - width)]
    blocks = jnp.pad(x, padding, constant_values=-jnp.inf).reshape(*lead, count, block)
    maxima = jnp.broadcast_to(blocks.max(-1, keepdims=True), blocks.shape)
    return maxima.reshape(*lead, count * block)[..., :width]


_block_max_p = _marker("block_max", _block_max, lambda x, block: x)


def block_max(x: jax.Array, block: int) -> jax.Array:
    """At each element, the maximum of its run of `block` along the last axis. No derivative."""
    return _block_max_p.bind(x, block=block)


# Values that the backward reads rather than recomputes

keep_p = _marker("keep", lambda x, dtype: x, lambda x, dtype: x)
defjvp(keep_p, lambda t, x, dtype: t)


@jax.custom_jvp
def with_tangent_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, whose tangent is that of `source`."""
    return value


with_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def keep(x: jax.Array) -> jax.Array:
    """`x`. If the backward needs it, the forward stores it as it is."""
    return keep_p.bind(x, dtype=jnp.dtype(x.dtype))


@jax.custom_jvp
def as_rsqrt_of(root: jax.Array, x: jax.Array) -> jax.Array:
    """`root`, which is `rsqrt(x)`, with a derivative that needs only `root` to be kept."""
    return root


@as_rsqrt_of.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = primals[0]
    scaled = lax.mul(lax.mul(tangents[1], root), lax.mul(root.dtype.type(-0.5), root))
    return root, lax.mul(scaled, root)
