"""Puts the anchor for products in the place of each plain product that a GEMM computes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from ck_jax._backend import Backend, Inquiry
from ck_jax._engine.contract import with_wide_derivative
from ck_jax._engine.partition import is_product
from ck_jax._ops.einsum import labels
from ck_jax._ops.einsum.contract import contract
from ck_jax._programs import steps
from ck_jax._programs.dtypes import HALVES
from ck_jax._programs.function import Step, Value, makers_of, needed
from ck_jax._programs.trace import splice
from ck_jax._recognize import convolutions, ragged
from ck_jax._recognize.editor import FLOATS
from ck_jax._recognize.found import Found
from ck_jax._recognize.repeats import without_repeats
from ck_jax._recognize.weights.weight import Form, QuantizedProduct, forms_of, leaves_of, regrouped


class _Kind(NamedTuple):
    """Says how one of JAX's primitives becomes an anchor."""

    why_not: Callable[[Step], str | None]
    as_stored: Callable[[Step, dict[Value, Step]], Step]  # takes in moves that a kernel can follow
    multiply: Callable[..., list[Any]]  # takes that step, the backend and the step's inputs


def anchored(found: Found, backend: Backend, left: dict[Step, str]) -> Found:
    """Anchors the products that are not among those `left`, and adds any that must be."""
    function, sources = found.function, dict(found.sources)
    makers = makers_of(function.steps)
    body: list[Step] = []
    for step in function.steps:
        if step.name not in NAMES or step in left:
            body.append(step)
        elif isinstance(new := _with_anchor(step, backend, makers), str):
            body.append(step)
            left[step] = new
        else:
            body += new
            sources[next(filter(is_product, new))] = [step]
    function = replace(function, steps=needed(body, function.outputs))
    return Found(without_repeats(function), sources)


def _with_anchor(product: Step, backend: Backend, makers: dict[Value, Step]) -> list[Step] | str:
    """Returns the steps that compute `product` by an anchor, or else the reason why none do."""
    step, known = product.opened() if isinstance(product, QuantizedProduct) else (product, {})
    kind, probe = KINDS[step.name], Inquiry(backend.arch)
    if reason := why_no_gemm(step) or kind.why_not(step):
        return reason
    stored = kind.as_stored(step, makers)
    weights = [known.get(value) for value in stored.inputs]

    def multiply(*flat: jax.Array) -> list[Any]:
        operands = regrouped(forms_of(weights), flat, Form.stored)
        return kind.multiply(stored, replace(backend, inquiry=probe), *operands)

    operands = leaves_of([before_rounding(value, makers) for value in stored.inputs], weights)
    new, _ = splice(multiply, operands, step.outputs)
    anchor = next(filter(is_product, new), None)
    if known and anchor:  # any copy costs less than dequantizing does
        is_refused = not {x.dtype for x in anchor.inputs} >= {
            w.values.dtype for w in known.values()
        }
    else:
        is_refused = bool(probe.fallbacks) and not backend.demands_kernel
    if anchor is None or is_refused:
        return (
            probe.fallbacks[-1 if known else 0].text if probe.fallbacks else "an operand is empty"
        )
    anchor.eqn = _as_exact_backward(anchor, step)
    return new


def why_no_gemm(step: Step) -> str | None:
    lhs, rhs, result = (value.dtype for value in (*step.inputs[:2], *step.outputs))
    precision = step.eqn.params["precision"]
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"{step.name}: no kernel computes it by {precision}"
    if step.outputs[0].aval.weak_type:
        return f"{step.name}: its result is weakly typed"
    if (
        lhs != rhs
        or lhs not in FLOATS
        or result not in (lhs, "float32")
        or (lhs, result) == ("float64", "float32")
    ):
        return f"{step.name}: no kernel computes {result} from {lhs} and {rhs} under fuse"
    return None


def _as_exact_backward(anchor: Step, dot: Step) -> JaxprEqn:
    """Returns the anchor's equation. JAX does not round the cotangent of a wider result."""
    if dot.outputs[0].dtype == dot.inputs[0].dtype:
        return anchor.eqn
    is_exact = lax.Precision.HIGHEST in (dot.eqn.params["precision"] or ())
    return with_wide_derivative(anchor.eqn, tf32=not is_exact)


def before_rounding(value: Value, makers: dict[Value, Step]) -> Value:
    """Returns the float32 parameter that `value` is a cast of, so that its gradient stays wide."""
    step = makers.get(value)
    if step is None or step.name != "convert_element_type" or step.eqn.params.get("sharding"):
        return value
    source = step.inputs[0]
    is_wide = source.dtype == "float32" and not source.aval.weak_type
    return source if is_wide and value.dtype in HALVES and _is_given(source, makers) else value


def _is_given(value: Value, makers: dict[Value, Step]) -> bool:
    """Whether `value` consists of the function's inputs, at most reshaped, joined and padded."""
    step = makers.get(value)
    if step is None:
        return True
    moves = steps.is_reshape(step) or step.name in ("concatenate", "pad")
    return moves and all(_is_given(x, makers) for x in step.inputs)


def without_transposes(step: Step, makers: dict[Value, Step]) -> Step:
    """Returns the same product of matrices as they are stored, as of `table` in `x @ table.T`."""
    contracted, batch = step.eqn.params["dimension_numbers"]
    inputs, contracted = list(step.inputs), list(contracted)
    for k, value in enumerate(step.inputs):
        maker = makers.get(value)
        is_matrix = len(value.shape) == 2 and len(contracted[k]) == 1 and not batch[k]
        if is_matrix and maker and maker.name == "transpose":
            inputs[k] = maker.inputs[0]
            contracted[k] = (maker.eqn.params["permutation"][contracted[k][0]],)
    params = {**step.eqn.params, "dimension_numbers": (tuple(contracted), batch)}
    return replace(step, eqn=step.eqn.replace(params=params), inputs=inputs)


def _multiply(step: Step, backend: Backend, a: Any, b: Any) -> list[Any]:
    params, result = step.eqn.params, step.outputs[0].aval
    with step.source():
        y = contract(
            ("dot_general", "lhs", "rhs"),
            labels.from_dimension_numbers(params["dimension_numbers"], a.ndim, b.ndim),
            a,
            b,
            backend,
            epilogue=None,
            dtype=step.inputs[0].aval.dtype,
            out_dtype=result.dtype,
            precision=params["precision"] or lax.Precision.DEFAULT,
            out_sharding=result.sharding if result.sharding.mesh.explicit_axes else None,
            sum_dtype=result.dtype if result.dtype.itemsize == 2 else None,
            run=lambda layers, *_, **__: layers(),
        )
        return [y]


KINDS = {
    "dot_general": _Kind(lambda _: None, without_transposes, _multiply),
    convolutions.NAME: _Kind(
        convolutions.why_no_windows, convolutions.on_stored_image, convolutions.multiply
    ),
    ragged.NAME: _Kind(ragged.why_no_groups, ragged.on_stored_rows, ragged.multiply),
}
NAMES = (*KINDS, QuantizedProduct.NAME)
