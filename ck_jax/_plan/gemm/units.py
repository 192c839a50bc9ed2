"""The matrix units of each chip, as data, and the choice of one for a problem.

`arch/matrix_unit.h` defines the units themselves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.dpp import select_dpp_tile
from ck_jax._plan.gemm.problem import GemmProblem
from ck_jax._plan.sizes import typical
from ck_jax._programs.dtypes import CPP_TYPES, bits


@dataclass(frozen=True)
class Unit:
    """One way for a wave to multiply a (rows x depth) tile by a (depth x columns) tile."""

    kind: Literal["mfma", "wmma", "dpp", "mma_sync", "multiply_add"]
    cpp_type: str
    a: str  # the types to which the matrices are converted
    b: str
    rows: int
    columns: int
    depth: int
    k_per_lane: int  # the values of K that a lane supplies
    drops_low_bits: bool = False  # long sums must be carried on in float32 outside the unit


# The depths of the 16x16 instructions, deepest first. "tf32" is AMD's xf32.
_MFMA_DEPTHS: dict[str, dict[str, tuple[int, ...]]] = {
    "cdna2": {"float16": (16,), "bfloat16": (16,), "int8": (16,)},
    "cdna3": {"float16": (16,), "bfloat16": (16,), "int8": (32,), "float8": (32,), "tf32": (8,)},
    "cdna4": {"float16": (32,), "bfloat16": (32,), "int8": (64, 32), "float8": (32,)},
}
_MFMA_WIDE_DEPTHS = {"float32": (4,), "float64": (4,)}

_OCP = ("float8_e4m3fn", "float8_e5m2")
_FNUZ = ("float8_e4m3fnuz", "float8_e5m2fnuz")

# Up to here WMMA would spend most of its 16 rows on padding.
_RDNA3_DPP_ROWS = 8


def matrix_unit(problem: GemmProblem, arch: Architecture, *, any_shape: bool = False) -> Unit:
    """Returns the unit for the problem's matrices. With `any_shape`, their sizes have no say."""
    spec = problem.spec
    kind = a = b = spec.multiply
    if kind == "float8":
        a, b = problem.a.dtype, problem.b[0].dtype
        if not {a, b} <= set(_fp8_types(arch)):
            # Both types hold every fp8 value, but gfx90a's MFMA flushes float16's subnormals.
            kind = a = b = "float16" if arch.family == "rdna2" else "bfloat16"
    m, n = (1024, 1024) if any_shape else (typical(problem.m), typical(problem.n))
    has_few_rows = arch.family == "rdna3" and m <= _RDNA3_DPP_ROWS
    if kind == "float16" and (arch.family == "rdna2" or has_few_rows):
        rows, columns = select_dpp_tile(kind, m, n, arch)
        return Unit("dpp", f"Dpp<{rows}, {columns}>", a, b, rows, columns, 2, 2)
    return unit_for(kind, a, b, arch, tf32=spec.tf32, blocks=spec.sum_blocks)


def unit_for(
    kind: str, a: str, b: str, arch: Architecture, *, tf32: bool, blocks: Sequence[int] = ()
) -> Unit:
    """Returns the unit, other than `Dpp`, for matrices of types `a` and `b`.

    `kind` is as `GemmSpec.multiply`. The unit's depth divides the `blocks` of any scales.
    """
    if kind == "float32" and tf32 and (arch.vendor == "nvidia" or arch.family == "cdna3"):
        kind = "tf32"
    types = f"{CPP_TYPES[a]}, {CPP_TYPES[b]}"
    if arch.vendor == "nvidia" and kind != "float32":
        rows, depth = 8 if kind == "float64" else 16, 256 // bits(a)
        cpp_type = f"MmaSync<{types}>"
        return Unit("mma_sync", cpp_type, a, b, rows, 8, depth, depth // 4, kind == "float8")
    if arch.family in _MFMA_DEPTHS:
        depths = (_MFMA_DEPTHS[arch.family] | _MFMA_WIDE_DEPTHS)[kind]
        depth = next(depth for depth in depths if all(block % depth == 0 for block in blocks))
        return Unit("mfma", f"Mfma<{types}, {depth // 4}>", a, b, 16, 16, depth, depth // 4)
    if arch.family in ("rdna3", "rdna4") and bits(a) <= 16:
        return Unit("wmma", f"Wmma<{types}>", a, b, 16, 16, 16, 16 if arch.family == "rdna3" else 8)
    depth = 2 if kind == "float64" else 4
    cpp_type = f"MultiplyAdd<{CPP_TYPES[a]}>"
    return Unit("multiply_add", cpp_type, a, b, arch.wave_size // 8, 8, depth, depth)


def _fp8_types(arch: Architecture) -> tuple[str, ...]:
    """The fp8 types that the chip's matrix unit reads."""
    if arch.family == "cdna3":
        return _FNUZ
    if arch.family in ("cdna4", "rdna4", "hopper", "blackwell") or arch.name == "sm_89":
        return _OCP
    return ()
