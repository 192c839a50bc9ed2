"""Finds the GPU compilers, for tests marked `compilers("hiprtc", "nvrtc", "clang")`."""

import ctypes.util
import functools
import os
import shutil
from pathlib import Path


def _has_hiprtc():
    return bool(
        os.environ.get("CK_JAX_HIPRTC")
        or ctypes.util.find_library("hiprtc")
        or any(Path("/opt/rocm/lib").glob("libhiprtc.so*"))
    )


def _has_nvrtc():
    try:
        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except (ImportError, RuntimeError):
        return False
    return True


def _has_clang():
    return bool(shutil.which("clang-22"))


def _has_cuobjdump():
    return bool(shutil.which("cuobjdump") and shutil.which("nvdisasm"))


_COMPILERS = {
    "hiprtc": (_has_hiprtc, "install ROCm, or name its libhiprtc.so in CK_JAX_HIPRTC"),
    "nvrtc": (_has_nvrtc, "pip install nvidia-cuda-nvrtc"),
    "clang": (_has_clang, "apt install clang-22 llvm-22 lld-22"),
    "cuobjdump": (_has_cuobjdump, "put CUDA's cuobjdump and nvdisasm on the PATH"),
}


@functools.cache
def missing(*names):
    """How to get those of the compilers `names` (by default, all) that are absent, or ""."""
    return "; ".join(
        f"needs {name}: {hint}"
        for name, (found, hint) in _COMPILERS.items()
        if name in (names or _COMPILERS) and not found()
    )
