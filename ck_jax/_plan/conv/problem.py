"""What convolution planners receive: one pass, as an implicit GEMM with windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ck_jax._plan.conv.windows import Pass
from ck_jax._plan.gemm.permuted import with_permutations
from ck_jax._plan.gemm.problem import GemmProblem, dense_matrix, gemm_problem
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.launch import Buffer
from ck_jax._plan.rearrange.geometry import Axis, Geometry
from ck_jax._plan.sizes import Size, product


@dataclass(frozen=True)
class ConvProblem:
    """One pass of a convolution of C channels to N features, in G groups. Channels are last.

    In `gemm`, the factors are the arrays as they are stored, and M, N and K are those of the
    implicit product. All else there is as for any GEMM. For each entry of `gemm.batch`:

        image   (images * pixels, C)
        kernel  (taps * C / G, N)
        output  (images * windows, N)

        kind             a       b       M                 N  K
        forward          image   kernel  images * windows  N  taps * C / G
        image_gradient   output  kernel  images * pixels   C  taps * N / G
        weight_gradient  image   output  taps * C / G      N  images * windows

    Images are part of M unless the epilogue tells them apart, as a time embedding does. They are
    then entries of the batch, as is an axis along which `vmap` gives each its own kernel.
    """

    kind: Pass
    geometry: Geometry  # the forward's in every pass; its `channels` are those of one group
    features: int  # of one group
    images: Size
    gemm: GemmProblem  # it has no gating and no scales
    is_transposed_after: bool = False  # by XLA, which can apply the epilogue on the way

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.geometry.axes)

    @property
    def is_pointwise(self) -> bool:
        """Whether each window is the pixel in its own place, so that `gemm` is the whole pass."""
        return all(axis.is_pointwise for axis in self.geometry.axes) and self.geometry.groups == 1


def conv_problem(
    spec: GemmSpec, operands: Sequence[Buffer], results: Sequence[Buffer]
) -> ConvProblem:
    """Describes a call whose spec has windows."""
    windows, (a, b, *others) = spec.windows, operands
    assert windows is not None
    shapes, count = windows.as_matrices(a.shape, b.shape), spec.contracted_batch
    if count:
        shapes = [
            (*s[: -2 - count], *[1] * count, product(s[-2 - count : -1]), s[-1]) for s in shapes
        ]
    implicit = [replace(x, shape=shape) for x, shape in zip((a, b), shapes, strict=True)]
    gemm = with_permutations(gemm_problem(spec, [*implicit, *others], results))

    is_weight_gradient = windows.kind == "weight_gradient"
    rows = windows.pixels if windows.kind == "image_gradient" else windows.count
    images = (gemm.k if is_weight_gradient else gemm.m) // rows
    stored_a, stored_b = (
        dense_matrix(replace(x, shape=(*matrix.buffer.shape[:-2], n * x.shape[-2], x.shape[-1])))
        for x, matrix, n in (
            (a, gemm.a, images),
            (b, gemm.b[0], images if is_weight_gradient else 1),
        )
    )
    channels = gemm.n if windows.kind == "image_gradient" else a.shape[-1]
    features, groups = b.shape[-1], windows.groups(b.shape)
    assert isinstance(channels, int) and isinstance(features, int)
    depth, height, width = (Axis(), Axis(), *windows.axes)[-3:]
    return ConvProblem(
        windows.kind,
        Geometry(depth, height, width, groups, channels // groups, taps_first=False),
        features // groups,
        images,
        replace(gemm, a=stored_a, b=(stored_b,)),
        windows.channels_first,
    )
