"""Finds attention: a product, pointwise steps, a softmax, dropout, and a product over its axis.

softmax.py      follows the first product's result to the second
axes.py         which axes are which, through any transposes and reshapes
expressions.py  the pointwise steps, free of those
scores.py       finds the scale and the mask among them
diagonals.py    tells whether a mask is causal, and whether it leaves every query a key
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._backend import Backend
from ck_jax._engine.parts import Call
from ck_jax._fusion.dtypes import HALVES
from ck_jax._fusion.shards import entries, resharded
from ck_jax._fusion.trace import Function, Step, Value, needed
from ck_jax._ops.attention.api import attend
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._recognize.attention import axes, scores, softmax
from ck_jax._recognize.attention.axes import Group, Layout, atoms
from ck_jax._recognize.attention.diagonals import Diagonals
from ck_jax._recognize.attention.expressions import Evaluator, Expression
from ck_jax._recognize.attention.scores import Scores
from ck_jax._recognize.editor import FLOATS, is_float_cast
from ck_jax._rules.sharding import conform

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


def replaced(
    function: Function, backend: Backend, takes: Callable[[list[Step], Attention], bool]
) -> Function:
    """Returns the function, with a `Call` in place of each attention that the caller `takes`."""
    if not any(step.name == "exp" for step in function.steps):
        return function
    graph, calls = softmax.Graph.of(function), dict[Step, Step]()
    for first in (step for step in function.steps if step.name == "dot_general"):
        found, steps = _found(graph, first) or (None, [])
        if found and takes([first, *steps], found):
            inputs = [*(x.value for x in found.inputs), *found.arrays]
            run = partial(_run, found, first, backend)
            calls.setdefault(steps[-1], Call(first.eqn, inputs, steps[-1].outputs, fn=run))
    body = [calls.get(step, step) for step in function.steps]
    return replace(function, steps=needed(body, function.outputs))


def _found(graph: softmax.Graph, first: Step) -> tuple[Attention, list[Step]] | None:
    """Returns the attention whose scores `first` makes, and its later steps."""
    if not _is_plain(first):
        return None
    sides, layout = _layouts(first, [None, None])
    if (followed := softmax.followed(graph, first, layout)) is None:
        return None
    steps, probabilities, state = followed
    second, keys = steps[-1], set(atoms(state.keys))
    at = second.inputs.index(probabilities)
    contracted = (state.layout[axis] for axis in second.eqn.params["dimension_numbers"][0][at])
    if not _is_plain(second) or set(atoms(*contracted)) != keys:
        return None
    of_second, of_result = _layouts(
        second, [None if at else state.layout, state.layout if at else None]
    )
    # The keys' side is that whose own axes the softmax runs over.
    spans = [set(atoms(*side)) for side in sides]
    k_side = next((side for side in (0, 1) if spans[side] - spans[1 - side] == keys), None)
    if k_side is None:
        return None
    dtype = second.inputs[0].dtype
    given = [(first.inputs[side], sides[side]) for side in (1 - k_side, k_side)]
    given = [(_before_widening(value, dtype, graph.makers), own) for value, own in given]
    dtype = jnp.result_type(dtype, *(value.dtype for value, _ in given)).name
    given.append((second.inputs[1 - at], of_second[1 - at]))
    stored = [axes.source(value, own, graph.makers) for value, own in given]

    widths = [tuple(x for x in atoms(*own) if x not in atoms(*layout)) for _, own in given]
    free = (
        group for group in layout if set(atoms(group)).isdisjoint(atoms(*given[1][1], *given[2][1]))
    )
    queries = max(free, key=axes.size_of, default=())
    key_axis = tuple(x for x in atoms(*given[1][1]) if x in atoms(state.keys))
    batch, groups, repeats = _batch_and_heads(layout, [own for _, own in stored], queries, key_axis)
    heads = groups + repeats
    wanted = (
        (batch, queries, heads, widths[0]),
        (batch, key_axis, groups, widths[0]),
        (batch, key_axis, groups, widths[2]),
    )

    parts = scores.taken_apart(state.scores, Diagonals(queries, key_axis), state.kept is not None)
    result = second.outputs[0]
    spec = AttentionSpec(
        "forward",
        parts.scale,
        dtype if result.dtype == dtype else "float64" if dtype == "float64" else "float32",
        is_causal=parts.is_causal,
        tf32=dtype == "float32" and not any(map(_is_exact, (first, second))),
        deterministic=bool(re.search(_DETERMINISTIC, os.environ.get("XLA_FLAGS", ""), re.I)),
        dropout_scale=state.factor if state.kept else 1.0,
    )
    inputs = [Operand(*own, layout) for own, layout in zip(stored, wanted, strict=True)]
    is_split = (
        entry and not set(atoms(group)).issubset(batch + heads)
        for x in inputs
        for group, entry in zip(x.layout, entries(x.value.aval), strict=True)
    )
    if (state.factor != 1 and not state.kept) or any(is_split):
        return None
    output = Operand(result, of_result, (batch, queries, heads, widths[2]))
    return Attention(
        spec, dtype, inputs, output, (batch, heads, queries, key_axis), parts, state.kept
    ), steps


def _is_plain(product: Step) -> bool:
    """Whether it multiplies floats of one type and of known sizes, in no special way."""
    (lhs, rhs), (result,) = product.inputs, product.outputs
    precision = product.eqn.params["precision"]
    is_special = isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    return (
        lhs.dtype == rhs.dtype in FLOATS
        and result.dtype in (lhs.dtype, "float32" if lhs.dtype in HALVES else None)
        and (not is_special or _ALGORITHMS.get(getattr(precision, "name", "")) == lhs.dtype)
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


def _batch_and_heads(
    layout: Layout, stored: Sequence[Layout], queries: Group, keys: Group
) -> tuple[Group, Group, Group]:
    """Divides the scores' other axes into B, G and H / G, in the order in which q has them."""
    q, k, v = (atoms(*own) for own in stored)
    others = [
        x for x in dict.fromkeys(q + atoms(*layout)) if x in atoms(*layout) and x not in atoms(keys)
    ]
    start = next((others.index(x) for x in atoms(queries)), 1)
    shared = [x for x in others if x in k + v]
    batch = [x for x in shared if others.index(x) < start]
    if batch == shared and len(batch) > 1:  # a bias or a mask most likely tells these apart
        batch.pop()
    repeats = (x for x in others if x not in (*shared, *atoms(queries)))
    return (*batch,), (*shared[len(batch) :],), (*repeats,)


def _run(found: Attention, first: Step, backend: Backend, *args: jax.Array) -> list[jax.Array]:
    parts, arrays = found.scores, dict(zip(found.arrays, args[3:], strict=True))

    def evaluator(scaled: jax.Array) -> Evaluator:
        return Evaluator(scaled, found.layout, arrays, {parts.scaled: scaled})

    def visible(scaled: jax.Array) -> jax.Array:
        flags = (evaluator(scaled)(c.flags) != c.is_negated for c in parts.conditions)
        return reduce(jnp.logical_and, flags)

    functions: dict[str, Any] = {
        "score": parts.function is not parts.scaled and (lambda x: evaluator(x)(parts.function)),
        "mask": parts.conditions and visible,
        "dropout": found.kept and (lambda x: evaluator(x)(found.kept)),
    }
    with first.source():
        operands = zip(args, found.inputs, strict=False)
        q, k, v = (axes.arranged(x, y.layout, y.wanted).astype(found.dtype) for x, y in operands)
        given = {name: fn for name, fn in functions.items() if fn}
        out, logsumexp = attend(found.spec, given, backend, q, k, v)
        if parts.unseeing:
            filling = jnp.nan if parts.unseeing == "nan" else _means(v, out)
            out = jnp.where(logsumexp[..., None] == -jnp.inf, filling, out)
        result = found.result
        out = axes.arranged(out, result.wanted, result.layout).astype(result.value.aval.dtype)
        return [conform(out, result.value.aval)]


def _means(v: jax.Array, out: jax.Array) -> jax.Array:
    """Returns each head's output for a query whose scores are all equal."""
    means = resharded(
        v.mean(1, keepdims=True, dtype=jnp.promote_types(v.dtype, jnp.float32)),
        [entries(jax.typeof(v))[0], None, None, None],
    )
    means = jnp.repeat(means, out.shape[2] // v.shape[2], 2).astype(out.dtype)
    return resharded(means, entries(jax.typeof(out)))
