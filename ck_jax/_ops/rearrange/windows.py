"""Checks the arguments that describe the windows, and turns them into axes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from ck_jax._ops.arguments import integer
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._plan.sizes import ceil_div

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def _is_sequence(value: Any) -> bool:
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return hasattr(value, "__len__") and not is_scalar


def positive(name: str, value: Any) -> int:
    number = integer(value, name)
    if number < 1:
        raise ValueError(f"{name} must be at least 1, but got {number}.")
    return number


def per_axis(name: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if _is_sequence(value) else (value,) * rank
    if len(values) != rank:
        raise ValueError(
            f"{name} must have one entry for each of the window's {rank} axes, but got {value!r}."
        )
    return values


def _integers(name: str, values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(integer(value, f"each entry of {name}") for value in values)


def axis_sizes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    sizes = _integers(name, per_axis(name, value, rank))
    if min(sizes) < 1:
        raise ValueError(f"{name} must be at least 1 along every axis, but got {value!r}.")
    return sizes


def window_sizes(window: Any) -> tuple[int, ...]:
    if not _is_sequence(window):
        raise TypeError(
            f"window must be a tuple with one size for each spatial axis, such as (3,) or (3, 3), "
            f"but got {window!r}."
        )
    if not 1 <= len(window) <= 3:
        raise ValueError(f"window must have 1, 2 or 3 sizes, but got {window!r}.")
    return axis_sizes("window", window, len(window))


def spatial_sizes(spatial_shape: Any, rank: int) -> tuple[int, ...]:
    if not _is_sequence(spatial_shape):
        raise TypeError(
            f"spatial_shape must be a tuple of {rank} sizes, but got {spatial_shape!r}."
        )
    sizes = _integers("spatial_shape", per_axis("spatial_shape", spatial_shape, rank))
    if min(sizes) < 0:
        raise ValueError(f"spatial_shape must not be negative, but got {spatial_shape!r}.")
    return sizes


def _low_and_high(entry: Any, padding: Padding, axis: Axis) -> tuple[int, int]:
    if isinstance(padding, str):
        if padding.upper() == "VALID":
            return 0, 0
        if padding.upper() == "SAME":
            total = max(axis.span(ceil_div(axis.size, axis.stride)) - axis.size, 0)
            return (total // 2, total - total // 2) if axis.size else (0, 0)
    return padding_pair(entry, padding)


def padding_pair(entry: Any, padding: Padding) -> tuple[int, int]:
    """Returns the zeros before and after one axis, from its `entry` in numeric `padding`."""
    if not isinstance(padding, str) and (not _is_sequence(entry) or len(entry) == 2):
        low, high = _integers("padding", entry if _is_sequence(entry) else (entry, entry))
        return low, high
    raise ValueError(
        "padding must be 'VALID', 'SAME', an int, or one int or (low, high) pair for each axis, "
        f"but got {padding!r}."
    )


def window_axes(
    spatial_shape: Sequence[int],
    window: Sequence[int],
    strides: int | Sequence[int],
    dilation: int | Sequence[int],
    padding: Padding,
) -> tuple[Axis, ...]:
    """As in `lax`, negative padding crops, and a window larger than the image fits nowhere."""
    rank = len(window)
    axes = []
    for size, taps, stride, spacing, entry in zip(
        spatial_shape,
        window,
        axis_sizes("strides", strides, rank),
        axis_sizes("dilation", dilation, rank),
        per_axis("padding", padding, rank),
        strict=True,
    ):
        axis = Axis(size, 1, taps, stride, spacing if taps > 1 else 1)
        low, high = _low_and_high(entry, padding, axis)
        windows = max((low + size + high - axis.span()) // stride + 1, 0)
        stride = stride if windows > 1 else min(stride, axis.span())  # plans scale with the stride
        axes.append(Axis(size, windows, taps, stride, axis.dilation, low))
    return tuple(axes)
