"""A convolution's three passes as float64 loops over its taps, and what tests compare with them."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np
from support import assert_close, f64, random_array, run

import ck_jax as ck


@dataclass(frozen=True)
class Case:
    """A convolution with channels last. Each option has an entry for each spatial axis."""

    image: tuple[int, ...]  # (images, *spatial, C)
    window: tuple[int, ...]
    features: int
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int = 1

    @classmethod
    def of(cls, image, window, features, strides=1, dilation=1, padding=0, groups=1):
        """As the constructor, but an int serves every axis."""
        strides, dilation, padding = (
            (x,) * len(window) if isinstance(x, int) else x for x in (strides, dilation, padding)
        )
        padding = tuple((x, x) if isinstance(x, int) else x for x in padding)
        return cls(image, window, features, strides, dilation, padding, groups)

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("strides", "dilation", "padding", "groups")}

    @property
    def kernel(self):
        return (*self.window, self.image[-1] // self.groups, self.features)

    @property
    def output(self):
        axes = zip(
            self.image[1:-1], self.window, self.strides, self.dilation, self.padding, strict=True
        )
        counts = (max((n + sum(p) - (w - 1) * d - 1) // s + 1, 0) for n, w, s, d, p in axes)
        return (self.image[0], *counts, self.features)

    def arrays(self, dtype="float32"):
        """A random image, kernel and cotangent."""
        shapes = self.image, self.kernel, self.output
        return [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def passes(self, image, kernel, cotangent):
        """The output, the image's gradient and the kernel's."""
        x, w, dy = f64([image, kernel, cotangent])
        y, dx, dw = (np.zeros(shape) for shape in (self.output, self.image, self.kernel))
        channels, features = self.kernel[-2], self.features // self.groups
        for tap, group in itertools.product(np.ndindex(self.window), range(self.groups)):
            windows, pixels = [], []
            for k, (size, count) in enumerate(
                zip(self.image[1:-1], self.output[1:-1], strict=True)
            ):
                at = (
                    np.arange(count) * self.strides[k]
                    + tap[k] * self.dilation[k]
                    - self.padding[k][0]
                )
                windows.append(np.flatnonzero((at >= 0) & (at < size)))
                pixels.append(at[windows[-1]])
            own, made = (slice(group * n, (group + 1) * n) for n in (channels, features))
            read, written = (
                (slice(None), *np.ix_(*pixels), own),
                (slice(None), *np.ix_(*windows), made),
            )
            y[written] += x[read] @ w[tap][:, made]
            dx[read] += dy[written] @ w[tap][:, made].T
            dw[tap][:, made] = np.tensordot(x[read], dy[written], [range(x.ndim - 1)] * 2)
        return y, dx, dw

    def conv(self, image, kernel, **options):
        return ck.conv(image, kernel, **self.options, **options)

    def plain(self, image, kernel):
        """The same in plain JAX. XLA's own padding is wrong where it crops."""
        axes = "DHW"[-len(self.window) :]
        image = jax.lax.pad(
            image, image.dtype.type(0), [(0, 0, 0), *((*p, 0) for p in self.padding), (0, 0, 0)]
        )
        return jax.lax.conv_general_dilated(
            image,
            kernel,
            self.strides,
            "VALID",
            rhs_dilation=self.dilation,
            dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            feature_group_count=self.groups,
            precision="highest",
        )


def step_of(case, **options):
    def step(image, kernel, cotangent):
        output, pull = jax.vjp(lambda *xs: case.conv(*xs, **options), image, kernel)
        return output, *pull(cotangent)

    return step


def assert_passes(case, dtype="float32", calls=3):
    """Each element of the three passes is the loops'. `calls` of them must be kernels."""
    step, arrays = step_of(case, precision="highest"), case.arrays(dtype)
    expected, magnitudes = case.passes(*arrays), case.passes(*map(np.abs, f64(arrays)))
    names = "output", "image gradient", "weight gradient"
    for y, z, size, name in zip(
        run(step, *arrays, calls=calls), expected, magnitudes, names, strict=True
    ):
        assert y.dtype == dtype
        assert_close(y, z, magnitude=size, what=f"{name} of {case}")
