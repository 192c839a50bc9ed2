"""Ways to spend less time in compilers."""

import jax

from ck_jax._rules import lowering, precompile

# JAX 0.10 still has the CPU's older emitters, which take a third of the time. They serve oracles
# and sweeps. A test of how XLA rounds must keep the default ones.
QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def quick_jit(fn):
    return jax.jit(fn, compiler_options=QUICK)


def take_code_from(code_object, monkeypatch):
    """Lowering calls `code_object(launch, arch)`, and compiles nothing ahead of that."""
    monkeypatch.setattr(lowering, "code_object", code_object)
    for module in (lowering, precompile):
        monkeypatch.setattr(module, "compile_all", lambda launches, arch: None)
