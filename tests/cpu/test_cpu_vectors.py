"""Compilers vectorise the loop around a functor, for every instruction set."""

import platform
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest

import ck_jax as ck
from ck_jax._plan.architectures import CPU
from ck_jax._runtime.compilers.commands import HostCompiler
from ck_jax._runtime.sources import INCLUDE_ROOT

needs_clang = pytest.mark.compilers("clang")
needs_gcc = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("g++"), reason="needs g++ for x86-64"
)
X86 = ("clang-22", "--target=x86_64-linux-gnu")
ARM = ("clang-22", "--target=aarch64-linux-gnu")


@pytest.mark.parametrize(
    ("command", "level", "division"),
    [
        pytest.param(["g++"], "x86-64", r"\bdivps", marks=needs_gcc),
        pytest.param(["g++"], "x86-64-v3", r"vdivps.*ymm", marks=needs_gcc),
        pytest.param(["g++"], "x86-64-v4", r"vdivps.*[yz]mm", marks=needs_gcc),
        pytest.param(X86, "x86-64-v4", r"vdivps.*[yz]mm", marks=needs_clang),
        pytest.param(ARM, "armv8-a", r"fdiv\s+v\d+\.4s", marks=needs_clang),
    ],
)
def test_exp_tanh_and_erf_are_vectorised(command, level, division, tmp_path):
    """The three share one loop, and only tanh divides for each element."""

    def norm(x):
        return ck.layer_norm(x, epilogue=lambda y: jnp.exp(y) + jnp.tanh(y) + jax.lax.erf(y))

    (kernel,) = ck.explain(norm, jax.ShapeDtypeStruct((8, 512), "bfloat16"), arch="cpu").kernels
    (tmp_path / "kernel.cc").write_text(kernel.source)
    options = HostCompiler(shutil.which(command[0])).options(CPU, level)
    to_assembly = ["-w", "-nostdinc", f"-I{INCLUDE_ROOT}", "-S", "-o", "-"]
    assembly = subprocess.check_output([*command, *options, *to_assembly], cwd=tmp_path, text=True)
    assert re.search(division, assembly)
    assert not re.search(r"\b(expf|exp2f|tanhf|erff|fmaf)\b", assembly)
