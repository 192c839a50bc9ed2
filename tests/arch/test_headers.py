"""Rules for device headers that the compilers at hand would not enforce."""

import os
import re
import subprocess

import pytest

from ck_jax._runtime.sources import INCLUDE_ROOT

# hipRTC 6 provides all of these. ROCm 7 does not.
REMOVED_IN_ROCM_7 = r"\bu?int(8|16|32|64)_t\b|\bstd::|\bwarpSize\b|__AMDGCN_WAVEFRONT_SIZE"
SYSTEM_HEADER = r"#\s*include\s*<"
VENDOR_CODE = r"\basm\b|__builtin_amdgcn|\b(thread|block)Idx\b|__shfl|__syncthreads"


def uses(pattern, *folders):
    headers = [path for folder in folders for path in (INCLUDE_ROOT / folder).rglob("*.h")]
    assert headers
    return [
        f"{path.relative_to(INCLUDE_ROOT)}:{number}: {line.strip()}"
        for path in headers
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if re.search(pattern, line.partition("//")[0])
    ]


@pytest.mark.parametrize("pattern", [REMOVED_IN_ROCM_7, SYSTEM_HEADER], ids=["rocm7", "system"])
def test_headers_need_only_the_language(pattern):
    assert uses(pattern, "arch", "kernels") == []


def test_vendor_code_stays_in_arch():
    assert uses(VENDOR_CODE, "arch")
    assert uses(VENDOR_CODE, "kernels") == []


@pytest.mark.skipif("CXX" in os.environ, reason="reads g++'s report")
def test_math_and_conversions_vectorise_on_the_cpu():
    functions = ["exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "rsqrt"]
    values = [f"math::{name}(x[i])" for name in functions]
    values += [f"convert<f32>(saturate<{name}>(x[i]))" for name in ("bf16", "f16", "e4m3")]
    loops = [
        f"void f{k}(const f32* x, f32* y, int n) {{ for (int i = 0; i < n; ++i) y[i] = {value}; }}"
        for k, value in enumerate(values)
    ]
    source = "\n".join(['#include "arch/math.h"', "using namespace ck;", "#line 1", *loops])
    options = "-std=c++17 -O3 -fno-math-errno -fno-trapping-math -fopt-info-vec-optimized"
    target = "-DCK_CPU -DCK_FAMILY_CPU -DCK_WAVE_SIZE=1"
    command = f"g++ {options} {target} -x c++ -S - -o -".split()
    report = subprocess.run(
        [*command, f"-I{INCLUDE_ROOT}"], input=source, capture_output=True, text=True, check=True
    ).stderr
    vectorised = {int(line) for line in re.findall(r":(\d+):\d+: .*loop vectorized", report)}
    assert [value for line, value in enumerate(values, 1) if line not in vectorised] == []
