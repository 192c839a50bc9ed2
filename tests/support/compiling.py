"""Ways to spend less time in compilers."""

import os

import jax

from ck_jax._rules import plan_choice, precompile

_HAS_OLDER_EMITTERS = jax.__version_info__ < (0, 11)


def use_quick_emitters():
    """Halves the time that XLA takes to compile for the CPU. Call it before JAX starts.

    Subprocesses inherit it. CI's run on the newest JAX has XLA's default emitters throughout.
    """
    if _HAS_OLDER_EMITTERS:
        quick = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{quick} {os.environ.get('XLA_FLAGS', '')}".strip()


def default_jit(fn):
    """`jax.jit` with XLA's default emitters, for a test of how XLA's own code rounds."""
    options = {"xla_cpu_use_fusion_emitters": True} if _HAS_OLDER_EMITTERS else {}
    return jax.jit(fn, compiler_options=options)


def take_code_from(code_object, monkeypatch):
    """Lowering calls `code_object(launch, arch)`, and compiles nothing ahead of that."""
    monkeypatch.setattr(plan_choice, "code_object", code_object)
    for module in (plan_choice, precompile):
        monkeypatch.setattr(module, "compile_all", lambda launches, arch: None)
