"""What `auto` runs on the CPU, and what it needs no compiler for."""

import jax
import jax.numpy as jnp
import pytest
from support.compiling import take_code_from

import ck_jax as ck
from ck_jax import _standard
from ck_jax._plan.architectures import CPU


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def under_auto(fn, *args):
    with ck.backend("auto"):
        return ck.explain(fn, *args, arch="cpu")


def fused_norm(x):
    return ck.rms_norm(x, epilogue=jax.nn.gelu)


def repeating(step, count):
    def epilogue(y):
        for _ in range(count):
            y = step(y)
        return y

    return lambda x: ck.rms_norm(x, epilogue=epilogue)


def bias_gradient(activation):
    def total(bias, x):
        return ck.elementwise(lambda x, bias: activation(x + bias), x, bias).sum()

    return lambda x: jax.grad(total)(x[0], x)


def centre(y):
    return jnp.tanh(y - y.mean(-1, keepdims=True))


@pytest.mark.parametrize(
    ("fn", "x", "reason"),
    [
        (fused_norm, array(2, 256), "too small"),
        (lambda x: ck.elementwise(jax.nn.gelu, x), array(1024, 1024), "no reduction"),
        (bias_gradient(jax.nn.gelu), array(1024, 1024), "tanh is faster"),
        (repeating(jnp.tanh, 100), array(1024, 1024), "seconds to compile"),
        (repeating(centre, 16), array(1024, 1024), "seconds to compile"),
        (repeating(centre, 6), array(2, 2**20), "seconds to compile"),
        (lambda x: ck.gemm(x, x), array(1024, 1024), "faster"),
    ],
)
def test_auto_compiles_nothing_that_would_not_gain(fn, x, reason, requested):
    (fallback,) = under_auto(fn, x).fallbacks
    assert reason in fallback
    assert not requested


@pytest.mark.parametrize("shape", [(1024, 1024), (32, 256), (8192, 24)])
def test_auto_takes_all_but_a_tiny_norm(shape, requested):
    report = under_auto(fused_norm, array(*shape))
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_auto_takes_a_large_silu(requested):
    report = under_auto(lambda x: ck.elementwise(jax.nn.silu, x), array(1024, 1024))
    assert (len(report.kernels), report.fallbacks) == (1, [])


def test_short_rows_use_the_standard_instance_if_their_own_code_cannot_be_had(monkeypatch):
    standard = {launch.source for launch in _standard.launches(CPU)}

    def only_standard(launch, arch):
        if launch.source not in standard:
            raise ck.UnsupportedError("there is no compiler")
        return b"code"

    take_code_from(only_standard, monkeypatch)
    report = under_auto(ck.rms_norm, array(8192, 24))
    assert (len(report.kernels), report.fallbacks) == (1, [])


@pytest.mark.parametrize("arch", ["cpu", "sm_90"])
@pytest.mark.parametrize("step", [centre, lambda y: y + jnp.tanh(y)], ids=["means", "residuals"])
def test_the_code_of_a_chain_grows_only_in_proportion(step, arch, requested):
    for count in (12, 24):
        ck.explain(repeating(step, count), array(1024, 1024), arch=arch)
    short, long = map(len, requested)
    assert long < 2.1 * short


def test_with_no_compiler_auto_says_why_it_uses_xla(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    report = under_auto(fused_norm, array(1024, 1024))
    assert not report.kernels
    assert "need a C++ compiler" in report.fallbacks[0]
    with pytest.raises(ck.UnsupportedError, match="no-such-compiler"):
        jax.jit(fused_norm).lower(array(1024, 1024))


def test_the_standard_instances_serve_other_shapes(requested):
    def add_norm(x, gamma):
        return ck.layer_norm((x, x), gamma, gamma, eps=1e-3, return_input=True)

    for dtype, shape in [("float32", (1024, 4096)), ("bfloat16", (4, 100, 1001))]:
        x, gamma = array(*shape, dtype=dtype), array(shape[-1], dtype=dtype)
        for fn in (ck.rms_norm, add_norm):
            under_auto(fn, x, gamma)
    under_auto(ck.gemm, array(3, 4096), array(4096, 1001))
    assert len(requested) == 5
    assert set(requested) <= {launch.source for launch in _standard.launches(CPU)}
