"""Evaluates, while tracing, what is constant along each diagonal of the scores.

That covers numbers, causal masks and windows however they are spelled, in time T + S.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ck_jax._recognize.attention.axes import Group, atoms, size_of
from ck_jax._recognize.attention.expressions import Expression

_COMPARISONS: dict[str | None, Callable[..., Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_SUMS: dict[str | None, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
}
_OTHERS: dict[str | None, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.bitwise_not,
    "mul": np.multiply,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "convert_element_type": np.copy,
    "stop_gradient": np.copy,
}


class _Known(NamedTuple):
    """Stands for `slope * j + values[i - j + S - 1]`, at query i and key j."""

    slope: int
    values: np.ndarray  # or one for all


@dataclass
class Diagonals:
    queries: Group = ()
    keys: Group = ()
    known: dict[Expression, _Known | None] = field(default_factory=dict)

    @property
    def distances(self) -> np.ndarray:
        """Each diagonal's `i - j`."""
        return np.arange(1 - size_of(self.keys), size_of(self.queries))

    def of(self, x: Expression) -> np.ndarray | None:
        """Returns the value on each diagonal, or None if that is not known."""
        found = self._evaluated(x)
        return None if found is None or found.slope else found.values

    def _evaluated(self, x: Expression) -> _Known | None:
        if x not in self.known:
            with np.errstate(all="ignore"):
                found = self._of_step(x) if x.operands else self._of_leaf(x)
                self.known[x] = found and _Known(
                    found.slope, np.asarray(found.values).astype(x.value.aval.dtype)
                )
        return self.known[x]

    def _of_leaf(self, x: Expression) -> _Known | None:
        if x.step is None:
            return (
                None if x.value.constant is None or x.value.shape else _Known(0, x.value.constant)
            )
        along = atoms(*x.layout)
        if not along:
            return _Known(0, np.zeros(()))
        if not _counts_exactly(x) or along not in (atoms(self.queries), atoms(self.keys)):
            return None
        return _Known(1, self.distances if along == atoms(self.queries) else np.zeros(()))

    def _of_step(self, x: Expression) -> _Known | None:
        operands = [*filter(None, map(self._evaluated, x.operands))]
        if len(operands) < len(x.operands):
            return None
        slopes, values = zip(*operands, strict=True)
        if x.name in _SUMS:
            return _Known(int(_SUMS[x.name](*slopes)), _SUMS[x.name](*values))
        if x.name in _COMPARISONS and slopes[0] == slopes[1]:
            return _Known(0, _COMPARISONS[x.name](*values))
        if x.name == "convert_element_type" and _counts_exactly(x):
            return operands[0]
        if any(slopes):
            return None
        if x.name == "div" and values[0].dtype.kind not in "iu":
            return _Known(0, values[0] / values[1])
        return _Known(0, _OTHERS[x.name](*values)) if x.name in _OTHERS else None


def constant(x: Expression) -> float | None:
    """Returns the one number that `x` is everywhere, if that is known."""
    values = Diagonals().of(x)
    return None if values is None else float(values)


def _counts_exactly(x: Expression) -> bool:
    return x.value.dtype in ("int32", "int64")
