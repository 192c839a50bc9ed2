"""Describes a product, a softmax and a second product as one call of the attention op."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._programs import steps
from ck_jax._programs.dtypes import HALVES, accumulate_type
from ck_jax._programs.function import Step, Value
from ck_jax._programs.shards import entries
from ck_jax._recognize.attention import axes, scores, softmax
from ck_jax._recognize.attention.axes import Group, Layout, atoms
from ck_jax._recognize.attention.diagonals import Diagonals
from ck_jax._recognize.attention.expressions import Expression
from ck_jax._recognize.attention.scores import Scores
from ck_jax._recognize.editor import FLOATS, is_float_cast

# The algorithms that mean no more than a product of their operands' own type.
_ALGORITHMS = {"BF16_BF16_F32": "bfloat16", "F16_F16_F32": "float16"}
_DETERMINISTIC = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)"


class Operand(NamedTuple):
    value: Value
    layout: Layout  # as it is stored
    wanted: Layout  # as the op takes it, or gives it

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(axes.size_of, self.wanted))


@dataclass(frozen=True, eq=False)
class Attention:
    steps: list[Step]  # that it replaces, from the first product on
    spec: AttentionSpec
    dtype: str  # that is multiplied in
    inputs: Sequence[Operand]  # q, k and v
    result: Operand
    layout: Layout  # of the op's scores
    scores: Scores
    kept: Expression | None  # by dropout

    @property
    def arrays(self) -> list[Value]:
        """Those that its functions read."""
        roots = [self.scores.function, *(c.flags for c in self.scores.conditions), self.kept]
        return [*dict.fromkeys(value for root in roots if root for value in root.arrays)]


def matched(graph: softmax.Graph, first: Step) -> Attention | None:
    """Returns the attention whose scores `first` makes."""
    if first.name != "dot_general" or not _is_plain(first):
        return None
    sides, layout = _layouts(first, [None, None])
    if (followed := softmax.followed(graph, first, layout)) is None:
        return None
    body, probabilities, state = followed
    second, keys = body[-1], set(atoms(state.keys))
    at = second.inputs.index(probabilities)
    contracted = (state.layout[axis] for axis in second.eqn.params["dimension_numbers"][0][at])
    # The keys are the operand whose own axes the softmax runs over.
    spans = [set(atoms(*side)) for side in sides]
    k_at = next((side for side in (0, 1) if spans[side] - spans[1 - side] == keys), None)
    is_scaled = state.factor != 1 and not state.kept
    if k_at is None or is_scaled or not _is_plain(second) or set(atoms(*contracted)) != keys:
        return None
    known = [state.layout if side == at else None for side in (0, 1)]
    of_second, of_result = _layouts(second, known)

    v = second.inputs[1 - at]
    dtype = jnp.result_type(v.dtype, probabilities.dtype).name
    q, k = (_before_widening(first.inputs[i], dtype, graph.makers) for i in (1 - k_at, k_at))
    layouts = sides[1 - k_at], sides[k_at], of_second[1 - at]
    moves, of_result = _last_moves(graph, second, of_result)
    stored = [axes.source(x, own, graph.makers) for x, own in zip((q, k, v), layouts, strict=True)]
    wanted = _as_the_op_has_them(layout, layouts, [own for _, own in stored])
    inputs = [Operand(*own, target) for own, target in zip(stored, wanted, strict=True)]
    (batch, queries, heads, _), (_, key_axis, _, width) = wanted[0], wanted[2]
    if any(_is_split_elsewhere(x, batch + heads) for x in inputs):
        return None

    body = [first, *body, *moves]
    result = Operand(body[-1].outputs[0], of_result, (batch, queries, heads, width))
    parts = scores.taken_apart(state.scores, Diagonals(queries, key_axis), state.kept is not None)
    dtype = jnp.result_type(q.dtype, k.dtype, dtype).name
    if dtype != "float64" and any(step.outputs[0].dtype == "float64" for step in body):
        return None
    spec = AttentionSpec(
        "forward",
        parts.scale,
        dtype if result.value.dtype == dtype else accumulate_type(dtype),
        is_causal=parts.is_causal,
        tf32=dtype == "float32" and not any(map(_is_exact, (first, second))),
        deterministic=bool(re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", ""), re.I)),
        dropout_scale=state.factor,
        nan_if_empty=state.kept is None and not parts.has_masked_empty_rows,
    )
    of_scores = batch, heads, queries, key_axis
    return Attention(body, spec, dtype, inputs, result, of_scores, parts, state.kept)


def _last_moves(graph: softmax.Graph, step: Step, layout: Layout) -> tuple[list[Step], Layout]:
    """Returns the transposes and reshapes that alone read a result, and the layout after those."""
    (value,) = step.outputs
    readers = [graph.function.steps[position] for position in graph.readers.get(value, ())]
    if len(readers) == 1 and value not in graph.function.outputs:
        is_move = readers[0].name == "transpose" or steps.is_reshape(readers[0])
        if is_move and (moved := axes.after(readers[0], layout)) is not None:
            later, layout = _last_moves(graph, readers[0], moved)
            return [*readers, *later], layout
    return [], layout


def _as_the_op_has_them(
    of_scores: Layout, multiplied: Sequence[Layout], stored: Sequence[Layout]
) -> list[Layout]:
    """Returns the layouts (B, T, H, D), (B, S, G, D) and (B, S, G, Dv) for q, k and v.

    Any choice of B, T and H would be right. This follows the order in which q is `stored`.
    """
    scores, (q, k, v) = atoms(*of_scores), (atoms(*layout) for layout in multiplied)
    width, value_width = (tuple(x for x in own if x not in scores) for own in (q, v))
    keys = tuple(x for x in k if x not in q)
    free = (atoms(group) for group in of_scores if set(atoms(group)).isdisjoint(k + v))
    queries = max(free, key=axes.size_of, default=())
    order = [x for x in dict.fromkeys(atoms(*stored[0], scores)) if x in scores and x not in keys]
    shared = [x for x in order if x in atoms(*stored[1], *stored[2])]
    start = order.index(queries[0]) if queries else 1
    batch = tuple(x for x in shared if order.index(x) < start)
    if len(batch) == len(shared) > 1:  # a bias or a mask most likely tells these apart
        batch = batch[:-1]
    groups = tuple(shared[len(batch) :])
    heads = groups + tuple(x for x in order if x not in (*shared, *queries))
    return [
        (batch, queries, heads, width),
        (batch, keys, groups, width),
        (batch, keys, groups, value_width),
    ]


def _is_split_elsewhere(x: Operand, divisible: Group) -> bool:
    """Whether Explicit mesh axes shard a length or a width, which the op would gather."""
    sharded = (group for group, entry in zip(x.layout, entries(x.value.aval), strict=True) if entry)
    return any(atom not in divisible for group in sharded for atom in atoms(group)[:1])


def _is_plain(product: Step) -> bool:
    """Whether it multiplies floats of known sizes, in no special way."""
    (lhs, rhs), (result,) = product.inputs, product.outputs
    precision, types = product.eqn.params["precision"], {lhs.dtype, rhs.dtype}
    is_special = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return (
        types <= {*FLOATS}
        and result.dtype in (jnp.result_type(*types).name, *["float32"] * (types <= {*HALVES}))
        and (not is_special or {_ALGORITHMS.get(getattr(precision, "name", ""))} == types)
        and all(isinstance(size, int) and size for size in (*lhs.shape, *rhs.shape))
    )


def _is_exact(product: Step) -> bool:
    precision = product.eqn.params["precision"]
    return isinstance(precision, tuple) and lax.Precision.HIGHEST in precision


def _layouts(product: Step, known: Sequence[Layout | None]) -> tuple[list[Layout], Layout]:
    """Returns those of a product's operands, of which one may be `known`, and of its result."""
    contracted, batch = product.eqn.params["dimension_numbers"]
    sides = [
        [*(own or map(axes.fresh, x.shape))] for x, own in zip(product.inputs, known, strict=True)
    ]
    leader = int(known[1] is not None)
    paired = [[*contracted[side], *batch[side]] for side in (0, 1)]
    for own, other in zip(paired[leader], paired[1 - leader], strict=True):
        sides[1 - leader][other] = sides[leader][own]
    free = (
        g
        for side, axes_ in zip(sides, paired, strict=True)
        for k, g in enumerate(side)
        if k not in axes_
    )
    return [*map(tuple, sides)], (*(sides[0][axis] for axis in batch[0]), *free)


def _before_widening(value: Value, dtype: str, makers: Mapping[Value, Step]) -> Value:
    """Widening q and k changes none of their products."""
    step = makers.get(value)
    widens = step and is_float_cast(step) and value.dtype == "float32" and dtype in HALVES
    return step.inputs[0] if step and widens and step.inputs[0].dtype == dtype else value
