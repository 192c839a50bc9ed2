"""`dequantize` under `fuse`: products and gathers read the narrow arrays, by any route."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folding_checks import (
    assert_folds,
    assert_has_values,
    exact,
    folded,
    quantized,
    survey,
    with_input_gradient,
)
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from support import assert_same_bits, f64, gpu_sweep, random_array, references_for_kernels, run
from support.reports import line_of

import ck_jax as ck

X = random_array((5, 64))
W = quantized((64, 48), (32, 1))
SQUARE = quantized((64, 64), (32, 1), seed=1)
TABLE = quantized((40, 64), (1, 32), "uint4", zero=True)
STACK = quantized((3, 64, 64), (1, 32, 1))
HEADS = quantized((64, 4, 8), (32, 1, 1), "int8")
ORDERED = quantized((64, 48), (32, 1), "uint4", zero=True, index=True)
DEVICE = jax.sharding.SingleDeviceSharding(jax.devices()[0])
SIZES = np.array([1, 0, 3], "i4")


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(stack, x, body=layer, **options):
    return lax.scan(lambda x, w: (body(x, w), None), x, stack, **options)[0]


def attend(p, x):
    return jnp.einsum("thk,hkd->td", jnp.einsum("td,dhk->thk", x, p[0]), p[1])


def by_gathered_experts(stack, x):
    return jnp.einsum("td,tdf->tf", x, jnp.take(stack, np.array([2, 0, 1, 1, 2]), 0))


# By name: a function of the weights and `X`, the weights, and the GEMMs in its program.
ROUTES = {
    "dense": (lambda w, x: x @ w, W, 1),
    "heads": (attend, (HEADS, quantized((4, 8, 64), (4, 8, 1))), 2),
    "transposed": (lambda w, x: x @ w.T, TABLE, 1),
    "blocks along N": (lambda w, x: x[:, :48] @ w.T, W, 1),
    "on the left": (lambda w, x: jax.vmap(lambda row: w @ row)(x), TABLE, 1),
    "axes permuted": (lambda w, x: jnp.tensordot(x, w.transpose(2, 0, 1), (1, 1)), HEADS, 1),
    "cut into heads": (lambda w, x: jnp.tensordot(x, w.reshape(64, 6, 8), 1), W, 1),
    "depth cut": (lambda w, x: jnp.tensordot(x.reshape(5, 4, 16), w.reshape(4, 16, 48), 2), W, 1),
    "heads merged": (lambda w, x: x @ w.reshape(64, 32), HEADS, 1),
    "transposed and cut": (lambda w, x: jnp.tensordot(x, w.T.reshape(64, 5, 8), 1), TABLE, 1),
    "sliced": (lambda w, x: x[:, 32:] @ w[32:, 3:20], W, 1),
    "split": (lambda w, x: sum((x @ part).sum(1) for part in jnp.split(w, [8], 1)), W, 2),
    "one of a stack": (lambda w, x: x @ w[1], STACK, 1),
    "unstacked": (lambda w, x: [x @ part for part in jnp.unstack(w)][2], STACK, 1),
    "float32 by bfloat16": (lambda w, x: x @ w, W.standing_for(jnp.dtype("bfloat16")), 1),
    "both sides": (lambda w, _: w[0] @ w[1], (quantized((5, 64), (1, 32), "int8"), W), 1),
    "labelled": (lambda w, x: x @ checkpoint_name(lax.stop_gradient(w), "w"), W, 1),
    "2-D blocks": (lambda w, x: x @ w[:, 16:], quantized((64, 40), (32, 16), "float8_e4m3fn"), 1),
    "group index": (lambda w, x: x @ w[None, :, 8:][0], ORDERED, 1),
    "ragged": (lambda w, x: lax.ragged_dot(x, w, SIZES), STACK, 1),
    "ragged, by channel": (
        lambda w, x: lax.ragged_dot(x[::-1][np.arange(5)], w.mT, SIZES),
        quantized((3, 24, 64), (1, 1, 64), "int8"),
        1,
    ),
    "gathered experts": (by_gathered_experts, STACK, 1),
    "jit": (lambda w, x: jax.jit(layer)(x, w), W, 1),
    "inner fuse": (lambda w, x: ck.fuse(layer)(x, w), W, 1),
    "placed jit": (lambda w, x: jax.jit(layer, out_shardings=DEVICE)(x, w), W, 1),
    "checkpoint": (lambda w, x: jax.checkpoint(layer)(x, w.T), TABLE, 1),
    "scan": (partial(scanned, body=jax.checkpoint(layer), reverse=True), STACK, 1),
    "scan, transposed": (lambda w, x: scanned(w.mT, x), quantized((3, 64, 64), (1, 1, 32)), 1),
    "scan, second axis": (
        lambda w, x: scanned(w.swapaxes(0, 1), x),
        quantized((64, 2, 64), (32, 2, 1)),
        1,
    ),
    "scan's constant": (lambda w, x: scanned(None, x, lambda x, _: x @ w, length=2), SQUARE, 1),
    "indexed in a loop": (
        lambda w, x: lax.fori_loop(0, 3, lambda i, x: layer(x, w[i]), x),
        STACK,
        1,
    ),
    "while": (
        lambda w, x: lax.while_loop(lambda x: (x @ w).var() > 1e-2, lambda x: x @ w / 2, x),
        SQUARE,
        2,
    ),
    "cond": (lambda w, x: lax.cond(x[0, 0] > 0, jnp.dot, layer, x, w), W, 2),
}


@pytest.mark.parametrize("name", ROUTES)
def test_a_product_reads_the_narrow_weights(name):
    fn, weights, count = ROUTES[name]
    assert len(assert_folds(fn, weights, X)) == count


def swiglu(p, x):
    return (jax.nn.silu(x @ p[0]) * (x @ p[1])) @ p[2]


GATED = (
    *(quantized((64, 32), (32, 1), "uint4", seed=seed, zero=True) for seed in (1, 2)),
    quantized((32, 64), (32, 1)),
)


def test_a_gated_pair_is_one_gemm():
    assert {spec.gating for spec in assert_folds(swiglu, GATED, X)} == {"pair", None}


@pytest.mark.parametrize("name", ["transposed", "scan", "ragged"])
def test_the_gradient_of_the_input_reads_them_too(name):
    fn, weights, _ = ROUTES[name]
    assert len(assert_folds(fn, weights, X, transform=with_input_gradient)) > 1


def test_adapters_learn_beside_frozen_weights():
    def loss(w, adapters, x):
        return jnp.tanh(layer(x, w) @ w + x @ adapters[0] @ adapters[1]).sum()

    adapters = random_array((64, 4), scale=0.1), random_array((4, 64), scale=0.1)
    assert assert_folds(loss, SQUARE, adapters, X, transform=partial(jax.grad, argnums=1))


def test_the_scales_keep_their_derivative():
    def loss(fn, scale, x):
        return fn(ck.Quantized(SQUARE.values, scale, SQUARE.block), x).sum()

    def oracle(scale, x):
        w = f64(SQUARE.values) * scale.repeat(32, 0)
        return layer(layer(x, w), w).sum()

    fused = partial(loss, folded(lambda w, x: layer(layer(x, w), w)))
    gradients = partial(jax.grad, argnums=(0, 1))
    with references_for_kernels():
        assert_has_values(gradients(fused), gradients(oracle), SQUARE.scale, X)
        report = ck.explain(gradients(fused), SQUARE.scale, X)
    assert any("its scales are differentiated" in note for note in report.fallbacks)


@pytest.mark.parametrize("inside", [False, True])
def test_an_ensemble_is_mapped(inside):
    def ensemble(fn):
        return jax.vmap(fn, (0, None))

    fused = ck.fuse(ensemble(lambda w, x: x @ ck.dequantize(w))) if inside else None
    fused = fused or ensemble(folded(lambda w, x: x @ w))
    with references_for_kernels():
        gemms, widened = survey(fused, STACK, X)
        assert (len(gemms), widened) == (1, 0)
        assert_has_values(fused, ensemble(lambda w, x: x @ w), STACK, X)


TOKENS = np.array([[3, 39, 0], [-2, 40, -41]], "i4")
LOOKUPS = {
    "index": lambda w, i: w[i],
    "take": lambda w, i: jnp.take(w.astype(jnp.bfloat16), i, 0).astype("f4"),
    "filled with 0": lambda w, i: jnp.take(w, i, 0, fill_value=0),
    "mapped": lambda w, i: jax.vmap(lambda j: w[j])(i[1]),
    "one": lambda w, i: w[i[1, 1].astype(jnp.uint8)],
    "columns": lambda w, i: w.T[:, i[0]],
}
TABLES = {"by row": TABLE, "rows share scales": quantized((40, 64), (16, 1), "int8")}


@pytest.mark.parametrize(
    ("lookup", "table"), [*((name, "rows share scales") for name in LOOKUPS), ("take", "by row")]
)
def test_a_lookup_dequantizes_only_its_rows_to_the_same_bits(lookup, table):
    fn, args = LOOKUPS[lookup], (TABLES[table], TOKENS)
    assert survey(folded(fn), *args)[1] <= TOKENS.size * 64
    actual = jax.jit(folded(fn))(*args)
    np.testing.assert_array_equal(actual, jax.jit(lambda w, i: fn(ck.dequantize(w), i))(*args))


def test_a_tied_table_serves_the_lookup_and_the_loss():
    def loss(table, x, tokens):
        logits = (table[tokens] + x) @ table.T
        return -jax.nn.log_softmax(logits)[np.arange(5), tokens].mean()

    args, step = (TABLE, X, np.arange(5) * 7), partial(jax.value_and_grad, argnums=1)
    assert assert_folds(loss, *args, transform=step, widens=5 * 64)


@jax.custom_vjp
def opaque(x, w):
    return x @ w


opaque.defvjp(lambda x, w: (x @ w, w), lambda w, c: (c @ w.T, None))


def exempt(w, x):
    with ck.backend("xla"):
        return x @ w


# By the reason that `explain` gives.
UNFOLDED = {
    "add reads it": lambda w, x: x @ (w + 1),
    "slice cuts through its blocks": lambda w, x: x[:, :40] @ w[8:48],
    "it is a result": lambda w, x: (x @ w, w),
    "a loop carries it": lambda w, x: lax.fori_loop(0, 2, lambda _, w: w * x[0, 0], w),
    "a derivative rule of its own": lambda w, x: opaque(x, w),
    "the backend is 'xla' here": exempt,
}


@pytest.mark.parametrize("reason", UNFOLDED)
def test_explain_says_why_a_weight_is_made(reason):
    fn = UNFOLDED[reason]
    with references_for_kernels():
        assert_has_values(folded(fn), fn, W, X)
        report = ck.explain(folded(fn), W, X)
    (note,) = (text for text in report.fallbacks if "into memory" in text)
    assert note.startswith("int4[64, 48] is dequantized into memory: ")
    assert reason in note


def test_explain_names_the_reader_s_line_and_a_remedy():
    def shifted(w):
        return w + 1

    text = " ".join(str(ck.explain(folded(shifted), W)).split())
    assert f":{line_of(shifted, 'w + 1')} " in text
    assert "Leave that array unquantized" in text


@pytest.mark.parametrize(
    ("values", "dtype", "rows"),
    gpu_sweep(
        [("int4", "bfloat16", 3)],
        ("int4", "uint4", "int8", "float4_e2m1fn", "float8_e4m3fn"),
        ("bfloat16", "float16", "float32"),
        (3, 300),
    ),
)
def test_kernels_run_a_gated_layer(values, dtype, rows):
    options = {"values": values, "dtype": dtype, "zero": values == "uint4"}
    weights = [quantized((128, 128), (64, 1), seed=seed, **options) for seed in range(3)]
    x = random_array((rows, 128), dtype)
    assert run(folded(swiglu), weights, x, calls=2).dtype == dtype
    assert_has_values(folded(swiglu), swiglu, weights, x, error=2e-2 if dtype[0] == "b" else 4e-3)


def test_outside_fuse_it_is_plain_jax():
    tree = {"w": W.standing_for(jnp.dtype("bfloat16")), "others": [X, None, "text"]}
    result = ck.dequantize(tree)
    assert result["others"] is tree["others"]
    assert_same_bits(result["w"], exact(W).astype("f4").astype(jnp.bfloat16))
    exported = jax.export.export(jax.jit(jax.vmap(ck.dequantize)))(STACK)
    assert "ck_" not in exported.mlir_module().partition("#loc")[0]
    assert_same_bits(exported.call(STACK), exact(STACK).astype("f4"))
