"""The element types that kernels know, by their NumPy names."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

HALVES = ("bfloat16", "float16")

CPP_TYPES = {
    "bool": "bool",
    "int4": "i4",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3_fnuz",
    "float8_e5m2fnuz": "e5m2_fnuz",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}

# A GEMM's factors and their scales may also be stored in types that no fused function computes in.
STORED_TYPES = CPP_TYPES | {"uint4": "u4", "float4_e2m1fn": "e2m1", "float8_e8m0fnu": "e8m0"}

FOUR_BIT_TYPES = ("int4", "uint4", "float4_e2m1fn")
SMALL_INTEGERS = ("int4", "uint4", "int8", "uint8")
FP8_TYPES = tuple(name for name in CPP_TYPES if name.startswith("float8"))

name_of = functools.cache(str)  # NumPy takes microseconds to name a type


@functools.cache
def bits(dtype: str) -> int:
    """The width of one element in device memory, where XLA packs 4-bit ones two to a byte."""
    return 4 if dtype in FOUR_BIT_TYPES else 8 * jnp.dtype(dtype).itemsize


def as_array(x: Any, dtype: str) -> jax.Array:
    """`jnp.asarray(x, dtype)`, which takes as long as a traced step to find nothing to do."""
    is_done = isinstance(x, jax.core.Tracer) and name_of(x.dtype) == dtype and not x.weak_type
    return x if is_done else jnp.asarray(x, dtype)


def needs_x64(types: Iterable[DTypeLike]) -> bool:
    """Whether lowering needs x64. JAX lowers a region that enables it after that has ended."""
    return jax.enable_x64.value or any(jax.dtypes.canonicalize_dtype(t) != t for t in types)


@functools.cache
def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(jnp.dtype(dtype), jnp.floating)


def accumulate_type(dtype: str) -> str:
    """The type in which values of `dtype` are summed."""
    if not is_float(dtype):
        return dtype
    return "float64" if dtype == "float64" else "float32"
