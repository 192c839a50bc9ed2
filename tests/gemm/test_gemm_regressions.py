"""Inputs that broke other libraries, and Composable Kernel's test shapes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gemm_oracle import arrays, assert_product
from support import assert_close, assert_same_bits, emulate, f64, has_gpu, random_array, run

import ck_jax as ck

SPLITS = (1, 2, 3, 5, 8)
SHAPES = [*((m, 320, 512) for m in (1, 2, 3, 4, 5, 6, 127, 255, 312, 799, 1573)), (127, 437, 512)]


def through_epilogue(values, epilogue, **options):
    """`epilogue` of a product that is exactly the row `values`."""
    product = partial(ck.gemm, epilogue=epilogue, precision="highest", **options)
    return run(product, np.ones((1, 1), np.float32), np.float32([values]), calls=1)[0]


@pytest.mark.parametrize("index", range(len(SHAPES)), ids=map(str, SHAPES))
def test_composable_kernels_shapes(index):
    m, k, n = SHAPES[index]
    if m > 500 and not has_gpu():
        pytest.skip("in the emulator, more rows are only more of the same tiles")
    a, b = arrays((m, k), (k, n), dtype="float16")
    # The emulator takes the splits in turn.
    for split_k in SPLITS if has_gpu() else [SPLITS[index % len(SPLITS)]]:
        assert_product(run(partial(ck.gemm, split_k=split_k), a, b, calls=1), a, b)


@pytest.mark.parametrize(("split_k", "deterministic"), [*((s, True) for s in SPLITS), (5, False)])
def test_the_epilogue_runs_once_after_the_sum(split_k, deterministic):
    a = np.ones((1, 8192), np.float16)
    b = np.repeat(np.float16([1, -1]), 4096 * 8).reshape(8192, 8)
    options = {"split_k": split_k, "deterministic": deterministic}
    y = run(partial(ck.gemm, epilogue=lambda acc: jax.nn.relu(acc + 3), **options), a, b, calls=1)
    assert_same_bits(y, np.full((1, 8), 3, np.float16))


def test_a_long_sum_is_accurate_and_repeats():
    a, b = arrays((32, 7168), (7168, 512), dtype="bfloat16")
    product = jax.jit(lambda a, b: ck.gemm(a, b))
    first = product(a, b)
    assert_product(first, a, b)
    for _ in range(20 if has_gpu() else 1):
        assert_same_bits(product(a, b), first)


def test_activations_at_their_hard_points():
    def activations(acc):
        return jax.nn.gelu(acc), jax.nn.gelu(acc, approximate=False), jax.nn.relu(acc)

    product = partial(ck.gemm, epilogue=activations, precision="highest")
    tanh, exact, relu = run(product, np.float32([[-3], [np.nan]]), np.ones((1, 1), np.float32))
    assert_close(np.float32([tanh[0, 0], exact[0, 0]]), [-0.0036373, -0.0040497], atol=5e-7)
    assert_close(relu[:, 0], [0, np.nan])


def test_slopes_at_their_hard_points():
    def loss(b):
        def activations(acc):
            first = jax.nn.relu(acc) * np.float32([1, 0, 0])
            return first + jnp.maximum(acc, 0) * np.float32([0, 1, 0]) + jax.nn.silu(acc - 100)

        return ck.gemm(np.ones((1, 1), np.float32), b, epilogue=activations).sum()

    assert_close(run(jax.grad(loss), np.zeros((1, 3), np.float32)), [[0, 0.5, 0]], atol=1e-30)


def test_captured_state_is_never_stale():
    state = {"shift": 1.0}

    def shifted(acc):
        return acc + state["shift"]

    a = np.ones((1, 1), np.float32)
    assert ck.gemm(a, a, epilogue=shifted) == 2
    state["shift"] = 2.0
    assert ck.gemm(a, a, epilogue=shifted) == 3


def test_fp8_sums_keep_their_low_bits():
    row = np.ones((1, 16384), jnp.float8_e4m3fn)
    row[0, 0] = 256
    assert abs(run(partial(ck.gemm, transpose_b=True), row, row, calls=1) - 81919) <= 128


def test_fp8_results_saturate_unless_the_epilogue_casts():
    values, e4m3 = [448, 464, 465, 1000], jnp.float8_e4m3fn
    assert_close(through_epilogue(values, lambda acc: acc.astype(e4m3)), [448, 448, np.nan, np.nan])
    assert_close(through_epilogue(values, lambda acc: ck.saturate_cast(acc, e4m3)), [448] * 4)
    assert_close(through_epilogue(values, None, out_dtype=e4m3), [448] * 4)


def test_ocp_fp8_on_a_chip_whose_matrix_unit_reads_fnuz():
    a, b = arrays((9, 64), (64, 32), dtype="float8_e4m3fn")
    with emulate("gfx942"):
        assert_product(run(ck.gemm, a, b, calls=1), a, b)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_transposed_bfloat16_matrix_times_a_batch_in_xla(backend):
    a, b = random_array((8, 4), "bfloat16"), random_array((3, 8, 6), "bfloat16", 1)
    with ck.backend(backend):
        y = jax.jit(lambda a, b: ck.gemm(a, b, transpose_a=True, epilogue=jnp.tanh))(a, b)
    assert_close(y, np.tanh(f64(a).T @ f64(b)))
