"""torch.compile as a rival, on the same device memory as the JAX programs."""

import functools
import importlib
from collections.abc import Callable, Sequence

import jax

from benchmarks.case import Case


def is_available() -> bool:
    try:
        return bool(importlib.import_module("torch").cuda.is_available())
    except ImportError:
        return False


def compile_case(case: Case, example: Sequence[jax.Array]) -> Callable[..., None]:
    """`case.torch`, or its training step, as a function of JAX arrays that waits for the GPU."""
    assert case.torch is not None
    torch = importlib.import_module("torch")
    # Cases share functions, and by default PyTorch stops compiling one after a few shapes.
    importlib.import_module("torch._dynamo.config").recompile_limit = 256  # type: ignore[attr-defined]
    forward = torch.compile(functools.partial(case.torch, torch), dynamic=False)
    count = len(case.inputs)
    trained = list(range(case.trained))
    if case.backward:
        trained = [i for i in range(count) if i not in case.backward.frozen]

    def program(*arrays: jax.Array) -> None:
        tensors = [torch.from_dlpack(x).requires_grad_(i in trained) for i, x in enumerate(arrays)]
        results = forward(*tensors[:count])
        if trained:
            torch.autograd.grad(results, [tensors[i] for i in trained], tensors[count:] or None)
        torch.cuda.synchronize()

    program(*jax.block_until_ready(example))
    return program
