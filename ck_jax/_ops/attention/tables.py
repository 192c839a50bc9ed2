"""The gradient of a table that a score function gathers from.

Most tables are indexed by the distance between a query and a key. Then a kernel sums the terms
along each diagonal of the scores, and XLA scatters only those sums.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._plan.attention.spec import GIVEN
from ck_jax._programs.interpret import interpret
from ck_jax._programs.program import Node, Program, Result
from ck_jax._programs.shards import resharded, varying_like
from ck_jax._rules.autodiff import Arrays

_SCORES = range(-4, 0)
_MOST_COMPARISONS = 2**28


def _axes_of(node: Node, program: Program, operands: Arrays) -> set[Any]:
    """The axes of the scores along which a node varies, whatever its arguments do."""
    if (k := node.operand) is None:
        return {node.param} if node.op == "index" else set()
    if k < GIVEN["score"]:
        return set(_SCORES)
    shape = operands[k - GIVEN["score"]].shape
    return {axis for axis in _SCORES if shape[axis] != 1 and axis != program.gathered.get(k)}


def steady_axes(program: Program, root: int, operands: Arrays) -> tuple[int, ...]:
    """The axes of the scores along which a node has one value."""
    varying = [_axes_of(program.nodes[i], program, operands) for i in program.ancestors([root])]
    return tuple(axis for axis in _SCORES if not any(axis in own for own in varying))


def follows_diagonals(program: Program, root: int, operands: Arrays) -> bool:
    """Whether a node stays the same where the query and the key both move on by one."""
    drifts: dict[int, int] = {}  # by how much each node grows then
    for i in program.ancestors([root]):
        node = program.nodes[i]
        args = [drifts[arg] for arg in node.args]
        is_exact = node.dtype in ("int32", "int64")
        if node.op == "index":
            drifts[i] = 1
        elif is_exact and node.op in ("add", "convert"):
            drifts[i] = sum(args)
        elif is_exact and node.op in ("sub", "neg"):
            drifts[i] = sum(args[:-1]) - args[-1]
        elif any(args) or _axes_of(node, program, operands) & {-2, -1}:
            return False
        else:
            drifts[i] = 0
    return drifts[root] == 0


def from_diagonals(
    sums: jax.Array, queries: Any, length: int, program: Program, root: int, operands: Arrays
) -> jax.Array:
    """The gradient of a table of that `length`, whose index is the node `root`."""
    index_only, kept = program.pruned([Result(root, program.nodes[root].dtype)])
    index_only, counters = index_only.reading_in_place_of("index")
    sums, *read = (
        resharded(x, [None] * 4) for x in (sums, *(operands[k - GIVEN["score"]] for k in kept))
    )
    distances = (lax.iota(jnp.int32, sums.shape[-1]) - (queries - 1)).reshape(1, 1, 1, -1)
    read += (distances if node.param == -1 else jnp.zeros_like(distances) for node in counters)
    (index,) = interpret(index_only, *read, distances)
    index = varying_like(jnp.broadcast_to(clamped(index, length), sums.shape), sums)
    start = varying_like(jnp.zeros(length, sums.dtype), sums)
    return add_in_order(start, index.ravel(), sums.ravel()).reshape(1, 1, 1, length)


def clamped(index: jax.Array, length: int) -> jax.Array:
    return jnp.clip(index.astype(int), 0, length - 1).astype(jnp.int32)


def add(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    return total.at[index].add(terms, mode="drop")


def add_in_order(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """As `add`, with the same bits each time. A GPU's scatter adds atomically, in any order."""
    pairs = total.size * terms.size
    is_short = isinstance(pairs, int) and pairs <= _MOST_COMPARISONS
    on_gpu = add_by_comparing if is_short else add_sorted
    return lax.platform_dependent(total, index, terms, cpu=add, default=on_gpu)


def add_by_comparing(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """Each entry looks through all the terms. That is one launch, where sorting takes dozens."""
    return total + jnp.where(lax.iota(index.dtype, total.size)[:, None] == index, terms, 0).sum(1)


def add_sorted(total: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """Sorts the terms by their index, so that each entry is given one finished sum."""
    index, terms = lax.sort((index, terms), num_keys=1, is_stable=True)

    def running(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])

    _, sums = lax.associative_scan(running, (index, terms))
    is_last = jnp.append(index[1:] != index[:-1], True)
    return add(total, jnp.where(is_last, index, len(total)), sums)
