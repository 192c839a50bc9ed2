"""Does a reshape, a slice or a gather of a dequantized array on the `Quantized` instead.

The values take the step as it is written. The *tables*, which are the scales, the zero points and
the group index, have an entry for each block, so they can follow only if blocks stay whole.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._ops.einsum.folding import fold
from ck_jax._ops.experts.grouped import clipped_to_int32
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs import shards, steps
from ck_jax._programs.function import Step, Value
from ck_jax._programs.trace import splice
from ck_jax._recognize.weights.weight import Form, NotFoldedError, Weight

# These say where an array lies or what it is called. That then holds for the narrow values.
_LABELS = ("copy", "name", "pvary", "reshard", "sharding_constraint")
_Mode = lax.GatherScatterMode


def is_move(step: Step) -> bool:
    return steps.keeps_order(step) or step.name in _MOVES


def on_leaves(step: Step, weight: Weight) -> tuple[list[Step], list[Weight]]:
    """Returns the steps on the leaves, and the weight that each result of `step` then is."""
    (x, *indices), shapes = step.inputs, [y.shape for y in step.outputs]
    is_gather = step.name == "gather"
    sizes = itertools.chain(x.shape, *([] if is_gather else shapes))
    if not all(isinstance(size, int) and size for size in sizes):
        raise NotFoldedError(f"{step.name} reads it, with a size that is 0 or symbolic")
    meshes = (value.aval.sharding.mesh for value in (x, *step.outputs))
    if len({mesh.axis_types for mesh in meshes if not mesh.empty}) > 1:
        raise NotFoldedError(f"{step.name} changes the types of its mesh axes")
    move = _MOVES.get(step.name, _reshaped)
    with step.source():
        body, parts = _spliced(lambda y, *rest: move(step, y, *rest), weight, indices)
    is_rows = [weight.is_rows or is_gather or sum(n != 1 for n in shape) < 2 for shape in shapes]
    return body, [replace(part, is_rows=own) for part, own in zip(parts, is_rows, strict=True)]


def in_layers(weight: Weight) -> tuple[list[Step], Weight, Form]:
    """Returns new steps, leaves whose first axis `scan` may run along, and the form of a layer."""
    order = weight.order

    def stacked(x: Quantized) -> list[Quantized]:
        if not divides(x, 0, x.shape[0]):
            raise NotFoldedError("scan cuts through its blocks")

        def each(table: jax.Array) -> jax.Array:
            return jnp.broadcast_to(table, (x.shape[0], *table.shape[1:]))

        return [_rebuilt(x, x.values, each, (1, *_blocks(x)[1:]), _indexed_axis(x))]

    # Where the layers' axis is stored first, each layer's product can still take the transpose.
    body, (stack,) = _spliced(stacked, weight if order[0] else weight.as_stored())
    layer = () if order[0] or not weight.form.order else tuple(axis - 1 for axis in order[1:])
    return body, stack, replace(stack.form, order=layer)


def divides(x: Quantized, axis: int, parts: int) -> bool:
    """Whether equal parts along `axis` consist of whole blocks, or all lie within one."""
    length, block = x.shape[axis], _blocks(x)[axis]
    is_whole = block >= length or length % (parts * block) == 0
    return is_whole and axis != _indexed_axis(x)


def _spliced(
    move: Callable[..., Sequence[Quantized]], weight: Weight, others: Sequence[Value] = ()
) -> tuple[list[Step], list[Weight]]:
    count = len(weight.leaves)
    trees: list[Any] = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        x = _transposed(weight.form.stored(arrays[:count]), weight.form.order)
        parts = move(x, *arrays[count:])
        trees.extend(map(jax.tree.structure, parts))
        return jax.tree.leaves(parts)

    body, leaves = splice(flat, [*weight.leaves, *others])
    rest, casts = iter(leaves), weight.form.casts
    return body, [Weight([*itertools.islice(rest, t.num_leaves)], Form(t, casts)) for t in trees]


def _indexed_axis(x: Quantized) -> int | None:
    index = x.aligned_index()
    return index[1] if index else None


def _blocks(x: Quantized) -> tuple[Any, ...]:
    """Returns the block along each axis, which is all of it where the scales broadcast."""
    sizes = zip(x.shape, x.aligned()[0].shape, x.block or (1,) * x.ndim, strict=True)
    return tuple(length if count == 1 else block for length, count, block in sizes)


def _rebuilt(
    x: Quantized,
    values: jax.Array,
    move: Callable[[jax.Array], jax.Array],
    blocks: Sequence[Any],
    indexed_axis: int | None,
) -> Quantized:
    """Returns the new `values` with each table of `x`, moved."""
    index = x.aligned_index()
    scale, zero_point, groups = jax.tree.map(move, (*x.aligned(), index and index[0]))
    if index:  # the one block that is not 1 tells along which axis it runs
        blocks = [max(size, 2) if axis == indexed_axis else 1 for axis, size in enumerate(blocks)]
    return Quantized(values, scale, tuple(blocks), x.dtype, zero_point, groups)


def _transposed(x: Quantized, order: Sequence[int]) -> Quantized:
    if not order:
        return x
    axis, blocks = _indexed_axis(x), _blocks(x)
    return _rebuilt(
        x,
        x.values.transpose(order),
        lambda table: table.transpose(order),
        [blocks[d] for d in order],
        None if axis is None else order.index(axis),
    )


def _labelled(step: Step, x: Quantized) -> list[Quantized]:
    return [jax.tree.map(lambda leaf: step.bind(leaf)[0] if leaf is x.values else leaf, x)]


def _reshaped(step: Step, x: Quantized) -> list[Quantized]:
    """Merges each run of axes that the new shape does not keep apart, and then cuts it."""
    (values,), shape = step.bind(x.values), step.outputs[0].shape
    old, new = zip(*_runs(x.shape, shape), strict=True) if values.size > 1 else ((), ())
    merged = fold(x, old)
    if merged.aligned()[0].size == values.size > x.aligned()[0].size:
        raise NotFoldedError(f"{step.name} would leave each value a scale of its own")
    indexed, blocks = _indexed_axis(merged), [1] * len(shape)
    for axis, (run, block) in enumerate(zip(new, _blocks(merged), strict=True)):
        for inner in reversed(run[1:]):
            if axis == indexed or (block % shape[inner] and shape[inner] % block):
                raise NotFoldedError(f"{step.name} cuts through its blocks")
            blocks[inner] = min(block, shape[inner])
            block //= blocks[inner]
        blocks[run[0]] = block

    def cut(table: jax.Array) -> jax.Array:
        counts = [1] * len(shape)
        for run, count in zip(new, table.shape, strict=True):
            for axis in run * (count != 1):
                counts[axis] = count if len(run) == 1 else -(-shape[axis] // blocks[axis])
        return shards.reshape(table, counts)

    return [_rebuilt(merged, values, cut, blocks, None if indexed is None else new[indexed][0])]


def _runs(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of axes that hold the same elements, without those of size 1."""
    before, after = ([d for d, n in enumerate(shape) if n != 1] for shape in (old, new))
    while before:
        left, right = [before.pop(0)], [after.pop(0)]
        while difference := math.prod(old[d] for d in left) - math.prod(new[d] for d in right):
            (right if difference > 0 else left).append((after if difference > 0 else before).pop(0))
        yield left, right


class _Window(NamedTuple):
    """A part of a `Quantized` that starts at the start of a block, or lies within one."""

    sizes: Sequence[int]
    is_cut: list[bool]  # for each axis
    blocks: Sequence[int]

    def sizes_in(self, table: jax.Array) -> list[int]:
        axes = zip(self.sizes, self.is_cut, self.blocks, table.shape, strict=True)
        return [min(-(-size // block), own) if cut else own for size, cut, block, own in axes]

    def on_each_device(self, table: jax.Array) -> jax.Array:
        """JAX slices no axis that is sharded."""
        along = zip(shards.entries(jax.typeof(table)), self.is_cut, strict=True)
        return shards.resharded(table, [None if is_cut else entry for entry, is_cut in along])


def _window(step: Step, x: Quantized, starts: Sequence[Any], sizes: Sequence[int]) -> _Window:
    """A start that is no Python integer may be anywhere."""
    blocks = _blocks(x)
    is_cut = [size != length for size, length in zip(sizes, x.shape, strict=True)]
    for axis in itertools.compress(range(x.ndim), is_cut):
        start, size, block = starts[axis], sizes[axis], blocks[axis]
        if isinstance(start, int):
            fits = start % block == 0 or start % block + size <= block
        else:
            fits = 1 in (size, block) or block >= x.shape[axis]
        if not fits or axis == _indexed_axis(x):
            raise NotFoldedError(f"{step.name} cuts through its blocks")
    return _Window(sizes, is_cut, blocks)


def _part(step: Step, x: Quantized, values: jax.Array, starts: Sequence[Any]) -> Quantized:
    window = _window(step, x, starts, values.shape)

    def sliced(table: jax.Array) -> jax.Array:
        table, sizes = window.on_each_device(table), window.sizes_in(table)
        axes = zip(starts, window.blocks, sizes, table.shape, strict=True)
        first = [0 if size == own else start // block for start, block, size, own in axes]
        if all(isinstance(start, int) for start in first):
            return lax.slice(table, first, [i + n for i, n in zip(first, sizes, strict=True)])
        return lax.dynamic_slice(table, first, sizes, allow_negative_indices=False)

    return _rebuilt(x, values, sliced, window.blocks, _indexed_axis(x))


def _sliced(step: Step, x: Quantized) -> list[Quantized]:
    starts, strides = step.eqn.params["start_indices"], step.eqn.params["strides"] or ()
    (values,) = step.bind(x.values)
    if any(stride != 1 for stride in strides):
        raise NotFoldedError("a slice with a stride reads it")
    return [_part(step, x, values, [*map(int, starts)])]


def _split(step: Step, x: Quantized) -> list[Quantized]:
    axis, parts = step.eqn.params["axis"], step.bind(x.values)
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [
        _part(step, x, values, [start * (d == axis) for d in range(x.ndim)])
        for values, start in zip(parts, starts, strict=False)
    ]


def _unstacked(step: Step, x: Quantized) -> list[Quantized]:
    axis = step.eqn.params["axis"]
    others = [[d] for d in range(x.ndim) if d != axis]
    parts = lax.split(x.values, [1] * x.shape[axis], axis)
    return [
        fold(_part(step, x, values, [start * (d == axis) for d in range(x.ndim)]), others)
        for start, values in enumerate(parts)
    ]


def _dynamically_sliced(step: Step, x: Quantized, *starts: jax.Array) -> list[Quantized]:
    (values,) = step.bind(x.values, *starts)
    axes = zip(starts, x.shape, values.shape, _blocks(x), strict=True)
    # With blocks of 1 the table's own slice clamps, so a kernel can read a layer where it lies.
    clamped = [
        0 if size == length else start if block == 1 else clipped_to_int32(start, 0, length - size)
        for start, length, size, block in axes
    ]
    return [_part(step, x, values, clamped)]


def _gathered(step: Step, x: Quantized, indices: jax.Array) -> list[Quantized]:
    params, shape = step.eqn.params, step.outputs[0].shape
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    starts = [None if axis in numbers.start_index_map else 0 for axis in range(x.ndim)]
    window, indexed = _window(step, x, starts, sizes), _indexed_axis(x)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = dict(
        zip((d for d in range(x.ndim) if d not in dropped), numbers.offset_dims, strict=True)
    )
    if any(window.blocks[axis] != 1 for axis in numbers.operand_batching_dims):
        raise NotFoldedError("gather cuts through its blocks")

    def along_index(entries: Sequence[int]) -> jax.Array:
        own = jnp.array([entries[axis] for axis in numbers.start_index_map], jnp.int32)
        return lax.expand_dims(own, range(indices.ndim - 1))

    given = clipped_to_int32(indices, -1, max(x.shape))
    inside = jnp.clip(given, 0, along_index([n - s for n, s in zip(x.shape, sizes, strict=True)]))
    options = {"dimension_numbers": numbers, "mode": _Mode.CLIP}

    def rows(table: jax.Array) -> jax.Array:
        table, first = window.on_each_device(table), inside // along_index(window.blocks)
        return lax.gather(table, first, slice_sizes=window.sizes_in(table), **options)

    blocks = [1] * len(shape)
    for axis, place in kept.items():
        blocks[place] = window.blocks[axis]
    values = lax.gather(x.values, inside, slice_sizes=sizes, **options)
    result = _rebuilt(x, values, rows, blocks, None if indexed is None else kept[indexed])
    if params["mode"] != _Mode.FILL_OR_DROP:
        return [result]
    # A row that is out of range gets the filling as its scale, which serves for NaN and for 0.
    if (filling := params["fill_value"]) != 0 and not math.isnan(filling):
        raise NotFoldedError(f"gather fills with {filling}, and not with NaN or 0")
    is_inside = lax.expand_dims(jnp.all(given == inside, -1), numbers.offset_dims)
    values, scale, *others = jax.tree.leaves(result)
    scale = jnp.where(is_inside, scale.astype(jnp.float32), jnp.float32(filling))
    return [jax.tree.unflatten(jax.tree.structure(result), [values, scale, *others])]


_MOVES: dict[str, Callable[..., list[Quantized]]] = {
    **dict.fromkeys(_LABELS, _labelled),
    "dynamic_slice": _dynamically_sliced,
    "gather": _gathered,
    "slice": _sliced,
    "split": _split,
    "stop_gradient": lambda _, x: [lax.stop_gradient(x)],
    "unstack": _unstacked,
}
