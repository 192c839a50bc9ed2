"""GEMM calls on every form of quantized `b`, below the public ops, with their float64 oracle."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ck_jax._engine.operations.gemm import Gemm
from support import f64, random_array
from support.gemm_cases import Case, StreamingGemm, TiledGemm

E4M3, E8M0, FLOAT4 = "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"


@dataclass(frozen=True)
class Scaled(Case):
    b: str = "uint4"
    scales: tuple[int, int] = (0, 64)
    columns: int = 1  # that share a scale
    scale: str = "bfloat16"
    zero: str | None = None
    first: bool = False  # `scales_first`, which blocks that are no multiple of 32 imply
    index: str | None = None  # the axis whose lines pick one of 5 scales
    exact: bool = False  # the kernel sorts K by that index, and so rounds no weight
    sizes: tuple[int, ...] = ()  # of groups along M, which they fill
    loop: str = "any"  # or "tiled" or "streaming"

    def __str__(self):
        given = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Scaled, k))
        return ",".join(given).replace(" ", "") or "default"

    def operation(self):
        spec = replace(
            super().operation().spec,
            b_scale_columns=self.columns,
            has_zero_points=bool(self.zero),
            group_index=self.index,
            scales_first=self.first or self.scales[1] % 32 != 0,
            ragged="m" if self.sizes else None,
        )
        if self.loop == "any":
            return Gemm(spec)
        return (TiledGemm if self.loop == "tiled" else StreamingGemm)(spec, self.tile)

    def shapes(self):
        k, n = self.k, 2 * self.n if self.gating == "halves" else self.n
        groups = len(self.sizes) or 1

        def left(k, dtype):
            return [((1, k, self.m) if self.layout[0] == "T" else (1, self.m, k), dtype)]

        def right(k, n, dtype):
            shape = (groups, n, k) if self.layout[1] == "T" else (groups, k, n)
            return [(shape, dtype)] * (2 if self.gating == "pair" else 1)

        blocks = {"k": -(-k // self.scales[1]), "n": -(-n // self.columns), self.index: 5}
        found = left(k, self.a) + right(k, n, self.b)
        found += left(-(-k // self.scales[0]), "float32") if self.scales[0] else []
        for dtype in filter(None, (self.scale, self.zero)):
            found += right(blocks["k"], blocks["n"], dtype)
        if self.index:
            found += right(*((k, 1) if self.index == "k" else (1, n)), "int32")
        found += [((groups, 1, 1), "int32")] * bool(self.sizes)
        return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in found]

    def operands(self):
        rng, shapes = np.random.default_rng(0), self.shapes()
        roles = self.operation().spec.by_role(range(len(shapes)))

        def operand(i, x):
            if roles.routing and i == roles.routing.group_sizes:
                return np.reshape(self.sizes, x.shape)
            if i in roles.b_group_indices:  # with some that must be clamped
                return rng.choice([-(2**31), -1, *range(6), 2**31 - 1], x.shape)
            if x.dtype == jnp.dtype(E8M0):
                return 2.0 ** rng.integers(-4, 4, x.shape)
            if x.dtype == np.int32:
                return rng.integers(-1000, 1000, x.shape)
            return random_array(x.shape, x.dtype, i, scale=3 if x.dtype.name == FLOAT4 else 1)

        return [operand(i, x).astype(x.dtype) for i, x in enumerate(shapes)]

    def weights(self, operands, which=0):
        """One `b` as it is multiplied: (groups, K, N)."""
        spec = self.operation().spec
        roles = spec.by_role(operands)
        values, *tables = (
            f64(x[which]).mT if spec.transpose_b else f64(x[which]) for x in roles.right
        )
        groups, k, n = np.indices(values.shape, sparse=True)
        at = {"k": k // self.scales[1], "n": n // self.columns}
        if self.index:
            at[self.index] = tables.pop().clip(0, 4).astype(int)
        scale, zero, *_ = *(table[groups, at["k"], at["n"]] for table in tables), 0
        if self.exact or not spec.scales_first:
            return (values - zero) * scale
        centred = (values - zero).astype(self.accumulate)
        return f64((centred * scale.astype(self.accumulate)).astype(jnp.dtype(self.multiplied)))

    def oracle(self, operands, absolute=False):
        roles = self.operation().spec.by_role(operands)
        order = (-1, -2) if self.layout[0] == "T" else (-1, -1)
        a = f64(roles.a).swapaxes(*order)
        if self.scales[0]:
            a = a * f64(roles.a_scale).swapaxes(*order)[..., np.arange(self.k) // self.scales[0]]
        widen = np.abs if absolute else np.asarray
        products = [widen(a) @ widen(self.weights(operands, i)) for i in range(len(roles.b))]
        if self.gating == "halves":
            products = np.split(products[0], 2, axis=-1)
        groups = np.repeat(np.arange(len(self.sizes) or 1), self.sizes or self.m)
        return [np.prod(products, axis=0)[groups, np.arange(self.m)][None]]
