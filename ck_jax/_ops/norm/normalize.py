"""The three norms as one function in plain JAX, which the engine runs as a rows kernel.

Their arithmetic is written in `lax`: each operator of an array would trace a `jit` of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._backend import Backend
from ck_jax._engine.fused import run_rows
from ck_jax._ops import arguments, rounding
from ck_jax._ops.norm.layout import NormLayout
from ck_jax._programs import markers
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.space import Space
from ck_jax._programs.split import split
from ck_jax._programs.trace import Traced, trace

Prologue = Callable[..., jax.Array] | None
Epilogue = Callable[[jax.Array], Any] | None


class NormStats(NamedTuple):
    """A norm's statistics, in the accumulate type and without the normalized axes.

    For `rms_norm`, `mean` is None and `var` is the mean square.
    """

    mean: jax.Array | None
    var: jax.Array
    inv_std: jax.Array


NormStats.__module__ = "ck_jax"


@dataclass(frozen=True)
class Options:
    """The arguments that all three norms take. Only `rms_norm` is not `centred`."""

    centred: bool
    eps: Any
    prologue: Prologue
    epilogue: Epilogue
    out_dtype: Any
    return_input: bool
    return_stats: bool

    def __post_init__(self) -> None:
        arguments.function(self.prologue, "prologue")
        arguments.function(self.epilogue, "epilogue")
        arguments.flag(self.return_input, "return_input")
        arguments.flag(self.return_stats, "return_stats")
        if arguments.array(self.eps, "eps").shape:
            raise TypeError(f"eps has shape {np.shape(self.eps)}; it must be a scalar.")
        if not isinstance(self.eps, jax.core.Tracer) and not 0 <= float(self.eps) < math.inf:
            raise ValueError(f"eps is {self.eps}; it must be finite and not negative.")


def normalize(
    x: Any, lay_out: Callable[[Any], NormLayout], options: Options, backend: Backend
) -> Any:
    """Runs a norm. `lay_out` gives its layout from the shape of the prologue's result."""
    inputs = arguments.arrays(x, "x")
    default = rounding.default_out_dtype(inputs[0].dtype)
    input_dtype = _promoted_float(inputs)
    prologue = trace(partial(_combine, options.prologue), *inputs)
    layout = lay_out(prologue.function.outputs[0].shape)

    is_combined = len(inputs) > 1 or options.prologue is not None
    finish = partial(_finish, layout, options, default, input_dtype, is_combined)
    if backend.name == "xla" or 0 in layout.space.shape:
        return finish(jnp.asarray(prologue(*inputs)[0]))
    if _prologue_fuses(prologue, len(inputs), layout.space, backend):
        traced = trace(lambda *xs: finish(*prologue(*xs)), *inputs)
    else:
        inputs = [jnp.asarray(prologue(*inputs)[0])]
        traced = trace(finish, *inputs)
    return run_rows(traced, inputs, layout.space, backend)


def _promoted_float(inputs: list[jax.Array]) -> np.dtype:
    floats = [x for x in inputs if is_float(x.dtype)]
    if len({x.dtype for x in floats}) == 1:
        return floats[0].dtype
    wide = [x for x in floats if x.dtype.itemsize > 1]  # JAX promotes no type of 8 bits
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*wide) if wide else jnp.dtype(jnp.float32)


def _combine(prologue: Prologue, *inputs: jax.Array) -> jax.Array:
    wide = rounding.wide_float(*(x.dtype for x in inputs))
    if prologue is not None:
        h = arguments.array(prologue(*rounding.widen(inputs)), "The prologue's result")
        return lax.convert_element_type(h, wide)
    try:
        jnp.broadcast_shapes(*(x.shape for x in inputs))
    except ValueError:
        raise ValueError(
            f"The inputs have the shapes {[x.shape for x in inputs]}, which do not broadcast, so "
            "they cannot be summed. Give equal shapes, or a prologue that combines them."
        ) from None
    first, *others = (lax.convert_element_type(x, wide) for x in inputs)
    return sum(others, first)


def _prologue_fuses(prologue: Traced, count: int, space: Space, backend: Backend) -> bool:
    """Returns whether the whole prologue fuses.

    If not, all of it must run first, or the norm itself would fall outside the kernel.
    """
    parts = split(prologue.function, space, count)
    for obstacle in parts.obstacles:
        backend.fall_back(obstacle)
    return not parts.obstacles and prologue.function.outputs[0] in parts.region.placed


def _finish(
    layout: NormLayout,
    options: Options,
    default: np.dtype,
    input_dtype: np.dtype,
    is_combined: bool,
    h: jax.Array,
) -> Any:
    """All that follows the prologue, in plain JAX: the specification of the three norms."""
    row = layout.space.row
    if options.return_input and input_dtype == h.dtype:
        h = markers.keep(h)  # one array for the backward to read, in place of several
    is_rounded = options.return_input and is_combined and input_dtype.itemsize == 2
    grouped = layout.grouped(_as_returned(h, input_dtype) if is_rounded else h)
    stats, residual = _statistics(grouped, row, options)
    # Values of 16 bits differ by far more than the rounding of their mean, if they differ at all.
    # Only a wider result would show that rounding.
    is_narrow = is_rounded or (not is_combined and input_dtype.itemsize <= 2)
    out_dtypes = jax.tree.leaves(options.out_dtype) or [default]
    if is_narrow and all(arguments.dtype(d, "out_dtype").itemsize <= 2 for d in out_dtypes):
        residual = None
    # The short rule takes `eps` as fixed. JAX derives the one for a traced `eps`, which may vary.
    standardize = _standardize.fun if isinstance(options.eps, jax.core.Tracer) else _standardize
    y = layout.scaled(standardize(row, grouped, stats.mean, residual, stats.inv_std), like=h)
    y = y if options.epilogue is None else options.epilogue(y)

    results = [rounding.round_results(y, options.out_dtype, default)]
    if options.return_input:
        results.append(rounding.round_to(h, input_dtype))
    if options.return_stats:
        results.append(jax.tree.map(lambda s: s.squeeze(row), stats))
    return results[0] if len(results) == 1 else tuple(results)


def _as_returned(h: jax.Array, dtype: np.dtype) -> jax.Array:
    """`h` with the value that `return_input` gives, and with its own, unrounded tangent.

    The backward then reads that one array in place of the inputs, at the forward's very point.
    """
    return markers.with_tangent_of(
        markers.keep(markers.round_for_good(h, dtype)).astype(h.dtype), h
    )


def _statistics(
    x: jax.Array, row: tuple[int, ...], options: Options
) -> tuple[NormStats, jax.Array | None]:
    """The statistics of each row, and what their mean lacks of the true one."""
    if options.centred:
        mean = markers.keep(markers.rounded_mean(x, row))
        residual = markers.keep(markers.mean_residual(x, mean, row))
        var = markers.variance(x, mean, residual, row)
    else:
        mean, residual, var = None, None, markers.mean(lax.mul(x, x), row)
    padded = lax.add(var, jnp.asarray(options.eps, x.dtype))
    # Squares that overflowed would scale the row to 0, and those that underflowed to infinity.
    # The root of a negative number makes it NaN instead.
    tiny, infinity = jnp.finfo(x.dtype).tiny, x.dtype.type(np.inf)
    in_range = lax.bitwise_and(lax.ge(padded, tiny), lax.lt(padded, infinity))
    root = markers.keep(lax.rsqrt(lax.select(in_range, padded, lax.full_like(padded, -1))))
    inv_std = markers.keep(markers.as_rsqrt_of(root, padded))  # so that the variance is not kept
    return NormStats(mean, var, inv_std), residual


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _standardize(
    row: tuple[int, ...],
    x: jax.Array,
    mean: jax.Array | None,
    residual: jax.Array | None,
    inv_std: jax.Array,
) -> jax.Array:
    """`x` less its mean, over its standard deviation. The statistics must be those of `x`."""
    y = lax.mul(x if mean is None else lax.sub(x, mean), inv_std)
    return y if residual is None else lax.sub(y, lax.mul(residual, inv_std))  # which is an FMA


@_standardize.defjvp
def _(row: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The whole derivative by `x`, that through the statistics included.

    Its transpose needs one pass for the row's sums, and then an FMA an element for each of them.
    """
    (_, mean, _, inv_std), t = primals, tangents[0]
    y = _standardize(row, *primals)
    share = lax.div(inv_std, jnp.asarray(-markers.row_size(y, row), y.dtype))

    def row_term(terms: jax.Array) -> jax.Array:
        return lax.mul(terms.sum(row, keepdims=True), share)

    along_y = lax.mul(y, row_term(lax.mul(y, t)))
    if mean is None:
        return y, lax.add(lax.mul(t, inv_std), along_y)
    return y, lax.add(along_y, lax.add(row_term(t), lax.mul(t, inv_std)))
