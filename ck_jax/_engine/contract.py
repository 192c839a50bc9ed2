"""The anchor for matrix products, with its one derivative and transpose.

Its operands and results are those of a `GemmSpec` whose epilogue is the identity. Like the other
anchors, it occurs only in the engine's own traces.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, unmapped_aval
from jax.sharding import PartitionSpec

from ck_jax._engine import placement, plain, ragged
from ck_jax._engine.anchors import overwritable
from ck_jax._engine.plain import Sides
from ck_jax._internals import (
    Zero,
    fancy_primitive_batchers,
    instantiate_zeros,
    is_undefined_primal,
    primitive_jvps,
    primitive_transposes,
    zeros_like_aval,
)
from ck_jax._plan.gemm.spec import GemmSpec, Merged, exceeds_float16
from ck_jax._programs import markers
from ck_jax._programs.dtypes import accumulate_type
from ck_jax._programs.program import identity
from ck_jax._programs.shards import entries, meshes_of, permuted, resharded
from ck_jax._programs.trace import type_of
from ck_jax._rules.sharding import spans_devices

contract_p = Primitive("ck_contract")
contract_p.multiple_results = True
contract_p.def_abstract_eval(lambda *_, spec, aval, **__: [aval] * spec.accumulators)

_in_plain_jax = jax.jit(plain.accumulators, static_argnums=(0, 2))  # which caches its traces


def contract(
    spec: GemmSpec,
    factors: Sequence[jax.Array],
    out_sharding: Any = None,
    unrounded: Sides = Sides(),  # noqa: B008
) -> list[jax.Array]:
    """Returns the accumulators of a product.

    An `unrounded` side is a tangent or a cotangent. It may lie far outside the range of the type
    that is multiplied in, so rounding it is left to `cotangents.py`.
    """
    if out_sharding is None and all(mesh.empty for mesh in meshes_of(factors)):
        shape = spec.accumulator_shape([x.shape for x in factors])
        aval = jax.core.ShapedArray(shape, jnp.dtype(spec.accumulate))
    else:  # JAX's own rules say how the product is sharded
        types = list(map(type_of, factors))
        aval = _in_plain_jax.trace(spec, types, out_sharding).jaxpr.out_avals[0]
    factors = [placement.varying(spec, x, aval) for x in factors]
    return contract_p.bind(*factors, spec=spec, aval=aval, unrounded=unrounded)


def with_wide_derivative(product: JaxprEqn, *, tf32: bool) -> JaxprEqn:
    """Returns the same product, whose tangents and cotangents are multiplied as float32."""
    return product.replace(params={**product.params, "wide": "tf32" if tf32 else "float32"})


def in_xla(
    *factors: jax.Array, spec: GemmSpec, aval: Any, unrounded: Sides, **_: Any
) -> list[jax.Array]:
    """Computes what `contract_p` stands for in plain JAX."""
    sharding = placement.explicit_sharding(aval.sharding.mesh, entries(aval))
    products = plain.products(spec, sharding, unrounded, *factors)
    # Under `vmap`, one matrix of a pair may lack the mapped axis.
    return [y if y.shape == aval.shape else zeros_like_aval(aval) + y for y in products]


def _batch(axis: Any, factors: Any, dims: Sequence[Any], *, aval: Any, **params: Any) -> Any:
    is_mapped = any(dim is not None for dim in dims)
    if is_mapped:
        aval = unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
        factors = [
            lax.expand_dims(x, [0]) if dim is None else jnp.moveaxis(x, dim, 0)
            for x, dim in zip(factors, dims, strict=True)
        ]
    results = contract_p.bind(*factors, aval=aval, **params)
    return results, [0 if is_mapped else None] * len(results)


def _jvp(
    factors: Any, tangents: Any, *, spec: GemmSpec, aval: Any, unrounded: Sides, **options: Any
) -> Any:
    # A matrix is rounded once, for the forward and the backward.
    factors = [
        x if y is x or unrounded[not is_left] else markers.keep(y)
        for x, y, is_left in zip(factors, plain.narrowed(spec, factors), spec.on_left, strict=True)
    ]
    results = contract_p.bind(*factors, spec=spec, aval=aval, unrounded=unrounded, **options)
    if "wide" in options:
        spec = replace(spec, multiply="float32", tf32=options["wide"] == "tf32")

    single = replace(spec, gating=None, epilogue=identity(spec.accumulate))
    primal, tangent = spec.by_role(factors), spec.by_role(tangents)

    def pushed(spec: GemmSpec, side: str, *factors: Any) -> list[jax.Array]:
        given = [x for x in (*factors, *(primal.routing or ())) if x is not None]
        spec, given = ragged.for_tangent(spec, side, given)
        sides = unrounded._replace(**{side: True})
        if spec.gating != "halves" or spans_devices(aval):
            return contract_p.bind(*given, spec=spec, aval=aval, unrounded=sides)
        # The backward then joins the cotangents, and takes one GEMM for each gradient.
        whole = aval.update(shape=(*aval.shape[:-1], 2 * aval.shape[-1]))
        (packed,) = contract_p.bind(*given, spec=single, aval=whole, unrounded=sides)
        return jnp.split(packed, 2, -1)

    terms: list[list[jax.Array]] = [[] for _ in results]
    for index, b in enumerate(tangent.b):
        if not isinstance(b, Zero):
            own = single if spec.gating == "pair" else spec
            by_b = pushed(own, "b", primal.a, b, primal.a_scale)
            for own_terms, term in zip(terms[index:], by_b, strict=False):
                own_terms.append(term)
    if not isinstance(tangent.a, Zero):
        # A gate's shares in the gradient of `a` may lie beyond float16 where their sum does not.
        widens = spec.gating and tangent.a.dtype == jnp.float16
        a = tangent.a.astype(spec.accumulate) if widens else tangent.a
        by_a = pushed(spec, "a", a, *itertools.chain(*primal.right))
        terms = [[term, *others] for term, others in zip(by_a, terms, strict=True)]
    return results, [reduce(lax.add, t) if t else Zero(aval.to_tangent_aval()) for t in terms]


def _transpose(cotangents: Any, *factors: Any, spec: GemmSpec, aval: Any, unrounded: Sides) -> Any:
    gradients: list[Any] = [None] * len(factors)
    if all(isinstance(c, Zero) for c in cotangents):
        return gradients
    if spec.windows:
        linear = 0 if is_undefined_primal(factors[0]) else 1
        gradients[linear] = _windowed_gradient(spec, factors, linear, cotangents[0], unrounded)
    elif is_undefined_primal(factors[0]):
        gradients[0] = _a_gradient(spec, factors, cotangents, unrounded.b)
    else:
        gradients[1] = _b_gradient(spec, factors, cotangents, unrounded.a)
    return gradients


def _a_gradient(spec: GemmSpec, factors: Any, cotangents: Any, b_is_unrounded: bool) -> jax.Array:
    """Adds up the accumulators' shares, each a GEMM that takes in the shares before it."""
    if spec.gating == "halves":
        spec, factors = plain.as_pair(spec, factors)
    target, roles = factors[0].aval, spec.by_role(factors)
    backward = input_gradient_spec(spec, factors)
    backward, routing = ragged.gradient_routing(spec, backward, "a", roles.routing)

    def share(index: int) -> jax.Array:
        c, sides = cotangents[index], Sides(True, b_is_unrounded)
        b, others = roles.b[index], [*roles.scaling(index), *routing]
        return _gradient(backward, c, b, sides, spec.transpose_a, target, jax.typeof(c), others)

    first, *rest = (index for index, c in enumerate(cotangents) if type(c) is not Zero)
    total = share(first)
    for index in rest:
        # On a mesh the shares stay unrounded, so that they can cross the devices as one.
        if not spans_devices(jax.typeof(cotangents[index])):
            total = overwritable(total.astype(target.dtype)).astype(total.dtype)
        total = share(index) + total
    return total.astype(target.dtype)


def input_gradient_spec(spec: GemmSpec, factors: Any) -> GemmSpec:
    """Describes the product of a cotangent and the transpose of one `b`, with its scales if any."""
    roles, (m, n, k) = spec.by_role(factors), spec.merged
    backward = _backward_spec(spec, roles.b[0], False, not spec.transpose_b, Merged(m, k, n))
    if not roles.b_scales:
        return backward
    widens = exceeds_float16(spec.multiply, roles.b_scales[0].dtype.name)
    # N is contracted now, and each of its values may have its own scale.
    return replace(
        backward,
        multiply="float32" if widens else spec.multiply,
        tf32=spec.tf32 or widens,
        b_scale_block=spec.b_scale_columns,
        b_scale_columns=spec.b_scale_block,
        has_zero_points=spec.has_zero_points,
        group_index=spec.group_index and ("n" if spec.group_index == "k" else "k"),
        scales_first=True,
    )


def _b_gradient(spec: GemmSpec, factors: Any, cotangents: Any, a_is_unrounded: bool) -> jax.Array:
    a, target, (m, n, k) = factors[0], factors[1].aval, spec.merged
    backward = _backward_spec(spec, a, not spec.transpose_a, False, Merged(k, n, m))
    backward, routing = ragged.gradient_routing(spec, backward, "b", spec.by_role(factors).routing)
    if spec.a_scale_block:
        a = plain.left(spec, factors).astype(backward.multiply)

    def gradient(c: jax.Array, aval: Any) -> jax.Array:
        sides = Sides(a_is_unrounded, True)
        total = _gradient(backward, a, c, sides, spec.transpose_b, aval, jax.typeof(c), routing)
        return total.astype(aval.dtype)

    if spec.gating != "halves":
        return gradient(cotangents[0], target)
    # The halves of the gradient are joined, since they are smaller than those of the cotangent.
    axis = -2 if spec.transpose_b else -1
    shape, along = list(target.shape), list(entries(target))
    shape[axis], along[axis] = shape[axis] // 2, None
    sharding = target.sharding.update(spec=PartitionSpec(*along))
    half = target.update(shape=tuple(shape), sharding=sharding)
    halves = [gradient(instantiate_zeros(c), half) for c in cotangents]
    return resharded(jnp.concatenate(halves, axis), entries(target))


def _windowed_gradient(
    spec: GemmSpec, factors: Any, linear: int, cotangent: jax.Array, unrounded: Sides
) -> jax.Array:
    """Returns the gradient of one factor of a convolution's pass, which is another pass."""
    assert spec.windows is not None
    roles, other, target = spec.windows.roles, 1 - linear, factors[linear].aval
    windows = spec.windows.giving(roles[linear])
    given = {roles[other]: (factors[other], unrounded[other]), roles.result: (cotangent, True)}
    (a, a_is_unrounded), (b, b_is_unrounded) = given[windows.roles.a], given[windows.roles.b]
    sides = Sides(a_is_unrounded, b_is_unrounded)
    backward = _backward_spec(spec, factors[other], *windows.transposes, Merged())
    backward = replace(backward, windows=windows)
    total = _gradient(backward, a, b, sides, False, target, jax.typeof(cotangent))
    return total.astype(target.dtype)


def _backward_spec(
    spec: GemmSpec, matrix: jax.Array, transpose_a: bool, transpose_b: bool, merged: Merged
) -> GemmSpec:
    """Describes the product of a cotangent and `matrix`."""
    # A cotangent times a quantization scale underflows float16.
    widens = spec.multiply == "float16" and matrix.dtype.itemsize == 1
    multiply = "float32" if widens else spec.multiply
    return GemmSpec(
        multiply,
        identity(accumulate_type(multiply)),
        transpose_a,
        transpose_b,
        tf32=spec.tf32 or widens,
        deterministic=spec.deterministic,
        sum_dtype=spec.sum_dtype,
        merged=merged,
    )


def _gradient(
    spec: GemmSpec,
    a: jax.Array,
    b: jax.Array,
    unrounded: Sides,
    transposed: bool,
    target: Any,
    cotangent: Any,
    others: Sequence[jax.Array] = (),
) -> jax.Array:
    """Returns `a @ b` or its transpose, summed over the batch axes that `target` lacks.

    `others` are the rest of the factors: the scales of `b`, and any routing.
    """
    if transposed and spec.b_scale_block:  # only the right factor can have these scales
        turned = permuted(target, [*range(a.ndim - 2), -1, -2])
        return _gradient(spec, a, b, unrounded, False, turned, cotangent, others).mT
    if transposed:
        a, b, unrounded = b, a, Sides(*unrounded[::-1])
        spec = replace(spec, transpose_a=not spec.transpose_b, transpose_b=not spec.transpose_a)
        spec = replace(spec, merged=spec.merged._replace(m=spec.merged.n, n=spec.merged.m))
        spec = replace(spec, gathers=spec.gathers and ("a" if spec.gathers == "b" else "b"))
    batch, count = range(a.ndim - 2 - bool(spec.ragged)), 0
    if spec.transpose_a and not (spec.transpose_b or spec.ragged):
        # Both are stored with the contracted axis first, so the axes before it can join it.
        shared = (target.shape[d] == 1 and a.shape[d] == b.shape[d] for d in reversed(batch))
        count = len(list(itertools.takewhile(bool, shared)))
    summed = [
        d
        for d in batch[: len(batch) - count]
        if target.shape[d] == 1 and (a.shape[d], b.shape[d]) != (1, 1)
    ]
    may_turn = not others and (spec.transpose_a or not spec.windows)
    if may_turn and spans_devices(cotangent) and any(a.shape[d] == b.shape[d] for d in summed):
        # Devices would send every term of that sum. Copying the matrices lets K take it in.
        order = sorted(batch, key=lambda d: target.shape[d] == 1 and a.shape[d] == b.shape[d])
        a, b = a if spec.transpose_a else a.mT, b.mT if spec.transpose_b else b
        spec, order = replace(spec, transpose_a=True, transpose_b=False), [*order, -2, -1]
        avals = (permuted(aval, order) for aval in (target, cotangent))
        product = _gradient(spec, a.transpose(order), b.transpose(order), unrounded, False, *avals)
        return jnp.moveaxis(product, range(a.ndim), order)
    sharding = placement.before_sum(target, summed, cotangent)
    spec = replace(spec, contracted_batch=count)
    (product,) = contract(spec, [a, b, *others], sharding, unrounded)
    return placement.summed_into(target, product, summed)


primitive_jvps[contract_p] = _jvp
primitive_transposes[contract_p] = _transpose
fancy_primitive_batchers[contract_p] = _batch
