"""`einsum` and `dot_general`: their arguments, and their rules for types."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax import _backend
from ck_jax._ops import arguments, rounding
from ck_jax._ops.einsum import labels
from ck_jax._ops.einsum.contract import contract
from ck_jax._ops.gemm.operands import can_multiply, default_dtype
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.staging import staged
from ck_jax._programs.dtypes import is_float

# The algorithms that a kernel computes, each with the type to which it casts float operands.
_ALGORITHMS = {
    "DEFAULT": None,
    "F32_F32_F32": jnp.float32,
    "TF32_TF32_F32": jnp.float32,
    "BF16_BF16_F32": jnp.bfloat16,
    "F16_F16_F32": jnp.float16,
}


@staged("a", "b")
def einsum(
    subscripts: str,
    a: Any,
    b: Any,
    *,
    epilogue: Callable[[jax.Array], Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`round(epilogue(jnp.einsum(subscripts, a, b)))` as one GEMM.

    The operands are read where they lie if the order of their axes allows it. `ck.explain` names
    any array that has to be copied.

    Args:
        subscripts: as in `jnp.einsum`, for two operands.
        a: an array or a `Quantized`.
        b: likewise.
        epilogue: a function of the unrounded result, which has the axes that `subscripts` give it.

    The other arguments, and the result's type, are those of `gemm`.
    """
    a, b = _operand(a, "a"), _operand(b, "b")
    a, b = _promoted(a, b, dtype), _promoted(b, a, dtype)
    contraction = labels.from_subscripts(subscripts, a.shape, b.shape)
    labels.sizes(contraction, a.shape, b.shape)
    epilogue, backend = arguments.function(epilogue, "epilogue"), _backend.current()
    is_exact = not (is_float(a.dtype) or is_float(b.dtype))
    if can_multiply(a, b, dtype) and not (is_exact and _sums_alone(contraction, a, b)):
        return contract(
            ("einsum", "a", "b"),
            contraction,
            a,
            b,
            backend,
            epilogue=epilogue,
            dtype=dtype,
            out_dtype=out_dtype,
            precision=precision,
            out_sharding=out_sharding,
        )
    _leave_to_xla(backend, f"einsum: no kernel computes this from {a.dtype} and {b.dtype}")
    wide = [_widened(_dense(x)) for x in (a, b)]
    y = jnp.einsum(subscripts, *wide, precision=precision, out_sharding=out_sharding)
    return _finished(y, epilogue, out_dtype, default_dtype(a, b))


@staged("lhs", "rhs")
def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    epilogue: Callable[[jax.Array], Any] | None = None,
) -> Any:
    """`lax.dot_general` as one GEMM, with its result type. Flax's `dot_general=` takes this.

    Either operand may be a `Quantized`, which counts as the type that it stands for. `epilogue` is
    a function of the unrounded result, and what it returns is rounded to the result type.
    Devices add partial products in that type too, as they do for `lax.dot_general`.
    """
    lhs, rhs = _operand(lhs, "lhs"), _operand(rhs, "rhs")
    epilogue, backend = arguments.function(epilogue, "epilogue"), _backend.current()

    def plain(lhs: Any, rhs: Any) -> jax.Array:
        options = dimension_numbers, precision, preferred_element_type
        return lax.dot_general(_dense(lhs), _dense(rhs), *options, out_sharding=out_sharding)

    result = jax.eval_shape(plain, lhs, rhs).dtype  # this also checks the arguments
    is_real = is_float(result) or jnp.issubdtype(result, jnp.integer)
    out_dtype = result if is_real else None
    algorithm = _algorithm(precision)
    dtype = _ALGORITHMS.get(algorithm) or _multiply_type(lhs, rhs, result)
    a, b = (x.astype(result) if is_float(result) and _is_unread(x) else x for x in (lhs, rhs))
    is_exact = not (is_float(a.dtype) or is_float(b.dtype))
    fits = is_real and result.itemsize <= 4 if is_exact else is_float(result)
    if not (fits and algorithm in _ALGORITHMS and can_multiply(a, b, dtype)):
        how = "" if algorithm in _ALGORITHMS else f" by {algorithm}"
        _leave_to_xla(
            backend,
            f"dot_general: no kernel computes {result} from {lhs.dtype} and {rhs.dtype}{how}",
        )
        y = plain(lhs, rhs)
        if epilogue is None:
            return y
        return _finished(_widened(y), _with_overflow(epilogue, result), out_dtype, np.dtype("f4"))
    return contract(
        ("dot_general", "lhs", "rhs"),
        labels.from_dimension_numbers(dimension_numbers, a.ndim, b.ndim),
        a,
        b,
        backend,
        epilogue=_with_overflow(epilogue, result),
        dtype=dtype,
        out_dtype=out_dtype,
        precision=precision,
        out_sharding=out_sharding,
        sum_dtype=result if is_float(result) and result.itemsize == 2 else None,
    )


def _operand(x: Any, name: str) -> Any:
    if isinstance(x, Quantized):
        return x
    is_complex = isinstance(x, jax.Array | np.ndarray | np.generic | complex) and np.iscomplexobj(x)
    return jnp.asarray(x) if is_complex else arguments.array(x, name)


def _dense(x: Any) -> jax.Array:
    return x.dequantize().astype(x.dtype) if isinstance(x, Quantized) else x


def _is_unread(x: Any) -> bool:
    """Whether `x` holds bools, or integers that no GEMM kernel reads."""
    return not jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.name not in ("int8", "int4")


def _promoted(x: Any, other: Any, dtype: Any) -> Any:
    """`x`, in the float type of `other` if it is a Python number or a kernel cannot read it.

    With a `dtype` it takes the accumulate type instead, since the GEMM rounds it.
    """
    if isinstance(x, Quantized) or jnp.iscomplexobj(x):
        return x
    leads = is_float(other.dtype) and other.dtype.itemsize > 1
    if not (leads and (x.weak_type or _is_unread(x))):
        return x
    if dtype is None:
        return x.astype(other.dtype)
    return x.astype(rounding.wide_float(arguments.dtype(dtype, "dtype")))


def _sums_alone(contraction: labels.Contraction, a: Any, b: Any) -> bool:
    """Whether an operand is summed over an axis of its own, after which int8 no longer holds it."""
    left, right = (
        {label for label, size in zip(own, x.shape, strict=True) if size != 1}
        for own, x in ((contraction.a, a), (contraction.b, b))
    )
    return not (left ^ right).issubset(contraction.result)


def _algorithm(precision: Any) -> str:
    """The name of the algorithm that `precision` asks for. A mere precision names none."""
    precision = jax.default_matmul_precision.value if precision is None else precision
    if isinstance(precision, lax.DotAlgorithmPreset):
        return precision.name
    is_preset = isinstance(precision, str) and precision in lax.DotAlgorithmPreset.__members__
    return str(precision) if is_preset or isinstance(precision, lax.DotAlgorithm) else "DEFAULT"


def _multiply_type(lhs: Any, rhs: Any, result: np.dtype) -> np.dtype | None:
    """`lax` casts floats of two types to the result's. A float64 result needs float64 sums."""
    are_wide = all(is_float(x) and x.itemsize > 1 for x in (lhs.dtype, rhs.dtype, result))
    return result if result == np.float64 or (are_wide and lhs.dtype != rhs.dtype) else None


def _with_overflow(epilogue: Callable[..., Any] | None, result: np.dtype) -> Any:
    """`epilogue`, followed by the cast of `lax` to a type at whose limits `gemm` would saturate."""
    if is_float(result) and result.itemsize == 1:
        source = jnp.float32
    elif jnp.issubdtype(result, jnp.integer) and result != np.int32:
        source = jnp.int32
    else:
        return epilogue

    def cast(y: Any) -> Any:
        return y.astype(result) if isinstance(y, jax.Array) and y.dtype == source else y

    each = partial(jax.tree.map, cast, is_leaf=lambda y: isinstance(y, Quantized))
    return each if epilogue is None else lambda accumulator: each(epilogue(accumulator))


def _leave_to_xla(backend: _backend.Backend, reason: str) -> None:
    if backend.name != "xla":
        backend.fall_back(reason)


def _widened(x: jax.Array) -> jax.Array:
    """`x` in the accumulate type, which for narrow integers is int32."""
    is_narrow = jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4
    return x.astype(jnp.int32) if is_narrow else rounding.widen([x])[0]


def _finished(y: jax.Array, epilogue: Any, out_dtype: Any, default: np.dtype) -> Any:
    integer_op = jnp.issubdtype(y.dtype, jnp.integer)
    y = y if epilogue is None else epilogue(y)
    return rounding.round_results(y, out_dtype, default, integer_op=integer_op)
