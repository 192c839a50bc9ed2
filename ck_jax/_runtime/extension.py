"""The native library, which holds the FFI handlers and the standard instances."""

import functools
import importlib
import os
import re
from pathlib import Path
from types import ModuleType

import jax
import jaxlib

from ck_jax._plan.architectures import Architecture

# Set by the build, which imports ck_jax to compile the instances before the library exists.
BUILDING = "CK_JAX_BUILDING" in os.environ


@functools.cache
def library() -> ModuleType:
    try:
        module = importlib.import_module("_ck_jax")
    except ImportError as error:
        raise ImportError(
            f"ck_jax's native library did not load ({error}). In a checkout, build it with "
            "`pip install -e .`; otherwise install ck_jax again."
        ) from error
    # XLA would refuse the handlers only later, by failing to start its backend.
    if module.ffi_version > _jaxlib_ffi_version():
        raise ImportError(
            f"ck_jax was built against a newer jaxlib than this one, {jaxlib.__version__}. Upgrade "
            "jaxlib, or build ck_jax again."
        )
    return module


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def targets(arch: Architecture) -> list[str]:
    """The names of the machine code that runs on `arch`, best first."""
    if arch.vendor == "cpu":
        return list(library().cpu_levels())
    return [f"emulate:{arch.name}" if arch.emulated else arch.name]
