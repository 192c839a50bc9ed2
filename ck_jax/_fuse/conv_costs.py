"""Finds the convolutions that repay a kernel by the work that they spare their neighbours.

Taken alone, such a forward pass may be no faster than the library's.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from ck_jax._backend import Backend
from ck_jax._engine.anchors import rows_p
from ck_jax._engine.epilogue_moments import Rows, rows_of
from ck_jax._engine.launch import calls_of
from ck_jax._engine.operations.conv import Convolution
from ck_jax._engine.parts import Call, Kernel
from ck_jax._programs.function import Function, Value, makers_of, size_in_bits
from ck_jax._programs.program import Builder, Node, Result
from ck_jax._rules.plan_choice import expected_obstacle
from ck_jax._rules.sharding import spans_devices

# With fewer, a norm holds its rows on chip, or finds them in the cache the second time.
_FEWEST_PIXELS = 2**15
_FEWEST_BYTES = 2**25


def sources_of_moments(
    parts: Function, reasons: dict[Kernel, str | None], backend: Backend
) -> Iterator[Kernel]:
    """Yields the convolutions whose epilogues should sum the moments of the norms after them."""
    makers = makers_of(parts.steps)
    for norm in (kernel for kernel, reason in reasons.items() if not (reason or kernel.products)):
        for value in norm.inputs:
            while isinstance(mark := makers.get(value), Call) and mark.eqn.primitive is rows_p:
                value = mark.inputs[0]
            source = makers.get(value)
            if not (isinstance(source, Kernel) and source.windows and _is_plain(value)):
                continue
            product = source.products[0]
            rows = rows_of(norm.region.space, product.outputs[0].shape)
            sums_in_float32 = product.outputs[0].dtype == "float32"
            if rows is None or source.windows.kind != "forward" or not sums_in_float32:
                continue
            saves_a_pass = backend.demands_kernel or _is_read_twice(value, rows)
            if saves_a_pass and _runs_with_sums(source, rows, backend):
                yield source


def _is_plain(value: Value) -> bool:
    is_static = all(isinstance(size, int) for size in value.shape)
    return is_static and value.dtype != "float64" and not spans_devices(value.aval)


def _is_read_twice(value: Value, rows: Rows) -> bool:
    return rows.terms >= _FEWEST_PIXELS and size_in_bits(value) >= 8 * _FEWEST_BYTES


def _runs_with_sums(kernel: Kernel, rows: Rows, backend: Backend) -> bool:
    """Whether this would be a kernel if its epilogue also summed each channel."""
    ((operation, avals),) = calls_of(kernel, backend)
    program, shape = operation.spec.epilogue, kernel.products[0].outputs[0].shape
    axes = tuple(a for a in range(-len(shape) if rows.spans_images else -2, -1) if shape[a] != 1)
    node = program.nodes.index(Node("input", "float32", param=0))
    total = Result(node, "float32", collapsed=axes, summed=axes)
    spec = replace(operation.spec, epilogue=replace(program, results=(*program.results, total)))
    return bool(axes) and not expected_obstacle(Convolution(spec), avals, backend)


def has_a_faster_gradient(kernel: Kernel, adds_to_stream: bool, backend: Backend) -> bool:
    """Whether a kernel would run one of the convolution's other two passes.

    With `adds_to_stream`, the first factor has other readers, whose gradients an epilogue can add.
    """
    (product,) = kernel.products
    spec = product.eqn.params["spec"]
    dtype, roles = jnp.dtype(spec.multiply), spec.windows.roles
    arrays = (value.aval.update(dtype=dtype) for value in (*product.inputs, *product.outputs))
    avals: dict[str, Any] = dict(zip(roles, arrays, strict=True))
    for role, adds in ((roles.a, adds_to_stream), (roles.b, False)):
        windows, builder = spec.windows.giving(role), Builder()
        total = builder.input(spec.accumulate)
        if adds:
            addend = builder.add(Node("convert", spec.accumulate, (builder.input(spec.multiply),)))
            total = builder.add(Node("add", spec.accumulate, (total, addend)))
        transpose_a, transpose_b = windows.transposes
        gradient = replace(
            spec,
            epilogue=builder.finish([Result(total, spec.multiply)]),
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            contracted_batch=avals[role].ndim - 2 if transpose_a else 0,
            windows=windows,
        )
        operands = avals[windows.roles.a], avals[windows.roles.b], *[avals[role]] * adds
        if not expected_obstacle(Convolution(gradient), operands, backend):
            return True
    return False
