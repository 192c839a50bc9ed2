"""The native library, which holds the FFI handlers and the standard instances."""

import importlib
import os
from types import ModuleType

from ck_jax._plan.architectures import Architecture

# Set by the build, which imports ck_jax to compile the instances before the library exists.
BUILDING = "CK_JAX_BUILDING" in os.environ


def library() -> ModuleType:
    try:
        return importlib.import_module("ck_jax._runtime._ffi")
    except ImportError as error:
        raise ImportError(
            f"ck_jax's native library did not load ({error}). In a checkout, build it with "
            "`pip install -e .`; otherwise install ck_jax again."
        ) from error


def targets(arch: Architecture) -> list[str]:
    """The names of the machine code that runs on `arch`, best first."""
    if arch.vendor == "cpu":
        return list(library().cpu_levels())
    return [f"emulate:{arch.name}" if arch.emulated else arch.name]
