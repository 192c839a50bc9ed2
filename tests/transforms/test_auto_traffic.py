"""What einsums and fused norms send between devices on Auto axes, beside plain JAX's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from auto_cases import with_nan_padding
from jax import lax
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, assert_no_more, kernel_operands, partitioned, placed, using_mesh
from support import random_array
from support.float64 import assert_like_float64

import ck_jax as ck

EVEN = {"b": 2, "t": 4, "d": 8, "c": 3, "h": 4, "k": 8}
UNEVEN = {"b": 3, "t": 2, "d": 5, "c": 3, "h": 3, "k": 7}


@pytest.fixture(autouse=True)
def mesh(cpu_devices):
    with using_mesh(AUTO, cpu_devices), jax.default_matmul_precision("highest"):
        yield


def arrays(terms, sizes=EVEN):
    shapes = ([sizes[x] for x in term] for term in terms.split())
    return [random_array(shape, seed=k, scale=0.4) for k, shape in enumerate(shapes)]


def step(fn, hold=lambda gradients: gradients):
    def run(*xs):
        y, pull = jax.vjp(fn, *xs)
        return y, hold(pull(jax.tree.map(jnp.cos, y)))

    return run


def assert_right(actual, plain, args, error=4e-6):
    actual, args = jax.device_get((actual, args))
    with jax.set_mesh(None):
        assert_like_float64(actual, step(plain), *args, error=error)


def compare(ours, plain, terms, specs, error=4e-6):
    """Checks the values and the transfers of a forward and a backward, and returns our program."""
    args = placed(arrays(terms), specs)
    hold = partial(lax.with_sharding_constraint, shardings=tuple(x.sharding for x in args))
    (compiled, mine), (_, theirs) = (partitioned(step(f, hold), *args) for f in (ours, plain))
    assert_no_more(mine, theirs)
    assert_right(compiled(*args), plain, args, error)
    return compiled


def check_uneven(ours, plain, terms, specs):
    def padded(zero, *xs):
        return step(ours)(*map(partial(with_nan_padding, zero=zero), xs, specs))

    args = arrays(terms, UNEVEN)
    assert_right(jax.jit(padded)(np.float32(0), *args), plain, args)


def layers(subscripts):
    """The einsum with a bias and an activation, by us and in plain JAX."""
    return (
        lambda x, w, bias: ck.einsum(subscripts, x, w, epilogue=lambda c: jnp.tanh(c + bias)),
        lambda x, w, bias: jnp.tanh(jnp.einsum(subscripts, x, w) + bias),
    )


# The labels of the input, the weight and the bias, those of the result, and the arrays' shardings.
EINSUMS = {
    "within heads": ("btd dhk hk", "bthk", [P("x"), P("x", None, "y"), P(None, "y")]),
    "packed heads": ("btd dchk chk", "btchk", [P("x"), P(None, None, "y"), P(None, "y")]),
    "out of heads": ("bthk hkd d", "btd", [P(None, None, "x", "y"), P("x", "y"), P()]),
    "a sum over a batch": ("btd hdk k", "bhtk", [P(None, "x"), P(None, None, "y"), P("y")]),
}


def layers_of(case):
    terms, result, _ = EINSUMS[case]
    return layers(",".join(terms.split()[:2]) + "->" + result)


@pytest.mark.parametrize("case", EINSUMS)
def test_any_axis_of_an_einsum_stays_sharded(case):
    terms, _, specs = EINSUMS[case]
    assert len(kernel_operands(compare(*layers_of(case), terms, specs))) >= 3


@pytest.mark.parametrize("case", ["within heads", "out of heads"])
def test_padding_within_a_merged_axis_reaches_no_sum(case):
    terms, _, specs = EINSUMS[case]
    with ck.backend("auto"):
        check_uneven(*layers_of(case), terms, specs)


def test_a_sum_over_a_batch_is_not_sent_term_by_term_on_explicit_axes(cpu_devices):
    with using_mesh(EXPLICIT, cpu_devices), ck.backend("auto"):
        x, w = placed(arrays("btd hdk"), [P(None, "x"), P()])
        ours, plain = (partial(f, "btd,hdk->bhtk") for f in (ck.einsum, jnp.einsum))
        (compiled, mine), (_, theirs) = (partitioned(step(f), x, w) for f in (ours, plain))
    assert_no_more(mine, theirs)
    assert_right(compiled(x, w), plain, [x, w])


def test_scanned_layers_round_and_save_what_is_sharded_within_heads():
    def layer(x, weights):
        w_in, w_out = (w.astype(jnp.bfloat16) for w in weights)
        heads = jnp.tanh(jnp.einsum("btd,dhk->bthk", x.astype(jnp.bfloat16), w_in))
        return x + jnp.einsum("bthk,hkd->btd", heads, w_out), None

    def model(x, *weights):
        return lax.scan(layer, x, weights)[0]

    specs = [P("x"), P(None, "x", None, "y"), P(None, None, "y", "x")]
    assert kernel_operands(compare(ck.fuse(model), model, "btd cdhk chkd", specs, error=2**-4))


def rotated(x, w):
    y = jnp.einsum("btd,dhk->bthk", x, w)
    first, second = jnp.split(y, 2, -1)
    angles = jnp.arange(4.0)[:, None, None] * jnp.arange(8.0)
    return y * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles)


def packed(x, w):
    y = jnp.einsum("btd,dchk->btchk", x, w)
    return jnp.tanh(y[:, :, 0]) * y[:, :, 1] + y[:, :, 2]


@pytest.mark.parametrize(
    ("fn", "terms", "spec"),
    [(rotated, "btd dhk", P("x", "y")), (packed, "btd dchk", P("x", None, "y"))],
)
def test_slices_leave_the_heads_sharded(fn, terms, spec):
    assert len(kernel_operands(compare(ck.fuse(fn), fn, terms, [P("x"), spec]))) >= 3


def test_the_cotangent_of_transposed_heads_stays_sharded():
    def attended(p, v, w):
        """The groups are mapped, as by `jax.nn.dot_product_attention`."""
        heads = jax.vmap(lambda p: jnp.einsum("bhts,bshk->bthk", p, v), 2, 3)(p[:, :, None])
        return jnp.einsum("bthk,hkd->btd", heads.reshape(v.shape), w)

    specs = [P("x", "y"), P("x", None, "y"), P("y")]
    assert kernel_operands(compare(ck.fuse(attended), attended, "bhdd bdhk hkd", specs))


def rms_norm(x, gamma):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gamma


def layer_norm(x, gamma):
    return jax.nn.standardize(x) * gamma + gamma


def batch_norm(x, gamma):
    return (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1e-2) * gamma


@pytest.mark.parametrize("norm", [layer_norm, batch_norm])
def test_devices_add_the_statistics_of_a_fused_norm(norm):
    case = ck.fuse(norm), norm, "btd d", [P("x", None, "y"), P()]
    assert not kernel_operands(compare(*case))
    check_uneven(*case)


def test_a_fused_norm_of_whole_rows_is_a_kernel_and_explain_says_when_it_is_not():
    fused, specs = ck.fuse(rms_norm), [P("x", "y"), P()]
    assert kernel_operands(compare(fused, rms_norm, "btd d", specs))[0] == (1, 2, 8)
    assert "devices add their statistics" in str(ck.explain(fused, *placed(arrays("btd d"), specs)))
