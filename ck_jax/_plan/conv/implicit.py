"""Plans a pass of a convolution on the GEMM's main loops, whose loaders take the windows."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.conv.problem import ConvProblem
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.tiled import tiled_plans
from ck_jax._plan.gemm.windowing import Windowing
from ck_jax._plan.launch import Plan
from ck_jax._plan.rearrange.geometry import Axis

_SLOWER = "only the portable kernel takes this convolution, and the vendor's library is faster"


def implicit_plans(problem: ConvProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields the portable loop's plans, which serve any geometry on any GPU."""
    if is_supported(gemm := implicit_gemm(problem)):
        for plan in tiled_plans(gemm, arch):
            yield replace(plan, slower_than_xla=_SLOWER)


def implicit_gemm(problem: ConvProblem) -> GemmProblem:
    """Returns the GEMM whose batch runs over stride phases, the problem's own batch and groups."""
    gemm, geometry, images = problem.gemm, problem.geometry, problem.images
    a, groups = gemm.a, geometry.groups
    if problem.kind != "image_gradient":
        geometry = geometry.with_widest_pixels()
        a = _with_rows_joined(a, geometry.channels // problem.geometry.channels)
    axes = list(geometry.axes)
    while len(axes) > 1 and axes[0].is_pointwise:
        images *= axes.pop(0).size
    if problem.kind != "image_gradient" and axes[0].stride > 1 and _is_tiling(axes[0]):
        # Each row of patches is an image of its own, which frees it from TMA's limit on strides.
        images *= axes[0].windows
        axes[0] = Axis(axes[0].stride, 1, axes[0].taps, 1, axes[0].dilation)

    channels = problem.features if problem.kind == "image_gradient" else geometry.channels
    windowing = Windowing(problem.kind, tuple(axes), images, channels, channels)
    grouped = replace(
        gemm,
        batch=(windowing.phases, *gemm.batch, groups),
        n=gemm.n // groups,
        a=_in_groups(a, groups),
        b=(_in_groups(gemm.b[0], groups),),
        operands=tuple(_in_groups(matrix, groups) for matrix in gemm.operands),
        results=tuple(_in_groups(matrix, groups) for matrix in gemm.results),
    )
    return with_windowing(grouped, windowing)


def with_windowing(gemm: GemmProblem, windowing: Windowing) -> GemmProblem:
    """Returns the GEMM with the M and K that these windows give."""
    sizes = (windowing.rows, windowing.columns)
    m, k = sizes if windowing.sums_taps else sizes[::-1]
    return replace(gemm, m=m, k=k, windowing=windowing)


def _is_tiling(axis: Axis) -> bool:
    """Whether each window has its own equal part of the axis."""
    is_divided = not axis.padding and axis.size == axis.windows * axis.stride
    return is_divided and axis.span() <= axis.stride


def _with_rows_joined(matrix: Matrix, count: int) -> Matrix:
    *batch, rows, columns = matrix.buffer.shape
    rows, columns = rows // count, columns * count
    buffer = replace(matrix.buffer, shape=(*batch, rows, columns))
    return replace(matrix, buffer=buffer, rows=rows, columns=columns, row_stride=columns)


def _in_groups(matrix: Matrix, groups: int) -> Matrix:
    """Adds a first batch axis that broadcasts, and a last one that takes runs of the columns."""
    *batch, rows, width = matrix.buffer.shape
    count = groups if matrix.columns != 1 else 1
    columns = matrix.columns // count
    return replace(
        matrix,
        buffer=replace(matrix.buffer, shape=(1, *batch, count, rows, width // count)),
        columns=columns,
        batch_strides=(0, *matrix.batch_strides, columns if count > 1 else 0),
    )


def is_supported(gemm: GemmProblem) -> bool:
    """Whether 32 bits count its taps, and its epilogue can run in groups and on moved rows."""
    program, windowing = gemm.spec.epilogue, gemm.windowing
    assert windowing
    # A stride phase divides by its taps with a short reciprocal.
    blocks = windowing.columns // min(windowing.tap_columns, 64)
    divisor = max(axis.taps for axis in windowing.walked) if windowing.phases > 1 else 1
    if max(windowing.columns + 1024, blocks * divisor) >= 2**31:
        return False
    if gemm.batch[-1] != 1 and program.whole_axes - {-2}:
        return False
    reduced = (gemm.reduced_axis(i) for i, result in enumerate(program.results) if result.summed)
    if windowing.moves_rows and -1 in reduced:
        return False
    is_renumbered = gemm.batch[-1] != 1 or windowing.moves_rows
    return not (is_renumbered and program.gathered)
