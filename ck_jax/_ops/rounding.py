"""The two ends of every op: `round(epilogue(op(prologue(widen(x)))))`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._ops import arguments
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs import markers
from ck_jax._programs.dtypes import is_float


def wide_float(*dtypes: Any) -> np.dtype:
    return jnp.dtype(jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32)


def widen(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Floats in the accumulate type; bools and integers as they are."""
    wide = wide_float(*(x.dtype for x in arrays))
    return [jax.lax.convert_element_type(x, wide) if is_float(x.dtype) else x for x in arrays]


def default_out_dtype(first_input: Any) -> np.dtype:
    """The first input's dtype if that is a float of 16 bits or more, else float32."""
    dtype = jnp.dtype(first_input)
    return dtype if is_float(dtype) and dtype.itemsize >= 2 else jnp.dtype(jnp.float32)


def round_to(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """One rounding to nearest even. Integers and floats of 8 bits saturate."""
    if is_float(dtype) and dtype.itemsize >= 2:
        return markers.convert(x, dtype)
    return markers.saturate(x, dtype)


def round_results(
    results: Any, out_dtype: Any, default: np.dtype, *, integer_op: bool = False
) -> Any:
    """Rounds each float32 or float64 result outside a `Quantized`.

    `out_dtype` is None, one dtype, or a pytree of those that is a prefix of `results`. In an
    `integer_op`, such as an int8 GEMM, a dtype that it names converts integer values too.
    """
    if callable(results):
        raise TypeError(
            f"The epilogue or elementwise function returned a {type(results).__name__}, which is "
            "itself a function or a layer. Pass that one: an instance, and not its class."
        )
    if not jax.tree.leaves(results):
        raise TypeError(
            f"The epilogue or elementwise function returned {results!r}; it must return at least "
            "one array. Does it lack a return statement?"
        )

    def round_subtree(choice: Any, subtree: Any) -> Any:
        dtype = default if choice is None else arguments.dtype(choice, "out_dtype")
        leaves, tree = jax.tree.flatten(subtree, is_leaf=_is_quantized)
        leaves = [_checked_result(y) for y in leaves]

        def round_one(y: Any) -> Any:
            if isinstance(y, Quantized):
                return y.standing_for(dtype if is_float(dtype) else default)
            converts = integer_op and choice is not None and _is_integer_value(y, leaves)
            is_wide = y.dtype in (jnp.float32, jnp.float64)
            return round_to(y, dtype) if is_wide or (converts and y.dtype != dtype) else y

        return jax.tree.unflatten(tree, map(round_one, leaves))

    structure: Any = jax.tree.structure(out_dtype, is_leaf=_is_none)
    try:
        structure.flatten_up_to(results)
    except ValueError:
        actual = jax.tree.structure(results, is_leaf=_is_quantized)
        raise ValueError(
            f"out_dtype is {out_dtype!r}, but the results have the structure {actual}. Give one "
            "dtype, or a pytree of dtypes with that structure."
        ) from None
    return jax.tree.map(round_subtree, out_dtype, results, is_leaf=_is_none)


def _checked_result(y: Any) -> Any:
    if not isinstance(y, Quantized | jax.Array | np.ndarray | np.generic | bool | int | float):
        raise TypeError(f"The function must return arrays, but gave a {type(y).__name__}.")
    return y if isinstance(y, Quantized) else jnp.asarray(y)


def _is_integer_value(y: jax.Array, results: Sequence[Any]) -> bool:
    """Whether `y` is an integer, and no mask or index beside a float or a result of more axes."""
    return jnp.issubdtype(y.dtype, jnp.integer) and not any(
        is_float(other.dtype) or other.ndim > y.ndim for other in results
    )


def _is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def _is_none(x: Any) -> bool:
    return x is None
