"""Passes a residual stream through the norm or the convolution that reads it.

That costs the forward nothing. Its backward then adds the stream's two cotangents, which
would take XLA a pass of its own.
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._engine.anchors import rows_p
from ck_jax._engine.parts import Kernel, Passage
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, free_values, makers_of, renamed
from ck_jax._programs.trace import splice
from ck_jax._recognize import convolutions


def candidates(segment: Sequence[Step]) -> list[Value]:
    """Returns the inputs of a segment that one of its norms or convolutions may read."""
    shapes = {
        step.inputs[0].shape for step in segment if step.name in ("reduce_sum", convolutions.NAME)
    }
    return [value for value in free_values(segment, ()) if _is_float_array_of(value, shapes)]


def through_norms(function: Function) -> Function:
    """Returns the same function, in which all that follows a norm reads its input from the norm."""
    body: list[Step] = []
    names: dict[Value, Value] = {}
    last_reads = {value: k for k, step in enumerate(function.steps) for value in step.inputs}
    last_reads |= dict.fromkeys(function.outputs, len(function.steps))
    for k, step in enumerate(function.steps):
        body += renamed([step], names)
        if step.name != rows_p.name:
            continue
        for x, own in zip(step.inputs, step.outputs, strict=True):
            if last_reads[x] > k and _is_float_array_of(x, {step.eqn.params["space"].shape}):
                copy, (names[x],) = splice(_copied, [own])
                body += copy
    return replace(function, steps=body, outputs=[names.get(v, v) for v in function.outputs])


def image_of(kernel: Kernel, parts: Function) -> Value:
    """Returns the array of which the kernel's first input is at most a reshape."""
    makers, value = makers_of(parts.steps), kernel.inputs[0]
    while (step := makers.get(value)) and steps.is_reshape(step):
        value = step.inputs[0]
    return value


def through_convolutions(parts: Function) -> Function:
    """Returns the same partitioned function, which hands on the images that it was given."""
    body: list[Step] = []
    names: dict[Value, Value] = {}
    for step in parts.steps:
        body.append(step)
        if isinstance(step, Kernel) and step.windows:
            x = image_of(step, parts)
            if x in parts.inputs and x in parts.outputs and x not in names:
                (copy,), (names[x],) = splice(_copied, [x])
                body.append(Passage(copy.eqn, [x], copy.outputs, fn=_copied))
    return replace(parts, steps=body, outputs=[names.get(v, v) for v in parts.outputs])


def _copied(x: jax.Array) -> list[jax.Array]:
    return [lax.copy_p.bind(x)]


def _is_float_array_of(value: Value, shapes: set[tuple[int, ...]]) -> bool:
    is_array = value.constant is None and bool(value.shape) and value.shape in shapes
    return is_array and jnp.issubdtype(value.aval.dtype, jnp.floating)
