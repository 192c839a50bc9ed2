"""Turns an epilogue that was traced on all logits into a function of any chunk of them.

That is possible if it works element by element. What it broadcasts against the logits becomes its
*leaves*, which are computed once, and cut into chunks along with the tokens if they vary by token.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._engine.linearize import with_tangents
from ck_jax._programs import steps
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Function, Step, Value, copies, dependents, free_values, needed
from ck_jax._programs.shards import entries, resharded, varying_like
from ck_jax._programs.trace import closed_trace, splice
from ck_jax._rules.autodiff import Arrays, is_differentiable, of_active

_PLACEMENTS = ("broadcast_in_dim", "pvary", "reshard")  # which `spread_like` stands for


@dataclass(frozen=True, eq=False)
class Pointwise:
    function: Function  # of the product, and then the leaves
    skips_roundings: bool = False  # to 16 bits, as `fuse` may

    def __call__(self, product: jax.Array, *leaves: jax.Array) -> jax.Array:
        function, own = self.function, [spread_like(leaf, product) for leaf in leaves]
        if not self.skips_roundings:
            own = [x.astype(v.aval.dtype) for x, v in zip(own, function.inputs[1:], strict=True)]
        run = unrounded if self.skips_roundings else Step.__call__
        (logits,) = evaluate(function, product, *own, run=run)
        return logits.astype(product.dtype)

    def with_pullback(self, operands: Arrays, active: Sequence[bool]) -> tuple[jax.Array, Any]:
        """As `jax.vjp` by the `active` operands, but no cotangent is summed over a broadcast."""
        operands = [spread_like(x, operands[0]) for x in operands]
        return jax.vjp(of_active(self, operands, active), *itertools.compress(operands, active))

    def slopes(self, operands: Arrays, active: Sequence[bool]) -> Arrays:
        """Returns each logit's derivative by each `active` operand."""
        logits, pull = self.with_pullback(operands, active)
        return list(pull(jnp.ones_like(logits)))

    def is_affine(self, avals: Sequence[Any], active: Sequence[bool]) -> bool:
        """Whether none of the `slopes` depends on the product."""
        slopes = closed_trace(lambda *operands: self.slopes(operands, active), *avals)
        return dependents(slopes, slopes.inputs[:1]).isdisjoint(slopes.outputs)


class Unplaced(Step):
    """A pointwise step that follows its operands, whatever mesh and sharding it was traced with."""

    def bind(self, *args: Any) -> Sequence[Any]:
        params = {name: None if name == "sharding" else x for name, x in self.eqn.params.items()}
        return [self.eqn.primitive.bind(*args, **params)]


def separated(function: Function, product: Value) -> tuple[Pointwise, Function] | None:
    """Returns the one result as a function of `product` and leaves, and the function for those.

    A leaf is a scalar, or has the product's rank. None means that the result is not pointwise.
    """
    derived = dependents(function, [product])
    if function.outputs[0] not in derived:
        return None
    inner: list[Step] = []
    outer: list[Step] = []
    for step in needed(function.steps, function.outputs):
        if product in step.outputs:
            continue
        if not derived.isdisjoint(step.inputs):
            if (
                step.eqn.effects
                or not _is_resizable(step)
                or step.outputs[0].shape != product.shape
            ):
                return None
            inner.append(step)
        elif step.eqn.effects or not _is_large(step.outputs[0], product):
            outer.append(step)
        elif step.name == "iota" or (steps.is_broadcast(step) and not _is_resizable(step)):
            thin, leaves = splice(partial(unrepeated, step), step.inputs)
            outer += [*thin, step]
            inner += copies(step.eqn, leaves, step.outputs)
        else:
            inner += [step] * _is_resizable(step)
            outer.append(step)
    inner = needed(inner, function.outputs)
    leaves = [value for value in free_values(inner, ()) if value is not product]
    outer = needed(outer, leaves)
    return (
        Pointwise(Function([product, *leaves], inner, function.outputs)),
        Function(free_values(outer, leaves), outer, leaves),
    )


def spread_like(x: Any, model: jax.Array) -> jax.Array:
    """Returns `x` broadcast to the shape of `model`, and sharded and varying as that is."""
    aval, x = jax.typeof(model), varying_like(jnp.asarray(x), model)
    if x.shape == aval.shape:
        return resharded(x, entries(aval), aval.sharding.mesh)
    sharding = aval.sharding if aval.sharding.mesh.explicit_axes else None
    return jnp.broadcast_to(x, aval.shape, out_sharding=sharding)


def _is_large(value: Value, product: Value) -> bool:
    """Whether `value` varies both by token and by class."""
    spans = [size != 1 for size in value.shape]
    return len(spans) == len(product.shape) and spans[-1] and any(spans[:-1])


def unrepeated(step: Step, *operand: jax.Array) -> list[jax.Array]:
    """Returns the result of a broadcast or an iota, with size 1 where it only repeats."""
    shape, params = step.outputs[0].shape, step.eqn.params
    dims = params["broadcast_dimensions"] if operand else [params["dimension"]]
    x = operand[0] if operand else lax.iota(params["dtype"], shape[dims[0]])
    return [lax.expand_dims(x, [axis for axis in range(len(shape)) if axis not in dims])]


def _is_resizable(step: Step) -> bool:
    """Whether the step means the same on operands that are broadcast to any one shape."""
    rank = len(step.outputs[0].shape)
    if any(len(value.shape) not in (0, rank) for value in step.inputs):
        return False
    if step.name == "custom_jvp_call" and step.body is not None:
        return all(map(_is_resizable, step.body)) and all(map(_is_resizable, _flat_rule(step)))
    return steps.is_pointwise(step) or steps.is_broadcast(step)


def _rule(call: Step) -> Function:
    """Returns a custom call's results and their tangents, by its operands and their tangents."""
    avals = [value.aval for value in call.inputs]
    active = list(map(is_differentiable, avals))
    return closed_trace(with_tangents(call, active), *avals, *itertools.compress(avals, active))


def _flat_rule(call: Step) -> Sequence[Step]:
    """A rule usually calls its own function, whose rule need not be checked again."""
    return [inner for step in _rule(call).steps for inner in step.body or [step]]


def unrounded(step: Step, *operands: Any) -> Sequence[jax.Array]:
    """Runs a step with float32 in place of each float of 16 bits."""
    wide = [
        jnp.asarray(x, jnp.float32) if v.dtype in HALVES else x
        for x, v in zip(operands, step.inputs, strict=True)
    ]
    if step.name == "convert_element_type" and step.outputs[0].dtype in HALVES:
        return [jnp.asarray(wide[0], jnp.float32)]
    return step(*wide)


def evaluate(
    function: Function,
    model: jax.Array,
    *others: jax.Array,
    run: Callable[..., Any] = Step.__call__,
) -> list[jax.Array]:
    """Calls a pointwise `function` on arguments that broadcast to the first, `model`."""

    def resized(step: Step, *operands: Any) -> Sequence[jax.Array]:
        operands = tuple(spread_like(x, model) for x in operands)
        if step.name in _PLACEMENTS:
            return operands
        if step.is_custom_call:
            return _call(step, operands)
        return run(Unplaced(step.eqn, step.inputs, step.outputs), *operands)

    resizing = {step: partial(resized, step) for step in function.steps}
    return [spread_like(y, model) for y in function(model, *others, replacing=resizing)]


def _call(step: Step, operands: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """Calls a function with a derivative rule, both of which were traced on another shape."""
    variables = [value for value in step.inputs if value.constant is None]

    @jax.custom_jvp
    def call(*xs: jax.Array) -> list[jax.Array]:
        given = (x for x, value in zip(xs, step.inputs, strict=True) if value.constant is None)
        return evaluate(Function(variables, step.body or (), step.outputs), *given)

    @call.defjvp
    def _(xs: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Any, Any]:
        of_floats = itertools.compress(tangents, map(is_differentiable, xs))
        results = evaluate(_rule(step), *xs, *of_floats)
        return results[: len(step.outputs)], results[len(step.outputs) :]

    return call(*operands)
