"""Finds the forms of a score function that let a kernel spend fewer instructions on it.

The constants of a soft cap, `c * tanh(s / c)`, move into scales that a kernel applies anyway. Only
beside a `tanh`, which bounds the score, so that the changed rounding stays harmless.
"""

import math
import struct
from dataclasses import replace

from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._programs.program import Node, Program

_LARGEST_FACTOR = 2.0**20


def has_slope(spec: AttentionSpec) -> bool:
    """Whether a backward's score function changes the cotangent, which adding a bias does not."""
    if not (program := spec.score) or spec.kind != "backward":
        return False
    index = program.results[1].node
    while (scaled := _as_multiple(program, index)) and scaled[1] == 1:
        index = scaled[0]
    return (program.nodes[index].op, program.nodes[index].operand) != ("input", 1)


def is_relative(problem: AttentionProblem) -> bool:
    """Whether the score function reads the positions only as their difference, as ALiBi does."""
    if not (program := problem.spec.score):
        return False
    positions = {k for k, node in enumerate(program.nodes) if node.op == "index"}
    readers = [node for node in program.nodes if not positions.isdisjoint(node.args)]
    are_scalars = all(x.rows == x.columns == 1 for x in problem.captured["score"])
    return are_scalars and all(x.op == "sub" and positions.issuperset(x.args) for x in readers)


def with_inner_factor_in_scale(spec: AttentionSpec) -> AttentionSpec:
    """Moves the constant inside a `tanh` into the spec's `scale`.

    The scores stay the same, and their cotangents are still those of the old scale.
    """
    if not (program := spec.score):
        return spec
    nodes = program.nodes
    for index, node in enumerate(nodes):
        if node.op == "tanh" and (scaled := _as_multiple(program, node.args[0])):
            products, factor = scaled
            is_only_use = [_uses(program, k) for k in (products, node.args[0])] == [1, 1]
            if nodes[products].operand == 0 and is_only_use:
                changed = (*nodes[:index], replace(node, args=(products,)), *nodes[index + 1 :])
                score = replace(program, nodes=changed)
                return replace(spec, scale=spec.scale * factor, score=score)
    return spec


def without_outer_factor(spec: AttentionSpec) -> tuple[AttentionSpec, float]:
    """Takes the positive constant outside a forward's `tanh` off its scores, and returns both."""
    program = spec.score
    if program and spec.kind == "forward":
        (result,) = program.results
        scaled = _as_multiple(program, result.node)
        if scaled and program.nodes[scaled[0]].op == "tanh":
            score = replace(program, results=(replace(result, node=scaled[0]),))
            return replace(spec, score=score), scaled[1]
    return spec, 1.0


def with_cancelled_factors(spec: AttentionSpec) -> AttentionSpec:
    """Returns a backward's spec, with the two `c` cancelled in the slope `c (1 - tanh^2) / c`."""
    program = spec.score
    if not program or spec.kind != "backward":
        return spec
    score, cotangent = program.results
    nodes, constants = list(program.nodes), list[float]()

    def appended(op: str, *args: int) -> int:
        nodes.append(Node(op, "float32", args))
        return len(nodes) - 1

    def without_constants(index: int) -> int:
        if scaled := _as_multiple(program, index):
            constants.append(scaled[1])
            return without_constants(scaled[0])
        if parts := _as_pullback_of_tanh(program, index):
            g, t = without_constants(parts[0]), parts[1]
            # As `g * (1 - t^2)`, the slopes would be computed early, and spill.
            return appended("sub", g, appended("mul", appended("mul", g, t), t))
        return index

    shorter = without_constants(cotangent.node)
    has_cap = len(nodes) > len(program.nodes)
    if not has_cap or not math.isclose(math.prod(constants), 1, rel_tol=2**-23):
        return spec
    results = score, replace(cotangent, node=shorter)
    return replace(spec, score=replace(program, nodes=tuple(nodes), results=results))


def _as_pullback_of_tanh(program: Program, index: int) -> tuple[int, int] | None:
    """Returns `g` and `t`, a `tanh`, if the node is `g * (1 - t^2)` in a form that JAX gives it."""

    def operands(index: int, op: str) -> list[tuple[int, ...]]:
        node = program.nodes[index]
        return [node.args, node.args[::-1]] if (node.op, node.dtype) == (op, "float32") else []

    found = [
        (g, t)
        for g, slope in operands(index, "mul")
        for (t,) in operands(slope, "one_minus_square")
    ]
    # Older versions have `h + h * t`, for `h = g * (1 - t)`.
    for h, rest in operands(index, "add"):
        for g, difference in operands(h, "mul"):
            for one, t in operands(difference, "sub")[:1]:
                if _constant(program, one) == 1 and (h, t) in operands(rest, "mul"):
                    found.append((g, t))
    return next(((g, t) for g, t in found if program.nodes[t].op == "tanh"), None)


def _constant(program: Program, index: int) -> float | None:
    node = program.nodes[index]
    if node.op == "constant" and isinstance(node.param, bytes):
        return struct.unpack("f", node.param)[0]
    return None


def _as_multiple(program: Program, index: int) -> tuple[int, float] | None:
    """The node and the moderate positive constant whose float32 product is node `index`."""
    node = program.nodes[index]
    if node.dtype != "float32" or node.op not in ("mul", "div"):
        return None
    for other, constant in [node.args, node.args[::-1]] if node.op == "mul" else [node.args]:
        value = _constant(program, constant)
        if value and 1 / _LARGEST_FACTOR <= value <= _LARGEST_FACTOR:
            return other, value if node.op == "mul" else 1 / value
    return None


def _uses(program: Program, index: int) -> int:
    as_result = sum(result.node == index for result in program.results)
    return as_result + sum(node.args.count(index) for node in program.nodes)
