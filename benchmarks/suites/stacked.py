"""Layers whose weights are stacked for `lax.scan`, beside the same layers with arrays of their own.

A name gives the weights, then M x K x N for one layer. A trip of the `scan` runs two layers, since
XLA copies the carry of a loop in which one call both reads it and gives the next.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import ck_jax as ck
from benchmarks.case import Case, Function, Suite, label
from ck_jax.bench import Input

_LAYERS = 16
_WIDTH = 4096


def _ours(x: jax.Array, w: jax.Array, bias: jax.Array, *scale: jax.Array) -> jax.Array:
    weights = ck.Quantized(w, *scale) if scale else w
    return ck.gemm(x, weights, epilogue=lambda y: jnp.tanh(y + bias), out_dtype=x.dtype)


def _plain(x: jax.Array, w: jax.Array, bias: jax.Array, *scale: jax.Array) -> jax.Array:
    y = x @ w.astype(x.dtype)
    return jnp.tanh((y * scale[0].astype(x.dtype) if scale else y) + bias)


def _parameters(width: int, dtype: str, *layers: int) -> tuple[Input, ...]:
    bias = Input((*layers, width), scale=0.1)
    if dtype != "int8":
        return Input((*layers, width, width), dtype, scale=width**-0.5), bias
    scale = Input(
        (*layers, 1, width), "float32", scale=0.001 * width**-0.5, mean=0.01 * width**-0.5
    )
    return Input((*layers, width, width), dtype), bias, scale


def _in_turn(layer: Function, count: int, x: jax.Array, *parameters: jax.Array) -> jax.Array:
    """Applies `count` layers, each of which takes an equal share of `parameters`."""
    each = len(parameters) // count
    for start in range(0, len(parameters), each):
        x = layer(x, *parameters[start : start + each])
    return x


def _name(rows: int, width: int, dtype: str) -> str:
    return f"{_LAYERS} layers of {'int8 ' * (dtype == 'int8')}{label((rows, width, width))}"


def in_scan(rows: int, dtype: str = "bfloat16", width: int = _WIDTH) -> Case:
    """Returns the layers as a `scan` over stacked parameters."""

    def model(layer: Function) -> Function:
        def trip(x: jax.Array, parameters: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            return _in_turn(layer, 2, x, *parameters), None

        return lambda x, *stacks: lax.scan(trip, x, stacks)[0]

    x = Input((rows, width))
    inputs = (x, *_parameters(width, dtype, _LAYERS // 2) * 2)
    name = f"{_name(rows, width, dtype)}, in scan"
    return Case(name, inputs, model(_ours), (model(_plain),), x, is_deep=True)


def apart(rows: int, dtype: str = "bfloat16", width: int = _WIDTH) -> Case:
    """Returns the layers as a Python loop, in which each has its own arrays."""
    x = Input((rows, width))
    inputs = (x, *_parameters(width, dtype) * _LAYERS)
    ours, plain = (partial(_in_turn, layer, _LAYERS) for layer in (_ours, _plain))
    return Case(f"{_name(rows, width, dtype)}, apart", inputs, ours, (plain,), x, is_deep=True)


SUITE = Suite(
    "Stacked layers, each with bias and tanh",
    (
        *(form(rows) for rows in (1, 16, 4096) for form in (apart, in_scan)),
        *(form(16, "int8") for form in (apart, in_scan)),
        *(form(4096).step() for form in (apart, in_scan)),
    ),
    memory_bound=False,
)
