"""Finds the product from which logits are made, and the steps between the two.

Those are arithmetic, which becomes the epilogue, and moves of whole tokens, such as the slice that
drops a sequence's last. The moves are applied to the product's operand instead.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._ops.loss.pointwise import Pointwise, separated
from ck_jax._ops.loss.products import Head
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs import steps
from ck_jax._programs.dtypes import HALVES, accumulate_type
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    ancestors,
    copies,
    dependents,
    makers_of,
)
from ck_jax._programs.program import identity
from ck_jax._programs.shards import entries, reshape, resharded, without
from ck_jax._programs.trace import splice
from ck_jax._recognize import products
from ck_jax._recognize.editor import FLOATS, is_arithmetic
from ck_jax._rules.sharding import defers_sums, spans_devices


@dataclass(frozen=True, eq=False)
class Logits:
    value: Value  # with the classes last
    steps: Sequence[Step]  # from the product on
    moves: Sequence[Step]  # which give the arguments, once all other steps have run
    arguments: Sequence[Value]  # x, w and the epilogue's leaves
    constants: set[Value]  # those of the leaves that follow from no float argument
    epilogue: Pointwise
    spec: GemmSpec
    backward: GemmSpec

    def head(self, backend: Backend, has_mean: bool) -> Head:
        return Head(self.spec, self.backward, self.epilogue, has_mean, backend)


def found(function: Function, value: Value, makers: dict[Value, Step]) -> Logits | None:
    """Returns how `value` comes from one dense product, if nothing else reads a step on the way."""
    is_static = all(isinstance(size, int) and size for size in value.shape)
    if not (is_static and value.shape[-1:] > (1,)) or defers_sums(value.aval):
        return None
    dots = _products_behind(value, makers)
    if len(dots) != 1 or products.why_no_gemm(product := dots.pop()):
        return None
    derived = dependents(function, product.outputs)
    own = [step for step in ancestors(function.steps, [value]) if step.outputs[0] in derived]
    inner = makers_of(own).keys() - {value}
    others = (v for step in function.steps if step not in own for v in step.inputs)
    is_closed = inner.isdisjoint([*others, *function.outputs])
    if not is_closed or not all(_is_move(s) or is_arithmetic(s) for s in own[1:]):
        return None
    moves = [step for step in own[1:] if _is_move(step)]
    axes: list[Any] = [len(value.shape) - 1]  # that of the classes, before each move and after all
    for move in reversed(moves):
        axes.insert(0, None if axes[0] is None else _class_axis_before(move, axes[0]))
    operands = _operands(products.without_transposes(product, makers), axes[0])
    if operands is None:
        return None
    x, w, depth_axis, transposed = operands
    epilogue = _epilogue(function, [product, *moves], value, axes)
    if epilogue is None:
        return None
    pointwise, leaves, thinning = epilogue
    if not spans_devices(value.aval):  # where float32 would double the bytes of the collectives
        x, w = (products.before_rounding(y, makers) for y in (x, w))
    moving, (x,) = splice(partial(_moved, [product, *moves], axes, depth_axis), [x])
    specs = _specs(product, transposed)
    whole = replace(function, steps=[*function.steps, *thinning])
    learnt = dependents(whole, (v for v in function.inputs if v.dtype in FLOATS))
    constants = {leaf for leaf in leaves if leaf not in learnt}
    return Logits(value, own, [*thinning, *moving], [x, w, *leaves], constants, pointwise, *specs)


def _products_behind(value: Value, makers: Mapping[Value, Step]) -> set[Step]:
    pending, seen, dots = [value], set(), set()
    while pending:
        step = makers.get(pending.pop())
        if step is None or step in seen:
            continue
        seen.add(step)
        if step.name == "dot_general":
            dots.add(step)
        elif _is_move(step) or is_arithmetic(step):
            pending += (v for v in step.inputs if v.shape and v.aval.size >= value.aval.size)
    return dots


def _is_move(step: Step) -> bool:
    adds_units = steps.is_broadcast(step) and step.inputs[0].aval.size == step.outputs[0].aval.size
    return steps.is_reshape(step) or step.name in ("transpose", "slice") or adds_units


def _class_axis_before(move: Step, axis: int) -> int | None:
    """Returns the axis of the move's operand that is `axis` of its result, whole, or else None."""
    before, after = move.inputs[0].shape, move.outputs[0].shape
    if move.name == "transpose":
        return move.eqn.params["permutation"][axis]
    if move.name == "slice":
        return axis if before[axis] == after[axis] else None
    place = after[axis], math.prod(after[axis:])
    return next((k for k, n in enumerate(before) if (n, math.prod(before[k:])) == place), None)


def _operands(product: Step, axis: int | None) -> tuple[Value, Value, int, bool] | None:
    """Returns x, the matrix whose own axis is the product's `axis`, x's contracted axis, and
    whether that matrix is stored with its own axis first."""
    contracted, batch = product.eqn.params["dimension_numbers"]
    rank = len(product.outputs[0].shape)
    for side, own_axis in ((1, rank - 1), (0, 0)):
        w, x = product.inputs[side], product.inputs[1 - side]
        is_dense = len(w.shape) == 2 and len(contracted[side]) == 1 and not batch[side]
        if is_dense and axis == own_axis and 0 not in x.shape:
            return x, w, contracted[1 - side][0], contracted[side][0] == 1
    return None


def _moved(chain: Sequence[Step], axes: Sequence[int], depth_axis: int, x: jax.Array) -> list[Any]:
    """Returns `x` with its tokens moved as the logits' are, and its contracted axis last."""

    def sharded_as(step: Step, axis: int, x: jax.Array) -> jax.Array:
        aval = step.outputs[0].aval
        tokens = [entry for own, entry in enumerate(entries(aval)) if own != axis]
        depth = reduce(without, tokens, entries(jax.typeof(x))[-1])
        return resharded(x, [*tokens, depth], aval.sharding.mesh)

    product, *moves = chain
    x = sharded_as(product, axes[0], jnp.moveaxis(x, depth_axis, -1))
    for move, before, after in zip(moves, axes, axes[1:], strict=False):
        params = move.eqn.params

        def of_tokens(entries: Sequence[Any], axis: int = after) -> list[Any]:
            return [*entries[:axis], *entries[axis + 1 :]]

        if move.name == "transpose":
            order = [axis - (axis > before) for axis in of_tokens(params["permutation"])]
            x = x.transpose(*order, len(order))
        elif move.name == "slice":
            strides = params["strides"] or [1] * x.ndim
            ranges = map(slice, params["start_indices"], params["limit_indices"], strides)
            x = x[(*of_tokens([*ranges]),)]
        else:
            x = reshape(x, [*of_tokens(move.outputs[0].shape), x.shape[-1]])
            x = sharded_as(move, after, x)
    return [x]


def _epilogue(
    function: Function, starts: Sequence[Step], value: Value, axes: Sequence[int]
) -> tuple[Pointwise, list[Value], list[Step]] | None:
    """Returns the arithmetic after each of the `starts` as one function, its leaves, and new steps
    that make those. Ahead of a move, a leaf must be the same for all tokens."""
    ends = [*(move.inputs[0] for move in starts[1:]), value]
    body: list[Step] = []
    inputs, leaves, new = [starts[0].outputs[0]], [], []
    for start, end, axis in zip(starts, ends, axes, strict=True):
        later = ancestors((step for step in function.steps if step is not start), [end])
        parts = separated(Function((), later, [end]), start.outputs[0])
        if parts is None or _needs_roundings(parts[0].function):
            return None
        stage, before = parts[0].function, parts[1]
        derived = dependents(function, starts[0].outputs)
        if not derived.isdisjoint([*before.inputs, *makers_of(before.steps)]):
            return None
        body += copies(start.eqn, start.inputs, start.outputs) if _is_move(start) else []
        body += stage.steps
        inputs += stage.inputs[1:]
        new += [step for step in before.steps if step not in function.steps]
        for leaf in before.outputs:
            if end is not value and leaf.shape:
                if leaf.aval.size != leaf.shape[axis]:
                    return None
                shaping, (leaf,) = splice(partial(_along_classes, len(value.shape)), [leaf])
                new += shaping
            leaves.append(leaf)
    return Pointwise(Function(inputs, body, [value]), skips_roundings=True), leaves, new


def _needs_roundings(function: Function) -> bool:
    """Whether a step such as a comparison reads what the epilogue would compute unrounded."""
    computing = [step for step in function.steps if not steps.only_arranges(step)]
    halves = (value for step in computing for value in step.outputs if value.dtype in HALVES)
    unrounded = dependents(function, halves)
    return any(not is_arithmetic(s) and not unrounded.isdisjoint(s.inputs) for s in computing)


def _along_classes(rank: int, leaf: jax.Array) -> list[jax.Array]:
    return [leaf.reshape(*[1] * (rank - 1), -1)]


def _specs(product: Step, transposed: bool) -> tuple[GemmSpec, GemmSpec]:
    """Returns the forward's and the backward's. JAX does not round a wider result's cotangent."""
    multiply = product.inputs[0].dtype
    tf32 = lax.Precision.HIGHEST not in (product.eqn.params["precision"] or ())
    epilogue = identity(accumulate_type(multiply))
    spec = GemmSpec(multiply, epilogue, transpose_b=transposed, tf32=tf32 and multiply == "float32")
    is_wider = product.outputs[0].dtype != multiply
    return spec, replace(spec, multiply="float32", tf32=tf32) if is_wider else spec
