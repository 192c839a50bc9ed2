"""Sums, maxima and minima of a GEMM's epilogue: values, gradients and meshes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same_bits, f64, launches, random_array, run
from support.float64 import assert_like_float64, in_float64

import ck_jax as ck

EPILOGUES = {
    "rows and columns": lambda c, bias: ((c + bias).max(-1), c.min(-2), c.sum(-1, keepdims=True)),
    "beside the product": lambda c, bias: (jnp.tanh(c + bias), jnp.tanh(c + bias).mean((0, 1))),
    "small steps after": lambda c, bias: jnp.sqrt((c * c).sum(-1)) + c.max(-1) - c.min(-1),
    "one after another": lambda c, bias: (abs(c).max(-1).max(), (c * bias).max(-1).sum(0)),
    "log-sum-exp": lambda c, bias: (
        jax.nn.logsumexp(3 * c + bias, -1),
        jax.nn.logsumexp(c, (0, 1)),
    ),
}


def operands(m=21, dtype="float32"):
    shapes = (2, m, 40), (40, 72), (72,)
    return [random_array(shape, dtype, seed, scale=0.4) for seed, shape in enumerate(shapes)]


def both(epilogue, **options):
    def ours(a, b, bias):
        return ck.gemm(a, b, epilogue=lambda c: epilogue(c, bias), precision="highest", **options)

    return ours, lambda a, b, bias: epilogue(a @ b, bias)


def with_gradients(fn):
    def loss(*args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))

    return lambda *args: (fn(*args), jax.grad(loss, (0, 1, 2))(*args))


@pytest.mark.parametrize("name", EPILOGUES)
def test_values_and_gradients(name):
    ours, plain = both(EPILOGUES[name])
    args = operands()
    assert any(kernel.endswith("_finish") for kernel in launches(ours, *args))
    assert_like_float64(run(ours, *args, calls=1), plain, *args, error=2e-6)
    assert_like_float64(
        jax.jit(with_gradients(ours))(*args), with_gradients(plain), *args, error=1e-5
    )


def test_a_maximum_sends_its_gradient_to_the_unrounded_winner():
    # The products 257 and 256 are equal in bfloat16.
    a, b = jnp.ones((1, 2), "bfloat16"), jnp.array([[256, 256, 3], [0, 1, 0]], "bfloat16")
    gradient = jax.grad(lambda b: ck.gemm(a, b, epilogue=lambda c: c.max()).astype("float32"))(b)
    np.testing.assert_array_equal(f64(gradient), [[0, 1, 0], [0, 1, 0]])


def test_nan_and_infinities_are_kept():
    a, b, bias = operands(dtype="bfloat16")
    bias = np.where(np.arange(72) == 70, np.nan, np.where(np.arange(72) == 3, -np.inf, f64(bias)))
    ours, plain = both(lambda c, bias: ((c + bias).max(1), (c + bias).min(1), (c + bias).max(-1)))
    results = run(ours, a, b, np.float32(bias))
    for y, expected in zip(results, plain(f64(a), f64(b), bias), strict=True):
        np.testing.assert_allclose(f64(y), expected, rtol=2**-7)


def by_hand(c):
    peak = c.max(-1, keepdims=True)
    return peak[..., 0] + jnp.log(jnp.exp(c - peak).sum(-1))


@pytest.mark.parametrize("split_k", [None, 2])
def test_log_sum_exp_takes_any_range(split_k):
    """The rows are longer than a tile, and some tiles hold nothing but -inf."""
    a, b = random_array((8, 64), "bfloat16"), random_array((64, 300), "bfloat16", seed=1)
    offsets = np.float32([0, 1e4, -1e4, -np.inf, 0, 0, 0, 0])[:, None].repeat(300, 1)
    offsets[4, :290], offsets[5, 7], offsets[6, 299], offsets[7, 280] = -np.inf, np.inf, np.nan, 200
    ours, plain = both(
        lambda c, t: (jax.nn.logsumexp(c + t, -1), jax.nn.logsumexp(c + t, 0), by_hand(c + t)),
        out_dtype="float32",
        split_k=split_k,
    )
    expected = in_float64(plain, a, b, offsets)
    for y, z in zip(run(ours, a, b, offsets, calls=1), expected, strict=True):
        np.testing.assert_allclose(y, z, rtol=1e-6, atol=1e-5)


def test_equal_large_values_share_the_gradient_of_their_log_sum_exp():
    def loss(b):
        return ck.gemm(jnp.ones((2, 1)), b, epilogue=lambda c: jax.nn.logsumexp(c, -1)).mean()

    np.testing.assert_array_equal(jax.grad(loss)(jnp.full((1, 4), 2.0**40)), [[0.25] * 4])
    assert not ck.explain(jax.grad(loss), jnp.ones((1, 4))).fallbacks


def test_vmap_keeps_each_member_apart():
    ours, plain = both(lambda c, bias: ((c + bias).max(), c.min(0), c.sum(1)))
    a, b, bias = operands()
    ours, plain = (jax.vmap(fn, (0, None, None)) for fn in (ours, plain))
    results = run(ours, a, b, bias, calls=1)
    assert_like_float64(results, plain, a, b, bias, error=2e-6)
    for y, again in zip(results, run(ours, a, b, bias), strict=True):
        assert_same_bits(y, again)


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda c: c - c.max(-1, keepdims=True),
        lambda c: jax.nn.softmax(c),
        lambda c: c.sum(0),
        lambda c: c.reshape(2, 21, 9, 8).max(-1),
        lambda c: c.astype(jnp.int32).max(-1),
    ],
)
def test_other_reductions_are_left_to_xla(epilogue):
    a, b, _ = operands()
    with pytest.raises(ck.UnsupportedError, match="whole rows or columns"):
        ck.gemm(a, b, epilogue=epilogue)


# The specs of `a` and `b`, and the rows. XLA pads 21 rows if it shards them on its own.
LAYOUTS = {
    "rows and columns": (P(None, "x"), P(None, "y"), 20),
    "batch and K": (P("x", None, "y"), P("y"), 20),
    "uneven rows": (P(), P(), 21),
}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(AxisType.Explicit, "rows and columns"), (AxisType.Explicit, "batch and K")]
    + [(AxisType.Auto, layout) for layout in LAYOUTS],
)
def test_shards_are_reduced_across_devices(cpu_devices, kind, layout):
    *specs, m = LAYOUTS[layout]
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=cpu_devices)
    options = (
        {"out_sharding": P("x")} if (kind, layout) == (AxisType.Explicit, "batch and K") else {}
    )

    def reductions(c, _):
        sums = c.sum(1), jax.nn.logsumexp(9 * c, -1), jax.nn.logsumexp(c - 99, 1)
        return (c - 9).max((0, 1)), (c + 9).min(-1), c.max(-1), *sums

    ours, plain = both(reductions, **options)
    bare, _ = both(lambda c, _: c.max(-1), **options)

    def step(a, b, bias):
        if m % 2:
            a = jax.lax.with_sharding_constraint(a, P(None, "x"))
        return *ours(a, b, bias), bare(a, b, bias)

    def expected(*args):
        return *plain(*args), plain(*args)[2]

    args = operands(m)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, [NamedSharding(mesh, s) for s in (*specs, P())])
        compiled = jax.jit(step).lower(*placed).compile()
        results = compiled(*placed)
    assert "ck_jax_gemm" in compiled.as_text()
    assert m % 2 or "all-gather" not in compiled.as_text()
    assert_like_float64(results, expected, *args, error=2e-6)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto, "export"])
def test_a_nan_on_any_device_reaches_a_maximum_and_a_minimum(cpu_devices, kind):
    """Each column has its one odd value on another device. Plain JAX loses these NaNs on a CPU."""
    odd = np.repeat(np.float32([np.nan, -np.nan, np.inf, -np.inf]), 4)
    bias = np.where(np.tile(np.eye(4, dtype=bool), 4), odd, 0)
    a, b = random_array((4, 8)), random_array((8, 16), seed=1)
    ours, plain = both(lambda c, bias: ((c + bias).max(0), (c + bias).min(0)))
    types = (AxisType.Auto if kind == "export" else kind,)
    with jax.set_mesh(jax.make_mesh((4,), ("x",), types, devices=cpu_devices)), ck.backend("auto"):
        args = jax.device_put((a, b, bias), (P("x"), P(), P("x")))
        export = jax.export.export(jax.jit(ours), platforms=["cpu"])
        fn = export(*args).call if kind == "export" else ours
        results = jax.jit(fn)(*args)
    np.testing.assert_allclose(results, plain(f64(a), f64(b), bias), atol=1e-5)
