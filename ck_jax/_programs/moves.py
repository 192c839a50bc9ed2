"""Spells out JAX's many ways to slice, join, count and index in four kinds of step.

A step keeps its own equation, which XLA runs and JAX differentiates. It gains a body of these:

CUT       `output[i] = input[start + stride * i]` along `dim`
JOIN      input k lies at `starts[k] + stride * i` along `dim`. An input with no start fills the
          rest: a scalar, or an array of the output's shape
POSITION  the index along `dim`
TAKE      a gather from the first input. Each later one is the whole array of indices, and gives
          the next of their components

A reshape or a transpose in such a body is marked with `sinks`: a kernel then computes it wherever
its result is needed, though that may take an index map or a copy.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from ck_jax._programs.function import Function, Step, Value, copies, expanded, makers_of, needed
from ck_jax._programs.static_indices import Ranges, sliced_ranges

CUT, JOIN, POSITION, TAKE = "ck_cut", "ck_join", "ck_position", "ck_take"
KINDS = frozenset({CUT, JOIN, POSITION, TAKE})
JOINS = frozenset({"concatenate", "stack", "pad", "tile"})

_CUTS = frozenset({"slice", "split", "unstack", "rev"})
_COMBINING = {"scatter-add": lax.add_p, "scatter-mul": lax.mul_p}
_PRIMITIVES = {name: Primitive(name) for name in KINDS}
_MOST_POSITIONS = 2**31 - 1  # kernels count in int32


def without_empty_parts(function: Function) -> Function:
    """The same function, which joins no empty array, as a rotation of all of a head may do."""
    joined = [_joining_no_empty(step) for step in function.steps]
    if joined == list(function.steps):
        return function
    live = needed(joined, function.outputs)
    read = {value for step in live for value in step.inputs}.union(function.outputs)
    return replace(function, steps=[_splitting_no_empty(step, read) for step in live])


def _joining_no_empty(step: Step) -> Step:
    pieces = [x for x in step.inputs if 0 not in x.shape]
    has_both = step.name == "concatenate" and 0 < len(pieces) < len(step.inputs)
    return replace(step, inputs=pieces) if has_both else step


def _splitting_no_empty(step: Step, read: set[Value]) -> Step:
    if step.name != "split":
        return step
    dim = step.eqn.params["axis"]
    parts = [y for y in step.outputs if y in read or y.shape[dim] != 0]
    params = {**step.eqn.params, "sizes": tuple(y.shape[dim] for y in parts)}
    return Step(step.eqn.replace(params=params), step.inputs, parts)


def slices_and_joins(body: Sequence[Step]) -> list[Step]:
    """The steps that take or place static parts of arrays."""
    makers = makers_of(body)
    return [s for s in body if s.name in _CUTS | JOINS or sliced_ranges(s, makers) is not None]


def spelled_out(function: Function, is_chosen: Callable[[Step], bool]) -> Function:
    """The same function, in which the chosen steps have a body, if there is one for them."""
    makers = makers_of(expanded(function.steps))

    def rewritten(step: Step) -> Step:
        if step.body is not None:
            return replace(step, body=expanded(map(rewritten, step.body)))
        if not is_chosen(step) or any(0 in value.shape for value in step.outputs):
            return step
        return replace(step, body=_Body(step).spelled(sliced_ranges(step, makers)))

    return replace(function, steps=[rewritten(step) for step in function.steps])


def _is_static(*sizes: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


class _Body:
    """Writes the body of one step. Each spelling returns the outputs, or None if it has none."""

    def __init__(self, step: Step) -> None:
        self.step, self.params = step, step.eqn.params
        self.steps: list[Step] = []

    def spelled(self, ranges: Ranges | None) -> list[Step] | None:
        """The body. A step that indexes an array has `ranges` if it takes a static slice of it."""
        name, inputs = self.step.name, self.step.inputs
        if ranges is None:
            results = getattr(self, name)(*inputs)
        elif name in ("gather", "dynamic_slice"):
            results = [self._reshape(self._part(inputs[0], ranges), self.step.outputs[0].shape)]
        else:
            results = [self._updated(inputs[0], inputs[2 if "scatter" in name else 1], ranges)]
        if results is None:
            return None
        return self.steps + copies(self.step.eqn, results, self.step.outputs)

    def _add(
        self, kind: str | Primitive, inputs: Sequence[Value], shape: Iterable[Any], **params: Any
    ) -> Value:
        primitive = _PRIMITIVES[kind] if isinstance(kind, str) else kind
        output = Value(jax.core.ShapedArray(tuple(shape), self.step.outputs[0].aval.dtype))
        eqn = self.step.eqn.replace(
            primitive=primitive, params=params, invars=[self.step.eqn.outvars[0]] * len(inputs)
        )
        self.steps.append(Step(eqn, list(inputs), [output]))
        return output

    def _reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        return self._add(lax.reshape_p, [x], shape, sinks=True)

    def _cut(self, x: Value, dim: int, start: int, stride: int, size: int) -> Value:
        if size == x.shape[dim] and (stride > 0 or size == 1):
            return x
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        return self._add(CUT, [x], shape, dim=int(dim), start=int(start), stride=int(stride))

    def _join(self, pieces: Sequence[Value], dim: int) -> Value:
        pieces = [x for x in pieces if x.shape[dim]]
        if len(pieces) == 1:
            return pieces[0]
        *starts, size = itertools.accumulate((x.shape[dim] for x in pieces), initial=0)
        shape = (*pieces[0].shape[:dim], size, *pieces[0].shape[dim + 1 :])
        return self._add(JOIN, pieces, shape, dim=int(dim), starts=tuple(starts), stride=1)

    def _part(self, x: Value, ranges: Ranges) -> Value:
        for dim, taken in enumerate(ranges):
            x = x if taken is None else self._cut(x, dim, taken.start, taken.step, len(taken))
        return x

    def _updated(self, x: Value, update: Value, ranges: Ranges) -> Value:
        for dim, taken in enumerate(ranges):
            if taken is not None:
                part = self._cut(x, dim, taken.start, taken.step, len(taken))
                part = self._updated(part, update, [None] * (dim + 1) + ranges[dim + 1 :])
                place = {"dim": dim, "starts": (taken.start,), "stride": taken.step}
                return self._add(JOIN, [part, x], x.shape, **place)
        update = self._reshape(update, x.shape)
        combine = _COMBINING.get(self.step.name)
        return self._add(combine, [x, update], x.shape) if combine else update

    def transpose(self, x: Value) -> list[Value]:
        return [
            self._add(lax.transpose_p, [x], self.step.outputs[0].shape, **self.params, sinks=True)
        ]

    def reshape(self, x: Value) -> list[Value] | None:
        transposes = self.params["dimensions"] is not None
        return None if transposes else [self._reshape(x, self.step.outputs[0].shape)]

    def slice(self, x: Value) -> list[Value] | None:
        strides = self.params["strides"] or itertools.repeat(1)
        cuts = zip(self.params["start_indices"], strides, self.step.outputs[0].shape, strict=False)
        for dim, (start, stride, size) in enumerate(cuts):
            if size != x.shape[dim]:
                if not _is_static(start, stride, size, x.shape[dim]):
                    return None
                x = self._cut(x, dim, start, stride, size)
        return [x]

    def rev(self, x: Value) -> list[Value] | None:
        for dim in self.params["dimensions"]:
            if not _is_static(x.shape[dim]):
                return None
            x = self._cut(x, dim, x.shape[dim] - 1, -1, x.shape[dim])
        return [x]

    def split(self, x: Value) -> list[Value] | None:
        dim = self.params["axis"]
        sizes = [y.shape[dim] for y in self.step.outputs]
        if not _is_static(*sizes):
            return None
        starts = itertools.accumulate(sizes, initial=0)
        return [self._cut(x, dim, start, 1, n) for start, n in zip(starts, sizes, strict=False)]

    def unstack(self, x: Value) -> list[Value]:
        return [
            self._reshape(self._cut(x, self.params["axis"], k, 1, 1), y.shape)
            for k, y in enumerate(self.step.outputs)
        ]

    def concatenate(self, *pieces: Value) -> list[Value] | None:
        dim = self.params["dimension"]
        return [self._join(pieces, dim)] if _is_static(*(x.shape[dim] for x in pieces)) else None

    def stack(self, *pieces: Value) -> list[Value]:
        dim, shape = self.params["axis"], pieces[0].shape
        return [
            self._join([self._reshape(x, (*shape[:dim], 1, *shape[dim:])) for x in pieces], dim)
        ]

    def tile(self, x: Value) -> list[Value] | None:
        for dim, count in enumerate(self.params["reps"]):
            if count != 1:
                if not _is_static(count, x.shape[dim]):
                    return None
                x = self._join([x] * count, dim)
        return [x]

    def pad(self, x: Value, fill: Value) -> list[Value] | None:
        for dim, (low, high, between) in enumerate(self.params["padding_config"]):
            if (low, high, between) == (0, 0, 0):
                continue
            if not _is_static(low, high, between, x.shape[dim]) or 0 in x.shape:
                return None
            size = self.step.outputs[0].shape[dim]
            uncut = int(size - min(low, 0) - min(high, 0))  # a negative pad is a slice
            if uncut != x.shape[dim]:
                place = {"dim": dim, "starts": (max(int(low), 0),), "stride": int(between) + 1}
                x = self._add(
                    JOIN, [x, fill], (*x.shape[:dim], uncut, *x.shape[dim + 1 :]), **place
                )
            if uncut != size:
                x = self._cut(x, dim, -min(low, 0), 1, size)
        return [x]

    def iota(self) -> list[Value] | None:
        dim, shape = self.params["dimension"], self.step.outputs[0].shape
        if _is_static(shape[dim]) and shape[dim] > _MOST_POSITIONS:
            return None
        return [self._add(POSITION, [], shape, dim=dim)]

    def gather(self, table: Value, indices: Value) -> list[Value] | None:
        indexed = self.params["dimension_numbers"].start_index_map
        if (
            self.params["mode"] == lax.GatherScatterMode.ONE_HOT
            or not _is_static(*table.shape)
            or not 0 < table.aval.size <= _MOST_POSITIONS
        ):
            return None
        inputs = [table, *[indices] * len(indexed)]
        return [self._add(TAKE, inputs, self.step.outputs[0].shape, **self.params)]
