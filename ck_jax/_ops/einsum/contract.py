"""Runs a contraction as one GEMM, whose epilogue sees the result's own axes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from ck_jax._backend import Backend
from ck_jax._ops import arguments, rounding
from ck_jax._ops.einsum import labels, mapping
from ck_jax._ops.einsum.folding import fold
from ck_jax._ops.einsum.labels import Contraction, Label, Labels
from ck_jax._ops.einsum.mapping import Matrices
from ck_jax._ops.gemm.layer import layer, run
from ck_jax._ops.gemm.operands import default_dtype, product, summed_in
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._plan.gemm.spec import Merged
from ck_jax._programs import dtypes
from ck_jax._programs.shards import entries, has_auto_axes, meshes_of, reshape
from ck_jax._programs.space import rough_size


@dataclass(frozen=True)
class _Operand:
    """An array or a `Quantized`, with a label for each axis."""

    name: str
    value: Any
    labels: Labels

    @property
    def values(self) -> jax.Array:
        return self.value.values if isinstance(self.value, Quantized) else self.value

    @property
    def spanned(self) -> Labels:
        """The labels of its axes, but for those of size 1."""
        return tuple(x for x, n in zip(self.labels, self.value.shape, strict=True) if n != 1)

    @property
    def sharding(self) -> dict[Label, Any]:
        """The mesh axes of each label that is sharded over Explicit ones."""
        along = zip(self.labels, entries(jax.typeof(self.values)), strict=True)
        return {label: entry for label, entry in along if entry is not None}

    def __str__(self) -> str:
        return f"{self.name}, {self.values.dtype}{list(self.value.shape)}"


def contract(
    names: tuple[str, str, str],
    contraction: Contraction,
    a: Any,
    b: Any,
    backend: Backend,
    *,
    epilogue: Callable[..., Any] | None,
    dtype: Any,
    out_dtype: Any,
    precision: Any,
    out_sharding: Any,
    sum_dtype: Any = None,
    run: Callable[..., Any] = run,
) -> Any:
    """`round(epilogue(contraction))`. `names` are those of the op and of its two operands.

    `run` is given the function that holds the product's anchor.
    """
    sizes, result = labels.sizes(contraction, a.shape, b.shape), contraction.result
    wanted = arguments.sharding(out_sharding, len(result))

    def note(what: str) -> None:
        if backend.name != "xla":
            backend.note(f"{names[0]}: {what}")

    given = _Operand(names[1], a, contraction.a), _Operand(names[2], b, contraction.b)
    pair = [_reduced(x, {*y.spanned, *result}, note) for x, y in (given, given[::-1])]
    if any(y.values.dtype != x.values.dtype for x, y in zip(given, pair, strict=True)):
        precision = "highest"  # the caller has not agreed to round what has become float32
    default = default_dtype(a, b) if dtype is None else jnp.dtype(dtype)
    is_summed = any({*x.spanned} != {*y.spanned} for x, y in zip(given, pair, strict=True))
    if is_summed and dtype is not None and jnp.finfo(default).maxexp < jnp.finfo("f4").maxexp:
        dtype, precision = jnp.float32, "highest"  # a sum may exceed the range of its terms' type
    chosen = _choose(pair, result, sizes, wanted)
    is_dot = not any(chosen.result.axes[-2:])
    if backend.name == "auto" and (is_dot or not chosen.k):
        note("a contraction that uses each value for few products is left to XLA")
        backend = replace(backend, name="xla")
    merged = _merged(chosen, sizes) if _is_on_auto_mesh(pair) else Merged()
    if backend.name == "xla" and any(merged):  # XLA's dot gains nothing by a merged M or N
        chosen, merged = _choose(pair, result, sizes, wanted, result), Merged()

    left, right = pair[::-1] if chosen.is_swapped else pair
    per_shard = _shards_k_alike(left, right, chosen.k)
    unfold = partial(_unfolded, chosen.result, result, sizes)
    sharding = wanted and _folded_sharding(wanted, result, chosen.result)
    if epilogue is None and (merged.m or merged.n):  # so that `checkpoint` saves no merged array
        epilogue = jnp.asarray

    def layers() -> Any:
        bare = product(
            _folded(left, chosen.left, per_shard, note),
            _folded(right, chosen.right, per_shard, note),
            backend,
            transpose_a=chosen.left.is_transposed,
            transpose_b=chosen.right.is_transposed,
            dtype=dtype,
            precision=precision,
            names=(left.name, right.name),
        )
        spec = replace(bare.spec, merged=merged)
        bare = summed_in(sum_dtype, replace(bare, spec=spec, out_dtype=default))
        fn = epilogue and (lambda y: epilogue(unfold(y)))
        return layer(bare, backend, fn, out_dtype, out_sharding=sharding)

    is_copied = _is_copied(chosen.result, result)
    y = run(layers, backend, may_transpose=is_copied)
    if epilogue is not None:
        return y
    if is_copied:
        note(f"the result, {y.dtype}{[sizes[x] for x in result]}, is transposed after the GEMM")
    return unfold(y)


def _reduced(x: _Operand, shared: set[Label], note: Callable[[str], None]) -> _Operand:
    """`x` with each label once, and summed over those that are not `shared` with another array."""
    kept = tuple(dict.fromkeys(label for label in x.spanned if label in shared))
    is_quantized, is_summed = isinstance(x.value, Quantized), not shared.issuperset(x.spanned)
    if kept == x.spanned and not (is_quantized and 0 in x.value.shape):
        return x
    if 0 not in x.value.shape:
        work = "summed over axes that only it has" if is_summed else "cut down to its diagonal"
        note(f"{x}, is {'dequantized and ' * is_quantized}{work} before the GEMM")
    value = x.value.dequantize() if is_quantized else x.value
    if is_summed:
        value = value.astype(rounding.wide_float(value.dtype))
    own, wanted = ([x.labels.index(label) for label in some] for some in (x.labels, kept))
    return _Operand(x.name, jnp.einsum(value, own, wanted), kept)


def _choose(
    pair: Sequence[_Operand],
    result: Labels,
    sizes: Mapping[Label, Any],
    wanted: Any,
    also_sharded: Labels = (),
) -> mapping.GemmMapping:
    def nbytes(spanned: Labels, dtype: Any) -> float:
        return rough_size([sizes[label] for label in spanned]) * dtypes.bits(dtype.name) / 8

    a, b = pair
    spanned = tuple(label for label in result if sizes[label] != 1)
    sharded = {*a.sharding, *b.sharding, *also_sharded}
    if wanted is not None:
        sharded.update(x for x, entry in zip(result, wanted.spec.partitions, strict=True) if entry)
    volumes = (
        nbytes(a.spanned, a.values.dtype),
        nbytes(b.spanned, b.values.dtype),
        nbytes(spanned, default_dtype(a.value, b.value)),
    )
    on_the_left = _cost_on_the_left(a, b, volumes[0]), _cost_on_the_left(b, a, volumes[1])
    return mapping.choose(Contraction(a.spanned, b.spanned, spanned), volumes, sharded, on_the_left)


def _cost_on_the_left(x: _Operand, other: _Operand, nbytes: float) -> float:
    """The fast loops for quantized weights, and their gradients, take them on the right."""
    if not isinstance(x.value, Quantized):
        return 0
    width = dtypes.bits(x.values.dtype.name)
    if x.value.zero_point is not None or x.value.group_index is not None:
        return nbytes * 32 / width  # it would be dequantized
    if isinstance(other.value, Quantized):
        return 0
    # Values of 8 bits may as well be activations, so their cost only breaks ties.
    return nbytes if width == 4 else 1


def _is_on_auto_mesh(pair: Sequence[_Operand]) -> bool:
    """Whether it is left to XLA alone which of the axes are sharded."""
    arrays = [x.values for x in pair]
    return has_auto_axes(arrays) and not any(mesh.explicit_axes for mesh in meshes_of(arrays))


def _merged(chosen: mapping.GemmMapping, sizes: Mapping[Label, Any]) -> Merged:
    axes = (*chosen.result.axes[-2:], chosen.k)
    return Merged(*(tuple(sizes[label] for label in axis[:-1]) for axis in axes))


def _shards_k_alike(left: _Operand, right: _Operand, k: Labels) -> bool:
    """Whether merging K would gather the operands, and each device can merge its shards instead."""
    first, second = ([x.sharding.get(label) for label in k] for x in (left, right))
    is_quantized = any(isinstance(x.value, Quantized) for x in (left, right))
    return first == second and any(first[1:]) and not is_quantized


def _is_copied(matrices: Matrices, own: Labels) -> bool:
    return matrices.labels != tuple(label for label in own if label in matrices.labels)


def _folded(x: _Operand, matrices: Matrices, per_shard: bool, note: Callable[[str], None]) -> Any:
    if _is_copied(matrices, x.labels):
        note(f"{x}, is copied before the GEMM, which cannot read its axes in their order")
    groups = [[x.labels.index(label) for label in axis] for axis in matrices.axes]
    return fold(x.value, groups, per_shard)


def _unfolded(
    matrices: Matrices, result: Labels, sizes: Mapping[Label, Any], y: jax.Array
) -> jax.Array:
    """The GEMM's result with the contraction's axes."""
    stored = matrices.labels
    y = reshape(y, [sizes[label] for label in stored])
    y = lax.transpose(y, [stored.index(label) for label in result if label in stored])
    return lax.expand_dims(y, [axis for axis, label in enumerate(result) if label not in stored])


def _folded_sharding(wanted: NamedSharding, result: Labels, matrices: Matrices) -> NamedSharding:
    along = dict(zip(result, wanted.spec.partitions, strict=True))
    folded = [along[axis[0]] if axis else None for axis in matrices.axes]
    return wanted.update(spec=wanted.spec.update(partitions=folded))
