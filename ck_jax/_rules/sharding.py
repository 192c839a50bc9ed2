"""How operations meet several devices, all derived from their signatures.

Explicit axes: operands are resharded to agree, and each device runs its shard under `shard_map`.
Manual axes: a result varies wherever an operand does.
Auto axes: the leading axes become batch axes of every buffer, which XLA's partitioner may split.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._rules.operation import Labels, Operation, Signature

# Binds an operation whose first `partitioned` axes XLA may split.
Run = Callable[[Operation, Sequence[jax.Array], int], list[jax.Array]]


def signature_of(operation: Operation, avals: Sequence[Any]) -> Signature:
    return operation.signature([a.shape for a in avals], [a.dtype.name for a in avals])


def mesh_axes(entry: Any) -> tuple[Hashable, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def entries(aval: Any) -> tuple[Any, ...]:
    spec = aval.sharding.spec
    return tuple(getattr(spec, "partitions", spec))


def mesh_of(avals: Sequence[Any]) -> Any:
    meshes = [aval.sharding.mesh for aval in avals]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _placement(signature: Signature, avals: Sequence[Any]) -> dict[Hashable, Any]:
    """The mesh axes over which each label is split. Where operands disagree, the largest wins."""
    placement: dict[Hashable, Any] = {}
    taken: set[Hashable] = set()
    spans = [sum(label is not None for label in labels) for labels in signature.operands]
    for k in sorted(range(len(avals)), key=lambda k: -spans[k]):
        for label, entry in zip(signature.operands[k], entries(avals[k]), strict=True):
            axes = mesh_axes(entry)
            if axes and label is not None and label not in placement and taken.isdisjoint(axes):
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
        results = run(operation.with_wide_sums() if any(sums) else operation, operands, 0)
        return [
            (jax.lax.psum(y, axes) if axes else y).astype(result.dtype)
            for y, axes, result in zip(results, sums, signature.results, strict=True)
        ]

    return jax.shard_map(
        on_shard,
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(_spec(labels, placement) for labels in signature.operands),
        out_specs=[_spec(result.labels, placement) for result in signature.results],
        check_vma=False,
    )


def leading_sizes(operation: Operation, avals: Sequence[Any]) -> list[Any]:
    """The sizes of the leading axes that every buffer either spans or broadcasts along."""
    signature = signature_of(operation, avals)
    arrays = [(aval.shape, labels) for aval, labels in zip(avals, signature.operands, strict=True)]
    arrays += [(result.shape, result.labels) for result in signature.results]
    sizes = []
    for axis in range(min(len(shape) for shape, _ in arrays)):
        spanning = {(labels[axis], shape[axis]) for shape, labels in arrays if shape[axis] != 1}
        label, size = next(iter(spanning), ("any", 1))
        if len(spanning) > 1 or label is None:
            break
        sizes.append(size)
    while sizes and sizes[-1] == 1:
        sizes.pop()
    return sizes


def over_batch(
    run: Run, operation: Operation, sizes: Sequence[Any], devices: int, *operands: jax.Array
) -> list[jax.Array]:
    """`operation` with the leading `sizes` made batch axes of every buffer.

    XLA's partitioner needs equal batch axes throughout, so small operands are broadcast and sums
    come back in parts. To keep those small, the last axis is cut into only as many pieces as could
    go to different devices: x[B, S, N] becomes [B, d, S / d, N], and gamma[N] becomes [B, d, 1, N].
    """
    *outer, last = sizes
    cut = len(outer)
    if isinstance(last, int):
        pieces = math.gcd(last, devices)
    else:
        pieces = devices if last % devices == 0 else 1
    batch = (*outer, pieces)

    def spread(x: jax.Array) -> jax.Array:
        halves = (1, 1) if x.shape[cut] == 1 else (pieces, last // pieces)
        x = x.reshape(*x.shape[:cut], *halves, *x.shape[cut + 1 :])
        return jnp.broadcast_to(x, (*batch, *x.shape[cut + 1 :]))

    expected = signature_of(operation, operands).results
    local = operation.with_wide_sums(trailing=operands[0].ndim - cut)
    results = []
    for y, result in zip(run(local, [*map(spread, operands)], cut + 1), expected, strict=True):
        if result.summed:
            y = y.sum([axis for axis in range(cut + 1) if result.shape[axis] == 1])
        results.append(y.reshape(result.shape).astype(result.dtype))
    return results


def shardy_rule(operands: Sequence[Any], results: Sequence[Any], partitioned: int) -> str:
    """Shardy's text for: the first `partitioned` axes are shared, and all others stay whole."""

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    sizes = list(operands[0].shape[:partitioned])

    def mapping(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - partitioned)
        sizes.extend(aval.shape[partitioned:])
        return f"[{', '.join(map(factor, (*range(partitioned), *own)))}]"

    before, after = (", ".join(map(mapping, avals)) for avals in (operands, results))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(partitioned, len(sizes))))
    return (
        f"#sdy.op_sharding_rule<({before})->({after}) {{{factors}}} "
        f"need_replication={{{whole}}}, custom>"
    )


def conform(x: jax.Array, aval: Any) -> jax.Array:
    """A kernel's result with the sharding and varying axes that plain JAX would have given it.

    A result is typed as varying wherever any operand is, but the traced function knows better.
    """
    actual = jax.typeof(x)
    if mesh_of([aval, actual]).explicit_axes and entries(actual) != entries(aval):
        x = jax.sharding.reshard(x, NamedSharding(mesh_of([aval, actual]), aval.sharding.spec))
    if actual.manual_axis_type != aval.manual_axis_type:
        x = _retype_p.bind(x, manual_axis_type=aval.manual_axis_type)
    return x


_retype_p = Primitive("ck_retype")
_retype_p.def_impl(lambda x, manual_axis_type: x)
_retype_p.def_abstract_eval(lambda x, manual_axis_type: x.update(manual_axis_type=manual_axis_type))
mlir.register_lowering(_retype_p, lambda ctx, x, manual_axis_type: [x])
batching.defvectorized(_retype_p)
