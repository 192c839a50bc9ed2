"""Hopper's loops for quantized factors against float64. Sizes leave every tile ragged.

A few cases run on any machine. All of them run on a Hopper GPU, or under `emulate:sm_90`.
"""

import contextlib
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, emulate, f64, has_hopper, launches, random_array, run, ulp
from support.gemm_cases import problem_of
from support.gemm_epilogues import ALL_REDUCERS, Epilogue, lookups, qkv, reductions, windows
from support.scaled_cases import E4M3, E8M0, FLOAT4, Scaled

import ck_jax as ck
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.architectures import architecture
from ck_jax._plan.gemm.hopper import hopper_plans
from ck_jax._plan.gemm.hopper_dequantizing import TILES
from ck_jax._plan.gemm.hopper_dequantizing_costs import dequantizing_configurations
from ck_jax._plan.gemm.hopper_launch import configured_plan
from ck_jax._plan.gemm.problem import gemm_problem
from ck_jax._plan.gemm.select import gemm_plans
from ck_jax._plan.gemm.spec import ONE_BLOCK

E5M2 = "float8_e5m2"
GROUPS = (70, 0, 131, 1, 98)


@dataclass(frozen=True)
class HopperGemm(Gemm):
    """Runs on four cores, so that small problems take several waves."""

    tile: tuple[int, int] | str = "best"
    cluster: tuple[int, int] = (1, 1)  # along N and K

    def plans(self, operands, results, arch):
        problem, arch = gemm_problem(self.spec, operands, results), replace(arch, cores=4)
        if self.tile == "best":
            yield from hopper_plans(problem, arch)
            return
        for config in dequantizing_configurations(problem, arch):
            if (config.tiling.tile_m, config.tiling.width) == self.tile:
                chosen = replace(config, cluster_n=self.cluster[0], cluster_k=self.cluster[1])
                yield configured_plan(problem, arch, chosen)


@dataclass(frozen=True)
class Hopper(Scaled):
    m: int = 300
    k: int = 352
    n: int = 288
    split_k: int | None = 1
    cluster: tuple[int, int] = (1, 1)

    def __str__(self):
        given = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Hopper, k))
        return ",".join(given).replace(" ", "") or "default"

    def operation(self):
        return HopperGemm(super().operation().spec, self.tile, self.cluster)

    def shapes(self):
        return [*super().shapes(), *(jax.ShapeDtypeStruct(x, "float32") for x in self.terms)]

    def oracle(self, operands, absolute=False):
        terms = [f64(x) for x in operands[len(operands) - len(self.terms) :]]
        y = super().oracle(operands, absolute)[0] + sum(map(np.abs, terms) if absolute else terms)
        return [y, y.sum(self.summed, keepdims=True)] if self.summed else [y]


@dataclass(frozen=True)
class Rounded(Hopper):
    """The oracle rounds each weight as the dequantizing loop does, so it allows no more error."""

    first: bool = True

    def __str__(self):
        return super().__str__().replace("first=True", "rounded")


def on_hopper():
    return contextlib.nullcontext() if has_hopper() else emulate("sm_90")


def sweep(everywhere, others):
    marked = (pytest.param(case, marks=pytest.mark.hopper) for case in others)
    return pytest.mark.parametrize("case", [*everywhere, *marked], ids=str)


def gradient(**options):
    """A layer's weights as its input's gradient reads them: with a scale for each k."""
    return Rounded(**{"scales": (0, 1), "columns": 64, "layout": "NT", **options})


@sweep(
    [
        Rounded(tile=(256, 128), zero="uint4", k=1300, n=160, scales=(0, 128)),
        gradient(tile=(128, 256), b=FLOAT4, scale=E8M0, m=140),
        Rounded(tile=(64, 128), b="int8", layout="NT", m=100, sizes=(70, 0, 30), gating="pair"),
    ],
    [
        *(
            Rounded(tile=tile, b=b, layout=layout, zero=zero, scales=(0, block), cluster=(pair, 1))
            for tile in TILES
            for b, layout, zero, block, pair in [
                ("int4", "NN", None, 32, 1),
                ("uint4", "NT", "uint4", 64, 2),
                ("uint8", "NN", "uint8", 96, 2),
                ("int8", "NT", None, 128, 1),
            ]
        ),
        *(gradient(tile=tile, zero="uint4", k=1184, columns=96) for tile in TILES),
        *(gradient(tile=tile, layout="NN", b="int8", k=333, columns=32) for tile in TILES[:2]),
        gradient(b="uint8", zero="uint8", columns=ONE_BLOCK),
        gradient(a="float16", scale="float16", zero="int8", sizes=GROUPS),
        gradient(split_k=3, k=1184, gating="pair"),
        Rounded(b=FLOAT4, scale=E8M0, scales=(0, 32), k=2100, out="bfloat16"),
        Rounded(b=FLOAT4, scale=E4M3, scales=(0, 32), layout="NT", k=1184, n=283),
        Rounded(b=FLOAT4, a="float16", scale="float16", layout="TN", m=304),
        Rounded(b="uint8", a="float16", scale="float16", zero="uint8", layout="TT", m=301),
        Rounded(b="int4", zero="int8", a="int8", multiply="bfloat16", k=333),
        Rounded(b="uint4", zero="uint8", scales=(0, ONE_BLOCK), layout="NT"),
        Rounded(b="uint4", zero="int4", scales=(0, ONE_BLOCK), columns=ONE_BLOCK),
        Rounded(b=E4M3, scales=(0, 128), columns=128),
        Rounded(b=E5M2, scales=(0, 64), columns=20, layout="NT"),
        *(Rounded(tile=tile, gating="pair", zero="uint4") for tile in TILES[:-1]),
        Rounded(tile=(256, 128), gating="halves", zero="uint4", out="bfloat16"),
        Rounded(tile=(128, 256), gating="halves", zero="uint4", layout="NT", n=283),
        Rounded(tile=(128, 256), gating="halves", b="int8", columns=32),
        *(Rounded(tile=tile, sizes=GROUPS, zero="uint4", cluster=(2, 1)) for tile in TILES),
        Rounded(sizes=GROUPS, b=FLOAT4, scale=E8M0, layout="NT", gating="halves"),
        *(Rounded(tile=tile, cluster=(1, 3), k=1184, scales=(0, 128)) for tile in TILES),
        Rounded(tile=(64, 128), cluster=(1, 4), m=40, layout="NT", zero="uint4"),
        *(Rounded(tile=tile, m=tile[0] - 39, cluster=(2, 1), summed=(-2,)) for tile in TILES),
        Rounded(m=9, b=FLOAT4, scale=E8M0, scales=(0, 32), k=2048, layout="NT", split_k=2),
        Rounded(split_k=3, k=1184, scales=(0, 128), layout="NT"),
        Rounded(split_k=5, k=1184, scales=(0, 96), deterministic=False),
        *(Rounded(tile=tile, terms=((1, 300, 288), (1, 1, 288)), summed=(-2,)) for tile in TILES),
        Rounded(tile=(64, 256), summed=(-1,), out="bfloat16"),
        Rounded(tile=(64, 128), summed=(-2,), sizes=GROUPS),
        Rounded(tile=(256, 128), summed=(-2,), sizes=GROUPS),
    ],
)
def test_dequantized_weights(case):
    with on_hopper():
        assert any(name.endswith("dequantizing") for name in launches(case, *case.shapes()))
        case.check()


@sweep(
    [Hopper(zero="uint4", scale="float32", m=128, k=128, n=96, scales=(0, 32))],
    [
        Hopper(b="uint8", zero="uint8", scale="float16", m=352),
        Hopper(b=FLOAT4, scale="float32", m=352, layout="NT", scales=(0, 1), columns=32),
    ],
)
def test_a_wide_scale_rounds_each_weight_only_once(case):
    _, *weights = case.operands()
    operands = [np.eye(case.k, dtype=jnp.bfloat16)[None], *weights]
    with on_hopper():
        (actual,) = run(case, *operands, calls=1)
    exact = Scaled.weights(replace(case, multiply="float32"), operands)
    assert (np.abs(actual - exact) <= 0.51 * ulp(exact, jnp.bfloat16)).all()


@sweep(
    [Rounded(tile=(64, 128), b=FLOAT4, scale=E8M0, scales=(0, 32), m=40, k=4096, n=128)],
    [
        Rounded(tile=(256, 128), b=FLOAT4, scale=E8M0, scales=(0, 32), k=4096, gating="pair"),
        Rounded(tile=(64, 64), b=FLOAT4, scales=(0, 64), k=8192, m=50, layout="NT"),
        gradient(b=FLOAT4, scale=E8M0, k=8192, columns=32, m=140),
    ],
)
def test_float4_with_one_scale_too_large_to_fold(case):
    a, *rest = case.operands()
    weights, scales = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    scales = [(np.clip(f64(x), -8, 8) / 8).astype(x.dtype) for x in scales]
    scales[-1][0, scales[-1].shape[1] // 2, scales[-1].shape[2] // 2] = 4
    with on_hopper():
        case.check([a, *weights, *scales])


def fp8(**options):
    defaults = {"scales": (128, 128), "columns": 128, "scale": "float32", "layout": "NT"}
    return Hopper(**{"a": E4M3, "b": E4M3, "k": 656, **defaults, **options})


@sweep(
    [fp8(m=140, k=784, n=200), Hopper(tile=(64, 128), zero="uint4", scales=(0, 128), m=40, n=160)],
    [
        fp8(out="bfloat16", n=283),
        fp8(layout="NN", b=E5M2),
        fp8(layout="TN", m=301, k=333, scales=(32, 64), columns=40),
        fp8(scales=(256, 256), split_k=2, columns=1),
        fp8(scales=(0, 128), scale=E8M0, gating="pair"),
        fp8(gating="halves", n=256),
        fp8(sizes=GROUPS),
        # float16 may not hold these weights, so the dequantizing loop scales sums too.
        Hopper(a="float16", b=FLOAT4, scale=E8M0, scales=(0, 32)),
        Hopper(a="float16", scale="float32", zero="uint4", scales=(0, 128), k=2300, m=40),
        Hopper(a="float16", b="int8", scales=(0, 64), layout="NT", sizes=GROUPS, gating="pair"),
        Hopper(a="float16", scale="float32", tile=(64, 256), cluster=(1, 2), k=1184, m=60),
        # So it does for 64 rows, where that is faster.
        *(
            Hopper(tile=tile, b=b, zero=zero, layout=layout, scales=(0, 128), k=2400, m=rows)
            for tile in TILES[3:]
            for b, zero, layout, rows in [
                ("int4", None, "NN", 64),
                ("uint4", "uint4", "NT", 23),
                ("int8", "int8", "NN", 150),
                (E4M3, None, "NT", 40),
            ]
        ),
        # Weights that the dequantizing loop declines are widened first.
        Hopper(n=283, scales=(64, 128)),
    ],
)
def test_scaled_sums(case):
    with on_hopper():
        case.check()


@sweep(
    [],
    [
        Rounded(
            m=280, n=512, k=2048, zero="uint4", terms=((1, 280, 512), (1, 280, 1)), split_k=None
        ),
        Rounded(m=552, n=256, k=2048, layout="TT", gating="pair", split_k=None),
    ],
)
def test_the_last_rows_get_a_launch_of_their_own(case):
    assert sum(name.startswith("gemm_hopper") for name in launches(case, *case.shapes())) == 2
    case.check()


EPILOGUES = {
    "rotary halves": qkv((2, 200), (4, 2, 2), 128),
    "rotary pairs": qkv((328,), (4, 2, 1), 64, interleaved=True, half_tables=True),
    "heads of 96": qkv((200,), (2, 1, 1), 96, out="float32"),
    "windows": windows(201, 272, (2, 150), (3, 141)),
    "lookups": lookups((2, 200, 272)),
    "reductions": reductions((2, 200, 336), *ALL_REDUCERS, nans=True),
}


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [(256, 128), (64, 256)], ids=str)
@pytest.mark.parametrize("name", EPILOGUES)
def test_maps_partners_gathers_and_reducers_of_narrow_weights(name, tile, monkeypatch):
    a, b, *rest = EPILOGUES[name].shapes()
    narrow = jax.ShapeDtypeStruct(b.shape, "int8")
    monkeypatch.setattr(Epilogue, "shapes", lambda _: [a, narrow, *rest])
    EPILOGUES[name].check(lambda spec: HopperGemm(spec, tile), split_k=1)


def quantized(shape, seed):
    w = random_array(shape, "float32", seed, scale=shape[-2] ** -0.5)
    q = ck.quantize(w, jnp.uint4, axis=-2, block=64)
    return q, f64(q.dequantize())


def assert_near(actual, a, b):
    """Allows for one rounding of each weight to bfloat16."""
    a, b = f64(a), f64(b)
    assert_close(actual, a @ b, atol=2**-6 * np.sqrt(np.square(a) @ np.square(b)))


@pytest.mark.hopper
def test_a_stack_of_layers_and_the_gradient_of_their_input():
    w, dense = quantized((3, 320, 352), 0)
    x, cotangents = (
        random_array((2, 70, 320), "bfloat16", 1),
        random_array((3, 2, 70, 352), "bfloat16", 2),
    )

    def layers(x, w, cotangents):
        def layer(_, own):
            y, pull = jax.vjp(lambda x: ck.gemm(x, own[0], out_dtype=jnp.bfloat16), x)
            return None, (y, *pull(own[1]))

        return jax.lax.scan(layer, None, (w, cotangents))[1]

    assert sum("dequantizing" in name for name in launches(layers, x, w, cotangents)) == 2
    y, dx = run(layers, x, w, cotangents)
    assert_near(y, x, dense[:, None])
    assert_near(dx, cotangents, dense[:, None].mT)


@pytest.mark.hopper
def test_experts_gather_their_tokens_first():
    (w_in, first), (w_out, second) = quantized((3, 128, 192), 0), quantized((3, 192, 128), 1)
    x, gates = random_array((150, 128), "bfloat16", 2), np.ones((150, 1), np.float32)
    experts = np.random.default_rng(0).integers(0, 3, (150, 1), np.int32)

    def layer(*operands):
        return ck.moe(*operands, activation=jax.nn.relu, out_dtype=jnp.float32)

    operands = x, w_in, w_out, experts, gates
    assert sum("dequantizing" in name for name in launches(layer, *operands)) == 2
    hidden = np.maximum(f64(x)[:, None] @ first[experts[:, 0]], 0)
    assert_near(run(layer, *operands)[:, None], hidden, second[experts[:, 0]])


LAYER = Scaled(m=2048, k=4096, n=14336, b="int4", scale="float32", scales=(0, 128))


@pytest.mark.parametrize(
    ("rows", "loop"), [(1, "streaming"), (64, "promoting"), (2048, "dequantizing")]
)
def test_auto_takes_the_dequantizing_loop_for_many_rows(rows, loop):
    plan = next(gemm_plans(problem_of(replace(LAYER, m=rows)), architecture("sm_90")))
    assert loop in plan.launches[0].name and plan.slower_than_xla is None
