"""Which backend and chip the commands run kernels on."""

import jax

from ck_jax import _backend
from ck_jax._plan.architectures import Architecture, architecture
from ck_jax._rules.chips import device_architecture

EMULATOR = "emulate:gfx942"  # for the kernels that the CPU lacks


def kernel_backend() -> str:
    """The backend that runs only kernels: the emulator's if the user chose that."""
    chosen = _backend.current()
    return str(chosen) if chosen.name == "emulate" else "kernel"


def kernel_architecture(backend: str) -> Architecture:
    if emulated := backend.partition(":")[2]:
        return architecture(emulated, emulated=True)
    return device_architecture(jax.local_devices()[0])
