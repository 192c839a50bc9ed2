"""Generates the members of `struct Problem` that give the structs of `kernels/gemm/windows.h`.

Every size is an argument, so one kernel serves all geometries of a rank.
"""

import math
from collections.abc import Sequence
from typing import Any

from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.gemm.windowing import Windowing
from ck_jax._plan.members import Members
from ck_jax._plan.rearrange.geometry import Axis, Divisor, initializer
from ck_jax._plan.sizes import LONGEST_INT32_AXIS, Size


def window_members(problem: GemmProblem, integer: str) -> Members:
    """`pass`, and `windows(batch)`, whose coordinates have the C++ type `integer`."""
    windowing = problem.windowing
    assert windowing
    if windowing.phases > 1:
        members, phase = _stride_phase(problem, windowing, integer)
        members |= Members(constants={"has_own_depths": True})
        value = f"{phase}.windows()"
    else:
        # The image gradient takes the taps backwards.
        is_reversed = windowing.kind == "image_gradient"
        fields = {
            "axes": _axis_fields(windowing.walked, -1 if is_reversed else 1),
            "tap_columns": Divisor(windowing.tap_columns, "int"),
        }
        taps = windowing.columns // windowing.tap_columns
        members, head = _read(fields, "window")
        members |= Members({"columns": windowing.columns, "first_tap": (taps - 1) * is_reversed})
        value = f"{head[:-1]}, int(columns), int(first_tap)}}"
    return members | Members(
        types={"AnyWindows": f"Windows<{integer}, {len(windowing.axes)}>"},
        code=(
            f"static constexpr Pass pass = Pass::{windowing.kind};\n"
            + _method("AnyWindows windows(u32 batch)", integer, value)
        ),
    )


def row_map_members(problem: GemmProblem) -> Members:
    """`stored_row(batch, row)`, if the product's rows are not those of the results."""
    windowing = problem.windowing
    if not (windowing and windowing.moves_rows):
        return Members()
    integer = window_integer(problem)
    if windowing.padded_rows:
        pitch, kept = windowing.padded_rows
        members, value = _read({"pitch": Divisor(pitch), "kept": kept}, "row")
        value = f"PaddedRows{value}"
    else:
        members, value = _stride_phase(problem, windowing, integer)
    method = _method("i64 stored_row(u32 batch, i64 row)", integer, f"{value}.stored_row(row)")
    return members | Members(constants={"moves_rows": True}, code=method)


def window_integer(problem: GemmProblem) -> str:
    """The C++ type that counts windows and pixels, with room for a tile's overhang."""
    windowing = problem.windowing
    assert windowing
    reaches = (axis.padded_size for axis in windowing.axes)
    counts: list[Size] = [windowing.rows, math.prod(axis.size for axis in windowing.axes), *reaches]
    is_small = all(isinstance(count, int) and count < LONGEST_INT32_AXIS for count in counts)
    # Only the Hopper kernel pads rows, and it counts them in 32 bits.
    return "int" if is_small or windowing.padded_rows else "i64"


def _stride_phase(problem: GemmProblem, windowing: Windowing, integer: str) -> tuple[Members, str]:
    fields = {
        "axes": _axis_fields(windowing.axes, 1),
        "lengths": {str(i): Divisor(axis.windows) for i, axis in enumerate(windowing.walked)},
        "tap_columns": Divisor(windowing.tap_columns, "int"),
    }
    members, head = _read(fields, "phase")
    members |= Members({"phase_products": problem.batch_count // windowing.phases})
    name = f"StridePhase<Int, {len(windowing.axes)}>"
    return members, f"{name}{head[:-1]}, int(batch / u32(phase_products))}}"


def _axis_fields(axes: Sequence[Axis], direction: int) -> dict[str, Any]:
    pitches = (math.prod(later.taps for later in axes[i + 1 :]) for i in range(len(axes)))
    return {str(i): axes[i].fields(0, direction * pitch) for i, pitch in enumerate(pitches)}


def _read(fields: dict[str, Any], prefix: str) -> tuple[Members, str]:
    """Makes arguments of the fields, and gives the initializer that reads them."""
    arguments: dict[str, int] = {}
    text = initializer(fields, prefix, arguments)
    return Members(arguments), text


def _method(signature: str, integer: str, value: str) -> str:
    return f"CK_DEVICE {signature} const {{\n  using Int = {integer};\n  return {value};\n}}\n"
