"""GEMM calls described below the public op, with their float64 oracle.

They reach the portable kernel whatever other kernel would be preferred, in any of its tilings.
"""

import itertools
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ck_jax as ck
from ck_jax import _backend
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.gemm.problem import gemm_problem
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.gemm.streaming import streaming_plan
from ck_jax._plan.gemm.streaming_costs import estimated_time
from ck_jax._plan.gemm.streaming_layout import Stream
from ck_jax._plan.gemm.tiled import tiled_plan, tiled_plans
from ck_jax._plan.gemm.tiling import wave_tiling
from ck_jax._plan.gemm.units import matrix_unit
from ck_jax._plan.launch import Buffer
from ck_jax._programs.program import Builder, Node, Result
from ck_jax._rules.primitives import bind
from support import assert_close, f64, has_hopper, launches, random_array, run


def skip_on_the_cpu(arch):
    if arch.vendor == "cpu":
        pytest.skip("this kernel is for GPUs and the emulator")


@dataclass(frozen=True)
class TiledGemm(Gemm):
    tile: tuple[int, int] | str = "best"  # or "general"

    def plans(self, operands, results, arch):
        skip_on_the_cpu(arch)
        problem = gemm_problem(self.spec, operands, results)
        if self.tile == "best":
            yield from tiled_plans(problem, arch)
        elif self.tile == "general":
            yield list(tiled_plans(problem, arch))[-1]
        else:
            unit = matrix_unit(problem, arch)
            chosen = wave_tiling(problem, unit, arch, self.tile)
            yield tiled_plan(problem, arch, unit, chosen, self.spec.split_k or 1)


# Ways to pick a layout other than the planner's own: each gives the one with the largest key.
PICKS = {
    "wide": lambda layout: (layout.step.lane_columns, layout.strips, layout.step.tile_m),
    "narrow": lambda layout: (-layout.step.tile_m, -layout.step.lane_columns, layout.splits),
    "shared": lambda layout: (layout.cluster, layout.step.tile_m, layout.waves_k),
    "ahead": lambda layout: (layout.step.reads_ahead, -layout.step.ring_stages, -layout.parts),
    "ring": lambda layout: (layout.step.ring_stages == 1, -layout.step.depth, -layout.parts),
    "long ring": lambda layout: (layout.step.ring_stages, layout.step.depth, -layout.parts),
}


@dataclass(frozen=True)
class StreamingGemm(Gemm):
    pick: str = "best"

    def plans(self, operands, results, arch):
        skip_on_the_cpu(arch)
        stream = Stream.of(gemm_problem(self.spec, operands, results), arch)
        if not any(stream.layouts()):
            pytest.skip("no layout fits the registers, so the portable loop serves")
        if self.pick == "best":
            yield streaming_plan(stream, min(stream.layouts(), key=partial(estimated_time, stream)))
        else:
            yield streaming_plan(stream, max(stream.layouts(), key=PICKS[self.pick]))


@dataclass(frozen=True)
class Case:
    """`a @ b`, times the second product if gated, plus each of `terms`."""

    m: int = 80
    k: int = 176
    n: int = 96
    a: str = "bfloat16"
    b: str | None = None  # by default as `a`
    multiply: str | None = None  # by default as `a`
    out: str | None = None  # by default the accumulate type
    layout: str = "NN"  # T for a transposed matrix
    tf32: bool = False
    gating: str | None = None
    scales: tuple[int, int] = (0, 0)
    a_batch: tuple[int, ...] = ()
    b_batch: tuple[int, ...] | None = None  # by default of size 1
    terms: tuple[tuple[int, ...], ...] = ()  # shapes
    summed: tuple[int, ...] = ()  # the axes of a second result, the sum of the first
    in_place: bool = False
    split_k: int | None = None
    deterministic: bool = True
    tile: tuple[int, int] | str = "best"

    def __str__(self):
        given = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return ",".join(given).replace(" ", "") or "default"

    @property
    def multiplied(self):
        return self.multiply or ("float8" if self.a.startswith("float8") else self.a)

    @property
    def accumulate(self):
        if self.multiplied == "int8" and not any(self.scales):
            return "int32"
        return "float64" if self.multiplied == "float64" else "float32"

    def operation(self):
        wide, builder = self.accumulate, Builder()
        value = builder.input(wide)
        if self.gating:
            value = builder.add(Node("mul", wide, (value, builder.input(wide))))
        for _ in self.terms:
            value = builder.add(Node("add", wide, (value, builder.input(wide))))
        results = [Result(value, self.out or wide)]
        if self.summed:
            results.append(Result(value, wide, collapsed=self.summed, summed=self.summed))
        spec = GemmSpec(
            self.multiplied,
            builder.finish(results),
            transpose_a=self.layout[0] == "T",
            transpose_b=self.layout[1] == "T",
            gating=self.gating,
            tf32=self.tf32,
            a_scale_block=self.scales[0],
            b_scale_block=self.scales[1],
            in_place=(0, 0) if self.in_place else None,
            split_k=self.split_k,
            deterministic=self.deterministic,
        )
        return TiledGemm(spec, self.tile)

    def shapes(self):
        """The operands' shapes and types."""
        n = 2 * self.n if self.gating == "halves" else self.n
        count = 2 if self.gating == "pair" else 1
        b_batch = self.b_batch or (1,) * len(self.a_batch)

        def left(k, dtype):
            last = (k, self.m) if self.layout[0] == "T" else (self.m, k)
            return [((*self.a_batch, *last), dtype)]

        def right(k, dtype):
            return [((*b_batch, *((n, k) if self.layout[1] == "T" else (k, n))), dtype)] * count

        found = left(self.k, self.a) + right(self.k, self.b or self.a)
        for side, block in zip((left, right), self.scales, strict=True):
            found += side(-(-self.k // block), "float32") if block else []
        found += [(shape, self.accumulate) for shape in self.terms]
        return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in found]

    def operands(self):
        seeds = itertools.count()
        return [random_array(x.shape, x.dtype, next(seeds)) for x in self.shapes()]

    def __call__(self, *operands):
        return bind(self.operation(), *operands, backend=_backend.current())

    def precision(self):
        return jax.enable_x64(self.a == "float64")

    def explain(self, arch=None):
        with self.precision():
            return ck.explain(self, *self.shapes(), arch=arch)

    def oracle(self, operands, absolute=False):
        roles = self.operation().spec.by_role(operands)

        def widen(x):
            return np.abs(f64(x)) if absolute else f64(x)

        def factor(values, scale, side):
            if self.multiplied != "float8":
                values = values.astype(jnp.dtype(self.multiplied))
            order = (-1, -2) if self.layout[side] == "T" else (-1, -1)
            values = widen(values).swapaxes(*order)
            if scale is None:
                return values
            axis = -1 - side
            scale = np.repeat(widen(scale).swapaxes(*order), self.scales[side], axis)
            return values * scale.take(range(self.k), axis)

        a = factor(roles.a, roles.a_scale, 0)
        products = [a @ factor(*b, 1) for b in itertools.zip_longest(roles.b, roles.b_scales)]
        if self.gating == "halves":
            products = np.split(products[0], 2, axis=-1)
        value = np.prod(products, axis=0) + sum(map(widen, roles.epilogue))
        return [value, value.sum(self.summed, keepdims=True)] if self.summed else [value]

    def check(self, operands=None):
        operands = operands or self.operands()
        with self.precision():
            results = run(self, *operands, calls=1)
        self.assert_right(results, operands)
        return results

    def slack(self):
        """The error of each product, beyond the roundings that the oracle has too."""
        spec = self.operation().spec
        if spec.b_scale_block and not spec.scales_first and has_hopper():
            with self.precision():
                names = launches(self, *self.shapes())
            if any(name.endswith("dequantizing") for name in names):  # it rounds each weight
                return float(jnp.finfo(self.multiplied).eps) / 2
        # tf32 rounds each factor to 10 bits. Hardware sums fp8 products in fewer bits, too.
        return 2**-10 if self.tf32 else 2**-12 if self.multiplied == "float8" else 0

    def assert_right(self, results, operands):
        expected, magnitudes = self.oracle(operands), self.oracle(operands, absolute=True)
        slack = self.slack()
        for actual, right, magnitude in zip(results, expected, magnitudes, strict=True):
            assert_close(actual, right, magnitude=magnitude, atol=slack * magnitude)


def problem_of(case):
    operation, operands = case.operation(), case.shapes()
    shapes, dtypes = [x.shape for x in operands], [x.dtype.name for x in operands]
    types = [*zip(shapes, dtypes, strict=True)]
    types += [(r.shape, r.dtype) for r in operation.signature(shapes, dtypes).results]
    buffers = [Buffer(index, *type_) for index, type_ in enumerate(types)]
    return gemm_problem(operation.spec, buffers[: len(operands)], buffers[len(operands) :])
