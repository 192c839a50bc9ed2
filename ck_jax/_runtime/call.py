"""Encodes a plan as the attributes of a custom call, and registers the handlers that run it.

`ffi/host/plan.cc` is the decoder. The attribute "plan" is a sequence of int64 words, in which a
list is its length and then its items:

    plan        list of step, list of launch
    step        operator, left, right; a later word refers to its value by its position, a "slot"
    launch      list of the name's characters, code offset, code length, three grid slots, block,
                shared bytes, cluster, overlaps, list of tensor map, list of argument slots
    tensor map  address slot, element bytes, swizzle bytes, lists of size, stride and box slots

In version 2 a tensor map has three more lists of slots, which are empty unless it is in im2col
mode: the lower corner, the upper corner and the windows' strides. A plan is written in the lowest
version that holds it.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import jax
import numpy as np

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Im2colMap, Launch, Plan, Pointer, TensorMap, float_bits
from ck_jax._plan.sizes import Formula, Size
from ck_jax._runtime import extension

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


def _tensor_map(tensor: TensorMap, steps: _Steps, version: int) -> list[int]:
    windows: list[Sequence[int]] = [(), (), ()] if version >= 2 else []
    if isinstance(tensor, Im2colMap):
        windows = [tensor.lower_corner, tensor.upper_corner, tensor.window_strides]
    return [
        steps.step("add", steps.slot(Pointer(tensor.buffer)), steps.slot(tensor.byte_offset)),
        tensor.element_bytes,
        tensor.swizzle_bytes,
        *steps.list_of(tensor.sizes),
        *steps.list_of(tensor.byte_strides),
        *steps.list_of(tensor.box),
        *chain.from_iterable(map(steps.list_of, windows)),
    ]


def _launch(
    launch: Launch, code: range, steps: _Steps, arch: Architecture, version: int
) -> list[int]:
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
        *_list([_tensor_map(tensor, steps, version) for tensor in maps]),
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
    arguments = chain.from_iterable(launch.arguments for launch in plan.launches)
    version = 2 if any(isinstance(argument, Im2colMap) for argument in arguments) else 1
    launches = [
        _launch(launch, places[content], steps, arch, version)
        for launch, content in zip(plan.launches, code, strict=True)
    ]
    return {
        "version": np.int64(version),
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
