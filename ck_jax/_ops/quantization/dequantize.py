"""`dequantize`: plain JAX, but for a marker that shows `fuse` which arrays need not be made."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from ck_jax import _backend
from ck_jax._internals import (
    Zero,
    bdim_at_front,
    fancy_primitive_batchers,
    lower_fun,
    primitive_jvps,
    register_lowering,
)
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs.trace import is_tracing
from ck_jax._rules.autodiff import of_active


def dequantize(tree: Any) -> Any:
    """Returns `tree` with each `Quantized` replaced by the array that it stands for, in its dtype.

    Under `ck.fuse`, that array is never made where it feeds a product or an embedding's gather. So
    `ck.fuse(lambda p, x: model.apply(ck.dequantize(p), x))` runs a model on quantized kernels.

    Args:
        tree: any pytree, or a Flax NNX or Equinox module. Parts of it that hold no `Quantized` are
            not copied, so an NNX model's caches and RNG counts are updated in the original.
    """
    replace = marked if _backend.is_under_fuse() and not is_tracing() else in_its_dtype
    return jax.tree.map(lambda x: replace(x) if _is_quantized(x) else x, tree, is_leaf=_is_whole)


def _is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def _is_whole(x: Any) -> bool:
    """Whether `x` is replaced or kept as one piece."""
    return _is_quantized(x) or not any(map(_is_quantized, jax.tree.leaves(x, _is_quantized)))


def in_its_dtype(x: Quantized) -> jax.Array:
    return x.dequantize().astype(x.dtype)


def marked(x: Quantized) -> jax.Array:
    """Returns `in_its_dtype(x)` as one step of the trace, whose operands are the leaves of `x`."""
    _ = x.block  # which raises if the scales no longer line up
    leaves, tree = jax.tree.flatten(x)
    return dequantize_p.bind(*map(jnp.asarray, leaves), tree=tree)


def _plain(*leaves: jax.Array, tree: Any) -> jax.Array:
    return in_its_dtype(jax.tree.unflatten(tree, leaves))


def _abstract_eval(*avals: Any, tree: Any) -> Any:
    x = jax.tree.unflatten(tree, avals)
    varying = frozenset[Any]().union(*(aval.manual_axis_type.varying for aval in avals))
    manual = x.values.manual_axis_type.update(varying=varying)
    return x.values.update(dtype=x.dtype, weak_type=False, manual_axis_type=manual)


def _jvp(leaves: Sequence[jax.Array], tangents: Sequence[Any], *, tree: Any) -> tuple[Any, Any]:
    active = [not isinstance(t, Zero) for t in tangents]
    primals, pushed = ([*itertools.compress(xs, active)] for xs in (leaves, tangents))
    _, tangent = jax.jvp(of_active(partial(_plain, tree=tree), leaves, active), primals, pushed)
    return dequantize_p.bind(*leaves, tree=tree), tangent


def _batch(axis: Any, leaves: Sequence[jax.Array], dims: Sequence[Any], *, tree: Any) -> Any:
    if all(dim is None for dim in dims):
        return dequantize_p.bind(*leaves, tree=tree), None
    stacks = (
        bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim in zip(leaves, dims, strict=True)
    )
    return dequantize_p.bind(*stacks, tree=tree), 0


dequantize_p = Primitive("ck_dequantize")
dequantize_p.def_impl(_plain)
dequantize_p.def_abstract_eval(_abstract_eval)
register_lowering(dequantize_p, lower_fun(_plain, multiple_results=False))
primitive_jvps[dequantize_p] = _jvp
fancy_primitive_batchers[dequantize_p] = _batch
