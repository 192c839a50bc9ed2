"""torch.compile as a rival, on the same device memory as the JAX programs."""

import functools
import importlib
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from benchmarks.case import Case
from ck_jax._cli.timing import Call


def is_available() -> bool:
    try:
        return bool(importlib.import_module("torch").cuda.is_available())
    except ImportError:
        return False


def compiled_call(case: Case, sets: Sequence[Sequence[jax.Array]]) -> Call:
    """One call of `case.torch`, or one training step, on the next of `sets` each time."""
    assert case.torch is not None
    torch = importlib.import_module("torch")
    torch.compiler.reset()  # cases share functions, and it stops compiling one after a few shapes
    forward = torch.compile(functools.partial(case.torch, torch), dynamic=False)
    count = len(case.inputs)
    trained = [i for i in range(count) if case.backward and i not in case.backward.frozen]
    turns = itertools.cycle(
        [torch.from_dlpack(x).requires_grad_(i in trained) for i, x in enumerate(arrays)]
        for arrays in jax.block_until_ready(sets)
    )

    def call() -> Any:
        tensors = next(turns)
        results = forward(*tensors[:count])
        if trained:
            torch.autograd.grad(results, [tensors[i] for i in trained], tensors[count:])
        torch.cuda.synchronize()

    return call
