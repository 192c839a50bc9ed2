"""Encodes a plan as the attributes of a custom call, and registers the handlers that run it.

`ffi/host/plan.cc` is the decoder. The attribute "plan" is a sequence of int64 words, in which a
list is its length and then its items:

    plan        list of step, list of launch
    step        operator, left, right; a later word refers to its value by its position, a "slot"
    launch      list of the name's characters, code offset, code length, three grid slots, block,
                shared bytes, cluster, overlaps, list of tensor map, list of argument slots
    tensor map  address slot, element bytes, swizzle bytes, lists of size, stride and box slots
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Launch, Plan, Pointer, TensorMap, float_bits
from ck_jax._plan.sizes import Formula, Size
from ck_jax._runtime import extension

FORMAT_VERSION = 1

_OPERATORS = ("constant", "address", "dim", "add", "sub", "mul", "div", "min", "max")


class _Steps:
    """The plan's arithmetic, with each distinct step held once."""

    def __init__(self) -> None:
        self.slots: dict[tuple[int, int, int], int] = {}

    def step(self, operator: str, left: Any, right: Any = 0) -> int:
        step = _OPERATORS.index(operator), int(left), int(right)
        return self.slots.setdefault(step, len(self.slots))

    def slot(self, value: Pointer | Size | float) -> int:
        if isinstance(value, Pointer):
            return self.step("address", value.buffer.index)
        if not isinstance(value, Formula):
            return self.step("constant", float_bits(value) if isinstance(value, float) else value)
        if value.op == "dim":
            return self.step("dim", value.left, value.right)
        return self.step(value.op, self.slot(value.left), self.slot(value.right))

    def list_of(self, values: Iterable[Pointer | Size | float]) -> list[int]:
        return _list([[self.slot(value)] for value in values])


def _list(items: Sequence[Sequence[int]]) -> list[int]:
    return [len(items), *chain.from_iterable(items)]


def _tensor_map(tensor: TensorMap, steps: _Steps) -> list[int]:
    return [
        steps.step("add", steps.slot(Pointer(tensor.buffer)), steps.slot(tensor.byte_offset)),
        tensor.element_bytes,
        tensor.swizzle_bytes,
        *steps.list_of(tensor.sizes),
        *steps.list_of(tensor.byte_strides),
        *steps.list_of(tensor.box),
    ]


def _launch(launch: Launch, code: range, steps: _Steps, arch: Architecture) -> list[int]:
    maps = [argument for argument in launch.arguments if isinstance(argument, TensorMap)]
    scalars = [argument for argument in launch.arguments if not isinstance(argument, TensorMap)]
    return [
        len(launch.name),
        *launch.name.encode("ascii"),
        code.start,
        len(code),
        *map(steps.slot, launch.grid),
        launch.block,
        launch.shared_bytes,
        launch.cluster,
        launch.overlaps and arch.family in ("hopper", "blackwell"),
        *_list([_tensor_map(tensor, steps) for tensor in maps]),
        *steps.list_of(scalars),
    ]


def attributes(plan: Plan, code: Sequence[bytes], arch: Architecture) -> dict[str, Any]:
    """The keyword attributes of the custom call. `code` has one code object for each launch."""
    places: dict[bytes, range] = {}
    end = 0
    for content in dict.fromkeys(code):
        places[content] = range(end, end + len(content))
        end += len(content)
    steps = _Steps()
    launches = [
        _launch(launch, places[content], steps, arch)
        for launch, content in zip(plan.launches, code, strict=True)
    ]
    return {
        "version": np.int64(FORMAT_VERSION),
        "architecture": extension.targets(arch)[0],
        "plan": np.array([*_list(list(steps.slots)), *_list(launches)], np.int64),
        # XLA parses an array of bytes three times as fast as a string.
        "code": np.frombuffer(b"".join(places), np.uint8),
    }


@functools.cache
def register(target: str) -> None:
    """Serves the custom calls named `target` on every platform. It starts no JAX backend."""
    if extension.BUILDING:
        return
    for platform, stages in extension.library().stages_by_platform().items():
        jax.ffi.register_ffi_target(target, stages, platform=platform)
    jax.ffi.register_ffi_target_as_batch_partitionable(target)
