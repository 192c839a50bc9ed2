"""Proof that kernels ran: a value test alone would pass on XLA unnoticed."""

import re

import jax
import numpy as np

import ck_jax as ck


def _targets(lowered):
    """Counts a call once for each use of the function that holds it. Callees are printed first."""
    found = {}
    functions = r"^(?:ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}"
    for name, body in re.findall(functions, lowered.as_text("hlo"), re.MULTILINE | re.DOTALL):
        found[name] = re.findall(r'custom_call_target="(ck_jax\w*)"', body)
        for callees in re.findall(r"(?:to_apply|body|condition|computations?)=(\{.*?\}|\S+)", body):
            for callee in re.findall(r"[\w.-]+", callees):
                found[name] += found[callee]
    return found[name]


def _fresh_jit(fn):
    # A new function object, so that no earlier test's trace is reused.
    return jax.jit(lambda *args: fn(*args))


def custom_calls(fn, *args):
    """The targets of ck_jax's custom calls in `fn`. It lowers `fn`, and XLA compiles nothing."""
    return _targets(_fresh_jit(fn).lower(*args))


def launches(fn, *args):
    """The names of the kernels that `fn` launches. One custom call may launch several."""
    return [kernel.name for kernel in ck.explain(fn, *args).kernels]


def run(fn, *args, calls=None):
    """`jit(fn)(*args)` as NumPy arrays. It must hold `calls` custom calls, or else some."""
    lowered = _fresh_jit(fn).lower(*args)
    targets = _targets(lowered)
    if calls is None:
        assert targets, "no ck_jax custom call was lowered"
    else:
        assert len(targets) == calls, f"expected {calls} custom calls, got {targets}"
    return jax.tree.map(np.asarray, lowered.compile()(*args))
