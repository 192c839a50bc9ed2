"""`ck.fuse` finds attention by its arithmetic, and keeps its meaning."""

import contextlib
import math

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_checks import gradients, references_for_kernels
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import emulate, gpu_sweep, has_gpu, random_array

import ck_jax as ck

B, T, H, G, D = 2, 10, 4, 2, 8
Q, K, V = (random_array((B, T, heads, D), seed=seed) for seed, heads in enumerate((H, G, G)))
BIAS = random_array((H, T, T), seed=3)
ARGS = Q, K, V, BIAS
PADDING = np.arange(T) >= np.array([[0], [3]])  # on the left, so that some queries see no key
LOWEST = np.finfo("float32").min


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def calls_in(fn, *args):
    """Returns the specs of attention's calls, with the shapes of q and k."""

    def walk(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "ck_attention":
                yield eqn.params["operation"].spec, *(x.aval.shape for x in eqn.invars[:2])
            for inner in jaxprs_in_params(eqn.params):
                yield from walk(inner)

    return [*walk(jax.make_jaxpr(ck.fuse(fn))(*args).jaxpr)]


def assert_same_step(fn, *args, error=2e-5, step=gradients):
    with contextlib.nullcontext() if has_gpu() else references_for_kernels():
        actual = jax.jit(step(ck.fuse(fn)))(*args)
    expected = jax.jit(step(fn))(*args)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    for y, z in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        y, z = np.asarray(y, float), np.asarray(z, float)
        np.testing.assert_allclose(y, z, rtol=error, atol=error * np.sqrt(np.nanmean(z**2)))


def repeated(x):
    return jnp.repeat(x, H // G, 2)


def by_hand(score, softmax=jax.nn.softmax):
    """Heads first, with repeated keys and values."""

    def attend(q, k, v, bias):
        q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, repeated(k), repeated(v)))
        return softmax(score(q @ k.mT / math.sqrt(D), bias)) @ v

    return attend


def causal():
    return jnp.tril(jnp.ones((T, T), bool))


def visible():
    return causal() & PADDING[:, None, None]


def distances():
    return jnp.arange(T)[:, None] - jnp.arange(T)


def in_flax(q, k, v, _):
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(1), "broadcast_dropout": False}
    mask = nn.make_causal_mask(q[..., 0, 0])
    return nn.dot_product_attention(q, repeated(k), repeated(v), mask=mask, **options)


def in_equinox(q, k, v, _):
    layer = eqx.nn.MultiheadAttention(2, D, dropout_p=0.5, key=jax.random.key(0))
    attend = jax.vmap(lambda q, k, v: layer(q, k, v, causal(), key=jax.random.key(1)))
    return attend(q[:, :, 0], k[:, :, 0], v[:, :, 1])


def grouped(q, k, v, bias):
    """The groups are merged for the softmax, and the batch is merged with them for the products."""
    q, k, v = (x.transpose(0, 2, 1, 3).reshape(B * G, -1, T, D) for x in (q, k, v))
    scores = jnp.einsum("nrtd,nsd->nrts", q, k[:, 0]).reshape(B, H, T, T)
    scores = 5 * jnp.tanh(scores / 5) + bias
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1)[..., None]))
    weights = (weights / weights.sum(-1, keepdims=True)).reshape(B * G, -1, T, T)
    return jnp.einsum("nrts,nsd->nrtd", weights, v[:, 0])


# Each with whether it is causal, and which functions its kernel has.
FORMS = {
    "jax.nn": (
        lambda q, k, v, _: jax.nn.dot_product_attention(q, k, v, is_causal=True),
        True,
        ["filling"],
    ),
    "jax.nn, a window and lengths": (
        lambda q, k, v, _: jax.nn.dot_product_attention(
            q, k, v, local_window_size=(2, 1), key_value_seq_lengths=jnp.array([T, 4])
        ),
        False,
        ["mask", "filling"],
    ),
    "jax.nn, a bias as low as the filling": (
        lambda q, k, v, bias: jax.nn.dot_product_attention(
            q, k, v, jnp.where(PADDING[:, None, None], bias, LOWEST), is_causal=True
        ),
        False,
        ["score"],
    ),
    "Flax": (in_flax, True, ["dropout", "filling"]),
    "Equinox": (in_equinox, True, ["dropout", "filling"]),
    "wholly masked rows": (
        by_hand(lambda s, _: jnp.where(visible(), s, -1e9)),
        True,
        ["mask", "filling"],
    ),
    "ALiBi": (
        by_hand(
            lambda s, b: s - b[:, :1, :1] * distances() + jnp.where(distances() < 0, -jnp.inf, 0)
        ),
        True,
        ["score"],
    ),
    "a mild filling": (by_hand(lambda s, _: jnp.where(causal(), s, -3)), False, ["score"]),
    "strictly earlier keys": (
        by_hand(lambda s, _: jnp.where(distances() > 0, s, LOWEST)),
        True,
        ["mask", "filling"],
    ),
    "grouped": (grouped, False, ["score"]),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_attention(name):
    fn, is_causal, functions = FORMS[name]
    ((spec, q, k),) = calls_in(fn, *ARGS)
    assert (spec.is_causal, [*spec.programs]) == (is_causal, functions)
    assert name == "Equinox" or (q, k) == (Q.shape, K.shape)


@pytest.mark.parametrize(
    ("name",), gpu_sweep([("Flax",), ("wholly masked rows",), ("grouped",)], FORMS)
)
def test_attention_keeps_its_values_and_gradients(name):
    assert_same_step(FORMS[name][0], *ARGS)


def test_jax_s_own_rule_for_the_softmax_does_not_hide_it():
    with jax.softmax_custom_jvp(True):
        assert calls_in(FORMS["jax.nn"][0], *ARGS)
        assert "custom_jvp_call" in str(jax.make_jaxpr(ck.fuse(jax.nn.softmax))(Q))


def safe_softmax(scores):
    """Gives zeros, where the softmax gives a row of NaN."""
    return jnp.where(visible(), jax.nn.softmax(jnp.where(visible(), scores, -jnp.inf)), 0)


def wrapping(scores, _):
    return jnp.where(jnp.arange(T) <= jnp.arange(T)[:, None] + (2**31 - 2), scores, -1e9)


ODD_FORMS = {
    "zeros for NaN": by_hand(lambda s, _: s, safe_softmax),
    "a mask of integers": by_hand(lambda s, _: s + jnp.where(causal(), 0, -10000)),
    "an offset that wraps around": by_hand(wrapping),
    "a coarse bias": by_hand(
        lambda s, b: s + jax.lax.reduce_precision(b[:, :1] + b[..., :1], 5, 2)
    ),
}


@pytest.mark.parametrize("name", ODD_FORMS)
def test_odd_forms_keep_their_values_and_gradients(name):
    assert calls_in(ODD_FORMS[name], *ARGS)
    with references_for_kernels():
        assert_same_step(ODD_FORMS[name], *ARGS)


def hidden(flags):
    return jnp.where(flags, 0, -jnp.inf)


def with_empty_row(bias):
    offsets = np.zeros((H, T, 1), "float32")
    offsets[1, 4] = -np.inf
    return bias + offsets


EMPTY_ROWS = {
    "a selection": by_hand(lambda s, b: jnp.where(visible(), s + b, -jnp.inf)),
    "a bare selection": by_hand(lambda s, _: jnp.where(visible(), s, -jnp.inf)),
    "an added mask": by_hand(lambda s, b: s + b + hidden(visible())),
    "a bias": by_hand(lambda s, b: s + with_empty_row(b)),
    "a bias under a mask": by_hand(
        lambda s, b: jnp.where(causal(), s + with_empty_row(b), -jnp.inf)
    ),
    "a selection under a bias": by_hand(lambda s, b: jnp.where(visible(), s, -jnp.inf) + b),
    "a division": by_hand(lambda s, _: -abs(s) / visible()),
    "zeros after a selection": by_hand(
        lambda s, b: jnp.where(visible(), s, -jnp.inf) + b,
        lambda s: jnp.where(visible(), jax.nn.softmax(s), 0),
    ),
    "zeros after an added mask": by_hand(
        lambda s, _: s + hidden(visible()), lambda s: jnp.where(visible(), jax.nn.softmax(s), 0)
    ),
}


@pytest.mark.parametrize(
    ("name",), gpu_sweep([("a selection",), ("an added mask",), ("a bias",)], EMPTY_ROWS)
)
def test_a_row_of_minus_infinity_has_the_original_s_nans_in_values_and_gradients(name):
    assert calls_in(EMPTY_ROWS[name], *ARGS)
    assert_same_step(EMPTY_ROWS[name], *ARGS)


def test_on_hopper_an_empty_row_s_nan_reaches_no_key_that_it_cannot_see():
    bias = np.where(np.arange(64) == 5, -np.inf, 0).astype(np.float32)[:, None]

    def fn(q, k, v):
        scores = jnp.einsum("thd,shd->hts", q, k, preferred_element_type="float32") + bias
        scores = jnp.where(jnp.tri(64, dtype=bool), scores, -jnp.inf)
        return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores).astype(v.dtype), v)

    def of_keys(fn, *args):
        y, pull = jax.vjp(fn, *args)
        return pull(jnp.ones_like(y))[1]

    args = [random_array((64, 2, 16), "bfloat16", seed) for seed in range(3)]
    with contextlib.nullcontext() if has_gpu() else emulate("sm_90"):
        assert calls_in(fn, *args)
        dk = jax.jit(lambda *xs: of_keys(ck.fuse(fn), *xs))(*args)
    np.testing.assert_array_equal(jnp.isnan(dk).any((1, 2)), np.arange(64) <= 5)


@pytest.mark.parametrize(
    ("dtype", "keys", "filling"),
    gpu_sweep(
        [("bfloat16", T, None), ("bfloat16", 2048, None), ("float32", T, LOWEST)],
        ("bfloat16", "float16", "float32"),
        (T, 2048),
        (None, -np.inf),
    ),
)
def test_a_query_whose_products_are_all_minus_infinity_gives_nan(dtype, keys, filling):
    """The kernels make this NaN themselves. With many keys, the launch that merges parts does."""

    def fn(q, k, v):
        scores = jnp.einsum("thd,shd->hts", q, k, preferred_element_type="float32")
        if filling is not None:
            scores = jnp.where(k[:, 0, 0] > 0, scores, filling)
        return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores).astype(dtype), v)

    q, k, v = (random_array((n, 2, D), dtype, seed) for seed, n in enumerate((T, keys, keys)))
    q, k = jnp.asarray(q).at[3, 1, 0].set(-jnp.inf), abs(k) + 0.5
    assert calls_in(fn, q, k, v)
    step = gradients if keys == T or has_gpu() else lambda fn: fn
    with contextlib.nullcontext() if filling is None or has_gpu() else references_for_kernels():
        actual, expected = (jax.jit(step(f))(q, k, v) for f in (ck.fuse(fn), fn))
    for y, z in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.isnan(np.float32(z)).any()
        np.testing.assert_allclose(np.float32(y), np.float32(z), atol=2**-4)


def test_the_search_passes_a_deep_residual_stream():
    def fn(x, w):
        for _ in range(400):
            x = x + 1
        return jnp.exp(x + x @ w)

    assert not calls_in(fn, BIAS[0], BIAS[1])


def test_a_symbolic_broadcast_of_the_scores_stays():
    def fn(x, offsets):
        return jax.nn.softmax(jnp.broadcast_to(x @ x, offsets.shape) + offsets) @ x

    offsets = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {T}, {T}"), "float32")
    assert not calls_in(fn, BIAS[0], offsets)


def test_a_softmax_in_float64_stays(x64):
    def wide(scores):
        return jax.nn.softmax(scores.astype("float64")).astype("float32")

    assert not calls_in(by_hand(lambda s, _: s, wide), *ARGS)


def test_float16_needs_no_implicit_promotion():
    def fn(q, k, v):
        return jax.nn.softmax(q @ k.T).astype("float16") @ v.astype("float16")

    def narrow(*args):
        return fn(*(x.astype("float16") for x in args))

    with jax.numpy_dtype_promotion("strict"):
        for form in (fn, narrow):
            step = jax.make_jaxpr(gradients(ck.fuse(form)))(*(x[0, :, 0] for x in (Q, K, V)))
            assert "ck_attention" in str(step)


def test_only_the_bias_may_vary_between_shards(cpu_devices):
    mesh = jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=cpu_devices[:2])

    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P(), P("a")), out_specs=P("a"))
    def fn(q, k, v, bias):
        return jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T + bias[0]) @ v[0, :, 0]

    assert calls_in(fn, *ARGS)
    assert_same_step(fn, *ARGS)


def test_bfloat16_runs_in_a_kernel():
    def fn(q, k, v):
        return jax.nn.dot_product_attention(q, k[:, :7], v[:, :7])

    args = [jnp.asarray(x, "bfloat16") for x in (Q, K, V)]
    report = ck.explain(ck.fuse(fn), *args)
    assert report.kernel_flops == report.flops > 0
    np.testing.assert_allclose(np.float32(ck.fuse(fn)(*args)), fn(Q, K, V), atol=2**-5)


@pytest.mark.parametrize(("kind",), gpu_sweep([(AxisType.Explicit,)], (AxisType.Auto, "shard_map")))
def test_the_batch_and_the_heads_may_be_sharded(cpu_devices, kind):
    def fn(q, k, v, padding):
        scores = jnp.einsum("btgd,bsgd->bgts", q, k)
        weights = jax.nn.softmax(jnp.where(causal() & padding[:, None, None], scores, LOWEST))
        return jnp.einsum("bgts,bsgd->btgd", weights, v)

    spec, types = P("a", None, "b"), (AxisType.Auto if kind == "shard_map" else kind,) * 2
    specs = spec, spec, spec, P("a")
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), types, devices=cpu_devices)):
        *args, padding = jax.device_put((Q[:, :, :G], K, V, PADDING), specs)
        fn = jax.shard_map(fn, in_specs=specs, out_specs=spec) if kind == "shard_map" else fn
        assert calls_in(lambda *args: fn(*args, padding), *args)
        assert_same_step(lambda *args: fn(*args, padding), *args)


def test_sharded_heads_that_share_their_keys_gather_nothing(cpu_devices):
    def fn(q, k):
        scores = jnp.where(PADDING[:, None, None], jnp.einsum("bthd,bsd->bhts", q, k), LOWEST)
        return jnp.einsum("bhts,bsd->bthd", jax.nn.softmax(scores), k)

    with jax.set_mesh(jax.make_mesh((2,), ("a",), (AxisType.Explicit,), devices=cpu_devices[:2])):
        args = jax.device_put((Q, K[:, :, 0]), (P(None, None, "a"), P()))
        assert calls_in(fn, *args)
        assert_same_step(fn, *args)
        with references_for_kernels():
            step = jax.jit(gradients(ck.fuse(fn))).lower(*args).compile()
    assert "all-gather" not in step.as_text()


def test_a_softmax_over_the_queries_is_no_attention():
    def fn(q, k, v):
        return jax.nn.softmax(q @ k.T, 0) @ v

    args = jnp.ones((2, 1)), jnp.log(jnp.array([[1.0], [3.0]])), jnp.array([[0.0], [4.0]])
    assert not calls_in(fn, *args)
    with references_for_kernels():
        np.testing.assert_allclose(ck.fuse(fn)(*args), [[2], [2]], rtol=1e-6)


def with_weights(q, k, v, _):
    weights = jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T)
    return weights @ v[0, :, 0], weights


def other_sums(scores):
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1)[..., None, :]


def with_shift(shift):
    """The sum has the row's own maximum, and the terms have `shift`."""

    def softmax(s):
        return jnp.exp(s - shift(s)) / jnp.exp(s - s.max(-1, keepdims=True)).sum(-1, keepdims=True)

    return by_hand(lambda s, _: s, softmax)


@jax.custom_jvp
def straight_through(scores):
    return jax.nn.softmax(scores)


straight_through.defjvp(lambda xs, ts: (straight_through(*xs), ts[0]))

NEAR_MISSES = {
    "a rule of its own": by_hand(lambda s, _: s, straight_through),
    "over the heads": by_hand(lambda s, _: s, lambda s: jax.nn.softmax(s, 1)),
    "transposed": by_hand(lambda s, _: s, lambda s: jax.nn.softmax(s).mT),
    "symmetric scores": by_hand(lambda s, _: s + s.mT),
    "another row's sum": by_hand(lambda s, _: s, other_sums),
    "another maximum": with_shift(lambda s: s.max(-2, keepdims=True)),
    "one maximum is constant": with_shift(
        lambda s: jax.lax.stop_gradient(s.max(-1, keepdims=True))
    ),
    "a gate after it": by_hand(lambda s, _: s, lambda s: jax.nn.softmax(s) * BIAS),
    "constant weights": by_hand(lambda s, _: s, lambda s: jax.lax.stop_gradient(jax.nn.softmax(s))),
    "the weights are gathered": lambda q, k, v, b: jax.nn.softmax(b[0] @ b[1])[q[0].astype(int)],
    "the weights are a result": with_weights,
    "exempt": ck.backend("xla")(by_hand(lambda s, _: s)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert not calls_in(NEAR_MISSES[name], *ARGS)


@pytest.mark.parametrize(
    ("flags", "deterministic"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_it_adds_atomically_unless_xla_may_not(monkeypatch, flags, deterministic):
    jax.devices()  # XLA reads its flags once
    monkeypatch.setenv("XLA_FLAGS", flags)
    ((spec, *_),) = calls_in(by_hand(lambda s, _: s), *ARGS)
    assert spec.deterministic == deterministic


@pytest.mark.parametrize(
    ("arch", "length", "is_found"),
    [("sm_90", 512, True), ("sm_90", 8, False), (None, 512, has_gpu())],
)
def test_auto_takes_only_what_is_faster(arch, length, is_found):
    x = jax.ShapeDtypeStruct((8, length, 12, 64), "bfloat16")
    with ck.backend("auto", arch=arch):
        assert bool(calls_in(jax.nn.dot_product_attention, x, x, x)) == is_found
