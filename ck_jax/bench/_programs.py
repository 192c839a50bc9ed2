"""Compiles the programs that are compared and timed. Safe to call from many threads."""

from collections.abc import Callable
from typing import Any

import jax
from jax.stages import Compiled

import ck_jax as ck
from ck_jax.bench._timing import on_gpu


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
