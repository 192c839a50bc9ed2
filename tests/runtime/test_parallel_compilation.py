"""A program's kernels compile side by side, each once, and a terminal sees the progress."""

import os
import threading
import time

import jax
import jax.numpy as jnp
import pytest

import ck_jax as ck
from ck_jax._errors import CompileError
from ck_jax._runtime import compile as compiling
from ck_jax._runtime import parallel
from ck_jax._runtime.cache import Cache

X = jax.ShapeDtypeStruct((8, 32), jnp.float32)


class Compiler:
    """Pretends to compile, and needs `together` threads to get on."""

    identity = "pretended"

    def __init__(self, together):
        self.barrier, self.sources = threading.Barrier(together, timeout=20), []

    def options(self, arch, target):
        return []

    def compile(self, unit, options):
        self.sources.append(unit.source)
        self.barrier.wait()
        time.sleep(0.05)
        return b"code"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    compiler = Compiler(together=3)
    monkeypatch.setenv("CK_JAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "CACHE", Cache())
    monkeypatch.setattr(compiling, "compiler_for", lambda arch: compiler)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))
    return compiler


def lower():
    def program(x):
        ck.elementwise(jnp.cosh, x)  # nothing reads it
        x = jax.jit(lambda x: ck.elementwise(jnp.sinh, x))(ck.elementwise(jnp.sinh, x))
        x = jax.lax.fori_loop(0, 2, lambda _, x: ck.elementwise(jnp.arctan, x), x)
        return ck.elementwise(jnp.expm1, x)

    with ck.backend("emulate:gfx942"), jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(program).lower(X)


def test_each_live_kernel_compiles_once_and_beside_the_others(compiler, capsys):
    lower()
    lower()
    assert len(compiler.sources) == len(set(compiler.sources)) == 3
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_sees_progress(compiler, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(parallel, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    lower()
    printed, shown = capsys.readouterr()
    assert not printed
    assert "3/3" in shown if is_terminal else not shown


def test_a_compiler_s_error_reaches_the_caller(compiler):
    def fail(unit, options):
        raise CompileError("out of registers")

    compiler.compile = fail
    with pytest.raises(CompileError, match="out of registers"):
        lower()


def test_a_call_that_becomes_other_calls_compiles_beside_the_rest(compiler):
    def layer(x, weights, experts):
        return ck.moe(x, weights, weights, experts, experts * 1.0, activation=jnp.tanh)

    types = X, jax.ShapeDtypeStruct((4, 32, 32), X.dtype), jax.ShapeDtypeStruct((8, 2), int)
    with ck.backend("emulate:gfx942"), jax.default_device(jax.devices("cpu")[0]):
        jax.jit(layer).lower(*types)
    assert len(compiler.sources) == 3  # two products, and the launch that tabulates their groups
