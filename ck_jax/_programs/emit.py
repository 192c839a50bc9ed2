"""Writes programs as C++ over ffi/arch/math.h. Only numbers and the table's own text reach it."""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from ck_jax._programs.dtypes import CPP_TYPES, bits, is_float
from ck_jax._programs.elementwise import OPS
from ck_jax._programs.index_map import IndexMap, Level
from ck_jax._programs.program import Node


def value_type(dtype: str) -> str:
    """The C++ type that holds one value of `dtype` in a register."""
    return CPP_TYPES["int8" if dtype == "int4" else dtype]


def _is_narrow_float(dtype: str) -> bool:
    return is_float(dtype) and bits(dtype) < 32


def _constant(data: bytes, dtype: str) -> str:
    value = np.frombuffer(data, jnp.dtype(dtype))[0]
    if dtype == "bool":
        return "true" if value else "false"
    if not is_float(dtype) and abs(int(value)) < 2**31:
        return f"{value_type(dtype)}{{{int(value)}}}"
    pattern = f"u{8 * len(data)}{{{int.from_bytes(data, 'little'):#x}}}"
    return f"bit_cast<{CPP_TYPES[dtype]}>({pattern} /* {float(value):.7g} */)"


def expression(node: Node, names: Sequence[str], dtypes: Sequence[str]) -> str:
    """The value of a constant or elementwise `node`, whose arguments have these names and types."""
    if node.op == "constant":
        assert isinstance(node.param, bytes)
        return _constant(node.param, node.dtype)
    op = OPS[node.op]
    if op.raw:
        return op.cpp(node, *names)
    widened = (
        f"convert<f32>({name})" if _is_narrow_float(dtype) else name
        for name, dtype in zip(names, dtypes, strict=True)
    )
    value = op.cpp(node, *widened)
    if _is_narrow_float(node.dtype) or node.dtype == "int4":
        return f"convert<{CPP_TYPES[node.dtype]}>({value})"
    return value


def _levels(index_map: IndexMap, position: str) -> Iterator[tuple[Level, str, int]]:
    """Each level, with the position counted from its start, and the span that it lies in."""
    position, span = f"u32({position})", index_map.extent
    for level in index_map.levels:
        counted = f"({position} - {level.start}u)" if level.start else position
        yield level, counted, span
        position, span = f"({counted} % {level.period}u)", level.period


def index(index_map: IndexMap, position: str) -> str:
    """The index of the flat `position` over the map's axes, if that is inside."""
    terms = [
        f"{counted} / {level.period}u * u32({level.stride})"
        for level, counted, _ in _levels(index_map, position)
        if level.stride
    ]
    return f"i32({' + '.join([f'{index_map.offset}u', *terms])})"


def inside(index_map: IndexMap, position: str) -> str:
    """Whether the flat `position` over the map's axes is inside it."""
    conditions = [
        f"{counted} < {level.stop - level.start}u"  # a position before the start wraps around
        for level, counted, span in _levels(index_map, position)
        if (level.start, level.stop) != (0, span)
    ]
    return f"({' && '.join(conditions)})" if conditions else "true"
