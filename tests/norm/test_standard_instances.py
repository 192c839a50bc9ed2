"""With no compiler, the plain norms run on the few kernels that the library holds."""

import functools

import jax
import pytest
from norm_oracle import arrays_of, check, layer, on_grid, rms
from support.compiling import take_code_from

from ck_jax import _standard
from ck_jax._errors import UnsupportedError
from ck_jax._rules import plan_choice


@functools.cache
def standard_sources(arch):
    return {launch.source for launch in _standard.launches(arch)}


@pytest.fixture
def only_standard_instances(monkeypatch):
    compile_any = plan_choice.code_object

    def compile_standard(launch, arch):
        if launch.source not in standard_sources(arch):
            raise UnsupportedError("no compiler")
        return compile_any(launch, arch)

    take_code_from(compile_standard, monkeypatch)
    yield
    jax.clear_caches()


def add_layer(ops, x, residual, gamma, beta):
    return ops.layer_norm((x, residual), gamma, beta, eps=0.01, return_input=True)


@pytest.mark.parametrize(
    "shape", [(70, 3), (3, 11, 8), (1, 200), (37, 777), (9, 2056), (2, 16384)], ids=str
)
def test_any_shape(shape, only_standard_instances):
    row = shape[-1:]
    check(rms, *arrays_of(shape, row, dtype="bfloat16"))
    check(add_layer, *map(on_grid, arrays_of(shape, shape, row, row, dtype="bfloat16")))


def test_float32(only_standard_instances):
    check(layer, *arrays_of((21, 1028), (1028,), (1028,)))
