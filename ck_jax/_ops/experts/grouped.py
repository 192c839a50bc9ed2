"""`grouped_gemm`: a product in which each run of rows has its own matrix."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax import _backend
from ck_jax._backend import Backend
from ck_jax._engine.ragged import group_ends, group_of
from ck_jax._ops import arguments
from ck_jax._ops.gemm.layer import checked_function, layer, run
from ck_jax._ops.gemm.operands import Product, product
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.staging import staged
from ck_jax._programs.shards import gathered, resharded


@staged("a", "b", "group_sizes")
def grouped_gemm(
    a: Any,
    b: Any,
    group_sizes: Any,
    *,
    transpose_b: bool = False,
    epilogue: Callable[..., Any] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`round(epilogue(lax.ragged_dot(a, b, group_sizes)))`, with the sizes read on the device.

    Args:
        a: an (M, K) array or `Quantized`, whose rows are sorted by group.
        b: the groups' matrices, (E, K, N): an array, a `Quantized`, or a pair of either.
        group_sizes: (E,) integers: how many consecutive rows each matrix takes. A negative size
            counts as 0, and groups stop at row M. Later rows have an accumulator of 0.
        transpose_b: whether `b` is stored as (E, N, K).

    The other arguments are those of `gemm`.
    """
    backend = _backend.current()
    transpose_b = arguments.flag(transpose_b, "transpose_b")
    fn = checked_function(epilogue, "epilogue", b)
    if len(shape := shape_of(a, "a")) != 2:
        raise ValueError(f"a has shape {shape}; it must be (M, K). Use jax.vmap for a batch.")
    sizes = _checked_sizes(group_sizes, group_count(b, "b", transpose_b))

    def layers() -> Any:
        bare = grouped(
            a, b, sizes, backend, transpose_b=transpose_b, dtype=dtype, precision=precision
        )
        return layer(bare, backend, fn, out_dtype, None, out_sharding)

    return run(layers, backend)


def grouped(a: Any, b: Any, sizes: jax.Array, backend: Backend, **options: Any) -> Product:
    """Returns the bare product of the matrix `a` by groups. `options` are those of `product`."""
    return in_groups(product(a, b, backend, **options), sizes)


def in_groups(dense: Product, sizes: jax.Array, rows: jax.Array | None = None) -> Product:
    """Has each row of a product with a stack of matrices take only its group's matrix.

    With `rows`, those are the rows of the left matrix that are multiplied.
    """
    count = dense.shape[-2] if rows is None else rows.shape[0]
    routing = [sizes[:, None, None], *([] if rows is None else [rows[None, :, None]])]

    def of_rows(scale: jax.Array) -> jax.Array:
        if sizes.shape[0] == 0:
            return jnp.zeros((1, 1, 1), scale.dtype)
        groups = group_of(jnp.arange(count, dtype=jnp.int32), group_ends(sizes, count))
        if scale.shape[0] != 1:
            scale = per_row(resharded(scale[:, 0], (None, None)), groups, sizes)[None]
        # A later row's accumulator stays 0, even if its scale is not finite.
        return jnp.where((groups < sizes.shape[0])[None, :, None], scale, 0)

    return replace(
        dense,
        spec=replace(dense.spec, ragged="m", gathers=None if rows is None else "a"),
        factors=[*dense.factors, *routing],
        scales=[list(map(of_rows, scales)) for scales in dense.scales],
        shape=(1, count, dense.shape[-1]),
        vector_axes=(0,),
    )


def per_row(table: jax.Array, groups: jax.Array, sizes: jax.Array) -> jax.Array:
    """Returns `table[groups]`, which an epilogue looks up as it goes."""
    if jax.typeof(sizes).sharding.mesh.explicit_axes:
        # JAX maps a lookup over a sharded axis only if the table has that axis too.
        table = jnp.where(sizes[:, None] > 0, table, 0)
    return table.at[groups].get(mode="clip", wrap_negative_indices=False)


def shape_of(x: Any, name: str) -> tuple[Any, ...]:
    return x.shape if isinstance(x, Quantized) else arguments.array(x, name).shape


def group_count(weights: Any, name: str, transposed: bool) -> int:
    """Returns how many matrices `weights` stacks, or each of a pair does."""
    shape = shape_of(weights[0] if isinstance(weights, tuple) and weights else weights, name)
    if len(shape) != 3:
        layout = "(E, N, K)" if transposed else "(E, K, N)"
        raise ValueError(f"{name} has shape {shape}; it must be {layout}, a matrix for each group.")
    return shape[0]


def integers(value: Any, name: str) -> jax.Array:
    x = arguments.array(value, name)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} has dtype {x.dtype}; it must be an integer array.")
    return x


def as_sizes(x: jax.Array) -> jax.Array:
    """Returns integers as the kernels take sizes: in int32, and with all groups on each device."""
    return gathered(x if x.dtype == jnp.int32 else clipped_to_int32(x, 0, 2**31 - 1), -1)


def clipped_to_int32(x: jax.Array, low: int, high: int) -> jax.Array:
    """Clips before the cast, which would wrap a wider or an unsigned integer around."""
    limits = jnp.iinfo(x.dtype)
    return jnp.clip(x, max(low, limits.min), min(high, limits.max)).astype(jnp.int32)


def _checked_sizes(group_sizes: Any, groups: int) -> jax.Array:
    sizes = integers(group_sizes, "group_sizes")
    if sizes.shape != (groups,):
        raise ValueError(
            f"group_sizes has shape {sizes.shape}, but b has {groups} matrices. Give one size for "
            f"each, in an array of shape ({groups},)."
        )
    return as_sizes(sizes)
