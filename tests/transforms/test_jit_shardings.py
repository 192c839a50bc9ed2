"""What is sent between devices if only `jax.jit` names the mesh, or if a `jit` is nested."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import AUTO, assert_no_more, kernel_operands, partitioned
from support import random_array
from support.float64 import assert_like_float64

import ck_jax as ck

BF16 = jnp.bfloat16


def heads(einsum, x, w):
    return jnp.tanh(einsum("btd,dhk->bthk", x, w))


def gated(x, w_gate, w_up, w_out):
    w_gate, w_up, w_out = (w.astype(BF16) for w in (w_gate, w_up, w_out))
    return (jnp.tanh(x @ w_gate) * (x @ w_up)) @ w_out


def gated_mlp(x, w_gate, w_up, w_out):
    options = {"activation": lambda g, u: jnp.tanh(g) * u, "dtype": BF16, "sum_dtype": BF16}
    return ck.mlp(x, (w_gate, w_up), w_out, **options)


WEIGHTS = [((16, 24), P("x", "y")), ((16, 24), P("x", "y")), ((24, 16), P("y", "x"))]
# Our function, plain JAX's, and the shape and the sharding of each weight.
CASES = {
    "a minor axis of heads": (
        partial(heads, ck.einsum),
        partial(heads, jnp.einsum),
        [((16, 3, 8), P("x", None, "y"))],
    ),
    "fsdp and tensor": (gated_mlp, gated, WEIGHTS),
    "fused": (ck.fuse(gated), gated, WEIGHTS),
}


def step(fn):
    def run(*xs):
        y, pull = jax.vjp(fn, *xs)
        return y, pull(jnp.cos(y))

    return run


@pytest.mark.parametrize(
    ("case", "is_nested"), [*((case, False) for case in CASES), ("fsdp and tensor", True)]
)
def test_no_more_is_sent_than_in_plain_jax(cpu_devices, case, is_nested):
    ours, plain, weights = CASES[case]
    mesh = jax.make_mesh((2, 2), ("x", "y"), AUTO, devices=cpu_devices)
    shardings = tuple(NamedSharding(mesh, spec) for spec in (P("x"), *(w[1] for w in weights)))
    args = [random_array((4, 8, 16), BF16)]
    args += [random_array(shape, seed=k, scale=0.2) for k, (shape, _) in enumerate(weights, 1)]

    def compile_step(fn):
        if is_nested:
            return partitioned(step(jax.jit(fn, in_shardings=shardings)), *args)
        run = step(fn)
        jax.eval_shape(run, *args)  # JAX must not reuse this trace, which is for one device
        return partitioned(run, *args, in_shardings=shardings, out_shardings=(None, shardings))

    (compiled, mine), (_, theirs) = compile_step(ours), compile_step(plain)
    assert kernel_operands(compiled)
    assert_no_more(mine, theirs)
    assert_like_float64(jax.device_get(compiled(*args)), step(plain), *args, error=2**-5)
