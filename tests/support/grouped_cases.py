"""Grouped GEMM calls described below the public ops, with their float64 oracle."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from ck_jax._engine.operations.gemm import Gemm
from support import custom_calls
from support.gemm_cases import Case, StreamingGemm, TiledGemm

LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Grouped(Case):
    """A `Case` whose M is in groups, or with `layout="TN"` its K.

    Whatever the product must not read holds NaN, if its type has one.
    """

    sizes: tuple[int, ...] = (30, 0, 1, 37)
    gathers: str | None = None
    stored_rows: int = 23  # of the gathered matrix
    loop: str = "tiled"  # or "streaming", or "any" for the planners' choice
    batched: str = ""  # "a", "b" and "r": which of the matrices and the routing have a batch of 2

    def __str__(self):
        given = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Grouped, k))
        return ",".join(given).replace(" ", "")[:120] or "default"

    @property
    def along_k(self):
        return self.layout[0] == "T"

    @property
    def extent(self):
        return self.k if self.along_k else self.m

    def operation(self):
        dense = super().operation().spec
        spec = replace(dense, ragged="k" if self.along_k else "m", gathers=self.gathers)
        if self.loop == "any":
            return Gemm(spec)
        return (TiledGemm if self.loop == "tiled" else StreamingGemm)(spec, self.tile)

    def shapes(self):
        spec, groups = super().operation().spec, len(self.sizes)

        def array(role, count, last, dtype):
            outer = (2 if role in self.batched else 1,) * bool(self.batched)
            return jax.ShapeDtypeStruct((*outer, count, *last), dtype)

        def factor(side, x):
            rows = self.stored_rows if self.gathers == side else x.shape[0]
            count = groups if side == "b" and not self.along_k else 1
            return array(side, count, (rows, x.shape[1]), x.dtype)

        dense = super().shapes()
        return [
            *(factor("ba"[left], x) for left, x in zip(spec.on_left, dense, strict=False)),
            array("r", groups, (1, 1), np.int32),
            *[array("r", 1, (self.extent, 1), np.int32)] * bool(self.gathers),
            *(array("-", 1, x.shape, x.dtype) for x in dense[spec.factor_count :]),
        ]

    def operands(self):
        operands = super().operands()
        roles = self.operation().spec.by_role(range(len(operands)))
        sizes, rows, *_ = roles.routing
        for i, own in enumerate(operands[sizes].reshape(-1, len(self.sizes))):
            own[:] = np.roll(self.sizes, i)
        if self.gathers:
            # Row 1 is never picked.
            choices = [-LARGEST - 1, -1, 0, *range(2, self.stored_rows + 1), LARGEST]
            operands[rows][:] = np.random.default_rng(0).choice(choices, operands[rows].shape)

        membership = self._membership(operands[sizes])[..., None]
        has_group = membership.reshape(-1, self.extent).any(0)
        is_used = membership.reshape(-1, len(self.sizes), self.extent).any((0, 2))
        for side, k in (("a", roles.a), *(("b", k) for k in roles.b)):
            if "float" not in operands[k].dtype.name:
                continue
            if self.gathers == side:
                operands[k][..., 1, :] = np.nan
            elif side == "a" or self.along_k:
                operands[k][..., ~has_group, :] = np.nan
            else:
                operands[k][..., ~is_used, :, :] = np.nan
        return operands

    def oracle(self, operands, absolute=False):
        """Multiplies all rows for each group, with those of the other groups set to 0."""
        spec = self.operation().spec
        roles = spec.by_role(operands)
        sizes, rows, *_ = roles.routing
        membership = self._membership(sizes)[..., None]

        def own(side, x):
            if self.gathers == side:
                x = np.take_along_axis(x, np.clip(rows, 0, self.stored_rows - 1), -2)
            return np.where(membership, x, np.zeros((), x.dtype)) if self.along_k else x

        count = spec.factor_count - len(roles.routing.given)
        sides = ("ba"[left] for left in spec.on_left)
        factors = [own(side, x) for side, x in zip(sides, operands[:count], strict=False)]
        fields = {name: getattr(self, name) for name in vars(Case())}
        bare = Case(**fields | {"terms": (), "summed": ()})
        (value,) = bare.oracle(factors, absolute)
        if not self.along_k:
            value = np.where(membership, value, 0).sum(-3, keepdims=True)
        value = value + sum(np.abs(x) if absolute else x for x in roles.epilogue)
        return [value, value.sum(self.summed, keepdims=True)] if self.summed else [value]

    def check_with(self, *other_sizes):
        """Checks its own sizes and the others. They are data, so one program serves them all."""
        with self.precision():
            assert len(custom_calls(self, *self.shapes())) == 1
            compiled = jax.jit(lambda *operands: self(*operands))
            for sizes in (self.sizes, *other_sizes):
                operands = replace(self, sizes=sizes).operands()
                self.assert_right(jax.tree.map(np.asarray, compiled(*operands)), operands)

    def _membership(self, sizes):
        """Whether each group has each position of the ragged axis."""
        counts = np.maximum(sizes[..., 0].astype(np.int64), 0)
        ends, positions = np.cumsum(counts, -2), np.arange(self.extent)
        return (ends - counts <= positions) & (positions < ends)
