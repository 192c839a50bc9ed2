"""Turns a custom call on slices into one on the stacks that they were sliced from.

That call takes each stack in place of its layer, and the layers' indices after all other operands.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from ck_jax._plan.launch import Buffer, Launch, Plan, Pointer, Stack, TensorMap


class Operand(NamedTuple):
    value: ir.Value
    aval: Any


class Layer(NamedTuple):
    """An operand is the part number `choice` of `stack`, which consists of parts of its size."""

    stack: Operand
    choice: Operand


def stacked_operands(
    ctx: Any, values: Sequence[ir.Value], layers: Mapping[int, Layer]
) -> tuple[Any, tuple[ir.Value, ...]]:
    """Returns the call's context and operands, if those at the positions in `layers` are layers."""
    own = map(Operand, values, ctx.avals_in)
    operands = [layers[k].stack if k in layers else x for k, x in enumerate(own)]
    # The GPU's dynamic-slice fusion, as of jaxlib 0.11.2, moves the arithmetic for a slice's offset
    # into the fusion, and crashes if the call reads that value too. A barrier keeps the two apart.
    for _, (value, aval) in layers.values():
        operands.append(Operand(stablehlo.OptimizationBarrierOp([value]).results[0], aval))
    return ctx.replace(avals_in=[x.aval for x in operands]), tuple(x.value for x in operands)


def stacked_buffers(
    operands: Sequence[Buffer], results: Sequence[Buffer], layers: Mapping[int, Layer]
) -> tuple[list[Buffer], list[Buffer]]:
    """Returns the buffers of the call that has the operands of `stacked_operands`."""
    stacked = list(operands)
    for index, (k, layer) in enumerate(layers.items(), len(operands)):
        count = layer.stack.aval.size // math.prod(operands[k].shape)
        choice = Buffer(index, (), layer.choice.aval.dtype.name)
        stacked[k] = replace(operands[k], stack=Stack(count, choice))
    return stacked, [replace(y, index=y.index + len(layers)) for y in results]


def sliced_buffers(
    operands: Sequence[Buffer], results: Sequence[Buffer]
) -> tuple[tuple[Buffer, ...], tuple[Buffer, ...]]:
    """Undoes `stacked_buffers`."""
    inputs = tuple(replace(x, stack=None) for x in operands)
    return inputs, tuple(replace(y, index=k) for k, y in enumerate(results, len(operands)))


def stacked_plans(
    ranked: Iterator[Plan], twins: Iterator[tuple[Plan, Plan]], operands: Sequence[Buffer]
) -> Iterator[Plan]:
    """Yields the plan for stacks that corresponds to each of the `ranked` plans for slices.

    `twins` has every plan for slices, each with its twin for the stacks among `operands`.
    """
    known: dict[tuple[Launch, ...], Plan] = {}
    for plan in ranked:
        while plan.launches not in known:
            for_slices, for_stacks = next(twins)
            known[for_slices.launches] = for_stacks
        twin = known[plan.launches]
        assert all(map(_reads_its_layers, twin.launches)), "a planner has ignored a stack"
        aliases = tuple((k, result) for k, result in plan.aliases if not operands[k].stack)
        yield replace(plan, launches=twin.launches, scratch=twin.scratch, aliases=aliases)


def _reads_its_layers(launch: Launch) -> bool:
    """Returns whether the launch is given the index of each stack that it is given."""
    buffers = [x.buffer for x in launch.arguments if isinstance(x, Pointer | TensorMap)]
    return all(x.stack.choice in buffers for x in buffers if x.stack)
