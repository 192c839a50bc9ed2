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


def _assembly(kernel, command, level, folder):
    (folder / "kernel.cc").write_text(kernel.source)
    options = HostCompiler(shutil.which(command[0])).options(CPU, level)
    to_assembly = ["-w", "-nostdinc", f"-I{INCLUDE_ROOT}", "-S", "-o", "-"]
    return subprocess.check_output([*command, *options, *to_assembly], cwd=folder, text=True)


@needs_gcc
def test_every_stage_of_a_norm_with_many_operands_is_vectorised(tmp_path, requested):
    x, gamma = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 512), (512,)))

    def norm(x, residual, gamma, beta):
        return ck.layer_norm((x, residual), gamma, beta, return_input=True)

    (kernel,) = ck.explain(norm, x, x, gamma, gamma, arch="cpu").kernels
    _assembly(kernel, ["g++", "-fopt-info-vec-optimized=report"], "x86-64-v3", tmp_path)
    lines = (INCLUDE_ROOT / "cpu/rows.h").read_text().splitlines()
    loops = "|".join(str(number) for number, line in enumerate(lines, 1) if "body(i)" in line)
    report = (tmp_path / "report").read_text()
    vectorised = re.findall(rf"rows.h:(?:{loops}):.* 32 byte vectors", report)
    assert len(vectorised) >= 2 * kernel.source.count("row.each(")  # whole pieces, and short ones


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
def test_exp_tanh_and_erf_are_vectorised(command, level, division, tmp_path, requested):
    """Only tanh divides for each element, and none calls the C library."""

    def norm(x):
        return ck.layer_norm(x, epilogue=lambda y: jnp.exp(y) + jnp.tanh(y) + jax.lax.erf(y))

    (kernel,) = ck.explain(norm, jax.ShapeDtypeStruct((8, 512), "bfloat16"), arch="cpu").kernels
    assembly = _assembly(kernel, command, level, tmp_path)
    assert re.search(division, assembly)
    assert not re.search(r"\b(expf|exp2f|tanhf|erff|fmaf)\b", assembly)
