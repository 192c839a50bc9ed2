"""The CUDA driver run against a stand-in, and both drivers' declarations against the headers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from support.compilers import HEADERS, include_folder
from toy_kernel import integers

HERE = Path(__file__).parent
FFI = HERE.parents[1] / "ffi"


def cxx(*arguments, source=None):
    command = ["c++", "-std=c++17", *map(str, arguments)]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine's real driver would be loaded in place of the stand-in")
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-I", jax.ffi.include_dir()]
    cxx(*options, HERE / "stand_in_driver.cc", "-o", library)
    command = [sys.executable, HERE / "stand_in_scenarios.py", library]
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_code_object_is_loaded_once_a_device_and_dies_with_the_executable(report):
    run = report["two sites, two devices"]

    def load(device):
        return [
            f"cuModuleLoadData module={device + 1} code=code device={device} capture=2",
            *[f"cuModuleGetFunction module={device + 1} name=toy"] * 2,
        ]

    def launch(device):
        shape = "grid=16,1,1 block=64,1,1 shared=0"
        return [f"cuLaunchKernelEx module={device + 1} {shape} stream=0x57 device={device}"] * 2

    unloads = [f"cuModuleUnload module={device + 1} device={device}" for device in (0, 1)]
    assert run["outcome"] == "right"
    assert sorted(run["log"][:5]) == sorted(load(0) + launch(0))
    assert sorted(run["log"][5:10]) == sorted(load(1) + launch(1))
    assert run["log"][10:] == launch(0) + unloads


@pytest.mark.parametrize(
    "function", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx"]
)
def test_a_failure_of_the_driver_names_the_call_and_its_cause(report, function):
    message = f"{function} failed: CUDA_ERROR_OUT_OF_MEMORY (out of memory)"
    assert message in report["failures"][function]


def test_code_for_another_chip_is_never_loaded(report):
    run = report["other architecture"]
    assert "lowered for sm_80, and the device is sm_90." in run["outcome"]
    assert run["log"] == []


def test_a_grid_may_have_more_than_32_bits_of_threads(report):
    assert report["long grid"]["outcome"] == "right"


def test_hopper_features_reach_the_cuda_driver(report):
    run = report["hopper"]
    assert run["outcome"] == "right"
    assert run["log"][2:6] == [
        "cuFuncSetAttribute attribute=8 value=100000",
        f"cuTensorMapEncodeTiled aligned=1 element=2 rank=2 first={integers(1024)[32]:g} "
        "sizes=32,31 stride=128 box=32,8 swizzle=3",
        "attribute id=4 value=2",
        "attribute id=6 value=1",
    ]


def test_an_im2col_map_reaches_the_cuda_driver_beside_a_tiled_one(report):
    run = report["im2col"]
    assert run["outcome"] == "right"
    windows, tiled = (line for line in run["log"] if line.startswith("cuTensorMap"))
    assert windows == (
        "cuTensorMapEncodeIm2col rank=4 images=31 stride=128 lower=-1,-2 upper=0,-3 box=8,16 "
        "steps=1,2,3,1 swizzle=1"
    )
    assert tiled.endswith("sizes=32,31 stride=128 box=32,8 swizzle=3")


# Two parameters agree if they have the same size, and so does what they point to.
SAME_ABI = """
#include <cstddef>
#include <type_traits>
template <class Ours, class Theirs> constexpr bool agree() {
  if constexpr (std::is_pointer_v<Ours> != std::is_pointer_v<Theirs>) return false;
  else if constexpr (!std::is_pointer_v<Ours>) return sizeof(Ours) == sizeof(Theirs);
  else if constexpr (std::is_void_v<std::remove_pointer_t<Ours>>) return true;
  else return agree<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
}
template <class... Ours, class Status, class... Theirs>
constexpr bool agree(ck::host::DriverFunction<Api, Ours...>*, Status (*)(Theirs...)) {
  return sizeof(Status) == sizeof(int) && (agree<Ours, Theirs>() && ...);
}
"""

EQUALS = {
    "hip": {
        "capture_relaxed": "hipStreamCaptureModeRelaxed",
        "offsetof(DeviceProperties, architecture)": "offsetof(hipDeviceProp_tR0600, gcnArchName)",
    },
    "cuda": {
        "compute_capability_major": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "compute_capability_minor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "max_dynamic_shared_bytes": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "non_portable_cluster_size_allowed": "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED",
        "capture_relaxed": "CU_STREAM_CAPTURE_MODE_RELAXED",
        **{f"element_u{n}": f"CU_TENSOR_MAP_DATA_TYPE_UINT{n}" for n in (8, 16, 32, 64)},
        **{f"swizzle_{n}": f"CU_TENSOR_MAP_SWIZZLE_{n}B" for n in (32, 64, 128)},
        "swizzle_none": "CU_TENSOR_MAP_SWIZZLE_NONE",
        "interleave_none": "CU_TENSOR_MAP_INTERLEAVE_NONE",
        "promote_l2_256": "CU_TENSOR_MAP_L2_PROMOTION_L2_256B",
        "fill_zero": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",
        "LaunchAttribute::cluster_dimension": "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
        "LaunchAttribute::programmatic_stream_serialization": (
            "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
        ),
        "sizeof(LaunchAttribute)": "sizeof(CUlaunchAttribute)",
        "offsetof(LaunchAttribute, value)": "offsetof(CUlaunchAttribute, value)",
        "offsetof(LaunchConfig, shared_bytes)": "offsetof(CUlaunchConfig, sharedMemBytes)",
        "offsetof(LaunchConfig, stream)": "offsetof(CUlaunchConfig, hStream)",
        "offsetof(LaunchConfig, attribute_count)": "offsetof(CUlaunchConfig, numAttrs)",
    },
}


@pytest.mark.parametrize("vendor", HEADERS)
def test_declarations_agree_with_the_vendors_header(vendor):
    ours = f"host/{vendor}_api.h"
    functions = re.findall(r'(\w+)\{this,\s*"(\w+)"\}', (FFI / ours).read_text())
    assert len(functions) >= 8
    source = [
        f'#include <{HEADERS[vendor][0]}>\n#include "{ours}"\nusing namespace ck::host::{vendor};',
        SAME_ABI,
        *(f"static_assert(agree((decltype(Api::{a})*)nullptr, &{b}));" for a, b in functions),
        *(f"static_assert(long({a}) == long({b}));" for a, b in EQUALS[vendor].items()),
    ]
    options = ["-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-I", FFI, "-I", include_folder(vendor)]
    cxx(*options, "-x", "c++", "-", source="\n".join(source))
