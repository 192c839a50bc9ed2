"""Finding compilers, what a cache key covers, and compilers that are missing or fail."""

import dataclasses
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from toy_kernel import EMULATED, toy_launch

import ck_jax as ck
from ck_jax._plan.architectures import CPU, architecture
from ck_jax._runtime import compile as compiling
from ck_jax._runtime import cuda_driver, extension, instances, sources
from ck_jax._runtime.cache import Cache
from ck_jax._runtime.compile import code_object
from ck_jax._runtime.compilers import compiler_for, hiprtc_probe, rtc
from ck_jax._runtime.compilers.commands import Clang
from ck_jax._runtime.compilers.rtc import nvrtc
from ck_jax._runtime.spills import spills

ELF_MACHINES = {"amd": 224, "nvidia": 190}
GPUS = [
    pytest.param("gfx942", marks=pytest.mark.compilers("hiprtc")),
    pytest.param("gfx950", marks=pytest.mark.compilers("hiprtc", "clang")),
    pytest.param("sm_90", marks=pytest.mark.compilers("nvrtc")),
]


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_JAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "CACHE", Cache())


@pytest.fixture
def use_compiler(tmp_path, monkeypatch, cold):
    """Makes a shell script the host's compiler. It finds its output's name in $3."""

    def use(script, name="cxx", version="12.2.0"):
        path = tmp_path / name
        path.write_text(f"#!/bin/sh\ncase $1 in -*version) echo {version}; exit; esac\n{script}\n")
        path.chmod(0o700)
        monkeypatch.setenv("CXX", str(path))

    return use


@pytest.mark.parametrize("name", GPUS)
def test_threads_compile_real_code_objects(name, cold):
    arch = architecture(name)
    launches = [toy_launch(arch, offset=offset) for offset in (1, 2, 1)]
    with ThreadPoolExecutor(3) as pool:
        first, second, again = pool.map(lambda launch: code_object(launch, arch), launches)
    assert first == again != second
    assert first[:4] == b"\x7fELF"
    assert struct.unpack_from("H", first, 18) == (ELF_MACHINES[arch.vendor],)
    assert name.encode() in first


@pytest.mark.parametrize("name", GPUS)
def test_compiling_twice_gives_the_same_bytes(name):
    arch = architecture(name)
    compiler, unit = compiler_for(arch), sources.unit(toy_launch(arch).source)
    assert len({compiler.compile(unit, compiler.options(arch, name)) for _ in range(2)}) == 1


@pytest.mark.parametrize("name", [*GPUS, "cpu"])
def test_a_compile_error_carries_the_log(name):
    arch = architecture(name)
    with pytest.raises(ck.CompileError, match="misspelt_type"):
        code_object(dataclasses.replace(toy_launch(arch), source="misspelt_type x;"), arch)


@pytest.mark.parametrize(
    ("name", "unknown"),
    [
        pytest.param("gfx942", "gfx9999", marks=pytest.mark.compilers("hiprtc")),
        pytest.param("sm_100", "sm_199", marks=pytest.mark.compilers("nvrtc")),
    ],
)
def test_an_architecture_that_no_compiler_knows_does_not_kill_the_process(name, unknown):
    arch = dataclasses.replace(architecture(name), name=unknown)
    with pytest.raises(ck.UnsupportedError, match=f"does not know {unknown}. Install a newer"):
        code_object(toy_launch(arch), arch)


@pytest.mark.compilers("hiprtc")
def test_a_hiprtc_that_cannot_write_its_files_is_not_taken_for_an_old_one(monkeypatch, cold):
    arch, hiprtc = architecture("gfx942"), rtc.Hiprtc(rtc.hiprtc().path)
    monkeypatch.setattr(rtc, "CACHE", Cache())
    with monkeypatch.context() as patch:
        patch.setenv("TMPDIR", "/absent")
        with pytest.raises(ck.CompileError, match="Check that TMPDIR, /absent, is a writable"):
            hiprtc.knows(arch)
    assert hiprtc.knows(arch)


def shared_library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["c++", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


@pytest.mark.parametrize(
    ("body", "seconds", "message"),
    [("for (;;);", 0.5, "no answer in 0.5 s"), ("__builtin_abort();", 60, "killed by signal 6")],
)
def test_a_hiprtc_that_hangs_or_crashes_is_an_error(tmp_path, monkeypatch, body, seconds, message):
    path = shared_library(tmp_path / "libhiprtc.so", f"int hiprtcCreateProgram() {{ {body} }}")
    monkeypatch.setattr(hiprtc_probe, "_TIMEOUT_SECONDS", seconds)
    with pytest.raises(ck.CompileError, match=message):
        hiprtc_probe.knows(path, "gfx942")


@pytest.mark.compilers("nvrtc")
def test_nvrtc_and_its_code_are_never_newer_than_the_driver(tmp_path, monkeypatch):
    launch, newest, find = toy_launch(architecture("sm_90")), nvrtc(), nvrtc.__wrapped__
    if newest.major < 13:
        pytest.skip("needs the NVRTC of CUDA 13")
    unit, code = sources.unit(launch.source), code_object(launch, architecture("sm_90"))
    archive = instances.unpack(instances.pack({instances.entry_name(unit, "sm_90"): code}))
    monkeypatch.setattr(instances, "_built_in", lambda: archive)
    assert instances.find(unit, "sm_90") == code

    monkeypatch.setattr(cuda_driver, "major_version", lambda: 12)
    assert instances.find(unit, "sm_90") is None
    with monkeypatch.context() as patch:
        patch.setattr(rtc, "_nvrtc_candidates", lambda: [newest.path])
        with pytest.raises(ck.UnsupportedError, match=r"CUDA 12 driver cannot.*jax\[cuda12\]"):
            find()
    source = "int nvrtcGetErrorString; int nvrtcVersion(int* major) { *major = 12; return 0; }"
    older = shared_library(tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", source)
    monkeypatch.syspath_prepend(tmp_path)
    assert find().path == older


@pytest.mark.parametrize(
    ("variable", "value", "arch"),
    [
        ("CK_JAX_HIPRTC", "/absent/libhiprtc.so", architecture("gfx942")),
        ("CK_JAX_HIPRTC", "libm.so.6", architecture("gfx942")),
        ("CXX", "absent++", EMULATED),
    ],
)
def test_a_missing_compiler_is_unsupported_with_the_remedy(monkeypatch, variable, value, arch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ck.UnsupportedError, match=variable):
        code_object(toy_launch(arch), arch)


def test_a_tilde_in_a_compiler_s_variable_is_the_home_folder(use_compiler, tmp_path, monkeypatch):
    use_compiler('echo at home > "$3"', "home++")
    library = tmp_path / "rocm" / "lib" / "libhiprtc.so"
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "~/home++")
    monkeypatch.setenv("ROCM_PATH", "~/rocm")
    monkeypatch.setenv("HIP_DEVICE_LIB_PATH", "~/bitcode")
    monkeypatch.setenv("CK_JAX_HIPRTC", "~/rocm/lib/libhiprtc.so")

    assert code_object(toy_launch(CPU), CPU) == b"at home\n"
    assert str(library) in rtc._hiprtc_candidates()
    options = Clang(str(tmp_path / "home++")).options(architecture("gfx950"), "gfx950")
    assert f"--rocm-device-lib-path={tmp_path}/bitcode" in options
    with pytest.raises(ck.UnsupportedError, match=re.escape(str(library))):  # the file is empty
        rtc.hiprtc()


def test_a_compiler_that_is_too_old_is_passed_over(use_compiler, tmp_path, monkeypatch):
    use_compiler('echo new > "$3"', "c++")
    use_compiler('echo old > "$3"', "g++", version="9.4.0")
    with pytest.raises(ck.UnsupportedError, match=r"g\+\+ is too old. Install g\+\+ 11"):
        code_object(toy_launch(CPU), CPU)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert code_object(toy_launch(CPU), CPU) == b"new\n"


@pytest.mark.compilers("nvrtc")
def test_nvrtc_works_if_another_package_loaded_it_first():
    program = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from ck_jax._runtime import sources
from ck_jax._runtime.compilers.rtc import nvrtc
from ck_jax._runtime.spills import spills
nvrtc().compile(sources.unit("__global__ void f() {}"), ["--gpu-architecture=sm_90"])
"""
    subprocess.run([sys.executable, "-c", program, nvrtc().path], check=True)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo out of cheese; exit 3", "exited with status 3:\nout of cheese"),
        ('echo half > "$3"; kill -9 $$', "killed by signal 9"),
        ("true", "gave no code"),
    ],
)
def test_a_failing_compiler_is_an_error_and_leaves_no_entry(
    use_compiler, tmp_path, script, message
):
    use_compiler(script)
    with pytest.raises(ck.CompileError, match=message):
        code_object(toy_launch(CPU), CPU)
    assert not list(tmp_path.glob("cache/*"))


def test_the_key_covers_source_architecture_options_and_compiler(use_compiler):
    def code(arch=EMULATED, **options):
        return code_object(toy_launch(arch, **options), arch)

    serial = 'echo $$ > "$3"'  # each compilation gives other bytes
    use_compiler(serial)
    codes = [code(), code(offset=2), code(architecture("gfx90a", emulated=True))]
    codes.append(code(dataclasses.replace(EMULATED, wave_size=32)))
    assert code() == codes[0]
    use_compiler(serial, "another")
    assert len({*codes, code()}) == 5


def test_machines_that_share_a_cache_each_get_code_for_their_own_cpu(use_compiler, monkeypatch):
    use_compiler('echo "$@" > "$3"')
    for level in ["x86-64-v4", "x86-64", "x86-64-v3", "x86-64-v4"]:
        monkeypatch.setattr(compiling, "CACHE", Cache())
        monkeypatch.setattr(extension, "targets", lambda arch, level=level: [level])
        assert f"-march={level}".encode() in code_object(toy_launch(CPU), CPU).split()


def test_the_key_covers_the_headers_that_are_reached_and_no_others(tmp_path, monkeypatch):
    def digest(**headers):
        for name, text in headers.items():
            (tmp_path / f"{name}.h").write_text(text)
        sources._header.cache_clear()
        sources._reached.cache_clear()
        return sources.unit('#include "outer.h"').digest

    monkeypatch.setattr(sources, "INCLUDE_ROOT", tmp_path)
    try:
        first = digest(outer='#if A\n  #include "inner.h"\n#endif', inner='#include "outer.h"')
        assert digest(unrelated="int x;") == first
        assert digest(inner="int y;") != first
    finally:
        sources._header.cache_clear()
        sources._reached.cache_clear()


def test_an_instance_needs_no_compiler_and_a_lower_cpu_level_serves(monkeypatch):
    launch, amd = toy_launch(CPU), architecture("gfx942")
    unit, baseline = sources.unit(launch.source), extension.targets(CPU)[-1]
    entries = {instances.entry_name(unit, name): name.encode() for name in ("gfx942", baseline)}
    archive = instances.unpack(instances.pack(entries))
    monkeypatch.setattr(instances, "_built_in", lambda: archive)
    monkeypatch.setenv("CK_JAX_HIPRTC", "absent")
    monkeypatch.setenv("CXX", "absent")
    assert code_object(launch, amd) == b"gfx942"
    assert code_object(launch, CPU) == baseline.encode()
    with pytest.raises(ck.UnsupportedError):
        code_object(toy_launch(CPU, offset=2), amd)


def test_an_instance_for_a_higher_cpu_level_is_never_used(monkeypatch):
    launch = toy_launch(CPU)
    entries = {instances.entry_name(sources.unit(launch.source), "x86-64-v3"): b"AVX2"}
    monkeypatch.setattr(instances, "_built_in", lambda: instances.unpack(instances.pack(entries)))
    monkeypatch.setattr(extension, "targets", lambda arch: ["x86-64"])
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(ck.UnsupportedError):
        code_object(launch, CPU)


def test_processes_share_a_cold_cache_and_the_next_needs_no_compilation(use_compiler, tmp_path):
    program = """
import jax, numpy as np, toy_kernel as toy
x, arch = toy.integers(100), toy.EMULATED
function = toy.toy_function(toy.attributes_of(arch, toy.toy_launch(arch)))
assert np.array_equal(jax.jit(function)(x), 2 * x + 1)
"""
    log = tmp_path / "compilations"
    use_compiler(f'echo >> {log}; exec {shutil.which("c++")} "$@"')
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path}

    def compilations_after(count):
        command = [sys.executable, "-c", program]
        processes = [subprocess.Popen(command, env=environment) for _ in range(count)]
        assert [process.wait() for process in processes] == [0] * count
        return len(log.read_text())

    cold = compilations_after(2)
    assert compilations_after(1) == cold
    assert cold and len([*(tmp_path / "cache").iterdir()]) == 1


@pytest.mark.parametrize("name", GPUS)
def test_scratch_memory_is_found_in_a_code_object(name):
    arch = architecture(name)
    lean = toy_launch(arch)
    indexed = "volatile f32 kept[999]; kept[count % 999] = 1; y[0] = kept[i % 999]; if (i < count)"
    hungry = dataclasses.replace(lean, source=lean.source.replace("if (i < count)", indexed))
    assert [spills(code_object(launch, arch), arch) for launch in (lean, hungry)] == [False, True]
