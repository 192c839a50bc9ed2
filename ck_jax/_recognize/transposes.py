"""Moves transposes from the middle of a norm to its end.

`vmap` along an inner axis sums an array as it lies, transposes it to meet those sums, and
transposes the result back. Models that keep their channels first transpose around a whole norm.
Once the two transposes are neighbours, they cancel.
"""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import lax

from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, dependents
from ck_jax._programs.shards import entries
from ck_jax._recognize.editor import Editor, is_elementwise
from ck_jax._recognize.moments import factors, unwidened

Permutation = tuple[int, ...]


def postponed(function: Function) -> tuple[Function, dict[Value, Step]]:
    """Returns the same function, and for each new sum the step that it stands for."""
    editor = Editor(function)
    sums = [step for step in function.steps if step.name == "reduce_sum"]
    terms = [v for step in sums for v in (*step.inputs, *factors(step.inputs[0], editor))]
    sources = {unwidened(value, editor) for value in terms}
    undone = [step for value in sources if (step := _cancelled_transpose(value, editor))]
    elements = dependents(function, [*sources, *(step.inputs[0] for step in undone)], _is_movable)
    statistics = dependents(function, (step.outputs[0] for step in sums), _is_movable) - elements
    mover = _Mover(editor, statistics, moved={step.outputs[0] for step in undone})
    for step in function.steps:
        if not elements.isdisjoint(step.inputs) and _is_unsharded(step):
            mover.visit(step)
    return editor.edited(), mover.origins


def _is_movable(step: Step) -> bool:
    return step.name == "transpose" or is_elementwise(step)


def _cancelled_transpose(value: Value, editor: Editor) -> Step | None:
    """Returns the transpose that makes `value`, if a later one restores the order of its axes."""
    step = editor.maker(value)
    if not step or step.name != "transpose" or value.aval.weak_type or not _is_unsharded(step):
        return None
    back = _inverse(step.eqn.params["permutation"])
    derived = dependents(editor.function, [value], _is_movable)
    later = (s for s in editor.function.steps if s.name == "transpose" and s.inputs[0] in derived)
    return step if any(tuple(s.eqn.params["permutation"]) == back for s in later) else None


def _is_unsharded(step: Step) -> bool:
    arrays = (value for value in (*step.inputs, *step.outputs) if value.shape)
    return step.name != "reshard" and not any(any(entries(value.aval)) for value in arrays)


class _Mover:
    """Redoes a norm's steps on the arrays as they lie, and transposes each result instead."""

    def __init__(self, editor: Editor, statistics: set[Value], moved: set[Value]) -> None:
        self.origins: dict[Value, Step] = {}
        self._editor, self._statistics = editor, statistics
        self._sources: dict[Value, tuple[Value, Permutation]] = {}  # what each is a transpose of
        self._moved = moved  # those that are now computed before their transpose
        self._values: dict[tuple[Value, Permutation], Value] = {}

    def visit(self, step: Step) -> None:
        first = step.inputs[0]
        transposed = [value for value in step.inputs if value in self._sources]
        if step.name == "transpose":
            source = self._source(first, step.eqn.params["permutation"])
            self._sources[step.outputs[0]] = source
            if first in self._moved:
                self._replace(step, *source)
        elif step.name == "reduce_sum" and first in self._moved:
            terms, order = self._sources[first]
            axes = step.eqn.params["axes"]
            add_up = partial(lax.reduce_sum, axes=tuple(sorted(order[axis] for axis in axes)))
            total = self._editor.add(step, add_up, terms)
            self.origins[total] = step
            self._replace(step, total, _ranks([k for d, k in enumerate(order) if d not in axes]))
        elif transposed and steps.is_pointwise(step) and self._belongs_to_a_norm(step):
            _, order = self._sources[transposed[0]]
            self._replace(step, self._computed(step, _inverse(order), step), order)

    def _belongs_to_a_norm(self, step: Step) -> bool:
        """Whether it reads a statistic or follows one, and no other large array would be moved."""
        own = [v for v in step.inputs if v in self._statistics or v in self._moved]
        others = (v for v in step.inputs if v not in own and v not in self._sources)
        return bool(own) and all(value.shape != step.outputs[0].shape for value in others)

    def _replace(self, step: Step, source: Value, order: Permutation) -> None:
        self._editor.replace(step, partial(_transposed, order=order), source)
        self._sources[step.outputs[0]] = source, order
        self._moved.add(step.outputs[0])

    def _source(self, value: Value, order: Sequence[int]) -> tuple[Value, Permutation]:
        """Returns `value`, transposed by `order`, as one transpose of its source."""
        source, first = self._sources.get(value, (value, range(len(order))))
        return source, tuple(int(first[axis]) for axis in order)

    def _computed(self, step: Step, order: Permutation, at: Step) -> Value:
        operands = [self._permuted(v, order, at) if v.shape else v for v in step.inputs]
        return self._editor.add(at, lambda *xs: step.bind(*xs)[0], *operands)

    def _permuted(self, value: Value, order: Permutation, at: Step) -> Value:
        key = self._source(value, order)
        if key not in self._values:
            self._values[key] = self._remade(*key, at)
        return self._values[key]

    def _remade(self, value: Value, order: Permutation, at: Step) -> Value:
        """Returns `value` transposed by `order`, if possible by computing it in that order."""
        if order == tuple(sorted(order)):
            return value
        step = self._editor.maker_to_repeat(value)
        if step and step.name == "transpose":
            first = step.eqn.params["permutation"]
            return self._permuted(step.inputs[0], tuple(first[axis] for axis in order), at)
        if step and steps.is_broadcast(step) and _is_unsharded(step):
            dims = [order.index(dim) for dim in step.eqn.params["broadcast_dimensions"]]
            source = self._permuted(step.inputs[0], _inverse(dims), at)
            shape = tuple(value.shape[axis] for axis in order)
            return self._editor.add(
                at, lambda x: lax.broadcast_in_dim(x, shape, sorted(dims)), source
            )
        if step and value in self._statistics and steps.is_pointwise(step) and _is_unsharded(step):
            return self._computed(step, order, at)
        return self._editor.add(at, partial(_transposed, order=order), value)


def _transposed(x: jax.Array, order: Permutation) -> jax.Array:
    """A reshape if only axes of size 1 move, since kernels and XLA both take that as free."""
    proper = [axis for axis in order if x.shape[axis] != 1]
    shape = tuple(x.shape[axis] for axis in order)
    return x.reshape(shape) if proper == sorted(proper) else x.transpose(order)


def _inverse(order: Sequence[int]) -> Permutation:
    """Returns the permutation that sorts `order`."""
    return tuple(np.argsort(order).tolist())


def _ranks(axes: Sequence[int]) -> Permutation:
    """Returns the axes renumbered from 0, with no gaps."""
    return _inverse(_inverse(axes))
