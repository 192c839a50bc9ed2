"""`elementwise`, and the two scalar functions that plain JAX lacks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax import _backend
from ck_jax._engine.fused import run_rows
from ck_jax._ops import arguments, rounding
from ck_jax._programs import markers
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.function import free_values
from ck_jax._programs.space import Space
from ck_jax._programs.trace import is_tracing, trace


def elementwise(fn: Callable[..., Any], *arrays: Any, out_dtype: Any = None) -> Any:
    """`round(fn(*widen(arrays)))` as one kernel, and its gradients as another.

    Args:
        fn: a pure function of whole arrays. It may close over more, and return a pytree.
        arrays: its arguments. Floats reach it in float32 (float64 if any is that).
        out_dtype: what float32 and float64 results are rounded to: a dtype, or a pytree of them.
            By default the first array's, if that is a float of 16 bits or more, else float32.
            If no array is a float, it also converts integer results that are not beside a float.
    """
    if not callable(fn):
        raise TypeError(f"elementwise takes a function first, but got a {type(fn).__name__}.")
    if not arrays:
        raise ValueError("elementwise got no array; give one for each argument of the function.")
    inputs = [arguments.array(x, f"Array {k} of elementwise") for k, x in enumerate(arrays)]
    default = rounding.default_out_dtype(inputs[0].dtype)
    integer_op = not any(is_float(x.dtype) for x in inputs)

    def reference(*xs: jax.Array) -> Any:
        results = fn(*rounding.widen(xs))
        return rounding.round_results(results, out_dtype, default, integer_op=integer_op)

    backend = _backend.current()
    if backend.name == "xla" or is_tracing():
        return reference(*inputs)
    return _as_kernel(reference, inputs, backend)


def _as_kernel(fn: Callable[..., Any], inputs: list[jax.Array], backend: _backend.Backend) -> Any:
    traced = trace(fn, *inputs)
    function = traced.function
    shapes = [value.shape for value in function.outputs]
    if any(0 not in shape for shape in shapes):  # or else there is nothing to compute
        read = free_values(function.steps, function.outputs)
        shapes += [x.shape for x in function.inputs[: len(inputs)] if x in read]
    largest = max(shapes, key=lambda shape: (_rough_size(shape), len(shape)), default=())
    return run_rows(traced, inputs, Space(largest or (1,)), backend)


def _rough_size(shape: tuple[Any, ...]) -> int:
    return math.prod(size if isinstance(size, int) else 2 for size in shape)


def _scalar_function(name: str, fn: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    backend = _backend.current()
    if backend.name != "xla" and not is_tracing():
        if backend.demands_kernel:
            return _as_kernel(fn, list(inputs), backend)
        backend.note(f"{name}: alone it is left to XLA, which fuses it with its neighbours")
    return fn(*inputs)


def saturate_cast(x: Any, dtype: Any) -> jax.Array:
    """`x` rounded to nearest even in `dtype`, and clamped to its finite range.

    Infinities are clamped too. NaN stays NaN, or becomes 0 in an integer type. `astype` instead
    gives NaN on overflow to some fp8 types, and truncates to integers.
    """
    x = arguments.array(x, "x")
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else x
    cast = partial(markers.saturate, dtype=arguments.dtype(dtype, "dtype"))
    return _scalar_function("saturate_cast", cast, x)


def unary_divide(x: Any, divider: Any = 1) -> jax.Array:
    """`x / divider`, in the dtype of `x`.

    Floats are divided in float32 (float64 in its own type) by true division, and rounded once.
    Integers are truncated toward zero.

    Args:
        x: a float or integer array.
        divider: an int32 scalar, static or traced. A static 0 is refused.
    """
    x = arguments.array(x, "x")
    if x.dtype == jnp.bool_:
        raise TypeError("unary_divide got a bool array; cast it to a float or integer type.")
    return _scalar_function("unary_divide", _divide, x, _checked_divider(divider, x.dtype))


def _checked_divider(divider: Any, dtype: np.dtype) -> jax.Array:
    if not isinstance(divider, jax.core.Tracer):
        if np.ndim(divider) or not jnp.issubdtype(np.asarray(divider).dtype, jnp.integer):
            raise TypeError(f"divider is {divider!r}; it must be an int32 scalar.")
        value = int(divider)
        low = 1 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -(2**31)
        if value == 0 or not low <= value < 2**31:
            raise ValueError(
                f"divider is {value}; for {dtype} it must be from {low} to {2**31 - 1}, and not 0."
            )
        return jnp.asarray(np.int32(value))
    is_integer = jnp.issubdtype(divider.dtype, jnp.integer)
    fits = jax.typeof(divider).weak_type or (is_integer and jnp.iinfo(divider.dtype).max < 2**31)
    if divider.shape or not (is_integer and fits):
        raise TypeError(
            f"divider is {divider.dtype}{list(divider.shape)}; it must be an int32 scalar."
        )
    return lax.convert_element_type(divider, jnp.int32)


def _divide(x: jax.Array, divider: jax.Array) -> jax.Array:
    if is_float(x.dtype):
        wide = rounding.wide_float(x.dtype)
        return markers.true_divide(x.astype(wide), divider.astype(wide)).astype(x.dtype)
    # At least 32 bits, since the divider need not fit a narrower type.
    wide = x.dtype if x.dtype.itemsize >= 4 else jnp.dtype(jnp.int32)
    if jnp.issubdtype(wide, jnp.signedinteger):
        return lax.div(x.astype(wide), divider.astype(wide)).astype(x.dtype)
    quotient = lax.div(x, jnp.abs(divider).astype(jnp.uint32).astype(wide))
    return jnp.where(divider < 0, -quotient, quotient)
