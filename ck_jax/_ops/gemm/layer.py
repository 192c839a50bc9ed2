"""A product with its epilogue and its rounding: the specification of `ck.gemm`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from ck_jax._backend import Backend
from ck_jax._engine import fused, plain
from ck_jax._engine.anchors import overwritable
from ck_jax._engine.contract import contract
from ck_jax._ops import arguments, rounding
from ck_jax._ops.gemm.operands import Product
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.shards import following
from ck_jax._programs.trace import trace
from ck_jax._rules.sharding import defers_sums


def run(layers: Callable[[], Any], backend: Backend, *, may_transpose: bool = False) -> Any:
    """Returns the result of `layers`, a function that calls `layer`, with its products fused."""
    if backend.name == "xla":
        return layers()
    return fused.run(trace(layers), [], backend, may_transpose=may_transpose)


def layer(
    product: Product,
    backend: Backend,
    epilogue: Callable[..., Any] | None = None,
    out_dtype: Any = None,
    add_to: Any = None,
    out_sharding: Any = None,
) -> Any:
    """Returns `round(epilogue(product))`, or that added to `add_to`. Call it inside `run`."""
    sharding = _sharding(product, out_sharding)
    addend = None if add_to is None else arguments.array(add_to, "add_to")
    if _has_kernel(product, sharding, backend):
        addend = None if addend is None else overwritable(addend)
        accumulators = contract(product.spec, product.factors, sharding)
    else:
        accumulators = plain.accumulators(product.spec, product.factors, sharding)
    seen = list(map(_scaled, accumulators, product.scales))
    y = _apply(epilogue, [lax.squeeze(x, product.vector_axes) for x in seen])
    if addend is not None:
        return added(y, addend, out_dtype)
    integer_op = not is_float(seen[0].dtype)
    return rounding.round_results(y, out_dtype, product.out_dtype, integer_op=integer_op)


def after_activation(
    first: Product,
    activation: Callable[..., Any],
    backend: Backend,
    times_weights: Callable[[Any], Product],
) -> Product:
    """Returns the second product of an MLP, which `times_weights` makes of the hidden layer."""

    def checked(*accumulators: jax.Array) -> Any:
        hidden = activation(*accumulators)
        is_quantized = isinstance(hidden, Quantized)
        return hidden if is_quantized else arguments.array(hidden, "The activation's result")

    # The second product rounds a float16 layer itself, whose gradient may lie beyond float16.
    wide = layer(first, backend, checked, jnp.float32 if first.out_dtype == jnp.float16 else None)
    second = times_weights(rounding.round_results(wide, None, first.out_dtype))
    rounded, *others = second.factors
    if isinstance(wide, Quantized) or not second.spec.multiply == rounded.dtype == "float16":
        return second
    return replace(
        second, factors=[lax.expand_dims(wide, range(rounded.ndim - wide.ndim)), *others]
    )


def check_activation(activation: Any, weights: Any) -> None:
    if not callable(activation):
        raise TypeError(f"activation must be a function, but is a {type(activation).__name__}.")
    checked_function(activation, "activation", weights)


def checked_function(value: Any, name: str, weights: Any) -> Callable[..., Any] | None:
    fn = arguments.function(value, name)
    if fn is not None and isinstance(weights, tuple) and len(weights) == 2:
        arguments.check_takes_pair(fn, name)
    return fn


def _has_kernel(product: Product, sharding: NamedSharding | None, backend: Backend) -> bool:
    if backend.name == "xla" or any(0 in x.shape for x in (product, *product.factors)):
        return False
    is_deferred = sharding is not None and (sharding.spec.unreduced or sharding.spec.reduced)
    if is_deferred or any(defers_sums(jax.typeof(x)) for x in product.factors):
        backend.fall_back("gemm: there is no kernel for reduced or unreduced mesh axes")
        return False
    return True


def _sharding(product: Product, out_sharding: Any) -> NamedSharding | None:
    """Returns `out_sharding` with an entry for each axis of the accumulator."""
    sharding = arguments.sharding(out_sharding, len(product.shape) - len(product.vector_axes))
    if sharding is None:
        return None
    along = list(sharding.spec.partitions)
    for axis in product.vector_axes:
        along.insert(axis, None)
    return sharding.update(spec=sharding.spec.update(partitions=along))


def _scaled(accumulator: jax.Array, scales: Sequence[jax.Array]) -> jax.Array:
    wide = rounding.wide_float(accumulator.dtype)
    for scale in scales:
        accumulator = accumulator.astype(wide) * following(scale, accumulator).astype(wide)
    return accumulator


def _apply(epilogue: Callable[..., Any] | None, products: Sequence[jax.Array]) -> Any:
    if epilogue is None:
        return products[0] if len(products) == 1 else tuple(products)
    try:
        return epilogue(*products)
    except (TypeError, ValueError) as error:
        if len(products) == 2:
            error.add_note(
                "With a pair of weights, the function is given two products, as in "
                "`lambda g, u: act(g) * u`."
            )
        raise


def added(y: Any, c: jax.Array, out_dtype: Any) -> jax.Array:
    """`c + y`, rounded once to the dtype of `c`."""
    y = arguments.array(y, "With add_to, the result")
    if y.shape != c.shape:
        raise ValueError(f"add_to has shape {c.shape}; it must have the result's, {y.shape}.")
    if c.dtype == jnp.bool_:
        raise TypeError("add_to is a bool array; give a float or integer one.")
    if out_dtype is not None and arguments.dtype(out_dtype, "out_dtype") != c.dtype:
        raise ValueError(
            f"out_dtype is {jnp.dtype(out_dtype)}, but add_to gives the result its own dtype, "
            f"{c.dtype}. Leave out_dtype out, or cast add_to."
        )
    if is_float(c.dtype) or is_float(y.dtype):
        wide = rounding.wide_float(c.dtype, y.dtype)
    else:
        wide = c.dtype if c.dtype.itemsize >= 4 else jnp.dtype(jnp.int32)
    total = c.astype(wide) + y.astype(wide)
    return total if wide == c.dtype else rounding.round_to(total, c.dtype)
