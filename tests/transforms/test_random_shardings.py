"""Whatever shardings plain JAX accepts on Explicit axes, the ops accept and give its results."""

import jax
import numpy as np
import pytest
from meshes import EXPLICIT, placed, using_mesh
from op_table import UNOPTIMIZED, assert_trees_agree
from sharded_cases import CALLS, TRANSFORMATIONS, legal_case
from support import f64

import ck_jax as ck

EACH = len(TRANSFORMATIONS)  # consecutive seeds take them in turn


@pytest.fixture(autouse=True)
def mesh(cpu_devices):
    with using_mesh(EXPLICIT, cpu_devices), jax.default_matmul_precision("highest"):
        yield


def types(results):
    return jax.tree.map(lambda y: (y.shape, y.dtype, y.sharding.spec), results)


@pytest.mark.parametrize("kind", CALLS)
def test_results_and_gradients_have_plain_jax_s_shardings(kind):
    """Lowered for a platform with no kernels, a call still goes through every sharding rule."""
    for seed in range(2 * EACH):
        case, expected = legal_case(kind, seed)
        print(case.text)
        with ck.backend("xla"):
            assert types(case.traced(case.ours).out_info) == types(expected)
        with ck.backend("auto"):
            traced = case.traced(case.ours)
        assert types(traced.out_info) == types(expected)
        traced.lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("seed", [100, pytest.param(103, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", CALLS)
def test_the_kernels_give_the_values_of_float64_on_one_device(kind, seed):
    case, _ = legal_case(kind, seed + CALLS.index(kind))
    print(case.text)
    args = placed(case.arrays, case.specs)
    actual = jax.jit(case.ours).lower(*args).compile(UNOPTIMIZED)(*args)
    with jax.set_mesh(None), jax.enable_x64():
        expected = jax.device_get(jax.jit(case.plain)(*f64(case.arrays)))
    assert_trees_agree(actual, jax.tree.map(lambda z: z.astype(np.float32), expected))
