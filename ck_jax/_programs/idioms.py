"""Shorter forms of what GELU and its derivative are made of, as accurate as the originals.

On an H100 every instruction of a GEMM's epilogue adds about 2% to its time at K = 768.
"""

import math
import struct
from dataclasses import replace

from ck_jax._programs.program import Builder, Node, Program

_F32 = "float32"


def shortened(program: Program) -> Program:
    """The same function of the same operands. Nodes that it no longer needs may remain."""
    rewriter = _Rewriter(program)
    new: list[int] = []
    for node in program.nodes:
        new.append(rewriter.rewritten(replace(node, args=tuple(new[arg] for arg in node.args))))
    results = tuple(replace(result, node=new[result.node]) for result in program.results)
    return replace(program, nodes=tuple(rewriter.nodes), results=results)


class _Rewriter(Builder):
    def __init__(self, program: Program) -> None:
        super().__init__()
        # A `tanh` that is also needed as it is would have to be computed twice.
        nodes = program.nodes
        plain = [result.node for result in program.results]
        for node in nodes:
            values = [_value(nodes[arg]) for arg in node.args]
            if not (node.op == "one_minus_square" or (node.op == "add" and 1 in values)):
                plain += node.args
        self._drops_tanh = all(nodes[index].op != "tanh" for index in plain)

    def rewritten(self, node: Node) -> int:
        if node.dtype != _F32:
            return self.add(node)
        constant, other = self._split(node)

        # 1 + tanh(u) = 2 s and 1 - tanh(u)^2 = 4 s (1 - s), for s = logistic(2 u).
        if other and other.op == "tanh" and self._drops_tanh:
            is_sum = node.op == "add" and constant == 1
            if is_sum or node.op == "one_minus_square":
                s = self._apply("logistic", self._scaled(2, other.args[0]))
                if is_sum:
                    return self._scaled(2, s)
                rest = self._apply("sub", self._constant(1), s)
                return self._scaled(4, self._apply("mul", s, rest))

        if node.op == "mul" and constant == 0.5 and other and other.op == "mul":
            factor, half = self._split(other)
            if factor == 2 and half and half.op == "logistic":
                return self.add(half)

        # exp(-x^2), in the form in which `erfc` computes it too. The square is rounded already.
        if node.op == "exp" and other and other.op == "neg":
            square = self.nodes[other.args[0]]
            if square.op == "square" or (square.op, square.param) == ("integer_pow", 2):
                product = self._apply("mul", *square.args, *square.args)
                return self._apply("exp2", self._scaled(-math.log2(math.e), product))
        return self.add(node)

    def _split(self, node: Node) -> tuple[float | None, Node | None]:
        """A node's constant argument, and its other argument if it has just one."""
        args = [self.nodes[arg] for arg in node.args]
        constants = [value for value in map(_value, args) if value is not None]
        others = [arg for arg in args if _value(arg) is None]
        return (constants[0] if constants else None), (others[0] if len(others) == 1 else None)

    def _scaled(self, factor: float, index: int) -> int:
        """Joins `factor` with one below 1 that the node holds, which stays finite."""
        node = self.nodes[index]
        inner, rest = self._split(node)
        if node.op == "mul" and rest and inner and abs(inner) < 1:
            factor, index = factor * inner, self.add(rest)
        return self._apply("mul", self._constant(factor), index)

    def _constant(self, value: float) -> int:
        return self.add(Node("constant", _F32, param=struct.pack("f", value)))

    def _apply(self, op: str, *args: int) -> int:
        return self.add(Node(op, _F32, args))


def _value(node: Node) -> float | None:
    if node.op == "constant" and node.dtype == _F32 and isinstance(node.param, bytes):
        return struct.unpack("f", node.param)[0]
    return None
