"""A convolution's three passes in plain JAX, in the forms that XLA hands to cuDNN and MIOpen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec

from ck_jax._plan.conv.windows import Windows
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.rearrange.geometry import Axis
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.shards import entries, in_auto_axes, mesh_axes, without
from ck_jax._rules.sharding import mesh_of, spans_devices

# `lax.conv_general_dilated`, with its precision and result type chosen.
_Convolve = Callable[..., jax.Array]

_EXACT_TERMS = 1024  # products of two int8 whose sum float32 holds


def multiply(spec: GemmSpec, a: jax.Array, b: jax.Array, out_sharding: Any) -> jax.Array:
    """Returns the accumulator of a spec with windows, from its factors as they are stored."""
    windows = spec.windows
    assert windows is not None
    one_pass = partial(_PASSES[windows.kind], _convolver(spec, a, b), windows)
    shape = spec.accumulator_shape([a.shape, b.shape])
    # With JAX 0.10, XLA's partitioner gets a sharded batch of single images' gradients wrong.
    is_single = math.prod(a.shape[-2 - spec.contracted_batch : -2]) == 1
    adds_image = is_single and math.prod(shape[:-2]) != 1 and spans_devices(jax.typeof(a))

    def batched(a: jax.Array, b: jax.Array) -> jax.Array:
        """Maps over the batch axes, up to those that hold the images of one convolution."""
        if 0 in (*a.shape, *b.shape, *shape):  # these sums keep the factors' varying axes
            return jnp.broadcast_to(
                sum(x.ravel()[:0].sum(dtype=spec.accumulate) for x in (a, b)), shape
            )
        if windows.kind == "weight_gradient":
            if a.ndim - 2 == spec.contracted_batch:
                a, b = _images(a), _images(b)
                if adds_image:
                    a, b = (jnp.concatenate([x, jnp.zeros_like(x)]) for x in (a, b))
                return lax.expand_dims(one_pass(a, b), range(spec.contracted_batch))
        elif all(size == 1 for size in b.shape[:-2]):
            y = one_pass(_images(a), b.reshape(b.shape[-2:]))
            return y.reshape(*a.shape[:-2], *y.shape[1:])
        axes = [None if x.shape[0] == 1 else 0 for x in (a, b)]
        a, b = (x[0] if axis is None else x for x, axis in zip((a, b), axes, strict=True))
        return jax.vmap(batched, axes)(a, b) if 0 in axes else batched(a, b)[None]

    avals = jax.typeof(a), jax.typeof(b)
    mesh = out_sharding.mesh.abstract_mesh if out_sharding else mesh_of(avals)
    if not mesh.explicit_axes:
        return batched(a, b)
    # JAX's own rule takes a sharded batch, and nothing else.
    sharding = out_sharding or NamedSharding(mesh, _partitions(spec, *avals))
    return in_auto_axes(batched, sharding)(a, b)


@dataclass(frozen=True)
class Equation:
    """Gives the `conv_general_dilated` of a pass when it is called, for a checkpoint policy."""

    windows: Windows
    shapes: tuple[tuple[Any, ...], tuple[Any, ...]]  # of the factors
    dtype: str

    def __call__(self) -> JaxprEqn:
        def one_pass(a: jax.Array, b: jax.Array) -> jax.Array:
            kind, b = self.windows.kind, _images(b)
            b = b if kind == "weight_gradient" else b[0]
            return _PASSES[kind](lax.conv_general_dilated, self.windows, _images(a), b)

        factors = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes)
        equations = jax.make_jaxpr(one_pass)(*factors).eqns
        return next(eqn for eqn in equations if eqn.primitive is lax.conv_general_dilated_p)


def _partitions(spec: GemmSpec, a: Any, b: Any) -> PartitionSpec:
    """Shards the batch, and the features or their groups, as the factors do."""
    assert spec.windows is not None
    outer = a.ndim - 2 - spec.contracted_batch
    wishes = [x or y for x, y in zip(entries(a)[:outer], entries(b), strict=False)]
    features = None if spec.windows.kind == "image_gradient" else entries(b)[-1]
    if spec.windows.group_size:
        features = by_groups(
            entries(a)[-1] or entries(b)[-1], spec.windows.groups(b.shape), mesh_of([a, b])
        )
    wishes += [*[None] * (a.ndim - 1 - outer), features]
    along: list[Any] = []
    for entry in wishes:
        along.append(without(entry, tuple(name for taken in along for name in mesh_axes(taken))))
    return PartitionSpec(*along)


def by_groups(entry: Any, groups: int, mesh: Any) -> Any:
    """Returns the entry of a `PartitionSpec` if it gives each device whole groups, or else None."""
    return None if groups % math.prod(mesh.shape[name] for name in mesh_axes(entry)) else entry


def _convolver(spec: GemmSpec, a: jax.Array, b: jax.Array) -> _Convolve:
    if not is_float(spec.accumulate):
        return _tap_by_tap
    is_narrow = max(a.dtype.itemsize, b.dtype.itemsize) < 4
    precision = "default" if spec.tf32 or is_narrow else "highest"

    def convolve(lhs: jax.Array, rhs: jax.Array, *args: Any, **options: Any) -> jax.Array:
        # No library gives a result wider than its operands, and JAX has no gradient for one.
        lhs, rhs = (_widened(x, spec.accumulate) for x in (lhs, rhs))
        return lax.conv_general_dilated(lhs, rhs, *args, **options)

    return partial(convolve, precision=precision)


def _widened(x: jax.Array, dtype: str) -> jax.Array:
    """Casts `x` so that XLA cannot cancel this against an earlier rounding."""
    return x if x.dtype == dtype else lax.optimization_barrier(x).astype(dtype)


def _tap_by_tap(
    image: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int],
    dimension_numbers: Sequence[str],
    feature_group_count: int,
) -> jax.Array:
    """Convolves int8 into int32, which XLA's convolution cannot on a GPU.

    It multiplies in float32, since there XLA also gets some small int8 products wrong.
    """
    spread = lhs_dilation or [1] * len(strides)
    edges = [(*edge, step - 1) for edge, step in zip(padding, spread, strict=True)]
    image = lax.pad(image, image.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    image = image.reshape(*image.shape[:-1], feature_group_count, -1)
    kernel = kernel.mT if dimension_numbers[1].endswith("OI") else kernel
    kernel = kernel.reshape(*kernel.shape[:-1], feature_group_count, -1)
    terms = []
    for tap in np.ndindex(kernel.shape[:-3]):
        axes = zip(tap, kernel.shape, image.shape[1:], strides, rhs_dilation, strict=False)
        pixels = (slice(t * d, size - (taps - 1 - t) * d, s) for t, taps, size, s, d in axes)
        window, weights = image[:, *pixels].astype(jnp.float32), kernel[tap].astype(jnp.float32)
        for first in range(0, len(weights), _EXACT_TERMS):
            own = slice(first, first + _EXACT_TERMS)
            term = jnp.einsum(
                "...gc,cgn->...gn", window[..., own], weights[own], precision="default"
            )
            terms.append(term.astype(jnp.int32))
    return lax.collapse(sum(terms[1:], terms[0]), -2)


def _images(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


def _spatial(x: jax.Array, sizes: Sequence[int]) -> jax.Array:
    return x.reshape(x.shape[0], *sizes, x.shape[-1])


def _numbers(windows: Windows, lhs: str, rhs: str, result: str) -> tuple[str, ...]:
    return tuple(form.replace("*", "DHW"[-len(windows.axes) :]) for form in (lhs, rhs, result))


def _high_padding(axis: Axis) -> int:
    """Returns the least padding after the last pixel. It is negative if no window reaches that."""
    return axis.span(axis.windows) - axis.size - axis.padding


def _cropped(image: jax.Array, axes: Sequence[Axis]) -> tuple[jax.Array, Sequence[Axis]]:
    """Applies any padding that crops, which XLA's CPU convolution gets wrong."""
    image = _spatial(image, [axis.size for axis in axes])
    if all(axis.padding >= 0 and _high_padding(axis) > -axis.stride for axis in axes):
        return image, axes
    edges = [(axis.padding, _high_padding(axis), 0) for axis in axes]
    image = lax.pad(image, image.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    return image, [Axis(x.span(x.windows), x.windows, x.taps, x.stride, x.dilation) for x in axes]


def _forward(
    convolve: _Convolve, windows: Windows, image: jax.Array, kernel: jax.Array
) -> jax.Array:
    image, axes = _cropped(image, windows.axes)

    def padding(axis: Axis) -> tuple[int, int]:
        # cuDNN pads both ends alike, so XLA would copy the image for any other padding.
        low, high = axis.padding, _high_padding(axis)
        return low, low if high <= low < high + axis.stride else max(high, 0)

    output = convolve(
        image,
        kernel.reshape(*(axis.taps for axis in axes), -1, kernel.shape[-1]),
        [axis.stride for axis in axes],
        list(map(padding, axes)),
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=_numbers(windows, "N*C", "*IO", "N*C"),
        feature_group_count=windows.groups(kernel.shape),
    )
    return output.reshape(output.shape[0], windows.count, output.shape[-1])


def _image_gradient(
    convolve: _Convolve, windows: Windows, output: jax.Array, kernel: jax.Array
) -> jax.Array:
    axes, groups = windows.axes, windows.groups(kernel.shape)
    taps, features = [axis.taps for axis in axes], kernel.shape[-1] // groups
    kernel = kernel.reshape(*taps, -1, groups, features).swapaxes(-3, -2)
    edges = [
        (x.span() - 1 - x.padding, x.size + x.padding - (x.windows - 1) * x.stride - 1)
        for x in axes
    ]
    image = convolve(
        _spatial(output, [axis.windows for axis in axes]),
        lax.rev(kernel.reshape(*taps, -1, features), range(len(axes))),
        [1] * len(axes),
        [(max(low, 0), max(high, 0)) for low, high in edges],
        lhs_dilation=[axis.stride for axis in axes],
        rhs_dilation=[axis.dilation for axis in axes],
        dimension_numbers=_numbers(windows, "N*C", "*OI", "N*C"),
        feature_group_count=groups,
    )
    kept = (
        slice(max(-low, 0), max(-low, 0) + x.size) for (low, _), x in zip(edges, axes, strict=True)
    )
    return image[:, *kept].reshape(image.shape[0], windows.pixels, image.shape[-1])


def _weight_gradient(
    convolve: _Convolve, windows: Windows, image: jax.Array, output: jax.Array
) -> jax.Array:
    image, axes = _cropped(image, windows.axes)
    kernel = convolve(
        image,
        _spatial(output, [axis.windows for axis in axes]),
        [axis.dilation for axis in axes],
        [(axis.padding, _high_padding(axis)) for axis in axes],
        rhs_dilation=[axis.stride for axis in axes],
        dimension_numbers=_numbers(windows, "C*N", "I*O", "*NC"),
        batch_group_count=windows.groups(output.shape),
    )
    return kernel.reshape(-1, kernel.shape[-1])


_PASSES = {
    "forward": _forward,
    "image_gradient": _image_gradient,
    "weight_gradient": _weight_gradient,
}
