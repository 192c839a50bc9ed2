"""In a loop, a kernel reads its layer of stacked arrays in place, and XLA copies no slice."""

import re
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import scan_p, while_p
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, emulate, f64, has_gpu, launches, random_array
from support.gemm_epilogues import lookups, qkv, rows_by_number

import ck_jax as ck
from ck_jax._rules import plan_choice
from ck_jax._runtime import ranking

LAYERS, K, N = 5, 128, 96
X = random_array((4, K), "bfloat16")
W = random_array((LAYERS, K, N), "bfloat16", 1)


def compiled(fn, *args):
    return jax.jit(lambda *xs: fn(*xs)).lower(*args).compile()


def copies(program, shapes=((K, N), (N, K))):
    """The compiled instructions that slice or convert an array which ends in one of `shapes`."""
    ends = "|".join(",".join(map(str, shape)) for shape in shapes)
    made = rf"= \w+\[(?:\d+,)*(?:{ends})\]\S* (dynamic-slice|slice|convert)\("
    return re.findall(made, program.as_text())


def run_in_place(fn, *args, shapes=((K, N), (N, K))):
    program = compiled(fn, *args)
    assert "ck_jax_gemm" in program.as_text()
    assert not copies(program, shapes)
    return program(*args)


def scanned(layer, **options):
    """Applies `layer` to one input and each layer of the stacks."""
    return lambda x, stacks: lax.scan(lambda _, w: (None, layer(x, w)), None, stacks, **options)[1]


def product(x, w, **options):
    return ck.gemm(x, w, out_dtype=jnp.float32, **options)


def assert_product(actual, x, w):
    assert_close(actual, f64(x) @ f64(w), magnitude=abs(f64(x)) @ abs(f64(w)))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [4, 136])
def test_each_kernel_reads_its_layer(rows, transposed):
    x, stored = random_array((rows, K), "bfloat16"), W.swapaxes(1, 2) if transposed else W
    layers = scanned(lambda x, w: product(x, w, transpose_b=transposed))
    assert_product(run_in_place(layers, x, stored), x, W)


@pytest.mark.skipif(has_gpu(), reason="the arrays would be on the GPU")
def test_the_cpu_kernel_reads_its_layer():
    with ck.backend("kernel"):
        assert_product(run_in_place(scanned(product), X, W), X, W)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("unroll", [1, 2, True], ids=["rolled", "with a remainder", "whole"])
def test_unrolled_and_reversed_scans(unroll, reverse):
    assert_product(run_in_place(scanned(product, unroll=unroll, reverse=reverse), X, W), X, W)


NESTED = {
    "jit": jax.jit(product),
    "checkpoint": jax.checkpoint(product),
    "cond": lambda x, w: lax.cond(x[0, 0] < 100, product, lambda x, w: product(-x, w), x, w),
    "scan": lambda x, w: lax.map(lambda x: product(x, w), jnp.stack([x, x]))[1],
    "einsum": lambda x, w: ck.einsum(
        "mk,khd->mhd", x, w.reshape(K, 2, -1), out_dtype=jnp.float32
    ).reshape(-1, N),
}


@pytest.mark.parametrize("kind", NESTED)
def test_a_slice_is_followed_into_the_layers_own_calls(kind):
    assert_product(run_in_place(scanned(NESTED[kind]), X, W), X, W)


def test_layers_of_layers():
    w = random_array((2, 3, K, N), "bfloat16", 1)
    assert_product(run_in_place(scanned(scanned(product)), X, w), X, w)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_an_index_is_clamped_as_a_slice_clamps_it(dtype):
    indices = np.array([3, -1, 0, LAYERS, 100]).astype(dtype)

    def layers(x, w, indices):
        def layer(i):
            whole = lax.dynamic_index_in_dim(w, i, keepdims=False, allow_negative_indices=False)
            part = lax.dynamic_index_in_dim(w[1:3], i, keepdims=False, allow_negative_indices=False)
            return product(x, whole), product(x, part)

        return lax.map(layer, indices)

    whole, part = run_in_place(layers, X, W, indices)
    assert_product(whole, X, W[indices.clip(0, LAYERS - 1)])
    assert_product(part, X, W[1:3][indices.clip(0, 1)])


def test_indexing_in_a_while_loop():
    def last(x, w, count):
        return lax.fori_loop(0, count, lambda i, y: product(x, w[-1 - i]), jnp.zeros((4, N)))

    def fixed(x, w, count):
        return lax.fori_loop(0, count, lambda i, y: y + product(x, w[3]), jnp.zeros((4, N)))

    assert_product(run_in_place(last, X, W, 2), X, W[-2])
    assert_product(run_in_place(fixed, X, W, 1), X, W[3])


@pytest.mark.parametrize("rows", [4, 136])
def test_the_matrices_of_a_pair_may_be_any_layers(rows):
    x, w = random_array((rows, K), "bfloat16"), random_array((3, 2, K, N), "bfloat16", 1)

    def layers(x, w, shared):
        def layer(x, w):
            pairs = (w[1], w[0]), (shared, w[1])
            return [product(x, pair, epilogue=lambda p, q: (p, q)) for pair in pairs]

        return scanned(layer)(x, w)

    expected = w[:, 1], w[:, 0], np.stack([W[0]] * 3), w[:, 1]
    for y, z in zip(jax.tree.leaves(run_in_place(layers, x, w, W[0])), expected, strict=True):
        assert_product(y, x, z)


@pytest.mark.parametrize("rows", [4, 136])
@pytest.mark.parametrize(("dtype", "block"), [("int8", K), ("int4", 32)])
def test_quantized_weights_and_their_scales(rows, dtype, block):
    x, values = random_array((rows, K), "bfloat16"), random_array(W.shape, dtype, 1)
    # With scales of four bits, a kernel that rounds int4 weights to bfloat16 changes none.
    scale = random_array((LAYERS, K // block, N), "float8_e4m3fn", 2).astype(np.float32)
    weights, shapes = ck.Quantized(values, scale, (1, block, 1)), [(K, N), scale.shape[1:]]
    actual = run_in_place(scanned(product), x, weights, shapes=shapes)
    assert_product(actual, x, f64(values) * f64(scale).repeat(block, 1))


@pytest.mark.parametrize(("rows", "n", "split_k"), [(4, N, None), (136, N, 2), (136, 93, None)])
def test_every_operand_may_be_a_layer_of_a_batch(rows, n, split_k):
    shapes = (2, rows, K), (2, K, n), (2, 1, n), (2, rows, n)
    x, w, bias, rest = (random_array((3, *s), "bfloat16", k) for k, s in enumerate(shapes))

    def layer(_, operands):
        x, w, bias, rest = operands
        return ck.gemm(x, w, epilogue=lambda y: y + bias, add_to=rest, split_k=split_k)

    layers = jax.jit(scanned(layer))
    actual = run_in_place(layers, None, (x, w, bias, rest), shapes=shapes[:3])
    exact = f64(x) @ f64(w) + f64(bias) + f64(rest)
    assert_close(actual, exact, magnitude=abs(f64(x)) @ abs(f64(w)))


@pytest.mark.parametrize(
    "epilogue",
    [
        qkv((136,), (2, 1, 1), 32, out="float32"),
        lookups((2, 9, 75)),
        rows_by_number((3, 70, 96), 24),
    ],
    ids=["rotary tables", "lookups", "gathered rows"],
)
def test_an_epilogue_maps_and_gathers_within_its_layer(epilogue):
    rng = np.random.default_rng(0)
    stacks = [rng.integers(-4, 9, (2, *x.shape)).astype(x.dtype) for x in epilogue.shapes()]
    layers = scanned(lambda _, operands: epilogue.function()(*operands))
    results = run_in_place(layers, None, stacks, shapes=[x.shape[1:] for x in stacks])
    for layer in range(2):
        a, b, *rest = (x[layer] if x.dtype == np.int32 else f64(x[layer]) for x in stacks)
        for actual, exact in zip(results, epilogue.oracle(a @ b, *rest), strict=True):
            assert_close(actual[layer], exact)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["saved", "checkpoint"])
def test_the_backward_reads_the_weights_in_place(wrap):
    cotangent = random_array((LAYERS, 4, N), "bfloat16", 2)

    def gradients(x, w):
        def layer(_, operands):
            return wrap(ck.gemm)(*operands)

        return jax.vjp(lambda *xs: scanned(layer)(None, xs), x, w)[1](cotangent)

    x = random_array((LAYERS, 4, K), "bfloat16")
    program = compiled(gradients, x, W)
    assert "dynamic-slice" not in copies(program)
    dx, dw = program(x, W)
    assert_product(dx, cotangent, W.swapaxes(1, 2))
    assert_product(dw, x.swapaxes(1, 2), cotangent)


def test_vmap_over_inputs_and_over_models():
    xs, ws = random_array((2, 4, K), "bfloat16"), random_array((2, *W.shape), "bfloat16", 1)
    shared = run_in_place(jax.vmap(scanned(product), (0, None)), xs, W)
    assert_product(shared, xs[:, None], W)
    assert_product(run_in_place(jax.vmap(scanned(product)), xs, ws), xs[:, None], ws)


def test_an_export_with_symbolic_rows():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"m, {K}"), X.dtype)
    export = jax.export.export(jax.jit(scanned(product)), disabled_checks=ck.export_safety_checks())
    assert_product(run_in_place(export(rows, W).call, X, W), X, W)


NO_LAYERS = {
    "columns": lambda w: w[:, :64],
    "transposed": lambda w: w.T.reshape(K, N),
    "permuted": lambda w: lax.reshape(w, (K, N), (1, 0)),
    "strided": lambda w: w.reshape(2 * K, -1)[::2],
    "between layers": lambda w: w.reshape(2 * K, -1)[1 : K + 1],
    "repeated": lambda w: jnp.broadcast_to(w[:1], w.shape),
    "rounded": lambda w: w.astype(jnp.float8_e5m2).astype(w.dtype),
}


@pytest.mark.parametrize("kind", NO_LAYERS)
def test_what_is_no_layer_of_the_stack_is_copied(kind):
    actual = jax.jit(scanned(lambda x, w: product(x, NO_LAYERS[kind](w))))(X, W)
    assert_product(actual, X, np.stack([NO_LAYERS[kind](w) for w in W]))


def test_a_stack_that_the_loop_updates_is_sliced():
    def step(i, carry):
        return carry[0].at[i].multiply(2), product(X, carry[0][i])

    program = compiled(lambda w: lax.fori_loop(0, 3, step, (w, jnp.zeros((4, N)))), W)
    assert not re.search(rf"ck_jax_gemm.*\[{LAYERS},{K},{N}\]", program.as_text())
    assert_product(program(W)[1], X, W[2])


@pytest.mark.parametrize("unroll", [1, 2])
def test_a_stack_is_neither_filled_nor_copied_on_each_trip(unroll):
    """The cotangent of a sum is such a broadcast."""

    def layer(x, operands):
        w, ones = operands
        return product(x, w) + product(x, ones) + w.astype(jnp.float32).max()

    program = compiled(lambda x, w: scanned(layer, unroll=unroll)(x, (w, jnp.ones_like(w))), X, W)
    bodies = re.findall(r"^%.*?^}", program.as_text(), re.MULTILINE | re.DOTALL)
    (body,) = (text for text in bodies if "ck_jax_gemm" in text)
    assert not re.search(rf"= \w+\[{LAYERS},{K},{N}\]\S* (fusion|broadcast|copy)\(", body)
    exact = f64(X) @ (f64(W) + 1) + f64(W).max((1, 2), keepdims=True)
    assert_close(program(X, W), exact, magnitude=K)


@pytest.mark.parametrize("unroll", [1, 2])
def test_a_loop_keeps_its_effects_in_order(unroll):
    seen = []

    def layer(x, operands):
        jax.debug.callback(lambda i: seen.append(int(i)), operands[0], ordered=True)
        return product(x, operands[1])

    layers = scanned(jax.jit(layer), unroll=unroll)
    assert_product(run_in_place(layers, X, (np.arange(LAYERS), W)), X, W)
    jax.effects_barrier()
    assert seen == [*range(LAYERS)]


def test_a_fallback_reads_the_slices(cpu_devices):
    with ck.backend("auto"):
        program = compiled(scanned(product), X, W)
    assert "ck_jax_gemm" not in program.as_text()
    assert_product(program(X, W), X, W)


def test_meshes(cpu_devices):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=cpu_devices[:2])
    x = jax.device_put(np.concatenate([X, -X]), NamedSharding(mesh, P("data")))
    assert_product(jax.jit(scanned(product))(x, W), x, W)
    specs = {"in_specs": (P("data"), P()), "out_specs": P(None, "data")}
    assert_product(run_in_place(jax.shard_map(scanned(product), mesh=mesh, **specs), x, W), x, W)


def test_the_tuner_and_explain_see_a_call_on_one_layer():
    def model(x, w):
        return [scanned(product)(x, stack) for stack in (w, w[:2])], product(x, w[0])

    with plan_choice.watching() as calls:
        report = ck.explain(model, X, W)
    assert len(calls) == 3
    assert len(set(calls)) == 1
    assert sum(row.launches for row in report.rows) == (LAYERS + 3) * len(
        ck.explain(product, X, W[0]).kernels
    )


def test_a_tuned_winner_also_serves_a_stack(monkeypatch):
    x = random_array((136, K), "bfloat16")
    with emulate("gfx942"):
        untuned = launches(product, x, W[0])
        monkeypatch.setattr(ranking, "winner_first", lambda plans, *_: islice(plans, 2, None))
        assert launches(scanned(product), x, W) == launches(product, x, W[0]) != untuned
        assert_product(run_in_place(scanned(product), x, W), x, W)


@pytest.mark.parametrize("unroll", [1, 2])
def test_a_loop_without_our_gemms_lowers_as_in_plain_jax(unroll):
    def text(**options):
        traced = jax.jit(scanned(jnp.dot, unroll=unroll)).trace(X, W)
        return traced.lower(_private_parameters=mlir.LoweringParameters(**options)).as_text()

    plain = tuple((p, mlir._lowerings[p].rule.args[0]) for p in (scan_p, while_p))
    assert text() == text(override_lowering_rules=plain)
