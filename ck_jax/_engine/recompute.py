"""Finds a convolution that a backward should run again, in place of saving its epilogue's slope.

A saved slope is written by the forward, and read by a kernel that multiplies the cotangent by it.
A short depthwise convolution is bound by memory, so it can be that kernel: it reads its image, and
its epilogue computes the slope and multiplies. That moves one array less, and saves none.
"""

from ck_jax._backend import Backend
from ck_jax._engine.launch import calls_of
from ck_jax._engine.parts import Kernel
from ck_jax._programs.function import Function, size_in_bits
from ck_jax._rules.plan_choice import expected_obstacle

# With 4 taps an H200 moves 3.7 TB/s, and with 49 a third of that. None between has been timed.
_MOST_TAPS = 4


def bits_to_recompute(parts: Function, backend: Backend) -> int | None:
    """Returns the bits that the last kernel's product would read again, if it is such a one.

    An earlier kernel's backward may already be the epilogue of a later one's.
    """
    kernel = parts.steps[-1]
    if not (isinstance(kernel, Kernel) and _is_short_depthwise(kernel) and _is_simple(kernel)):
        return None
    if any(expected_obstacle(*call, backend) for call in calls_of(kernel, backend)):
        return None  # the libraries take many times as long
    return size_in_bits(kernel.inputs[0])


def _is_short_depthwise(kernel: Kernel) -> bool:
    windows = kernel.windows
    if windows is None or windows.kind != "forward" or windows.group_size != 1:
        return False
    return kernel.inputs[1].shape[-2] == windows.taps <= _MOST_TAPS


def _is_simple(kernel: Kernel) -> bool:
    """Whether an epilogue could also give all the gradients: of one result, and of vectors."""
    (product,) = kernel.products
    accumulator, leaves = product.outputs[0], kernel.inputs[kernel.factor_count :]
    # A float16 cotangent is scaled by its maximum, for which an epilogue cannot wait.
    in_range = product.eqn.params["spec"].multiply in ("bfloat16", "float32")
    return (
        in_range
        and [y.aval.size for y in kernel.outputs] == [accumulator.aval.size]
        and not any(way.views for way in kernel.region.exits)
        and all((x.aval.size,) == x.shape[-1:] == accumulator.shape[-1:] for x in leaves)
    )
