"""What a planner hands to the runtime: launches over the buffers of one custom call."""

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.sizes import Size, typical
from ck_jax._programs.dtypes import STORED_TYPES

MOST_BLOCKS_YZ = 65535  # along a grid's second and third axes


@dataclass(frozen=True)
class Stack:
    """Says that a buffer holds `layers` arrays, of which the integer in `choice` picks one."""

    layers: int
    choice: "Buffer"


@dataclass(frozen=True)
class Buffer:
    """A dense row-major array of the call. `index` runs over operands, results, then scratch."""

    index: int
    shape: tuple[Size, ...]  # in a stack, of one layer
    dtype: str
    stack: Stack | None = field(default=None, repr=False)  # only a GEMM's operand has one

    @property
    def layers(self) -> int:
        return self.stack.layers if self.stack else 1


@dataclass(frozen=True)
class Pointer:
    """The address of a buffer, as a pointer to `dtype` if that is not the buffer's own."""

    buffer: Buffer
    writable: bool = False
    dtype: str | None = None


@dataclass(frozen=True)
class TensorMap:
    """A descriptor for Hopper's TMA, encoded at the launch. Dimensions: fastest first."""

    buffer: Buffer
    element_bytes: int
    sizes: tuple[Size, ...]
    byte_strides: tuple[Size, ...]  # of every dimension but the first
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    byte_offset: Size = 0


@dataclass(frozen=True)
class Im2colMap(TensorMap):
    """A descriptor of (channels, *pixels, images), whose `box` is (channels, windows).

    On each spatial axis, windows start from `lower_corner` to `upper_corner` past the last pixel.
    """

    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    window_strides: tuple[int, ...] = ()


Argument: TypeAlias = Pointer | TensorMap | Size | float


@dataclass(frozen=True)
class Launch:
    """One kernel launch. Its only parameter is a struct of `arguments`, in order.

    Pointers, sizes (as i64) and floats (as f64) take 8 bytes each. Tensor maps take 128, aligned to
    128, and come first.
    """

    name: str
    source: str
    arguments: tuple[Argument, ...]
    grid: tuple[Size, Size, Size]  # in blocks; on the CPU, tasks. An empty grid launches nothing
    block: int
    shared_bytes: int = 0  # dynamic shared memory
    cluster: int = 1  # blocks per cluster along x, on sm_90 and later
    overlaps: bool = False  # may start early, and calls `await_previous_kernel` before any access


@dataclass(frozen=True)
class Plan:
    """The launches of one custom call, in stream order."""

    launches: tuple[Launch, ...]
    scratch: tuple[Buffer, ...] = ()  # uninitialised; their indices follow the results'
    aliases: tuple[tuple[int, int], ...] = ()  # (operand, result) positions that share memory
    slower_than_xla: str | None = None  # why `auto` should not use this plan
    unless_it_spills: bool = False  # the next plan is better if this one's registers spill
    chosen_because: str | None = field(default=None, repr=False)  # if `explain` should say so
    # Pairs of an operand that no launch reads, and another of its type to pass in its place. XLA
    # then need not compute the first.
    stand_ins: tuple[tuple[int, int], ...] = field(default=(), repr=False)


def launchable(plans: Iterable[Plan], arch: Architecture) -> Iterator[Plan]:
    """Yields the plans whose grids the GPU can hold, and raises if that leaves none of them.

    The handler checks each grid again, since some sizes are known only at the launch.
    """

    def fits(launch: Launch) -> bool:
        x, y, z = map(typical, launch.grid)
        return x <= arch.most_blocks(launch.block) and max(y, z) <= MOST_BLOCKS_YZ

    outcomes = set()
    for plan in plans:
        outcomes.add(is_held := arch.vendor == "cpu" or all(map(fits, plan.launches)))
        if is_held:
            yield plan
    if outcomes == {False}:
        raise UnsupportedError("there are more tiles than one launch can hold")


def float_bits(value: float) -> int:
    """A float argument as the i64 that the handler packs."""
    return struct.unpack("q", struct.pack("d", value))[0]


def _declaration(name: str, argument: Argument) -> str:
    if isinstance(argument, Pointer):
        element = STORED_TYPES[argument.dtype or argument.buffer.dtype]
        return f"{'' if argument.writable else 'const '}{element}* {name};"
    if isinstance(argument, TensorMap):
        return f"TensorMap {name};"
    return f"{'f64' if isinstance(argument, float) else 'i64'} {name};"


def _constant(name: str, value: int | bool) -> str:
    if isinstance(value, bool):
        return f"static constexpr bool {name} = {str(value).lower()};"
    return f"static constexpr {'int' if abs(value) < 2**31 else 'i64'} {name} = {value};"


def definition(
    name: str,
    arguments: Mapping[str, Argument],
    constants: Mapping[str, int | bool],
    types: Mapping[str, str],
    members: str,
    nested: str = "",
) -> str:
    """Returns a C++ struct, with no semicolon after it. The arguments are as in `instantiate`."""
    lines = [
        *nested.splitlines(),
        *(f"using {alias} = {value};" for alias, value in types.items()),
        *(_constant(*item) for item in constants.items()),
        *(_declaration(*item) for item in arguments.items()),
        *members.splitlines(),
    ]
    body = "\n".join(f"  {line}".rstrip() for line in lines)
    return f"struct {name} {{\n{body}\n}}"


def instantiate(
    name: str,
    header: str,
    template: str,
    *,
    arguments: Mapping[str, Argument],
    grid: Sequence[Size],
    block: int,
    constants: Mapping[str, int | bool] | None = None,
    types: Mapping[str, str] | None = None,
    members: str = "",
    nested: str = "",
    blocks_per_core: int = 1,
    shared_bytes: int = 0,
    cluster: int = 1,
    overlaps: bool = False,
) -> Launch:
    """A launch of the function `template` of `header` on a generated `struct Problem`.

    The struct holds `arguments` as fields, `constants` as constexpr members, `types` as aliases,
    and `nested` and `members` verbatim, before and after those. A template reads `problem.width`
    whether that is an argument or a constant, so the planner alone decides what is compiled in.
    `blocks_per_core` caps the registers so that that many blocks fit one multiprocessor.
    """
    fields = dict(sorted(arguments.items(), key=lambda item: not isinstance(item[1], TensorMap)))
    problem = definition("Problem", fields, constants or {}, types or {}, members, nested)
    source = (
        f'#include "{header}"\n\nnamespace ck {{\n{problem};\n'
        f"}}  // namespace ck\n\nCK_KERNEL({name}, {template}, {block}, {blocks_per_core})\n"
    )
    x, y, z = (*grid, 1, 1)[:3]
    values = tuple(fields.values())
    return Launch(name, source, values, (x, y, z), block, shared_bytes, cluster, overlaps)
