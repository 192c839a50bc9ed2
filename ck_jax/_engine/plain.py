"""A GEMM's products in plain JAX: the specification, and the forward-mode derivative."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from ck_jax._engine import plain_conv, ragged
from ck_jax._engine.scaling import dequantized, spread
from ck_jax._plan.gemm.spec import GemmSpec, unmerged
from ck_jax._programs.dtypes import HALVES, accumulate_type, bits, is_float
from ck_jax._programs.program import identity
from ck_jax._programs.shards import gathered
from ck_jax._rules.operation import leading_units
from ck_jax._rules.sharding import spans_devices

# A call's factors in their order.
Factors = Sequence[Any]


class Sides(NamedTuple):
    """A flag for the left matrix of a product, and one for the right."""

    a: bool = False
    b: bool = False


def accumulators(spec: GemmSpec, factors: Factors, out_sharding: Any = None) -> list[jax.Array]:
    """What the epilogue starts from."""
    factors = factors[: spec.factor_count]
    roles = spec.by_role(factors)
    if spec.sum_dtype == spec.multiply != spec.accumulate and spans_devices(jax.typeof(roles.a)):
        # XLA adds partial products, and those of their gradients, in the type of the dot.
        narrow = replace(spec, epilogue=identity(spec.multiply, spec.accumulators))
        if not (spec.a_scale_block or spec.b_scale_block):
            return [y.astype(spec.accumulate) for y in _products(narrow, out_sharding, *factors)]
    rounds = any(narrows(spec, x.dtype.name) for x in (roles.a, *roles.b))
    # The shares of a pair in the gradient of `a` may lie beyond float16 where their sum does not.
    has_shares = spec.gating == "pair" and spec.multiply == "float16"
    is_wide = rounds or has_shares or (spec.ragged and spec.multiply in HALVES)
    return (_wide_products if is_wide else _products)(spec, out_sharding, *factors)


def products(
    spec: GemmSpec, out_sharding: Any, unrounded: Sides, *factors: jax.Array
) -> list[jax.Array]:
    """The accumulators, with JAX's own derivative. An `unrounded` side is multiplied as it is."""
    roles = spec.by_role(factors)
    a = roles.a if unrounded.a else left(spec, factors)
    bs = roles.b if unrounded.b else [right(spec, factors, k) for k in range(len(roles.b))]
    return _unpacked(spec, [_product(spec, factors, a, b, out_sharding) for b in bs])


def narrowed(spec: GemmSpec, factors: Factors) -> list[jax.Array]:
    """The factors, with each matrix rounded if it is wider than the type it is multiplied in."""
    dtypes = narrowest(spec, [x.dtype.name for x in factors])
    sides = zip(factors, dtypes, spec.on_left, strict=True)
    return [x if x.dtype == t else _cast(spec, x, t, is_left) for x, t, is_left in sides]


def _cast(spec: GemmSpec, x: jax.Array, dtype: str, is_left: bool) -> jax.Array:
    """Casts a matrix in the shape that the user gave it, so that XLA gathers it only once."""
    units = range(leading_units(x.shape))
    y = lax.squeeze(x, units)
    y = y.reshape(unmerged(y.shape, spec.merged_axes[not is_left])).astype(dtype).reshape(y.shape)
    return lax.expand_dims(y, units)


def narrowest(spec: GemmSpec, dtypes: Sequence[str]) -> list[str]:
    """The types that `narrowed` gives operands of `dtypes`."""
    matrices = 1 + len(spec.by_role(dtypes).b)
    return [spec.multiply if k < matrices and narrows(spec, t) else t for k, t in enumerate(dtypes)]


def copies_type(spec: GemmSpec) -> str:
    """The type in which a call that scatters stores its grouped rows.

    They may lie beyond float16 where their sum does not.
    """
    types = {spec.multiply, *(result.dtype for result in spec.epilogue.results)}
    return "bfloat16" if types == {"bfloat16"} else spec.accumulate


def left(spec: GemmSpec, factors: Factors) -> jax.Array:
    """`a` as it is multiplied: cast and scaled."""
    roles = spec.by_role(factors)
    a = _cast_for_product(spec, roles.a)
    if roles.a_scale is None:
        return a
    blocks = [1] * a.ndim
    blocks[spec.a_k_axis] = spec.a_scale_block
    return dequantized(a, roles.a_scale, None, blocks)


def right(spec: GemmSpec, factors: Factors, index: int) -> jax.Array:
    """One `b`, likewise."""
    roles = spec.by_role(factors)
    b = roles.b[index]
    if not roles.b_scales:
        return _cast_for_product(spec, b)
    # Any multiplied type holds narrow values exactly, and a CPU's cast to 16 bits is slow.
    b = b if b.dtype.itemsize == 1 else _cast_for_product(spec, b)
    b = dequantized(
        b.astype(accumulate_type(spec.accumulate)),
        roles.b_scales[index],
        roles.b_zero_points[index] if spec.has_zero_points else None,
        (*[1] * (b.ndim - 2), *spec.b_blocks),
        (roles.b_group_indices[index], spec.b_indexed_axis) if spec.group_index else None,
    )
    return b.astype(spec.multiply) if spec.scales_first else b


def with_scales_by_column(spec: GemmSpec, operands: Factors) -> tuple[GemmSpec, list[Any]]:
    """The same call, with each column's own copy of the scales that it shared with others."""
    places, arrays = spec.by_role(range(len(operands))), list(operands)
    axis, columns = spec.b_n_axis, spec.b_scale_columns
    for k in (*places.b_scales, *places.b_zero_points):
        if columns != 1 and arrays[k].shape[axis] != 1:
            arrays[k] = spread(arrays[k], axis, columns, arrays[places.b[0]].shape[axis])
    return replace(spec, b_scale_columns=1), arrays


def with_whole_halves(spec: GemmSpec, operands: Factors) -> tuple[GemmSpec, list[Any]]:
    """The same call, in which no block of scales lies in both halves of `b`."""
    if spec.gating == "halves" and operands[1].shape[spec.b_n_axis] // 2 % spec.b_scale_columns:
        return with_scales_by_column(spec, operands)
    return spec, list(operands)


def as_pair(spec: GemmSpec, operands: Factors) -> tuple[GemmSpec, list[Any]]:
    """The same call, with the halves of `b` as a pair of matrices."""
    spec, operands = with_whole_halves(spec, operands)
    places, axis = spec.by_role(range(len(operands))), spec.b_n_axis
    packed = [k for role in places.right for k in role]
    shared = (*places.b_scales, *places.b_zero_points) if spec.group_index == "n" else ()
    arrays = []
    for k, x in enumerate(operands):
        if k not in packed:
            arrays.append(x)
        elif k in shared or x.shape[axis] == 1:
            arrays += [x, x]
        else:
            arrays += jnp.split(gathered(x, axis), 2, axis)
    return replace(spec, gating="pair"), arrays


def _products(spec: GemmSpec, out_sharding: Any, *factors: jax.Array) -> list[jax.Array]:
    return products(spec, out_sharding, Sides(), *factors)


# JAX's own derivative would round a float32 weight's gradient to the type it was multiplied in.
_wide_products = jax.custom_jvp(_products, nondiff_argnums=(0, 1))


@partial(_wide_products.defjvp, symbolic_zeros=True)
def _(spec: GemmSpec, out_sharding: Any, factors: Factors, tangents: Factors) -> tuple[Any, Any]:
    tangents = [None if isinstance(t, SymbolicZero) else t for t in tangents]
    results = _products(spec, out_sharding, *factors)
    if spec.ragged and spec.multiply in HALVES:  # a gradient is the sum over a group's tiles
        tangents = jax.tree.map(lambda t: t.astype(spec.accumulate), tangents)
        spec = replace(spec, tf32=True)
    tangent_of = spec.by_role(tangents)
    a = tangent_of.a
    if a is not None and a.dtype == jnp.float16 and spec.gating == "pair":
        a = a.astype(spec.accumulate)
    pushed = []
    for index, b in enumerate(tangent_of.b):
        pairs = [] if a is None else [(a, right(spec, factors, index))]
        pairs += [] if b is None else [(left(spec, factors), b)]
        terms = [_product(spec, factors, *pair, out_sharding) for pair in pairs]
        pushed.append(sum(terms[1:], terms[0]) if terms else jnp.zeros_like(results[index]))
    return results, _unpacked(spec, pushed)


def narrows(spec: GemmSpec, dtype: str) -> bool:
    """Whether a matrix of `dtype` is rounded before it is multiplied."""
    return is_float(dtype) and bits(dtype) > 16 and bits(dtype) > bits(spec.multiply)


def _unpacked(spec: GemmSpec, products: list[Any]) -> list[Any]:
    return list(jnp.split(products[0], 2, axis=-1)) if spec.gating == "halves" else products


def _product(
    spec: GemmSpec, factors: Factors, a: jax.Array, b: jax.Array, out_sharding: Any
) -> jax.Array:
    """The product of `a` and `b`, which take the place of the matrices among `factors`."""
    if spec.windows:
        return plain_conv.multiply(spec, a, b, out_sharding)
    if routing := spec.by_role(factors).routing:
        if any(0 in x.shape for x in factors):
            whole = replace(spec, gating=None) if spec.gating == "halves" else spec
            shape = whole.accumulator_shape([x.shape for x in factors])
            return jnp.zeros(shape, spec.accumulate, out_sharding=out_sharding)
        return ragged.product(spec, _matmul, a, b, routing, out_sharding)
    return _matmul(spec, a, b, out_sharding)


def _matmul(
    spec: GemmSpec, a: jax.Array, b: jax.Array, out_sharding: NamedSharding | None = None
) -> jax.Array:
    """The product of two matrices as they are stored.

    `jnp.matmul` misreads `out_sharding` when a batch axis broadcasts or has size 1.
    """
    *batch, row, column = range(a.ndim)
    in_a, in_b = ([d for d in batch if x.shape[d] != 1] for x in (a, b))
    both = [d for d in in_a if d in in_b]
    shared = [d for d in both if d < row - spec.contracted_batch]
    only_a, only_b = ([d for d in spanned if d not in both] for spanned in (in_a, in_b))
    # XLA's CPU cannot sum bfloat16 in float32 for one transposed matrix times a batch.
    turn = -1 if spec.transpose_a and only_b and not only_a else 1
    first, second = ([*only_a, row], [*only_b, column])[::turn]
    order = [*shared, *first, *second]
    if out_sharding is not None:
        along = out_sharding.spec.partitions
        permuted = out_sharding.spec.update(partitions=[along[d] for d in order])
        out_sharding = out_sharding.update(spec=permuted)
    a = lax.squeeze(a, [d for d in batch if d not in in_a])
    b = lax.squeeze(b, [d for d in batch if d not in in_b])
    contracted = tuple(
        [*(spanned.index(d) for d in both if d not in shared), x.ndim + k_axis]
        for x, spanned, k_axis in ((a, in_a, spec.a_k_axis), (b, in_b, spec.b_k_axis))
    )
    batched = [in_a.index(d) for d in shared], [in_b.index(d) for d in shared]
    lhs, rhs = (a, b)[::turn]
    product = _dot(spec, lhs, rhs, (contracted[::turn], batched[::turn]), out_sharding)
    product = lax.transpose(product, [order.index(d) for d in sorted(order)])
    return lax.expand_dims(product, [d for d in batch if d not in order])


def _dot(
    spec: GemmSpec, a: jax.Array, b: jax.Array, numbers: Any, out_sharding: Any = None
) -> jax.Array:
    """`lax.dot_general` with the spec's precision and accumulate type."""
    is_narrow = max(a.dtype.itemsize, b.dtype.itemsize) < 4
    if a.dtype != b.dtype:
        a, b = a.astype(spec.accumulate), b.astype(spec.accumulate)
    return lax.dot_general(
        a,
        b,
        numbers,
        precision="default" if spec.tf32 or is_narrow else "highest",
        preferred_element_type=spec.accumulate,
        out_sharding=out_sharding,
    )


def _cast_for_product(spec: GemmSpec, values: jax.Array) -> jax.Array:
    # Every fp8 value is also a bfloat16 value.
    values = values.astype("bfloat16" if spec.multiply == "float8" else spec.multiply)
    return values.astype(spec.accumulate) if spec.scales_sums else values
