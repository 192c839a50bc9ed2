"""What earlier releases stored must still be read. Add a sample for a new version; change none."""

import subprocess

import jax
import numpy as np
import pytest
from toy_kernel import integers, toy_function

from ck_jax._plan.architectures import CPU, architecture
from ck_jax._plan.launch import Buffer, Launch, Plan, Pointer, TensorMap
from ck_jax._plan.sizes import dimension
from ck_jax._runtime import call, extension, tuning
from ck_jax._runtime.cache import Cache


def words(text):
    return np.array(text.split(), np.int64)


# An export's native CPU kernel. It is kept as source, so that the sample serves every machine.
KERNEL_1 = """
struct Arguments { const float* x; float* y; long count; double scale; };
extern "C" void scale(const Arguments* a, long task) {
  for (long i = task * 64; i < task * 64 + 64 && i < a->count; ++i) {
    a->y[i] = a->scale * a->x[i] + 1;
  }
}
"""
KERNEL_1_BYTES = 2**17

# Scales by 2 into scratch, and that by -0.5. The grid and the count use every operator.
CPU_PLAN_1 = words("""
    18  2 0 0  0 63 0  3 0 1  0 64 0  6 2 3  0 1 0  1 0 0  1 2 0  0 2 0  5 0 8  4 9 0  0 100000 0
        7 10 11  0 0 0  8 12 13  0 4611686018427387904 0  1 1 0  0 -4620693217682128896 0
    2   5 115 99 97 108 101  0 131072  4 5 5  1 0 1 0  0  4 6 7 14 15
        5 115 99 97 108 101  0 131072  4 5 5  1 0 1 0  0  4 7 16 14 17
""")

GPU_PLAN_1 = words("""
    12  0 1 0  0 2 0  0 3 0  1 1 0  2 0 0  1 0 0  0 256 0  3 5 6  0 32 0  0 128 0  0 8 0
        0 4602678819172646912 0
    2   1 97  0 5  0 1 2  64 0 1 0  0  1 3
        1 98  5 6  4 0 0  384 1024 2 1  1 7 4 128 2 8 4 1 9 2 8 10  2 4 11
""")

CACHE_ENTRY_1 = (
    b"ck_jax cache 1\n"
    + bytes.fromhex("ecc63fce45e67c2fdc562ae4f985d5aa1249f89f272b0122f05dde3d1d7f40d4")
    + b"the code"
)

TUNING_1 = """{"version": 1, "winners": {"5d0c": {
  "call": "int8[8,8] int8[8,8] -> int32[8,8]", "plan": "9e1f", "microseconds": 2.5,
  "xla_microseconds": 4
}}}"""


@pytest.fixture(scope="module")
def code_1(tmp_path_factory):
    library = tmp_path_factory.mktemp("formats") / "kernel.so"
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=KERNEL_1, text=True, check=True)
    return np.frombuffer(library.read_bytes().ljust(KERNEL_1_BYTES, b"\0"), np.uint8)


@pytest.mark.parametrize(
    "target", ["ck_jax_norm", "ck_jax_elementwise", "ck_jax_rearrange", "ck_jax_gemm"]
)
def test_a_custom_call_of_version_1_runs(cpu_devices, code_1, target):
    attributes = {
        "version": np.int64(1),
        "architecture": extension.targets(CPU)[-1],
        "plan": CPU_PLAN_1,
        "code": code_1,
    }
    x = integers(1000)
    y = jax.jit(toy_function(attributes, target=target, results=2))(x)
    np.testing.assert_array_equal(y, -0.5 * (2 * x + 1) + 1)


def test_a_gpu_s_plan_is_written_as_version_1_has_it():
    """`test_drivers.py` shows that the handler reads these fields as they are written."""
    n = dimension(0, 0, 1)
    x, y = Buffer(0, (n,), "float32"), Buffer(1, (n,), "float32")
    tensor = TensorMap(x, 4, (32, n), (128,), (32, 8), swizzle_bytes=128, byte_offset=256)
    launches = (
        Launch("a", "", (Pointer(y),), (1, 2, 3), 64),
        Launch("b", "", (tensor, n, 0.5), (n, 1, 1), 384, 1024, cluster=2, overlaps=True),
    )
    written = call.attributes(Plan(launches), [b"first", b"second"], architecture("sm_90"))
    np.testing.assert_array_equal(written.pop("plan"), GPU_PLAN_1)
    assert written.pop("code").tobytes() == b"firstsecond"
    assert written == {"version": 1, "architecture": "sm_90"}


def test_a_cache_entry_of_version_1_is_a_hit(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_JAX_CACHE_DIR", str(tmp_path))
    entry = tmp_path / "key.ckcode"
    entry.write_bytes(CACHE_ENTRY_1)
    entry.chmod(0o600)
    assert Cache().get("key", lambda: b"compiled again") == b"the code"


def test_a_tuning_file_of_version_1_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_JAX_CACHE_DIR", str(tmp_path))
    (tmp_path / "tuning.json").write_text(TUNING_1)
    winner = tuning.Winner("int8[8,8] int8[8,8] -> int32[8,8]", "9e1f", 2.5, 4.0)
    assert tuning.read(tuning.path()) == {"5d0c": winner}
