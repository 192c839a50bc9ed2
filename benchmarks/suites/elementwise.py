"""`ck.elementwise`, against XLA's fusion of the same function."""

from dataclasses import replace

import jax

import ck_jax as ck
from benchmarks.case import Backward, Case, Function, Suite, label, of_copy, speedup
from benchmarks.plain import wide
from ck_jax._cli.data import Input


def _case(name: str, fn: Function, *inputs: Input) -> Case:
    first = inputs[0]
    return Case(
        f"{name} {label(first.shape, first.dtype)}",
        inputs,
        lambda *arrays: ck.elementwise(fn, *arrays),
        (lambda *arrays: fn(*map(wide, arrays)).astype(first.dtype),),
        of_copy(0.97),
    )


def _step(case: Case) -> Case:
    backward = Backward(case.inputs[:1])
    return replace(case, name=f"{case.name}, step", backward=backward, target=speedup(0.95))


_X = Input((32768, 4096))
_ODD = Input((32767, 1001))
_FLOAT32 = Input((16384, 4096), "float32")

BIAS_GELU = _case("bias + tanh GELU", lambda x, bias: jax.nn.gelu(x + bias), _X, Input((4096,)))
_GATE = _case("SiLU gate", lambda gate, up: jax.nn.silu(gate) * up, _X, _X)

SUITE = Suite(
    "Elementwise",
    (
        _case("divide", lambda x: ck.unary_divide(x, 3), _X),
        _case("add", lambda x, y: x + y, _FLOAT32, _FLOAT32),
        _case("add", lambda x, y: x + y, _ODD, _ODD),
        _GATE,
        _step(_GATE),
        BIAS_GELU,
        _step(BIAS_GELU),
    ),
)
