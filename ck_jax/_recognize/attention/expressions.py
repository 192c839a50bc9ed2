"""Pointwise functions of the scores, their positions and other arrays, free of any layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._ops.loss.pointwise import Unplaced
from ck_jax._programs import steps
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.function import Step, Value, size_in_bits
from ck_jax._programs.shards import varying_like
from ck_jax._recognize.attention import axes
from ck_jax._recognize.attention.axes import Layout
from ck_jax._recognize.editor import FLOATS

_DEEPEST = 48  # steps; a residual stream is a chain of sums as long as the model is deep


@dataclass(frozen=True, eq=False)
class Expression:
    """A pointwise `step` on `operands`, an iota along the one axis of `layout`, or an array."""

    value: Value
    layout: Layout = ()
    step: Step | None = None
    operands: tuple["Expression", ...] = ()
    reads_scores: bool = False

    @property
    def name(self) -> str | None:
        return self.step.name if self.step else None

    def walk(self) -> Iterator["Expression"]:
        """Yields all that it is made of, and itself, each once."""
        pending, seen = [self], {self}
        while pending:
            yield (own := pending.pop())
            new = [x for x in dict.fromkeys(own.operands) if x not in seen]
            pending += new
            seen.update(new)

    @property
    def arrays(self) -> list[Value]:
        """Those that it reads, beside the scores."""
        leaves = (x for x in self.walk() if x.step is None and not x.reads_scores)
        return [*dict.fromkeys(x.value for x in leaves if x.value.constant is None)]


@dataclass
class Reader:
    """Makes expressions of the values that meet the scores."""

    makers: Mapping[Value, Step]
    known: dict[Any, Expression] = field(default_factory=dict)

    def read(self, value: Value, layout: Layout, depth: int = 0) -> Expression:
        key = value, (layout := axes.spanned(value, layout))
        if key not in self.known:
            self.known[key] = self._expanded(value, layout, depth + 1) or Expression(value, layout)
        return self.known[key]

    def _expanded(self, value: Value, layout: Layout, depth: int) -> Expression | None:
        """Takes in the steps that make `value`, as far as their operands take less memory."""
        step = self.makers.get(value)
        if step is None or depth > _DEEPEST:
            return None
        if step.name == "iota":
            return Expression(value, (layout[step.eqn.params["dimension"]],), step)
        if axes.is_move(step):
            own = axes.before(step, layout)
            return None if own is None else self.read(step.inputs[0], own, depth)
        if not steps.is_pointwise(step) or step.name in ("name", "reshard") or _is_coarse(step):
            return None
        found = Expression(value, (), step, tuple(self.read(x, layout, depth) for x in step.inputs))
        excess = sum(map(size_in_bits, found.arrays)) - size_in_bits(value)
        return found if excess < 0 or (excess == 0 and value.dtype == "bool") else None


def _is_coarse(step: Step) -> bool:
    """Whether it rounds its cotangent to few bits, which must follow the sum over any repeats."""
    dtype = step.outputs[0].dtype
    return step.name == "reduce_precision" or (is_float(dtype) and dtype not in FLOATS)


@dataclass
class Evaluator:
    """Computes expressions beside `scores`, which have the layout `wanted`."""

    scores: jax.Array
    wanted: Layout
    arrays: Mapping[Value, jax.Array]
    known: dict[Expression, jax.Array] = field(default_factory=dict)

    def __call__(self, x: Expression) -> jax.Array:
        if x not in self.known:
            self.known[x] = varying_like(self._computed(x), self.scores)
        return self.known[x]

    def _computed(self, x: Expression) -> jax.Array:
        if x.step is None and x.reads_scores:
            return self.scores
        if not x.operands:
            given = self.arrays.get(x.value, x.value.constant)
            array = lax.iota(x.value.aval.dtype, axes.size_of(*x.layout)) if x.step else given
            array = jnp.asarray(array, x.value.aval.dtype)
            return axes.arranged(array, x.layout, self.wanted, is_thin=True)
        assert x.step is not None
        operands, step = [*map(self, x.operands)], x.step
        if x.reads_scores:  # which are not rounded
            operands = [y.astype(self.scores.dtype) if is_float(y.dtype) else y for y in operands]
        operands = [reduce(varying_like, operands, y) for y in operands]
        return Unplaced(step.eqn, step.inputs, step.outputs)(*jnp.broadcast_arrays(*operands))[0]
