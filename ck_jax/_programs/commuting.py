"""Finds the epilogues that give the same result whether the product is rounded before or after.

XLA stores a product before a separate pass reads it. Only for these may it store 16 bits, and hand
a ReLU or a scale to cuBLASLt. A bias is not among them: XLA may round before it adds one.
"""

import math
from dataclasses import replace

import numpy as np

from ck_jax._programs.program import Builder, Node, Program

# Rounding is odd and monotonic, so these may round all their arguments in place of their result.
_CHOOSING = ("neg", "abs", "maximum", "minimum", "clamp", "select_n", "partner")


def on_rounded_product(epilogue: Program, dtype: str) -> Program | None:
    """Returns `epilogue` as it runs on a product rounded to `dtype`, if that changes nothing."""
    if any(r.dtype != dtype or r.saturate or r.summed for r in epilogue.results):
        return None
    builder = Builder()
    renumbered: dict[int, int] = {}
    from_product: set[int] = set()

    def narrowed(index: int) -> int:
        if index in from_product or epilogue.nodes[index].dtype == "bool":
            return renumbered[index]
        return builder.add(Node("convert", dtype, (renumbered[index],)))

    for index in epilogue.ancestors(result.node for result in epilogue.results):
        node = epilogue.nodes[index]
        if (node.op, node.param) == ("input", 0) or from_product.intersection(node.args):
            others = [epilogue.nodes[arg] for arg in node.args if arg not in from_product]
            if node.args and not _commutes(epilogue, node, others, dtype):
                return None
            node = replace(node, dtype=dtype, args=tuple(map(narrowed, node.args)))
            from_product.add(index)
        else:
            node = replace(node, args=tuple(renumbered[arg] for arg in node.args))
        renumbered[index] = builder.add(node)
    results = tuple(replace(result, node=renumbered[result.node]) for result in epilogue.results)
    inputs = (dtype, *epilogue.inputs[1:])
    return replace(epilogue, inputs=inputs, nodes=tuple(builder.nodes), results=results)


def _commutes(epilogue: Program, node: Node, others: list[Node], dtype: str) -> bool:
    """Whether rounding commutes with `node`, of which `others` are the other arguments."""
    if node.op == "mul":  # float16 lacks the range
        factor = _constant(others[0]) if len(others) == 1 else math.nan
        return dtype == "bfloat16" and 2**-64 <= factor <= 1 and math.frexp(factor)[0] == 0.5
    if node.op == "select_n" and epilogue.nodes[node.args[0]].dtype != "bool":
        return False
    return node.op in _CHOOSING


def _constant(node: Node) -> float:
    """Returns the magnitude of a constant, and NaN for any other node."""
    if not isinstance(node.param, bytes):
        return math.nan
    return abs(float(np.frombuffer(node.param, node.dtype)[0]))
