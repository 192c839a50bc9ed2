"""How operations meet several devices, all derived from their signatures.

Explicit axes: operands are resharded to agree, and each device runs its shard under `shard_map`.
Both wait for lowering: until then, a `vmap` may be hiding an axis that uses one of the mesh's.
Manual axes: a result varies wherever an operand does.
Auto axes are left to XLA's partitioner; see `auto_axes`.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._internals import defvectorized, register_lowering
from ck_jax._programs.casts import convert
from ck_jax._programs.dtypes import name_of
from ck_jax._programs.reducers import REDUCERS, completed
from ck_jax._programs.shards import entries, mesh_axes, meshes_of, resharded, without
from ck_jax._rules.operation import Labels, Operation, Run, Signature, keeps_blocks


def signature_of(operation: Operation, avals: Sequence[Any]) -> Signature:
    return operation.signature([a.shape for a in avals], [name_of(a.dtype) for a in avals])


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def defers_sums(aval: Any) -> bool:
    """Whether the array, or its gradient, holds partial sums that JAX has yet to add up."""
    return any(x.unreduced or x.reduced for x in (aval.sharding.spec, aval.manual_axis_type))


def spans_devices(aval: Any) -> bool:
    """Whether the array is known to lie on a mesh whose Explicit or Auto axes could split it."""
    mesh = meshes_of([aval])[0]
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def fits(signature: Signature, avals: Sequence[Any], label: Hashable, names: Sequence[Any]) -> bool:
    """Whether the operands' axes with `label` may all be split over the mesh axes in `names`."""
    sizes = signature.sizes(label, [aval.shape for aval in avals])
    return keeps_blocks(sizes, math.prod(mesh_of(avals).shape[name] for name in names))


def _placement(signature: Signature, avals: Sequence[Any]) -> dict[Hashable, Any]:
    """The mesh axes over which each label is split. Where operands disagree, the largest wins."""
    placement: dict[Hashable, Any] = {}
    taken: set[Hashable] = set()
    spans = [sum(label is not None for label in labels) for labels in signature.operands]
    for k in sorted(range(len(avals)), key=lambda k: -spans[k]):
        for label, entry in zip(signature.operands[k], entries(avals[k]), strict=True):
            axes = mesh_axes(entry)
            is_free = label is not None and label not in placement and taken.isdisjoint(axes)
            if axes and is_free and fits(signature, avals, label, axes):
                placement[label] = entry
                taken.update(axes)
    return placement


def _spec(labels: Labels, placement: dict[Hashable, Any]) -> PartitionSpec:
    return PartitionSpec(*(placement.get(label) for label in labels))


def align(operation: Operation, operands: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
    """The operands, resharded over Explicit axes so that each device's shards belong together."""
    avals = [jax.typeof(x) for x in operands]
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return tuple(operands)
    signature = signature_of(operation, avals)
    placement = _placement(signature, avals)
    return tuple(
        jax.sharding.reshard(x, NamedSharding(mesh, _spec(labels, placement)))
        for x, labels in zip(operands, signature.operands, strict=True)
    )


def gathered_over(x: jax.Array, names: Any) -> jax.Array:
    """`x`, no longer sharded over the mesh axes in `names`, an entry of a `PartitionSpec`."""
    return resharded(x, [without(entry, names) for entry in entries(jax.typeof(x))])


def result_avals(operation: Operation, avals: Sequence[Any]) -> list[Any]:
    signature = signature_of(operation, avals)
    placement = _placement(signature, avals)
    mesh = mesh_of(avals)
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [
        avals[0].update(
            shape=result.shape,
            dtype=jnp.dtype(result.dtype),
            weak_type=False,
            sharding=NamedSharding(mesh, _spec(result.labels, placement)),
            manual_axis_type=avals[0].manual_axis_type.update(varying=varying),
        )
        for result in signature.results
    ]


def per_shard(run: Run, operation: Operation, avals: Sequence[Any]) -> Callable[..., Any]:
    """`operation` on each device's shard of the Explicit axes, with partial sums added up."""
    signature = signature_of(operation, avals)
    placement = _placement(signature, avals)
    mesh = mesh_of(avals)
    sums = [
        tuple(a for label in placement if label in r.summed for a in mesh_axes(placement[label]))
        for r in signature.results
    ]

    def on_shard(*operands: jax.Array) -> list[jax.Array]:
        results = run(operation.with_wide_sums() if any(sums) else operation, operands)
        results = completed(results, signature.results, over_devices)
        return [y.astype(z.dtype) for y, z in zip(results, signature.results, strict=True)]

    def over_devices(k: int, y: jax.Array, name: str) -> jax.Array:
        reducer = REDUCERS[name]
        return reducer.keeping_nan(lambda x: reducer.over_devices(x, sums[k]), y) if sums[k] else y

    mapped = jax.shard_map(
        on_shard,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(_spec(labels, placement) for labels in signature.operands),
        out_specs=[_spec(result.labels, placement) for result in signature.results],
        check_vma=False,
    )
    return lambda *operands: mapped(*align(operation, operands))


def in_stages(
    run: Run,
    operation: Operation,
    operands: Sequence[jax.Array],
    between: Callable[[jax.Array], jax.Array] = lambda total: total,
) -> list[jax.Array]:
    """Runs the product alone, passes each of its results through `between`, and runs the rest."""
    stages = operation.stages()
    assert stages is not None
    totals = [between(y) for y in run(stages.product, operands[: stages.factors])]
    if stages.finish is not None:
        return run(stages.finish, [*totals, *operands[stages.factors :]])
    results = signature_of(operation, operands).results
    return [convert(y, result.dtype) for y, result in zip(totals, results, strict=True)]


def conform(x: jax.Array, aval: Any) -> jax.Array:
    """A kernel's result with the sharding, varying axes and weak type that plain JAX would give it.

    A result is typed as varying wherever any operand is, but the traced function knows better.
    """
    actual = jax.typeof(x)
    if mesh_of([aval, actual]).explicit_axes and entries(actual) != entries(aval):
        x = jax.sharding.reshard(x, NamedSharding(mesh_of([aval, actual]), aval.sharding.spec))
    if actual.manual_axis_type != aval.manual_axis_type:
        x = _retype_p.bind(x, manual_axis_type=aval.manual_axis_type)
    if aval.weak_type and not actual.weak_type:
        x = jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
    return x


_retype_p = Primitive("ck_retype")
_retype_p.def_impl(lambda x, manual_axis_type: x)
_retype_p.def_abstract_eval(lambda x, manual_axis_type: x.update(manual_axis_type=manual_axis_type))
register_lowering(_retype_p, lambda ctx, x, manual_axis_type: [x])
defvectorized(_retype_p)
