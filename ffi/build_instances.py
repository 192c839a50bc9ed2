"""Compiles the standard instances into the archive that the native library embeds.

The build runs `python build_instances.py ARCHIVE`. CK_JAX_ARCHS lists the targets, or is "none".
"""

import ctypes
import multiprocessing
import os
import platform
import re
import sys
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.update(CK_JAX_BUILDING="1", JAX_PLATFORMS="cpu")
os.environ.pop("CK_JAX_BACKEND", None)
sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parents[1]))
# pip hides the environment that it installs into, which is where NVRTC or ROCm's wheels are.
sys.path.append(sysconfig.get_path("platlib"))

from ck_jax import _standard
from ck_jax._errors import CompileError, UnsupportedError
from ck_jax._plan.architectures import CPU, Architecture, architecture
from ck_jax._runtime import instances, sources
from ck_jax._runtime.compile import compiled
from ck_jax._runtime.compilers import compiler_for

CPU_LEVELS = {"x86_64": ["x86-64-v3", "x86-64-v4", "x86-64"], "aarch64": ["armv8-a"]}[
    platform.machine()
]


def nvidia_gpus() -> list[str]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    names = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        names.append(f"sm_{major.value}{minor.value}")
    return names


def amd_gpus() -> list[str]:
    """Reads the kernel driver's topology, in which gfx90a is 90010 and a CPU is 0."""
    names = []
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/properties"):
        try:
            match = re.search(r"gfx_target_version (\d+)(\d\d)(\d\d)", node.read_text())
        except OSError:
            continue  # a GPU that this container may not use
        if match:
            major, minor, stepping = map(int, match.groups())
            names.append(f"gfx{major}{minor:x}{stepping:x}")
    return names


def architecture_of(target: str) -> Architecture:
    return CPU if target in CPU_LEVELS else architecture(target)


def normalized(name: str) -> str:
    if name in CPU_LEVELS:
        return name
    return CPU_LEVELS[0] if name == CPU.name else architecture(name).name


def compile_one(source: str, target: str) -> bytes:
    return compiled(sources.unit(source), architecture_of(target), target)


def compile_all(target: str, pool: ProcessPoolExecutor) -> dict[str, bytes]:
    start = time.monotonic()
    arch = architecture_of(target)
    compiler_for(arch)  # fails early if there is none
    texts = list(dict.fromkeys(launch.source for launch in _standard.launches(arch)))
    names = [instances.entry_name(sources.unit(text), target) for text in texts]
    entries = dict(zip(names, pool.map(compile_one, texts, [target] * len(texts)), strict=True))
    seconds = time.monotonic() - start
    print(f"ck_jax: {len(entries)} standard instances for {target} in {seconds:.0f} s", flush=True)
    return entries


def main(archive: Path) -> None:
    chosen = re.findall(r"[^\s,;]+", os.environ.get("CK_JAX_ARCHS", ""))
    names = chosen or [*(amd_gpus() or ["gfx942"]), *(nvidia_gpus() or ["sm_90"]), CPU.name]
    entries: dict[str, bytes] = {}
    # Processes, since hipRTC compiles one program at a time in each.
    workers = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for name in dict.fromkeys(names if names != ["none"] else []):
            try:
                entries |= compile_all(normalized(name), pool)
            except (UnsupportedError, CompileError) as error:
                if chosen:
                    sys.exit(f"ck_jax: cannot build for {name}, which CK_JAX_ARCHS names. {error}")
                print(f"ck_jax: no standard instances for {name}. {error}", flush=True)
    content = instances.pack(entries)
    if not archive.exists() or archive.read_bytes() != content:
        archive.write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
