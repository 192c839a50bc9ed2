"""`ck.elementwise`, against XLA's fusion of the same function."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks.case import Case, Function, Suite, label
from benchmarks.plain import wide
from ck_jax.bench import Input


@dataclass(frozen=True)
class Formula:
    plain: Function
    operands: tuple[str, ...]
    ours: Function | None = None  # if it is not `plain`
    torch: Function | None = None
    # A chain of operations may be faster in float32, with no rounding between them.
    is_chain: bool = False


FORMULAS: Mapping[str, Formula] = {
    "divide": Formula(lambda x: x / 3, ("tensor",), ours=lambda x: ck.unary_divide(x, 3)),
    "add": Formula(jnp.add, ("tensor", "tensor")),
    "SiLU gate": Formula(lambda x, up: jax.nn.silu(x) * up, ("tensor", "tensor"), is_chain=True),
    "bias + tanh GELU": Formula(
        lambda x, bias: jax.nn.gelu(x + bias),
        ("tensor", "bias"),
        torch=lambda torch, x, bias: torch.nn.functional.gelu(x + bias, approximate="tanh"),
        is_chain=True,
    ),
}


def function(name: str, shape: tuple[int, ...], dtype: str = "bfloat16") -> Case:
    """Returns the formula called `name`, on tensors of `shape`."""
    formula = FORMULAS[name]
    operands = {"tensor": Input(shape, dtype), "bias": Input(shape[-1:], dtype)}

    def widened(*arrays: jax.Array) -> jax.Array:
        return formula.plain(*map(wide, arrays)).astype(dtype)

    return Case(
        f"{name} {label(shape, dtype)}",
        tuple(operands[operand] for operand in formula.operands),
        lambda *arrays: ck.elementwise(formula.ours or formula.plain, *arrays),
        (widened, formula.plain) if formula.is_chain and dtype != "float32" else (formula.plain,),
        operands["tensor"],
        torch=formula.torch,
    )


_SHAPE = (32768, 4096)

SUITE = Suite(
    "Elementwise",
    (
        function("divide", _SHAPE),
        function("add", (16384, 4096), "float32"),
        function("add", (32767, 1001)),
        function("SiLU gate", _SHAPE),
        function("SiLU gate", _SHAPE).step(),
        function("bias + tanh GELU", _SHAPE),
        function("bias + tanh GELU", _SHAPE).step(),
    ),
)
