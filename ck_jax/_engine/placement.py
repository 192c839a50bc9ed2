"""Reshards a GEMM's factors on a mesh, so that each device can multiply its own shards."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._backend import Backend
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.dtypes import bits
from ck_jax._programs.shards import entries, mesh_axes, resharded, without
from ck_jax._rules.operation import Operation
from ck_jax._rules.primitives import bind
from ck_jax._rules.sharding import fits, in_stages, mesh_of, signature_of


def run(
    operation: Operation, operands: Sequence[jax.Array], accumulator: Any, backend: Backend
) -> list[jax.Array]:
    """Runs a GEMM whose epilogue sees its product sharded as the abstract value `accumulator` is.

    This happens inside the derivative's rule. So the backward saves each factor as it was given,
    and moves it and the cotangents in the type that it multiplies in.
    """

    def launch(operation: Operation, operands: Sequence[jax.Array]) -> list[jax.Array]:
        return bind(operation, *operands, backend=backend)

    mesh = mesh_of([accumulator, *map(jax.typeof, operands)])
    if not mesh.explicit_axes:
        return launch(operation, operands)
    stages = operation.stages()
    assert stages is not None
    factors, others = operands[: stages.factors], operands[stages.factors :]
    avals = [jax.typeof(x) for x in factors]
    targets, is_split = _choose(stages.product, avals, entries(accumulator))
    # Even a factor that stays where it is may be gathered later, by a `vmap` along its mesh axes.
    rounded = zip(factors, operation.narrowest([x.dtype.name for x in avals]), avals, strict=True)
    factors = [x.astype(dtype) if any(entries(aval)) else x for x, dtype, aval in rounded]
    placed = [resharded(x, along, mesh) for x, along in zip(factors, targets, strict=True)]
    if not is_split:
        return launch(operation, [*placed, *others])
    scatter = partial(resharded, mesh=mesh, along=entries(accumulator))
    return in_stages(launch, operation, [*placed, *others], scatter)


def _choose(
    product: Operation, factors: Sequence[Any], wanted: Sequence[Any]
) -> tuple[list[list[Any]], bool]:
    """The entries closest to the factors' own that give a product with the `wanted` entries.

    Also returns whether devices share a contracted axis, so that each holds a partial sum.
    """
    signature = signature_of(product, factors)
    result = signature.results[0]
    given = [
        dict(zip(labels, map(mesh_axes, entries(aval)), strict=True))
        for labels, aval in zip(signature.operands, factors, strict=True)
    ]
    used = {name for entry in wanted for name in mesh_axes(entry)}
    placed: list[dict[Any, Any]] = [{} for _ in factors]
    taken: tuple[Any, ...] = ()
    for label in (label for label in signature.operands[0] if label in result.summed):
        in_a, in_b = (without(own.get(label), taken) or () for own in given[:2])
        pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(in_a, in_b, strict=False))
        shared, longer = tuple(name for name, _ in pairs), max(in_a, in_b, key=len)
        # Weights that are sharded only to save memory are gathered.
        names = longer if used.isdisjoint(longer[len(shared) :]) else shared
        if not fits(signature, factors, label, names):
            continue
        taken += names
        # A factor with fewer of these mesh axes is cut only at lowering. Under `vmap`, one of them
        # may turn out to split this factor's batch, and the other factors are then gathered.
        for along, own in zip(placed, given, strict=True):
            along[label] = names if own.get(label) == names else shared
    free = {label: without(e, taken) for label, e in zip(result.labels, wanted, strict=True)}
    # No shard may cut through a block of scales.
    free = {k: e for k, e in free.items() if fits(signature, factors, k, mesh_axes(e))}
    targets = [
        [label and (along.get(label) or free.get(label)) for label in labels]
        for labels, along in zip(signature.operands, placed, strict=True)
    ]
    return targets, bool(taken)


def varying(spec: GemmSpec, x: jax.Array, accumulator: Any) -> jax.Array:
    """The factor `x`, as varying over Manual axes as `accumulator` is.

    The way back sums its gradient over the devices that shared it.
    """
    missing = accumulator.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    if not missing:
        return x
    names = tuple(sorted(missing))
    if spec.sum_dtype and bits(spec.sum_dtype) < bits(x.dtype.name):
        return _narrowly_varying(x, names, spec.sum_dtype)
    return lax.pcast(x, names, to="varying")


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _narrowly_varying(x: jax.Array, names: tuple[Any, ...], dtype: str) -> jax.Array:
    """`lax.pcast` to varying, whose transpose adds in `dtype`."""
    return lax.pcast(x, names, to="varying")


@_narrowly_varying.defjvp
def _(names: tuple[Any, ...], dtype: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x,), (t,) = primals, tangents
    spread = lax.pcast(t.astype(dtype), names, to="varying").astype(t.dtype)
    return _narrowly_varying(x, names, dtype), spread


def explicit_sharding(mesh: Any, along: Sequence[Any]) -> NamedSharding | None:
    return NamedSharding(mesh, PartitionSpec(*along)) if mesh.explicit_axes else None


def before_sum(gradient: Any, summed: Sequence[int], cotangent: Any) -> NamedSharding | None:
    """The sharding of the product of `cotangent` whose sum over the axes `summed` is `gradient`.

    Those axes stay as they are. So the gradient's own use of their mesh axes waits for the sum.
    """
    batch = {axis: entries(cotangent)[axis] for axis in summed}
    taken = tuple(name for entry in batch.values() for name in mesh_axes(entry))
    along = [batch.get(axis, without(entry, taken)) for axis, entry in enumerate(entries(gradient))]
    return explicit_sharding(mesh_of([cotangent, gradient]), along)


def summed_into(gradient: Any, product: jax.Array, summed: Sequence[int]) -> jax.Array:
    """The sum of `product` over the batch axes `summed`, with the sharding of `gradient`."""
    return resharded(product.sum(summed, keepdims=True), entries(gradient)) if summed else product
