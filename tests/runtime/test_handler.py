"""The generic handler: sizes, arguments, several launches, formats, and what it keeps alive."""

import gc
import itertools
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import on_cpu
from toy_kernel import (
    BLOCK,
    attributes_of,
    integers,
    this_architecture,
    toy_function,
    toy_launch,
)

from ck_jax._plan import sizes
from ck_jax._plan.architectures import CPU
from ck_jax._plan.launch import Plan
from ck_jax._runtime import call, extension

X = integers(1000)
FAILURES = (jax.errors.JaxRuntimeError, ValueError)


@pytest.fixture(params=["suite", "native"])
def arch(request):
    if request.param == "suite":
        yield this_architecture()
    else:
        with on_cpu():
            yield CPU


def run(attributes, x=X, **options):
    return np.asarray(jax.jit(toy_function(attributes, **options))(x))


@pytest.mark.parametrize("count", [1, BLOCK, BLOCK + 1, 5000])
def test_one_set_of_attributes_serves_every_length(arch, count):
    x = integers(count)
    np.testing.assert_array_equal(run(attributes_of(arch, toy_launch(arch)), x), 2 * x + 1)


def test_launches_run_in_order_through_scratch_and_share_their_code(arch):
    first, second = toy_launch(arch, result=2), toy_launch(arch, source=2, scale=-0.5)
    attributes = attributes_of(arch, first, second)
    assert len(attributes["code"]) == len(attributes_of(arch, first)["code"])
    np.testing.assert_array_equal(run(attributes, results=2), -0.5 * (2 * X + 1) + 1)


def test_an_empty_grid_launches_nothing(arch):
    skipped = toy_launch(arch, scale=7.0, grid=(1, sizes.dimension(0, 0, 1) - len(X), 1))
    np.testing.assert_array_equal(run(attributes_of(arch, toy_launch(arch), skipped)), 2 * X + 1)


def test_formulas_evaluate_as_in_python(arch):
    n = sizes.dimension(0, 0, 1)
    count = sizes.maximum(sizes.minimum((3 - n) // 7 * -1 + n // 3 - 5, n), 2)
    x, y, _, scale = toy_launch(arch, scale=3.0).arguments
    head = toy_launch(arch, arguments=(x, y, count, scale))
    changed = run(attributes_of(arch, toy_launch(arch), head)) != 2 * X + 1
    expected = (np.arange(len(X)) < sizes.evaluate(count, [X.shape])) & (X != 0)
    np.testing.assert_array_equal(changed, expected)


def test_a_grid_beyond_the_limit_is_an_error(arch):
    with pytest.raises(FAILURES, match="65536 blocks along z, and the limit is 65535"):
        run(attributes_of(arch, toy_launch(arch, grid=(1, 1, 65536))))


def test_a_kernel_that_is_not_in_the_code_is_an_error(arch):
    with pytest.raises(FAILURES, match=r"absent|GetFunction failed"):
        run(attributes_of(arch, toy_launch(arch, name="absent")))


def test_a_newer_format_is_refused_whatever_else_it_holds():
    newer = 3  # one more than `format_version` in ffi/host/plan.h
    with pytest.raises(FAILURES, match=f"format version {newer}.*Upgrade ck_jax"):
        run({"version": np.int64(newer), "novelty": "anything"})


@pytest.mark.parametrize(
    "damage",
    [
        lambda a: {"plan": a["plan"][:-1]},
        lambda a: {"plan": np.append(a["plan"], 0)},
        lambda a: {"plan": np.append(a["plan"][:-1], 999)},
        lambda a: {"code": a["code"][:-1]},
    ],
)
def test_damaged_attributes_are_an_error(damage):
    arch = this_architecture()
    attributes = attributes_of(arch, toy_launch(arch))
    with pytest.raises(FAILURES, match="plan is damaged"):
        run(attributes | damage(attributes))


@pytest.mark.parametrize("target", ["sm_90", "x86-64-v9"])
def test_code_for_another_machine_is_refused_by_the_cpu(cpu_devices, target):
    with pytest.raises(FAILURES, match=f"lowered for {target}, and the device is a CPU"):
        run(attributes_of(CPU, toy_launch(CPU)) | {"architecture": target})


def test_kernels_that_are_loaded_and_dropped_are_never_confused(arch):
    gc.collect()
    jax.clear_caches()
    before = extension.library().live_code_objects()
    for offset in (1, 2, 1, 3):
        toy = toy_function(attributes_of(arch, toy_launch(arch, offset=offset)))
        twice = jax.jit(lambda x, toy=toy: toy(toy(x)))
        np.testing.assert_array_equal(twice(X), 4 * X + 3 * offset)
        assert 1 <= extension.library().live_code_objects() - before <= 2
        del toy, twice
        jax.clear_caches()
        gc.collect()
    assert extension.library().live_code_objects() <= before + 1  # a runtime may hold its last


def test_threads_may_run_one_executable_at_once(arch):
    function = jax.jit(toy_function(attributes_of(arch, toy_launch(arch))))
    device = function(X).device
    inputs = [jax.device_put(integers(len(X), seed), device) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(inputs, pool.map(function, inputs), strict=True):
            np.testing.assert_array_equal(y, 2 * np.asarray(x) + 1)


def test_native_calls_that_fill_the_thread_pool_do_not_deadlock(cpu_devices):
    toy = toy_function(attributes_of(CPU, toy_launch(CPU)))
    inputs = [integers(200_000, seed) for seed in range(16)]
    for x, y in zip(inputs, jax.jit(lambda xs: list(map(toy, xs)))(inputs), strict=True):
        np.testing.assert_array_equal(y, 2 * x + 1)


def memory_in_use():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_device = (jax.devices()[0].memory_stats() or {}).get("bytes_in_use", 0)
    return pages * resource.getpagesize() + on_device


def test_memory_stays_flat_over_many_calls(arch):
    function = jax.jit(toy_function(attributes_of(arch, toy_launch(arch, scale=0.0))))
    x = jnp.asarray(X[:8])

    def memory_after(calls):
        for _ in range(calls):
            function(x).block_until_ready()
        return memory_in_use()

    start = memory_after(500)
    assert memory_after(10_000) - start < 2**20


def test_memory_stays_flat_over_many_compiles():
    arch = this_architecture()
    attributes = attributes_of(arch, toy_launch(arch))
    serial = itertools.count()

    def memory_after(compiles):
        for _ in range(compiles):
            # Trailing bytes make each code object distinct, and a leak of them plain to see.
            tail = np.frombuffer(b"%8d" % next(serial) * 2**15, np.uint8)
            plan = Plan((toy_launch(arch),))
            padded = call.attributes(plan, [attributes["code"].tobytes() + tail.tobytes()], arch)
            np.testing.assert_array_equal(run(padded, X[:8]), 2 * X[:8] + 1)
        jax.clear_caches()
        return memory_in_use(), extension.library().live_code_objects()

    start, live = memory_after(20)
    for _ in range(5):
        end, still_live = memory_after(20)
    assert still_live <= live + 1
    assert end - start < 100 * 2**18 // 2


@pytest.mark.gpu
@pytest.mark.parametrize("overlaps", [False, True])
def test_command_buffers_give_the_same_values_on_new_buffers(overlaps):
    arch = this_architecture()
    toy = toy_function(attributes_of(arch, toy_launch(arch, scale=-1.0, overlaps=overlaps)))

    def layers(x):
        for _ in range(8):
            x = jnp.roll(toy(x), 1) + 3
        return x

    def looped(x):
        return jax.lax.fori_loop(0, 8, lambda _, x: layers(x), layers(x))

    always = {
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,WHILE",
        "xla_gpu_graph_min_graph_size": 1,
    }
    captured = jax.jit(looped, compiler_options=always)
    plain = jax.jit(looped, compiler_options={"xla_gpu_enable_command_buffer": ""})
    inputs = [jnp.asarray(integers(5000, seed)) for seed in range(4)]
    for x, y in zip(inputs, [captured(x) for x in inputs], strict=True):
        np.testing.assert_array_equal(y, np.roll(x, 72))
        np.testing.assert_array_equal(y, plain(x))


def test_importing_starts_no_backend():
    program = "import ck_jax, jax; jax.config.update('jax_num_cpu_devices', 3); "
    program += "assert jax.device_count() == 3"
    subprocess.run(
        [sys.executable, "-c", program], check=True, env={**os.environ, "JAX_PLATFORMS": "cpu"}
    )
