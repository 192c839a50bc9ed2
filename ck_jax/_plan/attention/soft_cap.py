"""Moves the constants of a soft cap, `c * tanh(s / c)`, into scales that a kernel applies anyway.

Only beside a `tanh`, which bounds the score, so that the changed rounding stays harmless.
"""

import struct
from dataclasses import replace

from ck_jax._fusion.program import Program
from ck_jax._plan.attention.spec import AttentionSpec

_LARGEST_FACTOR = 2.0**20


def with_inner_factor_in_scale(spec: AttentionSpec) -> AttentionSpec:
    """Returns a spec with the same scores. Their cotangents are still those of the old scale."""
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
    """Returns a forward's spec, and a positive number by which to multiply its scores."""
    program = spec.score
    if program and spec.kind == "forward":
        (result,) = program.results
        scaled = _as_multiple(program, result.node)
        if scaled and program.nodes[scaled[0]].op == "tanh":
            score = replace(program, results=(replace(result, node=scaled[0]),))
            return replace(spec, score=score), scaled[1]
    return spec, 1.0


def _as_multiple(program: Program, index: int) -> tuple[int, float] | None:
    """The node and the moderate positive constant whose float32 product is node `index`."""
    node = program.nodes[index]
    if node.dtype != "float32" or node.op not in ("mul", "div"):
        return None
    for other, constant in [node.args, node.args[::-1]] if node.op == "mul" else [node.args]:
        data = program.nodes[constant].param
        if program.nodes[constant].op == "constant" and isinstance(data, bytes):
            (value,) = struct.unpack("f", data)
            if 1 / _LARGEST_FACTOR <= value <= _LARGEST_FACTOR:
                return other, value if node.op == "mul" else 1 / value
    return None


def _uses(program: Program, index: int) -> int:
    as_result = sum(result.node == index for result in program.results)
    return as_result + sum(node.args.count(index) for node in program.nodes)
