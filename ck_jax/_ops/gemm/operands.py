"""From the arguments of `ck.gemm` to a bare product: its shapes, its types and its scales."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._backend import Backend
from ck_jax._engine.scaling import spread
from ck_jax._ops import arguments, rounding
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._plan.conv.windows import Windows
from ck_jax._plan.gemm.spec import ONE_BLOCK, SCALE_STEP, GemmSpec, exceeds_float16
from ck_jax._programs import dtypes
from ck_jax._programs.dtypes import HALVES, bits, is_float
from ck_jax._programs.program import identity
from ck_jax._rules.autodiff import forward_only

_WIDE_TYPES = ("float64", "float32", "float16", "bfloat16")
_NARROW_TYPES = (*dtypes.FP8_TYPES, "int8", "int4")
_QUANTIZED_TYPES = (*_NARROW_TYPES, "uint8", "uint4", "float4_e2m1fn")

# Kernels read these as they are stored. Any others become float32 first.
_SCALE_TYPES = ("float32", *dtypes.HALVES, *dtypes.FP8_TYPES, "float8_e8m0fnu")
_ZERO_POINT_TYPES = ("float32", *dtypes.HALVES, "int4", "uint4", "int8", "uint8", "int32")

# The precisions that let float32 be multiplied as TensorFloat-32, as XLA does; and the others.
_FAST = ("default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")
_FAST_PRESETS = ("DEFAULT", "TF32_TF32_F32", "BF16_BF16_F32")
_EXACT = ("highest", "float32")


@dataclass(frozen=True)
class Product:
    """`a @ b`, with every array at the accumulator's rank, which is 2 or more."""

    spec: GemmSpec  # its epilogue is the identity
    factors: list[Any]
    scales: list[list[jax.Array]]  # for each accumulator, those that are constant along K
    shape: tuple[Any, ...]  # of an accumulator
    vector_axes: tuple[int, ...]  # those of its axes that stand for no axis of a 1-D operand
    out_dtype: np.dtype  # by default


@dataclass(frozen=True)
class _Operand:
    """One matrix as it is stored.

    A scale with a `block` is laid out as the values are; any other, as the accumulator is.
    """

    values: Any
    scale: jax.Array | None = None
    block: int = 0  # values of K that share a scale, if the main loop applies it
    is_quantized: bool = False
    columns: int = 1  # that share a scale
    zero_point: jax.Array | None = None
    group_index: jax.Array | None = None
    indexed: Literal["k", "n"] | None = None

    @property
    def scales_first(self) -> bool:
        """Whether sums cannot take its scales, or bfloat16 its values less their zero points."""
        if self.block % SCALE_STEP or self.zero_point is None:
            return self.block % SCALE_STEP != 0
        types = self.values.dtype, self.zero_point.dtype
        if any(map(is_float, types)):
            return True
        values, zeros = map(jnp.iinfo, types)
        return max(values.max - zeros.min, zeros.max - values.min) > 256


def product(
    a: Any,
    b: Any,
    backend: Backend,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: Any = None,
    precision: Any = None,
    split_k: Any = None,
    deterministic: bool = True,
    names: tuple[str, str] = ("a", "b"),
    windows: Windows | None = None,
) -> Product:
    """Checks the arguments."""
    dtype = _checked_dtype(dtype)
    a = _checked(a, names[0], dtype)
    bs = _checked_right(b, names[1], dtype)
    shapes = windows.as_matrices(a.shape, bs[0].shape) if windows else [a.shape, bs[0].shape]
    shape = _accumulator_shape(shapes[0], shapes[1], transpose_a, transpose_b, names)
    vector_axes = tuple(len(shape) + axis for axis, x in ((-2, a), (-1, bs[0])) if x.ndim == 1)
    a_k, b_k = -2 if transpose_a else -1, -1 if transpose_b else -2

    lay_out = partial(_operand, rank=len(shape), backend=backend)
    as_left = partial(lay_out, k_axis=a_k, transposed=transpose_a, is_left=True)
    as_right = partial(lay_out, k_axis=b_k, transposed=transpose_b, is_left=False)
    left = as_left(_frozen_if_narrow(a, names[0]))
    rights = [as_right(_frozen_if_narrow(x, names[1])) for x in bs]
    types = [_cast_type(x, dtype) for x in (left, rights[0])]
    multiply = _multiply_type(types, [left.is_quantized, rights[0].is_quantized])
    if multiply is None:
        raise TypeError(
            f"Cannot multiply {names[0]} of {types[0]} by {names[1]} of {types[1]}. Give two "
            "floats, two int8 arrays, or a float of 16 bits or more with int8 or int4."
        )
    right = rights[0]
    if multiply in ("int8", "float8") and (right.zero_point is not None or right.scales_first):
        multiply = "bfloat16"
    if dtype is None:
        advise_on_promotion(backend, a, bs[0], multiply, "Pass dtype=jnp.{}")
    widens = right.scales_first and exceeds_float16(multiply, jnp.result_type(right.scale).name)
    multiply = "float32" if widens else multiply
    has_k_scales = bool(left.block or right.block)
    accumulate = "int32" if multiply == "int8" and not has_k_scales else "float32"
    # What was dequantized is float32, but the caller has not agreed to round it.
    is_float32 = any(not isinstance(x, Quantized) and x.dtype == np.float32 for x in (a, bs[0]))
    spec = GemmSpec(
        multiply,
        identity("float64" if multiply == "float64" else accumulate, len(bs)),
        transpose_a,
        transpose_b,
        gating="pair" if len(bs) == 2 else None,
        tf32=allows_tf32(precision)
        and multiply == "float32"
        and (is_float32 or widens or str(dtype) == multiply),
        a_scale_block=left.block,
        b_scale_block=right.block,
        b_scale_columns=right.columns,
        has_zero_points=right.zero_point is not None,
        group_index=right.indexed,
        scales_first=right.scales_first,
        split_k=_checked_split(split_k),
        deterministic=deterministic,
        windows=windows,
    )
    operands = (left, *rights)
    factors = [x.values for x in operands] + [x.scale for x in operands if x.block]
    factors += [x.zero_point for x in rights if x.zero_point is not None]
    factors += [x.group_index for x in rights if x.indexed]
    scales = [[x.scale for x in (left, y) if x.scale is not None and not x.block] for y in rights]
    out_dtype = default_dtype(a, bs[0]) if dtype is None else dtype
    return Product(spec, factors, scales, shape, vector_axes, out_dtype)


def summed_in(sum_dtype: Any, bare: Product) -> Product:
    """`bare`, with `sum_dtype` as the type of its sums across devices if that saves bytes."""
    if sum_dtype is None:
        return bare
    name, accumulate = arguments.dtype(sum_dtype, "sum_dtype").name, bare.spec.accumulate
    if not is_float(name) or bits(name) < 16:
        raise TypeError(f"sum_dtype is {name}; give a float type of 16 bits or more, or None.")
    # Before its scales are applied, a quantized product may lie far outside float16's range.
    overflows = name == "float16" and any(bare.scales)
    if overflows or not is_float(accumulate) or bits(name) >= bits(accumulate):
        return bare
    return replace(bare, spec=replace(bare.spec, sum_dtype=name))


def advise_on_promotion(backend: Backend, a: Any, b: Any, multiply: str, remedy: str) -> None:
    """Tells `explain` if the other operand makes a 16-bit one be multiplied in a wider type.

    `remedy` is formatted with the name of the 16-bit type.
    """
    types = [x.dtype.name for x in (a, b) if not isinstance(x, Quantized)]
    halves = [name for name in types if name in HALVES]
    if halves and len(set(types)) == 2 and multiply in ("float32", "float64"):
        backend.advise(
            f"gemm: the operands are {types[0]} and {types[1]}, so the product is {multiply}, "
            f"which is slower. {remedy.format(halves[0])} to multiply in 16 bits."
        )


def default_dtype(a: Any, b: Any) -> np.dtype:
    """The float type that `a` has or stands for, or else the one that `b` stands for."""
    borrows = a.dtype.name not in _WIDE_TYPES and isinstance(b, Quantized)
    return rounding.default_out_dtype(b.dtype if borrows else a.dtype)


def _checked(x: Any, name: str, dtype: np.dtype | None = None) -> Any:
    """`x` as an array or a `Quantized`."""
    if not isinstance(x, Quantized):
        x = arguments.array(x, name)
        if dtype is not None and dtype.itemsize == 1 and is_float(x.dtype):
            x = x.astype(dtype)
    elif x.values.dtype.name not in (*_QUANTIZED_TYPES, *_WIDE_TYPES):
        raise TypeError(
            f"{name} is a Quantized with values of {x.values.dtype}; give them one of the types "
            f"{', '.join(_QUANTIZED_TYPES)}. Quantized.from_checkpoint unpacks packed words."
        )
    if not x.ndim:
        raise ValueError(f"{name} is a scalar; it must have at least one axis.")
    return jax.tree.map(jnp.asarray, x)


def _frozen_if_narrow(x: Any, name: str) -> Any:
    """`x`, which refuses a derivative if it is quantized or has 8 bits."""
    if not isinstance(x, Quantized) and x.dtype.itemsize > 1:
        return x
    refusal = (
        f"{name} is quantized or has 8 bits, so the GEMM has no derivative by it. Differentiate by "
        "the other operand only, or apply jax.lax.stop_gradient to this one."
    )
    return jax.tree.map(lambda leaf: forward_only(leaf, refusal), x)


def _checked_right(b: Any, name: str, dtype: np.dtype | None) -> list[Any]:
    if not isinstance(b, tuple):
        return [_checked(b, name, dtype)]
    if len(b) != 2:
        raise ValueError(f"{name} is a tuple of {len(b)}; give one array, or a pair.")
    pair = [_checked(x, name, dtype) for x in b]
    first, second = map(_description, pair)
    if first != second:
        error = ValueError if pair[0].shape != pair[1].shape else TypeError
        raise error(f"{name} is a pair of {first} and {second}; the two must be alike.")
    return pair


def _description(x: Any) -> str:
    if isinstance(x, Quantized):
        optional = {"zero_point": x.zero_point, "group_index": x.group_index}
        given = [_description(x.values), _description(x.scale), f"block={x.block}"]
        given += [f"{name}={_description(y)}" for name, y in optional.items() if y is not None]
        return f"Quantized({', '.join(given)})"
    return f"{x.dtype}{list(x.shape)}"


def _checked_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    dtype = arguments.dtype(dtype, "dtype")
    if dtype.name not in (*_WIDE_TYPES, *dtypes.FP8_TYPES):
        raise TypeError(f"dtype is {dtype}; give a float type to multiply in, such as bfloat16.")
    return dtype


def _checked_split(split_k: Any) -> int | None:
    if split_k is not None and arguments.integer(split_k, "split_k") < 1:
        raise ValueError(f"split_k is {split_k}; give a positive number of parts, or None.")
    return None if split_k is None else int(split_k)


def allows_tf32(precision: Any) -> bool:
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return all([allows_tf32(precision[0]), allows_tf32(precision[1])])
    if isinstance(precision, lax.Precision):
        return precision != lax.Precision.HIGHEST
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if not isinstance(name, str) or name not in (
        *_FAST,
        *_EXACT,
        *lax.DotAlgorithmPreset.__members__,
    ):
        raise ValueError(
            f"precision is {precision!r}; give None, 'default', 'high', 'highest', a "
            "jax.lax.Precision or a jax.lax.DotAlgorithmPreset."
        )
    return name in (*_FAST, *_FAST_PRESETS)


def _accumulator_shape(
    a: Sequence[Any], b: Sequence[Any], transpose_a: bool, transpose_b: bool, names: Sequence[str]
) -> tuple[Any, ...]:
    m, k = (1, a[0]) if len(a) == 1 else (a[-1], a[-2]) if transpose_a else a[-2:]
    depth, n = (b[0], 1) if len(b) == 1 else (b[-1], b[-2]) if transpose_b else b[-2:]
    given = " and ".join(
        f"{name} has shape {shape}{', to be transposed' * bool(transposed)}"
        for name, shape, transposed in zip(names, (a, b), (transpose_a, transpose_b), strict=True)
    )
    if k != depth:
        keyword = "transpose_b" if names[1] == "b" else "transpose_w"
        layout = "(K, N)" if transpose_b else "(N, K)"
        hint = f" If {names[1]} is stored as {layout}, pass {keyword}={not transpose_b}."
        raise ValueError(
            f"{given}: the contracted axes have {k} and {depth} values, and must match."
            + (hint if len(b) > 1 and k == n else "")
        )
    try:
        return (*jnp.broadcast_shapes(tuple(a[:-2]), tuple(b[:-2])), m, n)
    except ValueError:
        raise ValueError(f"{given}: the batch axes must be equal, or 1 to broadcast.") from None


def _operand(
    x: Any,
    *,
    rank: int,
    k_axis: int,
    transposed: bool,
    is_left: bool,
    backend: Backend,
) -> _Operand:
    def at_rank(y: Any) -> Any:
        if y.ndim == rank:
            return y
        y = y[:, None] if y.ndim == 1 and k_axis == -2 else y
        return lax.expand_dims(y, range(rank - y.ndim))

    if not isinstance(x, Quantized):
        return _Operand(at_rank(x))
    k = max(k_axis, -x.ndim) + x.ndim
    n = 2 * x.ndim - 3 - k  # the matrix's other axis, which a vector lacks
    index = x.aligned_index()
    if index is not None and (index[1] not in (k, n) or x.aligned()[0].shape[index[1]] == 1):
        x, index = x.without_index(), None
    scale, zero_point = x.aligned()
    blocks = (1,) * x.ndim if index else x.block or (1,) * x.ndim
    varies = scale.shape[k] != 1
    block = blocks[k] if varies or index else 0 if zero_point is None else ONE_BLOCK
    if is_left and (index or zero_point is not None):
        backend.note("the left operand's zero points and group_index are applied first")
        return _Operand(at_rank(x.dequantize()), is_quantized=True)
    # A kernel must round each weight for such blocks. Under `fuse` the program itself does, and
    # float4, whose usual blocks have 16 values, is far coarser than that rounding.
    may_round = backend.is_lenient or x.values.dtype == jnp.float4_e2m1fn
    if block % SCALE_STEP and not index and (is_left or not may_round):
        backend.note(f"scales for each {block} values of K are applied first")
        return _Operand(at_rank(x.dequantize()), is_quantized=True)
    has_columns = block and not is_left and n >= 0 and scale.shape[n] != 1

    def laid_out(y: jax.Array, stored_types: Sequence[str]) -> jax.Array:
        if is_left or not block or y.dtype.name not in stored_types:
            y = y.astype(jnp.float32)
        for axis, size in enumerate(blocks):
            if axis != k and not (axis == n and has_columns) and size != 1 and y.shape[axis] != 1:
                y = spread(y, axis, size, x.shape[axis])
        y = at_rank(y)
        return y.reshape(y.mT.shape) if transposed and not block else y

    return _Operand(
        at_rank(x.values),
        laid_out(scale, _SCALE_TYPES),
        block,
        is_quantized=True,
        columns=blocks[n] if has_columns else 1,
        zero_point=None if zero_point is None else laid_out(zero_point, _ZERO_POINT_TYPES),
        group_index=at_rank(index[0]) if index else None,
        indexed=None if index is None else "k" if index[1] == k else "n",
    )


def can_multiply(a: Any, b: Any, dtype: Any) -> bool:
    """Whether `product` accepts the types of these arrays or `Quantized`."""
    pair = [
        _Operand(x.values, is_quantized=True) if isinstance(x, Quantized) else _Operand(x)
        for x in (a, b)
    ]
    types = [_cast_type(x, _checked_dtype(dtype)) for x in pair]
    return _multiply_type(types, [x.is_quantized for x in pair]) is not None


def _cast_type(x: _Operand, dtype: np.dtype | None) -> str:
    follows = dtype is not None and not x.is_quantized and is_float(x.values.dtype)
    return str(dtype if follows else x.values.dtype)


def _multiply_type(types: Sequence[str], are_quantized: Sequence[bool]) -> str | None:
    for name, is_quantized in zip(types, are_quantized, strict=True):
        if name not in (*_WIDE_TYPES, *(_QUANTIZED_TYPES if is_quantized else _NARROW_TYPES)):
            return None
    if wide := {name for name in types if name in _WIDE_TYPES}:
        return "float64" if "float64" in wide else wide.pop() if len(wide) == 1 else "float32"
    if all(name in dtypes.FP8_TYPES for name in types):
        return "float8"
    if all(name == "int8" for name in types):
        return "int8"
    if any(are_quantized):  # in a type that holds both exactly
        return "int8" if {*types} <= {"int8", "int4"} else "bfloat16"
    return None
