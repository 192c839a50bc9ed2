"""Windows over an image, and their form in device code (ffi/kernels/rearrange/geometry.h)."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ck_jax._plan.sizes import ceil_div


@dataclass(frozen=True)
class Axis:
    """Tap `t` of window `w` lies on pixel `w * stride + t * dilation - padding`."""

    size: int = 1
    windows: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first pixel; that after the last only decides `windows`

    def span(self, windows: int = 1) -> int:
        """How many pixels this many neighbouring windows reach across."""
        return (windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        """A bound on any position that a kernel computes along the axis, padding included."""
        return self.size + abs(self.padding) + self.span(self.windows + 1)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is just the pixel in its own place."""
        return self == Axis(self.size, self.size)

    @property
    def tap_step(self) -> int:
        """The distance between two taps that can fall on one pixel."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def window_step(self) -> int:
        """The distance between the windows of those two taps."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def overlap(self) -> int:
        """The most windows over one pixel."""
        return min(ceil_div(self.taps, self.tap_step), ceil_div(self.windows, self.window_step))

    def fields(self, window_pitch: int, tap_pitch: int) -> dict[str, Any]:
        """The fields of the C++ `Axis`, in its order."""
        return {
            "size": Divisor(self.size),
            "windows": Divisor(self.windows),
            "taps": Divisor(self.taps),
            "stride": Divisor(self.stride),
            "dilation": self.dilation,
            "padding": self.padding,
            "tap_step": Divisor(self.tap_step),
            "window_step": Divisor(self.window_step),
            "overlap": self.overlap,
            "window_pitch": window_pitch,
            "tap_pitch": tap_pitch,
        }


class Divisor(NamedTuple):
    value: int
    cpp_type: str = "Int"

    @property
    def reciprocal(self) -> int:
        """Packs m and s such that `n * m >> s` is `n // value` for every n below 2**31."""
        shift = 31 + (self.value - 1).bit_length()
        return shift << 32 | ceil_div(1 << shift, self.value)


@dataclass(frozen=True)
class Geometry:
    """One image of shape (depth, height, width, groups, channels), and its columns.

    These are (windows, groups, taps, channels), or with `taps_first` (taps, windows, channels).
    """

    depth: Axis
    height: Axis
    width: Axis
    groups: int
    channels: int
    taps_first: bool

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def image_size(self) -> int:
        return math.prod(axis.size for axis in self.axes) * self.groups * self.channels

    @property
    def patch_size(self) -> int:
        return math.prod(axis.taps for axis in self.axes) * self.groups * self.channels

    @property
    def windows(self) -> int:
        return math.prod(axis.windows for axis in self.axes)

    @property
    def columns_size(self) -> int:
        return self.windows * self.patch_size

    @property
    def overlap(self) -> int:
        """The most windows over one pixel."""
        return math.prod(axis.overlap for axis in self.axes)

    @property
    def padded_size(self) -> int:
        """A bound on the distance from the image's first element to any tap, padding included."""
        pitches = (self.height.size * self.width.size, self.width.size, 1)
        pixels = sum(
            axis.padded_size * pitch for axis, pitch in zip(self.axes, pitches, strict=True)
        )
        return pixels * self.groups * self.channels

    def with_widest_pixels(self) -> "Geometry":
        """The same map, with pixels that always move together joined into one.

        16x16 patches of an RGB image thus become 16x1 patches of 48 channels, which fill vectors.
        """
        width = self.width
        if self.taps_first or self.groups > 1 or width.dilation > 1:
            return self
        joined = math.gcd(width.size, width.taps, width.stride, width.padding)
        size, taps, stride, padding = (
            n // joined for n in (width.size, width.taps, width.stride, width.padding)
        )
        width = Axis(size, width.windows, taps, stride, 1, padding)
        return replace(self, width=width, channels=self.channels * joined)

    def as_constants(self) -> str:
        """A member `geometry()` of a kernel's problem that the compiler evaluates."""
        literals = initializer(self._fields(), "", None)
        return f"static constexpr rearrange::Geometry<Int> geometry() {{\n  return {literals};\n}}"

    def as_arguments(self) -> tuple[str, dict[str, int]]:
        """A member `geometry()` whose text is the same for every geometry, and what it reads."""
        arguments: dict[str, int] = {}
        reads = initializer(self._fields(), "", arguments)
        return (
            f"CK_DEVICE rearrange::Geometry<Int> geometry() const {{\n  return {reads};\n}}",
            arguments,
        )

    def _fields(self) -> dict[str, Any]:
        """The fields of the C++ `Geometry`, in its order."""
        group_pitch = self.patch_size // self.groups
        window_pitch = self.channels if self.taps_first else self.patch_size
        tap_pitch = self.channels
        if self.taps_first:
            tap_pitch *= self.windows
        axes = {}
        for name, axis in (("width", self.width), ("height", self.height), ("depth", self.depth)):
            axes[name] = axis.fields(window_pitch, tap_pitch)
            window_pitch *= axis.windows
            tap_pitch *= axis.taps
        return {
            **dict(reversed(axes.items())),
            "groups": Divisor(self.groups),
            "channels": Divisor(self.channels),
            "group_pitch": group_pitch,
            "image_size": self.image_size,
            "columns_size": self.columns_size,
            "taps_first": self.taps_first,
        }


def initializer(field: Any, name: str, arguments: dict[str, int] | None) -> str:
    """C++ for a field: of literals, or of kernel arguments that this adds to `arguments`."""

    def number(name: str, value: int, cpp_type: str) -> str:
        if arguments is None:
            return str(value).lower()
        arguments[name] = int(value)
        return f"{cpp_type}({name})"

    if isinstance(field, dict):
        prefix, separator = (f"{name}_", ", ") if name else ("", ",\n          ")
        parts = (initializer(value, prefix + key, arguments) for key, value in field.items())
        return f"{{{separator.join(parts)}}}"
    if isinstance(field, Divisor):
        reciprocal = number(f"{name}_reciprocal", field.reciprocal, "i64")
        return f"{{{number(name, field.value, field.cpp_type)}, {reciprocal}}}"
    return number(name, field, "bool" if isinstance(field, bool) else "Int")
