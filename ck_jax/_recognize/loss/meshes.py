"""Lets each device of a data-parallel mesh run the loss of its own tokens, as if it were alone.

A step then has the single device's form, and adds the weights' gradient once, as plain JAX does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ck_jax._programs.markers import with_tangent_of
from ck_jax._programs.shards import entries, resharded
from ck_jax._recognize.loss.head import Logits


def is_data_parallel(logits: Logits) -> bool:
    """Whether all axes of the mesh are Explicit, and none splits the classes or the features."""
    x, aval = logits.arguments[0].aval, logits.value.aval
    mesh = aval.sharding.mesh
    is_explicit = mesh.size > 1 and mesh.explicit_axes == mesh.axis_names
    return is_explicit and not (entries(aval)[-1] or entries(x)[-1])


def on_each_device(
    fn: Callable[..., tuple[Any, jax.Array | None]], logits: Logits, *args: jax.Array
) -> tuple[Any, jax.Array | None]:
    """Returns `fn(x, w, *others)`: arrays by token, and any zero that has a sum's derivative."""
    aval = logits.value.aval
    mesh, tokens = aval.sharding.mesh, entries(aval)[:-1]

    def along(x: jax.Array) -> Sequence[Any]:
        """Each argument but `w` is a scalar, or leads with the token axes and may broadcast."""
        pairs = zip(x.shape, [*tokens, None], strict=False)
        return [None if size == 1 else entry for size, entry in pairs]

    def on_shard(*shards: jax.Array) -> Any:
        rows, zero = fn(*shards)
        return rows, None if zero is None else zero.reshape([1] * len(tokens))

    args = tuple(map(jnp.asarray, args))
    placed = [[None, None] if k == 1 else along(x) for k, x in enumerate(args)]
    rows, zeros = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=tuple(PartitionSpec(*own) for own in placed),
        out_specs=PartitionSpec(*tokens),
    )(*(resharded(x, own, mesh) for x, own in zip(args, placed, strict=True)))
    if zeros is None:
        return rows, None
    total = zeros.sum()
    return rows, with_tangent_of(jnp.zeros_like(total), total)  # whose value takes no collective
