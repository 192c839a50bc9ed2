"""`ck.grouped_gemm`: values, gradients, odd sizes and errors."""

import expert_oracle as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_oracle import arrays, assert_agrees, on_gpu, step, swiglu, without_compiling
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_same_bits, f64, random_array, run

import ck_jax as ck

M, K, N = 72, 32, 48
SIZES = np.array([30, 0, 1, 33], np.int32)
LARGEST = 2**31 - 1


def total_and_gradients(a, b, sizes):
    y, pull = jax.vjp(lambda a, b: ck.grouped_gemm(a, b, sizes), a, b)
    return y, *pull(jnp.ones_like(y))


@pytest.mark.parametrize("dtype", ["bfloat16", on_gpu("float16"), on_gpu("float32")])
def test_an_epilogue_and_all_gradients(dtype):
    def ours(a, b, bias):
        return ck.grouped_gemm(a, b, SIZES, epilogue=lambda y: jnp.tanh(y + bias))

    def theirs(a, b, bias):
        return jnp.tanh(plain.grouped(a, b, SIZES) + bias)

    assert_agrees(step(ours), step(theirs), *arrays((M, K), (4, K, N), (N,), dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_gated_weights(packed, transposed):
    def ours(a, gate, up):
        pair = (jnp.concatenate([gate, up], -1),) if packed else (gate, up)
        pair = tuple(w.mT if transposed else w for w in pair)
        fn = (lambda y: swiglu(*jnp.split(y, 2, -1))) if packed else swiglu
        b = pair[0] if packed else pair
        return ck.grouped_gemm(a, b, SIZES, transpose_b=transposed, epilogue=fn)

    def theirs(a, gate, up):
        return swiglu(plain.grouped(a, gate, SIZES), plain.grouped(a, up, SIZES))

    assert_agrees(step(ours), step(theirs), *arrays((M, K), *[(4, K, N)] * 2, dtype="bfloat16"))


@pytest.mark.parametrize(
    ("dtype", "block"), [("int8", None), on_gpu("int4", 32), on_gpu("float8_e4m3fn", None)]
)
def test_quantized_weights(dtype, block):
    a, b = arrays((M, 64), (4, 64, N), dtype="bfloat16")
    with ck.backend("xla"):
        weights = ck.quantize(
            b * np.arange(1, 5, dtype="f4")[:, None, None], dtype, axis=1, block=block
        )
    stood_for = f64(weights.dequantize())
    ours = step(lambda a: ck.grouped_gemm(a, weights, SIZES))
    assert_agrees(ours, step(lambda a: plain.grouped(a, stood_for, SIZES)), a)


@pytest.mark.parametrize(
    ("rows", "sizes", "per_group"),
    [(5, [2, 0, 3], [2, 0, 3]), (5, [0, 0, 0], [0, 0, 0]), (5, [-4, 3, LARGEST], [0, 3, 2])],
)
def test_a_weight_gradient_counts_the_rows_of_its_group(rows, sizes, per_group):
    a, b = np.ones((rows, 8), "f4"), np.ones((3, 8, 4), "f4")
    y, da, db = run(total_and_gradients, a, b, np.array(sizes, np.int32), calls=3)
    has_group = (np.arange(rows) < sum(per_group))[:, None]
    assert (y == 8 * has_group).all() and (da == 4 * has_group).all()
    assert (db == np.array(per_group)[:, None, None]).all()


def test_rows_after_the_last_group_are_never_read():
    a, b = np.ones((5, 8), "f4"), np.ones((3, 8, 4), "f4")
    a[3:], b[2] = np.nan, np.nan
    y, da, db = run(total_and_gradients, a, b, np.array([2, 1, 0], np.int32), calls=3)
    assert y[:, 0].tolist() == [8, 8, 8, 0, 0] and da[:, 0].tolist() == [4, 4, 4, 0, 0]
    assert db[:, 0, 0].tolist() == [2, 1, 0]


@pytest.mark.parametrize("sizes", [[2, 1, 0], []], ids=len)
def test_nor_are_their_scales(sizes):
    has_group, sizes = np.arange(5)[:, None] < sum(sizes), np.array(sizes, np.int32)
    a = ck.Quantized(np.ones((5, 8), "i1"), np.where(has_group, 2, np.nan).astype("f4"))
    scales = np.where(sizes > 0, sizes, np.inf).astype("f4")[:, None, None]
    b = ck.Quantized(np.ones((len(sizes), 8, 4), "i1"), scales)
    with without_compiling():
        y = run(ck.grouped_gemm, a, b, sizes, calls=0)
    assert (y == np.array([[32], [32], [16], [0], [0]]) * has_group).all()


@pytest.mark.gpu
def test_groups_of_one_row():
    b = np.ones((32, 96, 96), jnp.bfloat16) * np.arange(1, 33, dtype=jnp.bfloat16)[:, None, None]
    y = run(ck.grouped_gemm, np.ones((32, 96), jnp.bfloat16), b, np.ones(32, np.int32), calls=1)
    assert (y == 96 * np.arange(1, 33)[:, None]).all()


@pytest.fixture(scope="module")
def compiled_once():
    """The sizes are data, so one program takes any."""
    a, b = arrays((M, K), (4, K, N), dtype="bfloat16")
    with ck.backend("xla"):
        in_xla = jax.jit(lambda *xs: total_and_gradients(*xs)).lower(a, b, SIZES).compile()
    return a, b, (jax.jit(total_and_gradients).lower(a, b, SIZES).compile(), in_xla)


@given(st.lists(st.integers(-3, 40) | st.sampled_from([-LARGEST, LARGEST]), min_size=4, max_size=4))
def test_any_sizes(compiled_once, sizes):
    a, b, programs = compiled_once
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0)), M)
    member = np.arange(M) < ends[:, None]
    member[1:] &= ~member[:-1].copy()

    def oracle(a, b):
        ones = np.ones((M, N))
        return (
            np.einsum("em,mk,ekn->mn", member, a, b),
            np.einsum("em,mn,ekn->mk", member, ones, b),
            np.einsum("em,mk,mn->ekn", member, a, ones),
        )

    expected, magnitudes = oracle(f64(a), f64(b)), oracle(abs(f64(a)), abs(f64(b)))
    for program in programs:
        results = program(a, b, np.array(sizes, np.int32))
        for y, z, magnitude in zip(results, expected, magnitudes, strict=True):
            assert_close(y, z, magnitude=magnitude)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64"])
def test_sizes_of_other_types_do_not_wrap(dtype, x64):
    a, b = arrays((6, 4), (2, 4, 3))
    sizes = np.array([2, np.iinfo(dtype).max], dtype)
    with without_compiling():
        ours = lambda a, b: ck.grouped_gemm(a, b, sizes)  # noqa: E731
        assert_agrees(ours, lambda a, b: plain.grouped(a, b, [2, 4]), a, b, calls=0)


@pytest.mark.parametrize(("m", "k", "n", "groups"), [(0, 4, 3, 2), (5, 0, 3, 2), (5, 4, 3, 0)])
def test_empty_inputs(m, k, n, groups):
    a, b = np.ones((m, k), "f4"), np.ones((groups, k, n), "f4")
    results = run(total_and_gradients, a, b, np.ones(groups, np.int32), calls=0)
    assert [y.shape for y in results] == [(m, n), a.shape, b.shape]
    assert not any(y.any() for y in results)


@pytest.mark.gpu
def test_bits_repeat():
    a, b = arrays((4096, 256), (16, 256, 384), dtype="bfloat16")
    sizes = np.random.default_rng(0).multinomial(4000, np.full(16, 1 / 16)).astype(np.int32)
    fn = jax.jit(step(lambda a, b: ck.grouped_gemm(a, b, sizes)))
    for _ in range(4):
        jax.tree.map(assert_same_bits, fn(a, b), fn(a, b))


@pytest.mark.parametrize(
    ("a", "b", "sizes", "error", "message"),
    [
        ((2, 6, 4), (2, 4, 3), [3, 3], ValueError, r"must be \(M, K\)"),
        ((6, 4), (4, 3), [3, 3], ValueError, r"must be \(E, K, N\)"),
        ((6, 4), (2, 3, 4), [3, 3], ValueError, "pass transpose_b=True"),
        ((6, 4), (2, 4, 3), [3, 2, 1], ValueError, "b has 2 matrices"),
        ((6, 4), (2, 4, 3), [3.0, 3.0], TypeError, "must be an integer array"),
    ],
)
def test_errors(a, b, sizes, error, message):
    with pytest.raises(error, match=message):
        ck.grouped_gemm(random_array(a), random_array(b), np.array(sizes))
