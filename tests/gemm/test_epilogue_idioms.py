"""The shorter forms of an epilogue's functions give the values of the long ones."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, run

import ck_jax as ck
from ck_jax._programs.idioms import shortened
from ck_jax._rules import plan_choice

# A product with ones, for K = 1, hands the epilogue exactly these values.
X = np.concatenate([np.linspace(-12, 12, 1019), [0, -1e30, 1e30, 1e-30, np.nan]]).astype("float32")


def slope(fn):
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


def live_ops(program):
    def reached(index):
        node = program.nodes[index]
        return {node.op}.union(*map(reached, node.args))

    return set().union(*(reached(result.node) for result in program.results))


def tanh_terms(x):
    return 0.5 * (1 + jnp.tanh(0.8 * x)), jnp.tanh(0.8 * x) + 1, slope(jnp.tanh)(0.8 * x)


@pytest.mark.parametrize(
    ("epilogue", "oracle", "absent"),
    [
        pytest.param(
            tanh_terms,
            lambda x: ((1 + np.tanh(0.8 * x)) / 2, 1 + np.tanh(0.8 * x), np.cosh(0.8 * x) ** -2),
            "tanh",
            marks=pytest.mark.skipif(
                "one_minus_square" not in str(jax.make_jaxpr(slope(jnp.tanh))(1.0)),
                reason="this JAX writes tanh's derivative in a form that needs tanh itself",
            ),
        ),
        (
            lambda x: (jnp.tanh(x), 1 + jnp.tanh(x)),
            lambda x: (np.tanh(x), 1 + np.tanh(x)),
            "logistic",
        ),
        (
            lambda x: (slope(jax.lax.erfc)(x),),
            lambda x: (-2 / math.sqrt(math.pi) * np.exp(-x * x),),
            "exp",
        ),
    ],
    ids=["tanh", "tanh itself is needed", "gaussian"],
)
def test_idiom(epilogue, oracle, absent):
    def fn(x):
        return ck.gemm(jnp.ones((1, 1)), x[None], epilogue=epilogue, precision="highest")

    with plan_choice.watching() as calls:
        results = run(fn, X, calls=1)
    assert absent not in live_ops(shortened(calls[0].operation.spec.epilogue))
    with np.errstate(over="ignore"):
        expected = oracle(X.astype("float64")[None])
    for actual, right in zip(results, expected, strict=True):
        assert_close(actual, right, magnitude=0.25)
