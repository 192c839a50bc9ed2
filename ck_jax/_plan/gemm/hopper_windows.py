"""Describes a convolution's factors to Hopper's TMA, for `kernels/gemm/hopper/window_boxes.h`."""

import math
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.hopper_operands import Factor, matrix_number, tma_members
from ck_jax._plan.gemm.hopper_tiling import STAGE_DEPTH_BYTES, Configuration
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.gemm.window_members import window_members
from ck_jax._plan.gemm.windowing import INSTRUCTION_DEPTH, Windowing
from ck_jax._plan.launch import Im2colMap, TensorMap
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import Size, ceil_div, product, typical
from ck_jax._programs.dtypes import CPP_TYPES, HALVES

_ELEMENT_BYTES = 2
BLOCK_CHANNELS = STAGE_DEPTH_BYTES // _ELEMENT_BYTES

# The limits of im2col mode. The bits of a corner, and of a tap's distance, depend on the rank.
_LONGEST_STRIDE = 8
_COORDINATE_BITS = {1: 16, 2: 8, 3: 5}

# On an H200, TMA fills a box's missing columns at 0.017 us for each column and step: 3 features
# took 111 us, and 32 took 47. So many repay a launch that pads the weights.
_MANY_ZEROS = 200


def tma_takes_windows(problem: GemmProblem) -> bool:
    """Whether the geometry is within the limits of TMA's im2col mode."""
    windowing = problem.windowing
    assert windowing
    limit = 1 << _COORDINATE_BITS[len(windowing.axes)]
    lower, upper = _corners(windowing)
    distances = (
        axis.span() - 1 - axis.padding - corner
        for phases, corner in zip(windowing.phase_axes, lower, strict=True)
        for axis in phases
    )
    # A box runs on into the next group's channels, or the next product's images. Zeros in the
    # other factor would not cancel an infinity there, so no instruction may reach that far.
    groups = problem.batch[-1]
    is_alone = problem.batch_count == windowing.phases * groups
    if windowing.sums_taps:
        is_clean = groups == 1 or windowing.channels == windowing.multiplied_columns
    else:
        is_clean = _matrices(problem.a) == 1
    is_in_place = problem.a.is_aligned and problem.b[0].is_aligned
    return (
        problem.spec.multiply in HALVES
        and is_clean
        and (groups == 1 or (is_alone and is_in_place))
        and all(axis.stride <= _LONGEST_STRIDE for axis in windowing.walked)
        and all(-limit // 2 <= corner < limit // 2 for corner in (*lower, *upper))
        and max(distances) < limit
        and typical(problem.m * windowing.phases) < 2**31
    )


def kernel_padding(problem: GemmProblem, arch: Architecture, config: Configuration) -> int:
    """Returns the columns to add to a copy of the weights so that they fill their boxes, or 0."""
    windowing, kernel = problem.windowing, problem.b[0]
    if not windowing or windowing.kind != "forward" or problem.batch[-1] != 1:
        return 0
    missing = -typical(problem.n) % math.gcd(config.tile_n, 64)
    tiles = config.tiling.grid(problem)[0] * typical(problem.batch_count)
    steps = ceil_div(tiles, arch.cores) * typical(problem.k) // BLOCK_CHANNELS
    is_costly = missing * steps >= _MANY_ZEROS * config.splits * config.cluster_k
    # A wider tile's products hide the zeros: 80 features took 24 us either way.
    return missing if (is_costly and config.tile_n <= 64) or not kernel.is_aligned else 0


def window_tma_members(
    problem: GemmProblem, a: Factor, b: Factor, config: Configuration
) -> Members:
    """Returns the tensor maps of a convolution's two factors, and the geometry of its windows."""
    windowing = problem.windowing
    assert windowing
    members = window_members(problem, "int") | _image_members(problem, windowing, a, config)
    if windowing.sums_taps and config.splits * config.cluster_k > 1:
        members |= Members(constants={"has_own_depths": True})  # no zeros follow the last tap
    if windowing.sums_taps and (spare := windowing.tap_columns - windowing.multiplied_columns):
        members |= Members(constants={"padding_instructions": spare // INSTRUCTION_DEPTH})
    if windowing.shares_pixels:
        width = windowing.walked[-1]
        members |= Members(constants={"sharing_taps": width.taps, "tap_shift": width.dilation})
    dense = tma_members("b", b, config.tile_n, sharers=config.cluster_m)
    return members | (_kernel_members(problem, b, dense) if windowing.sums_taps else dense)


def _corners(windowing: Windowing) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where the first window starts, and how far past the last pixel the last one does."""
    lower = tuple(min(-axis.padding for axis in phases) for phases in windowing.phase_axes)
    upper = tuple(
        first + (axis.windows - 1) * axis.stride - (axis.size - 1)
        for first, axis in zip(lower, windowing.walked, strict=True)
    )
    return lower, upper


def _image_members(
    problem: GemmProblem, windowing: Windowing, a: Factor, config: Configuration
) -> Members:
    (image,), axes, groups = a.matrices, windowing.walked[::-1], problem.batch[-1]
    lower, upper = _corners(windowing)
    box = config.tiling.tile_m + config.tiling.halo if a.k_major else BLOCK_CHANNELS
    pixels = [axis.size for axis in axes]
    pitch = image.row_stride * _ELEMENT_BYTES
    tensor = Im2colMap(
        image.buffer,
        _ELEMENT_BYTES,
        sizes=(groups * image.columns, *pixels, windowing.images * _matrices(image)),
        byte_strides=tuple(pitch * math.prod(pixels[:i]) for i in range(len(pixels) + 1)),
        box=(BLOCK_CHANNELS, box // config.cluster_n),
        swizzle_bytes=STAGE_DEPTH_BYTES,
        lower_corner=lower[::-1],
        upper_corner=upper[::-1],
        window_strides=tuple(axis.stride for axis in axes),
    )
    corners = {f"lower_corner{i}": corner for i, corner in enumerate(lower)}
    listed = ", ".join(f"int({name})" for name in corners)
    return _map_method("a", image, groups, windowing.images, f"{{{listed}}}, ") | Members(
        arguments={"a_tensor0": tensor, **corners},
        constants={"a_box": box},
        types={"A": CPP_TYPES[a.dtype], "AMap": _map_type("WindowBoxMap", windowing, a)},
    )


def _kernel_members(problem: GemmProblem, b: Factor, dense: Members) -> Members:
    """Returns the weights' map, with one matrix for each tap. Its boxes are those of `dense`."""
    windowing, (kernel,), groups = problem.windowing, b.matrices, problem.batch[-1]
    whole = dense.arguments["b_tensor0"]
    assert windowing and isinstance(whole, TensorMap)
    taps = math.prod(axis.taps for axis in windowing.axes)
    channels, pitch = kernel.rows // taps, kernel.row_stride * _ELEMENT_BYTES
    tensor = replace(
        whole,
        sizes=(groups * kernel.columns, channels, taps * _matrices(kernel)),
        byte_strides=(pitch, channels * pitch),
    )
    return _map_method("b", kernel, groups, taps) | Members(
        arguments={"b_tensor0": tensor},
        constants=dense.constants,
        types={"B": CPP_TYPES[b.dtype], "BMap": _map_type("KernelBoxMap", windowing, b)},
    )


def _matrices(matrix: Matrix) -> Size:
    """Counts the matrices in its buffer, with all groups taken as one."""
    return product(matrix.buffer.shape[:-3])


def _map_type(name: str, windowing: Windowing, factor: Factor) -> str:
    return f"hopper::{name}<{len(windowing.axes)}, {str(factor.k_major).lower()}>"


def _map_method(name: str, matrix: Matrix, groups: Size, count: Size, fields: str = "") -> Members:
    """Returns `name_map(Index<0>, batch)`. A matrix takes `count` places on the map's last axis."""
    number = matrix_number(matrix, layer="0")
    first, group = "number", "0"
    if groups != 1:
        last = f"u32(batch_size{len(matrix.batch_strides) - 1})"
        first, group = f"number / {last}", f"number % {last}"
    return Members(
        arguments={f"{name}_count": count, f"{name}_columns": matrix.columns},
        code=(
            f"CK_DEVICE {name.upper()}Map {name}_map(Index<0>, u32 batch) const {{\n"
            f"  const u32 number = {number};\n"
            f"  return {{{name}_tensor0, windows(batch), {fields}"
            f"int({first} * {name}_count), int({group} * {name}_columns)}};\n}}\n"
        ),
    )
