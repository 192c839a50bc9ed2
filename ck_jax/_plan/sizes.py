"""Sizes that may be known only at the launch.

Lowering sees a symbolic dimension under `jax.export`, and the global shape under Auto sharding. So
a plan computes with formulas over the buffers' dimensions, which the handler evaluates. Arithmetic
on plain ints stays plain, so one piece of code serves both cases.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.core import max_dim, min_dim

# The most rows, columns or pixels that a kernel counts in int32, with room for a tile's overhang.
LONGEST_INT32_AXIS = 2**31 - 1024

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min_dim,
    "max": max_dim,
}


@dataclass(frozen=True)
class Formula:
    """An operator on two sizes, or "dim": dimension `right` of buffer `left`."""

    op: str
    left: "Size"
    right: "Size"
    typical: int  # a likely value, to choose a configuration by; correctness must not rest on it

    def __add__(self, other: "Size") -> "Size":
        return _combine("add", self, other)

    def __sub__(self, other: "Size") -> "Size":
        return _combine("sub", self, other)

    def __rsub__(self, other: "Size") -> "Size":
        return _combine("sub", other, self)

    def __mul__(self, other: "Size") -> "Size":
        if other == 0 or other == 1:
            return self if other else 0
        return _combine("mul", self, other)

    def __floordiv__(self, other: "Size") -> "Size":
        return self if other == 1 else _combine("div", self, other)

    def __rfloordiv__(self, other: "Size") -> "Size":
        return _combine("div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Size: TypeAlias = int | Formula


def _combine(op: str, left: Size, right: Size) -> Size:
    value = _OPERATORS[op](typical(left), typical(right))
    if isinstance(left, int) and isinstance(right, int):
        return value
    return Formula(op, left, right, value)


def dimension(buffer: int, axis: int, typical: int) -> Formula:
    """The size of one axis of the call's buffer with this index."""
    return Formula("dim", buffer, axis, typical)


def typical(size: Size) -> int:
    """The size if it is known, and otherwise a likely value of it."""
    return size.typical if isinstance(size, Formula) else size


def minimum(left: Size, right: Size) -> Size:
    return _combine("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return _combine("max", left, right)


def ceil_div(size: Any, divisor: Any) -> Any:
    """Rounds up. Gives an int for ints, and otherwise a formula."""
    return (size + (divisor - 1)) // divisor


def round_up(size: Any, multiple: Any) -> Any:
    return ceil_div(size, multiple) * multiple


def divides(divisor: int, size: Size) -> bool:
    """Whether `size` is known to be a multiple of `divisor`."""
    return isinstance(size, int) and size % divisor == 0


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def evaluate(size: Size, shapes: Sequence[Sequence[Any]]) -> Any:
    """The value of `size` for buffers of these shapes, whose dimensions may be symbolic."""
    if isinstance(size, int):
        return size
    left, right = evaluate(size.left, shapes), evaluate(size.right, shapes)
    return shapes[left][right] if size.op == "dim" else _OPERATORS[size.op](left, right)
