"""Computes a `ragged_dot_general` by the anchor for products, with the gather of its rows."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax._backend import Backend
from ck_jax._ops.einsum.folding import fold
from ck_jax._ops.experts.grouped import as_sizes, in_groups
from ck_jax._ops.gemm.layer import layer
from ck_jax._ops.gemm.operands import product, summed_in
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs import shards
from ck_jax._programs.function import Step, Value
from ck_jax._rules.sharding import spans_devices

NAME = "ragged_dot_general"

_OF_ROWS = lax.GatherDimensionNumbers(
    offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,)
)
_Mode = lax.GatherScatterMode


def why_no_groups(step: Step) -> str | None:
    """Returns why no grouped GEMM is this step."""
    numbers = step.eqn.params["ragged_dot_dimension_numbers"]
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in batch:
        return f"{NAME}: a ragged batch axis changes nothing. Use dot_general"
    free = [d for d in range(len(step.inputs[0].shape)) if d not in (*batch, *contracted)]
    if len(contracted) > 1 if ragged in contracted else ragged != free[-1]:
        return f"{NAME}: no kernel computes it with another axis of the ragged one's kind after it"
    if step.eqn.params["group_offset"] is not None:
        return f"{NAME}: no kernel computes it with a group offset"
    return None


def on_stored_rows(step: Step, makers: dict[Value, Step]) -> Step:
    """Returns the same product of the matrix before a gather, whose indices become an input."""
    lhs, *others = step.inputs
    gather, numbers = makers.get(lhs), step.eqn.params["ragged_dot_dimension_numbers"]
    if gather is None or gather.name != "gather" or spans_devices(lhs.aval):
        return step
    (source, indices), params = gather.inputs, gather.eqn.params
    picks_rows = params["dimension_numbers"] == _OF_ROWS and indices.dtype == "int32"
    is_whole = len(source.shape) == len(lhs.shape) == 2 and source.shape[1] == lhs.shape[1]
    is_plain = numbers.lhs_ragged_dimensions == (0,) and numbers.dot_dimension_numbers[0][0] == (1,)
    is_known = params["mode"] in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS, _Mode.FILL_OR_DROP)
    if not (picks_rows and is_whole and is_plain and is_known):
        return step
    eqn = step.eqn.replace(params={**step.eqn.params, "gather": params})
    return replace(step, eqn=eqn, inputs=[source, *others, indices])


def multiply(
    step: Step, backend: Backend, a: jax.Array, b: Any, sizes: jax.Array, *rows: jax.Array
) -> list[jax.Array]:
    """Returns the results of a step that `on_stored_rows` has given."""
    params, result = step.eqn.params, step.outputs[0].aval
    numbers = params["ragged_dot_dimension_numbers"]
    (a_k, b_k), (a_batch, b_batch) = numbers.dot_dimension_numbers
    along_k = numbers.lhs_ragged_dimensions[0] in a_k
    a_free = [d for d in range(a.ndim) if d not in (*a_batch, *a_k)]
    b_groups = [] if along_k else list(numbers.rhs_group_dimensions)
    b_free = [d for d in range(b.ndim) if d not in (*b_batch, *b_k, *b_groups)]
    with step.source():
        if rows:
            a, rows = _with_clamped_rows(a, rows[0], params["gather"])
        # Each axis before a ragged M has its own sizes, and so is one of the batch.
        outer, transpose_b = [] if along_k else a_free[:-1], not along_k and b_free < list(b_k)
        a_matrix = (a_k, a_free) if along_k else (a_free[-1:], a_k)
        b_matrix = (b_free, b_k) if transpose_b else (b_k, b_free)
        a = fold(a, [*([d] for d in (*a_batch, *outer)), [], *a_matrix])
        b = fold(b, [*([d] for d in b_batch), *([] for _ in outer), b_groups, *b_matrix])
        sizes = lax.expand_dims(as_sizes(sizes), range(a.ndim - 2 - sizes.ndim))[..., None, None]
        dense = product(
            a,
            b,
            backend,
            transpose_a=along_k,
            transpose_b=transpose_b,
            dtype=step.inputs[0].aval.dtype,
            precision=params["precision"] or lax.Precision.DEFAULT,
        )
        spec = replace(dense.spec, ragged="k" if along_k else "m", gathers="a" if rows else None)
        bare = replace(dense, spec=spec, factors=[*dense.factors, sizes, *rows])
        if isinstance(b, Quantized):  # each row takes its group's scales in the epilogue
            grouped = in_groups(dense, sizes.ravel(), rows[0].ravel() if rows else None)
            bare = replace(bare, scales=grouped.scales)
        bare = summed_in(result.dtype if result.dtype.itemsize == 2 else None, bare)
        y = layer(bare, backend, out_dtype=result.dtype)
        y = shards.reshape(jnp.moveaxis(y, -3, 0) if along_k else y, result.shape)
        return [shards.resharded(y, shards.entries(result))]


def _with_clamped_rows(x: jax.Array, rows: jax.Array, gather: Any) -> tuple[jax.Array, Any]:
    """A kernel clamps its indices, and its gradient drops those out of range, as JAX's default."""
    count = x.shape[0]
    if gather["mode"] == _Mode.CLIP:
        rows = lax.clamp(np.int32(0), rows, jnp.int32(count - 1))
    elif gather["mode"] == _Mode.FILL_OR_DROP:
        x = lax.pad(x, np.array(gather["fill_value"], x.dtype), [(0, 1, 0), (0, 0, 0)])
        rows = lax.select(rows < 0, lax.full_like(rows, count), rows)
    return x, [rows[None]]
