"""Group norm in both layouts, with any number of batch axes."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from norm_oracle import arrays_of, check, check_step, on_grid
from support import assert_close, emulate, f64, random_array, run

import ck_jax as ck

gpu = partial(pytest.param, marks=pytest.mark.gpu)


def _with_silu(groups, **options):
    def norm(ops, x, gamma, beta):
        return ops.group_norm(x, groups, gamma, beta, epilogue=jax.nn.silu, **options)

    return norm


def test_a_group_is_a_run_of_adjacent_channels():
    x = random_array((2, 5, 12), mean=0.5)
    y, stats = run(partial(ck.group_norm, num_groups=3, return_stats=True), x, calls=1)
    for sample, group in np.ndindex(2, 3):
        where = sample, slice(None), slice(4 * group, 4 * group + 4)
        values = f64(x[where])
        assert_close(y[where], (values - values.mean()) / np.sqrt(values.var() + 1e-5))
        assert_close(stats.var[sample, group], values.var())


@pytest.mark.parametrize(
    ("shape", "groups", "channels_first", "batch_ndim", "dtype"),
    [
        ((2, 6, 7, 40), 4, False, 1, "bfloat16"),
        ((2, 12, 4, 6), 3, True, 1, "bfloat16"),
        ((1, 700, 32), 2, False, 1, "float32"),
        ((13, 9), 9, False, 0, "float32"),
        gpu((6, 3, 5, 3), 1, True, 0, "float16"),
        gpu((2, 3, 7, 15), 5, False, 2, "float16"),
        ((2, 3, 8, 11), 2, True, 2, "float32"),
        ((5, 24), 3, False, 1, "float32"),
        gpu((4, 32, 32, 320), 32, False, 1, "bfloat16"),
        gpu((1, 192, 192, 128), 32, False, 1, "float16"),
        gpu((9, 16, 16, 1280), 32, False, 1, "bfloat16"),
        gpu((3, 320, 32, 32), 32, True, 1, "bfloat16"),
        gpu((1, 64, 127, 129), 8, True, 1, "float32"),
    ],
    ids=str,
)
def test_values_statistics_and_gradients(shape, groups, channels_first, batch_ndim, dtype):
    channels = (shape[batch_ndim if channels_first else -1],)
    layout = {"channels_first": channels_first, "batch_ndim": batch_ndim}
    norm = _with_silu(groups, return_stats=True, **layout)
    (_, stats), _ = check_step(norm, *arrays_of(shape, channels, channels, dtype=dtype))
    assert stats.mean.shape == (*shape[:batch_ndim], groups)


def _kernel_headers(fn, *arrays, arch):
    with ck.backend("kernel"):
        report = ck.explain(fn, *arrays, arch=arch)
    return [re.search(r'#include "(.*)"', kernel.source)[1] for kernel in report.kernels]


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 23, 19, 16), 4, "bfloat16"),  # some turns of the loop, and a ragged end
        ((2, 150, 80), 8, "float16"),  # two blocks side by side
        ((2, 70, 96), 32, "bfloat16"),  # one 16-bit element for each thread
        ((3, 7, 7, 12), 4, "float16"),  # no sample starts on 16 bytes
        ((2, 90, 32), 32, "bfloat16"),  # one channel in a group
        gpu((24, 16, 16, 96), 32, "bfloat16"),
        gpu((5, 61, 67, 160), 32, "float16"),
        gpu((5, 61, 67, 18), 6, "bfloat16"),
        gpu((5, 61, 67, 64), 64, "bfloat16"),
        gpu((3, 64, 64, 320), 32, "bfloat16"),
        gpu((3, 57, 55, 256), 32, "bfloat16"),
        gpu((2, 33, 31, 960), 32, "float16"),
        gpu((5, 29, 31, 640), 32, "float32"),
        gpu((2, 1025, 96), 32, "float32"),
        gpu((70, 7, 7, 512), 32, "bfloat16"),
        gpu((3, 9, 1001, 16), 2, "float32"),
    ],
    ids=str,
)
def test_groups_that_fit_on_chip(shape, groups, dtype):
    norm = _with_silu(groups, return_stats=True, return_input=True)
    check_step(norm, *arrays_of(shape, shape[-1:], shape[-1:], dtype=dtype))


@pytest.mark.compilers("nvrtc")
@pytest.mark.parametrize("shape", [(8, 64, 64, 320), (24, 16, 16, 96), (8, 16, 16, 32)], ids=str)
def test_a_unet_s_group_norm_reads_its_input_once(shape):
    x, gamma = (jax.ShapeDtypeStruct(size, "bfloat16") for size in (shape, shape[-1:]))

    def step(x, gamma, beta, cotangent):
        y, pull_back = jax.vjp(partial(_with_silu(32), ck), x, gamma, beta)
        return y, pull_back(cotangent)

    headers = _kernel_headers(step, x, gamma, gamma, x, arch="sm_90")
    assert headers == ["kernels/rows/interleaved.h"] * 2 + ["kernels/rows/sweep.h"]


def test_a_unet_s_time_embedding_before_and_after():
    def block(ops, x, skip, time, gamma, scale):
        return ops.group_norm(
            (x, skip),
            4,
            gamma,
            prologue=lambda x, skip: x + skip + time[:, None, None],
            epilogue=lambda y: jax.nn.silu(y * scale[:, None, None]),
            return_input=True,
        )

    shape = (2, 4, 5, 24)
    arrays = arrays_of(shape, shape, (2, 24), (24,), (2, 24), dtype="bfloat16")
    check_step(block, *map(on_grid, arrays), condition=2)


def test_operands_of_other_types_and_shapes_beside_groups_that_fit_on_chip():
    def block(ops, x, skip, mask, by_place, by_group):
        return ops.layer_norm(
            (x, skip),
            by_group,
            axis=(1, 3),
            prologue=lambda x, skip: jnp.where(mask, x + skip, by_place),
            out_dtype="float32",
        )

    shape = (2, 70, 4, 4)
    x, skip, by_place, by_group = arrays_of(shape, shape, (70, 1, 1), (1, 1, 4, 1))
    arrays = x.astype(jnp.bfloat16), skip, random_array(shape, "bool"), by_place, by_group
    check_step(block, *arrays)


def test_waves_of_32_lanes():
    with emulate("gfx1100"):
        check_step(_with_silu(4), *arrays_of((2, 6, 7, 40), (40,), (40,), dtype="bfloat16"))


def test_the_variance_is_stable_across_blocks():
    x = random_array((1, 700, 32), mean=1e4)
    # The mean itself is only known to a float32's precision at 10000.
    _, stats = check(lambda ops, x: ops.group_norm(x, 2, return_stats=True), x, condition=1e3)
    assert_close(stats.var, f64(x).reshape(700, 2, 16).var((0, 2))[None], atol=1e-3)


def test_a_nan_stays_in_its_group():
    x = random_array((2, 5, 12))
    x[1, 2, 7] = np.nan
    y, _ = check(lambda ops, x: ops.group_norm(x, 3, return_stats=True), x)
    assert np.isnan(y).sum() == 5 * 4


@pytest.mark.parametrize("shape", [(1, 512, 512, 128), (1, 128, 512, 512)], ids=["last", "first"])
def test_one_example_fills_the_gpu(shape, requested):
    norm = partial(ck.group_norm, num_groups=32, channels_first=shape[1] == 128)
    with ck.backend("kernel"):
        report = ck.explain(norm, jax.ShapeDtypeStruct(shape, "bfloat16"), arch="sm_90")
    assert max(math.prod(kernel.grid) for kernel in report.kernels) >= 128
