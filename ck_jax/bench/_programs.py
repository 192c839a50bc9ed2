"""Compiles the programs that are compared and timed. Safe to call from many threads."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Compiled

import ck_jax as ck
from ck_jax import _backend
from ck_jax._plan.architectures import Architecture, architecture
from ck_jax._rules.chips import device_architecture
from ck_jax.bench._timing import on_gpu

# Agreement is a check for a wrong kernel, not for its last bits: plain JAX rounds as it goes.
AGREEMENT = 2**-4

EMULATOR = "emulate:gfx942"  # for the kernels that the CPU lacks


def kernel_backend() -> str:
    """The backend that runs only kernels: the emulator's if the user chose that."""
    chosen = _backend.current()
    return str(chosen) if chosen.name == "emulate" else "kernel"


def kernel_architecture(backend: str) -> Architecture:
    if emulated := backend.partition(":")[2]:
        return architecture(emulated, emulated=True)
    return device_architecture(jax.local_devices()[0])


def compile_under(backend: str, fn: Callable[..., Any], *arguments: Any) -> Compiled:
    with ck.backend(backend):
        return jax.jit(fn).lower(*arguments).compile()


def compile_rival(fn: Callable[..., Any], *arguments: Any) -> Compiled:
    """Compiles what ck_jax is timed against, which must be XLA's work alone."""
    program = compile_under("xla", fn, *arguments)
    if calls := count_calls(program):
        raise ValueError(f"Its rival holds {calls} of ck_jax's custom calls; use plain JAX.")
    return program


def compile_untimed(fn: Callable[..., Any], *arguments: Any) -> Compiled:
    """Spares a program whose speed does not matter the seconds of XLA's autotuning."""
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(fn).lower(*arguments).compile(options if on_gpu() else None)


def count_calls(program: Compiled) -> int:
    return (program.as_text() or "").count('custom_call_target="ck_jax')


def largest_errors(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> list[jax.Array]:
    """For each pair of arrays, the worst element's error, over its size plus the typical size."""

    def largest(got: jax.Array, want: jax.Array) -> jax.Array:
        wide = jnp.float64 if want.dtype == jnp.float64 else jnp.float32
        got, want = got.astype(wide), want.astype(wide)
        size = jnp.abs(want) + jnp.sqrt(jnp.mean(want**2))
        error = jnp.where(got == want, 0, jnp.abs(got - want) / size)
        return jnp.max(jnp.nan_to_num(error, nan=jnp.inf, posinf=jnp.inf))

    return [largest(*pair) for pair in zip(actual, expected, strict=True)]


def disagreement(
    results: Sequence[Any], errors: Sequence[jax.Array], tolerance: float = AGREEMENT
) -> str | None:
    """What is wrong, if `results` have `largest_errors` from plain JAX beyond rounding."""
    for result, error in zip(results, jax.device_get(errors), strict=True):
        floating = jnp.issubdtype(result.dtype, jnp.floating)
        if error > tolerance + (float(jnp.finfo(result.dtype).eps) if floating else 0):
            return f"its {result.dtype} {result.shape} differs from plain JAX's by {error:.3g}"
    return None
