"""The GEMM as an operation: its signature, its plain JAX reference and its plans."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._engine import plain, ragged
from ck_jax._engine.operations.rows import Elementwise
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.permuted import with_permutations
from ck_jax._plan.gemm.problem import gemm_problem
from ck_jax._plan.gemm.select import gemm_plans
from ck_jax._plan.gemm.spec import ONE_BLOCK, GemmSpec, Routing
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.commuting import on_rounded_product
from ck_jax._programs.dtypes import HALVES, accumulate_type
from ck_jax._programs.index_map import Maps, mapped_shape
from ck_jax._programs.interpret import interpret, positions
from ck_jax._programs.program import Node, Program, Result, identity
from ck_jax._rules.operation import (
    Labels,
    Operation,
    ResultType,
    Run,
    Shape,
    Signature,
    Simplified,
    Stages,
)
from ck_jax._rules.sharding import spans_devices


@dataclass(frozen=True)
class Gemm(Operation):
    """One GEMM with its epilogue. `GemmSpec` gives the order and the shapes of the operands."""

    spec: GemmSpec

    name: ClassVar[str] = "gemm"
    has_large_weights: ClassVar[bool] = True

    def signature(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> Signature:
        spec = self.spec
        roles, space = spec.by_role(shapes), spec.accumulator_shape(shapes)
        outer = range(len(space) - 2 - spec.contracted_batch)
        program = spec.epilogue.on_shard(space)

        is_whole = spec.gating == "halves" or _has_short_block(space[-1], spec.b_scale_columns)
        n_label = None if is_whole else "n"
        # Devices may each take a part of a contracted axis only if no epilogue waits for the sum,
        # and if no block of a scale is cut short.
        k, blocks = roles.a[spec.a_k_axis], (spec.a_scale_block, spec.b_scale_block)
        is_ragged = any(_has_short_block(k, block) for block in blocks)
        *inner, k_label = (
            f"k{index}" if self._is_bare() and not is_ragged else None
            for index in range(spec.contracted_batch + 1)
        )
        # Any grouped row may come from, or go to, any row of a token.
        m_label = None if spec.scatters else "m"
        grouped_label = k_label if spec.ragged == "k" else m_label

        def labels(shape: Shape, row: Hashable, column: Hashable, swap: bool = False) -> Labels:
            last = (column, row) if swap else (row, column)
            batch = [f"batch{axis}" for axis in outer]
            names = (*batch[:-1], None, *last) if spec.ragged else (*batch, *inner, *last)
            return tuple(None if d == 1 else name for d, name in zip(shape, names, strict=True))

        def of_epilogue(shape: Shape, maps: Maps, gathered: int | None = None) -> Labels:
            whole = {gathered, *(m.axes[0] for m in maps if not m.is_divided)}
            spanned = (1 if axis in whole else d for axis, d in enumerate(shape, -len(shape)))
            return labels(tuple(spanned), m_label, n_label)

        def result_type(result: Result) -> ResultType:
            rank = len(space)
            shape = tuple(1 if i - rank in result.collapsed else d for i, d in enumerate(space))
            shape = mapped_shape(shape, result.maps)
            summed = {labels(space, m_label, n_label)[axis] for axis in result.summed}
            summed |= {*inner, k_label}
            own = of_epilogue(shape, result.maps)
            reduction = frozenset(summed - {None}), result.reducer, program.peak_of(result)
            return ResultType(shape, result.dtype, own, *reduction)

        def left(shape: Shape) -> Labels:
            return whole_rows("a", shape, labels(shape, m_label, k_label, spec.transpose_a))

        def right(shape: Shape) -> Labels:
            return whole_rows("b", shape, labels(shape, k_label, n_label, spec.transpose_b))

        def scaling(shape: Shape) -> Labels:
            own = list(right(shape))
            if spec.group_index:  # any line may name any group
                own[spec.b_indexed_axis] = None
            return tuple(own)

        def whole_rows(side: str, shape: Shape, own: Labels) -> Labels:
            # Only an axis with a label may have a symbolic size.
            tokens = None if isinstance(shape[-2], int) else "tokens"
            return (*own[:-2], tokens, own[-1]) if spec.gathers == side else own

        def routing(name: str, shape: Any) -> Labels:
            return labels(shape, None if name == "slots" else grouped_label, None)

        operands = (
            left(roles.a),
            *map(right, roles.b),
            *([left(roles.a_scale)] if roles.a_scale else []),
            *map(scaling, (*roles.b_scales, *roles.b_zero_points)),
            *map(right, roles.b_group_indices),
            *(routing(*x) for x in zip(Routing._fields, roles.routing or (), strict=False) if x[1]),
            *(
                of_epilogue(shape, program.maps_of(k), program.gathered.get(k))
                for k, shape in enumerate(roles.epilogue, spec.accumulators)
            ),
        )
        results = (result for result in program.results if not result.shares)
        periods = {"m": (space[-2], program.period(-2)), "n": (space[-1], program.period(-1))}
        counts: dict[Hashable, int] = {
            label: 1 if size % period else size // period
            for label, (size, period) in periods.items()
            if period > 1
        }
        counts |= dict.fromkeys(periods if program.permuted_axes else (), 1)
        counts |= {"tokens": 1} if any("tokens" in own for own in operands) else {}
        merged: dict[Any, Shape] = dict(zip(("m", n_label, k_label), spec.merged, strict=True))
        return Signature(operands, tuple(map(result_type, results)), counts, merged)

    def inner_types(self) -> set[str]:
        return {node.dtype for node in self.spec.epilogue.nodes}

    def counts_positions(self) -> bool:
        return self._lacks_positions() or any(n.op == "index" for n in self.spec.epilogue.nodes)

    def reading_positions(self, operands: Sequence[jax.Array]) -> tuple["Gemm", list[jax.Array]]:
        program, nodes = self.spec.epilogue.reading_in_place_of("index")
        space = self.spec.accumulator_shape([x.shape for x in operands])
        vectors = [positions(node.param, space) for node in nodes]
        spec, operands = replace(self.spec, epilogue=program), [*operands, *vectors]
        if self._lacks_positions():
            a, routing = operands[0], spec.by_role(operands).routing
            count = (a if routing is None or routing.rows is None else routing.rows).shape[-2]
            rows = lax.broadcasted_iota(jnp.int32, (*[1] * (a.ndim - 2), count, 1), a.ndim - 2)
            operands.insert(spec.factor_count, rows)
            spec = replace(spec, has_positions=True)
        return type(self)(spec), operands

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        if self.spec.has_positions:
            return self._on_own_rows(lambda operation, xs: operation.reference(*xs), operands)
        spec, narrow = self.spec, self.spec.multiply
        is_on_mesh = any(spans_devices(jax.typeof(x)) for x in operands)
        may_round = narrow in HALVES and (spec.sum_dtype == narrow or not is_on_mesh)
        is_plain = not (spec.gating or spec.scales_sums)
        if may_round and is_plain and (epilogue := on_rounded_product(spec.epilogue, narrow)):
            spec = replace(spec, epilogue=epilogue)
        rest = operands[spec.factor_count :]
        return interpret(spec.epilogue, *plain.accumulators(spec, operands), *rest)

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        merged = [replace(x, shape=self._merged(x.shape)) for x in operands[:2]]
        spec = self._on_shard(operands)
        return gemm_plans(
            with_permutations(gemm_problem(spec, [*merged, *operands[2:]], results)), arch
        )

    def simplified(self, dtypes: Sequence[str], arch: Architecture) -> Simplified | None:
        """The reference multiplies scaled matrices in float32, far from a GPU's speed."""
        scales = self.spec.by_role(dtypes).b_scales
        if arch.vendor != "cpu" and scales and self.spec.may_round_b(scales[0]):
            return Simplified("dequantizes the weights", self._with_dense_weights)
        return None

    def pairs(self) -> Sequence[Sequence[int]]:
        # The kernels step through both matrices of a pair with the strides of the first.
        return self.spec.by_role(range(self.spec.factor_count)).right

    def keeping(self, used: Sequence[bool]) -> tuple["Gemm", Sequence[int]] | None:
        spec = self.spec
        if spec.epilogue.lacks_peaks(used):
            return None
        results = [i for i, buffer in enumerate(spec.epilogue.buffers) if used[buffer]]
        program, inputs = spec.epilogue.pruned(
            [spec.epilogue.results[i] for i in results], fixed=spec.accumulators
        )
        operands = [i - spec.accumulators for i in inputs[spec.accumulators :]]
        in_place = None
        if spec.in_place and spec.in_place[0] in operands and spec.in_place[1] in results:
            in_place = (operands.index(spec.in_place[0]), results.index(spec.in_place[1]))
        kept = [*range(spec.factor_count), *(spec.factor_count + i for i in operands)]
        return type(self)(replace(spec, epilogue=program, in_place=in_place)), kept

    def with_wide_sums(self, trailing: int | None = None) -> "Gemm":
        program, is_bare = self.spec.epilogue, self._is_bare()

        def widened(result: Result) -> Result:
            dtype = accumulate_type(program.nodes[result.node].dtype)
            if is_bare and not result.summed:
                dtype = self.spec.sum_dtype or dtype
            return replace(result, dtype=dtype, saturate=False).within(trailing)

        results = tuple(widened(r) if r.summed or is_bare else r for r in program.results)
        return type(self)(replace(self.spec, epilogue=replace(program, results=results)))

    def stages(self) -> Stages:
        spec, program, count = self.spec, self.spec.epilogue, self.spec.accumulators
        bare = identity(spec.accumulate, count)
        total = spec.sum_dtype or spec.accumulate
        totals = replace(bare, results=tuple(Result(k, total) for k in range(count)))
        product = type(self)(replace(spec, epilogue=totals, in_place=None))
        stores = tuple(Result(result.node, spec.accumulate) for result in program.results)
        only_casts = replace(program, results=stores) == bare and all(
            result == Result(result.node, result.dtype) for result in program.results
        )
        finish = None if only_casts else Elementwise(_reading(program, count, total))
        return Stages(product, spec.factor_count, finish)

    def narrowed(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        count = self.spec.factor_count
        return [*plain.narrowed(self.spec, operands[:count]), *operands[count:]]

    def narrowest(self, dtypes: Sequence[str]) -> list[str]:
        return plain.narrowest(self.spec, dtypes)

    def packed(self) -> Sequence[int]:
        roles = self.spec.by_role(range(self.spec.factor_count))
        return [k for role in roles.right for k in role] if self.spec.gating == "halves" else ()

    def unpacked(self, operands: Sequence[jax.Array]) -> tuple["Gemm", list[jax.Array]]:
        if self.spec.gating != "halves":
            return self, list(operands)
        spec, arrays = plain.as_pair(self.spec, operands)
        return Gemm(spec), arrays

    def expansion(self) -> Callable[[Run, Sequence[jax.Array]], list[jax.Array]] | None:
        def merged(run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
            matrices = [x.reshape(self._merged(x.shape)) for x in operands[:2]]
            return run(Gemm(replace(self.spec, contracted_batch=0)), [*matrices, *operands[2:]])

        if self.spec.has_positions:
            return self._on_own_rows
        if self.spec.has_slots:
            return self._scattering if self.spec.scatters else self._without_slots
        return merged if self.spec.contracted_batch else None

    def _on_shard(self, operands: Sequence[Buffer]) -> GemmSpec:
        """The spec whose epilogue has its index maps fitted to one device's operands."""
        program = self.spec.epilogue.on_shard(
            self.spec.accumulator_shape([x.shape for x in operands])
        )
        is_moved = program.all_maps or program.gathered or program.permuted_axes
        return replace(self.spec, epilogue=program, in_place=None) if is_moved else self.spec

    def _lacks_positions(self) -> bool:
        """Whether a device with some of the grouped rows could not tell their groups."""
        return bool(self.spec.ragged) and not (self.spec.has_positions or self.spec.scatters)

    def _on_own_rows(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Runs the call with the groups cut down to the rows that this device has."""
        roles, arrays = self.spec.by_role(range(len(operands))), list(operands)
        assert roles.routing and roles.routing.positions
        sizes, positions = roles.routing.group_sizes, arrays.pop(roles.routing.positions)
        arrays[sizes] = ragged.sizes_within(arrays[sizes], positions)
        return run(Gemm(replace(self.spec, has_positions=False)), arrays)

    def _with_dense_weights(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        spec, roles = self.spec, self.spec.by_role(operands)
        weights = [
            plain.right(spec, operands, k).astype(spec.multiply) for k in range(len(roles.b))
        ]
        routing = roles.routing.given if roles.routing else []
        return run(Gemm(spec.without_b_scales()), [roles.a, *weights, *routing, *roles.epilogue])

    def _without_slots(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """A gather has them only for its gradient."""
        count = self.spec.factor_count
        arrays = [*operands[: count - 1], *operands[count:]]
        return run(Gemm(replace(self.spec, has_slots=False)), arrays)

    def _scattering(self, run: Run, operands: Sequence[jax.Array]) -> list[jax.Array]:
        """Stores the grouped rows. XLA then adds them up and runs the epilogue, in one pass."""
        spec, count = self.spec, self.spec.factor_count
        *factors, _, slots = operands[:count]
        dtype = plain.copies_type(spec)
        stores = tuple(Result(k, dtype) for k in range(spec.accumulators))
        bare = replace(identity(spec.accumulate, spec.accumulators), results=stores)
        product = replace(spec, epilogue=bare, scatters=False, has_slots=False, in_place=None)
        totals = [ragged.scattered(y, slots, spec.accumulate) for y in run(Gemm(product), factors)]
        return interpret(spec.epilogue, *totals, *operands[count:])

    def _merged(self, shape: Shape) -> Shape:
        """A matrix's shape once the contracted batch axes are part of K, and have size 1."""
        count = self.spec.contracted_batch
        if not count:
            return shape
        return (*shape[: -2 - count], *[1] * count, math.prod(shape[-2 - count : -1]), shape[-1])

    def _is_bare(self) -> bool:
        """Whether the results are plain products, so that devices may each take a part of K."""
        spec, program = self.spec, self.spec.epilogue
        return (
            len(program.inputs) == spec.accumulators
            and not program.permuted_axes
            and all(program.nodes[result.node].op == "input" for result in program.results)
            and not any(r.saturate or r.maps or r.summed for r in program.results)
        )


def _has_short_block(size: Any, block: int) -> bool:
    """Whether the last of an axis's blocks may be short, so that devices cannot share the axis."""
    return block not in (0, 1, ONE_BLOCK) and (not isinstance(size, int) or size % block != 0)


def _reading(program: Program, count: int, dtype: str) -> Program:
    """`program`, with its first `count` operands stored as `dtype`, and converted on reading."""
    if dtype == program.inputs[0]:
        return program
    nodes = [Node("input", dtype, param=k) for k in range(count)]
    for node in program.nodes:
        if node.op == "input" and node.param in range(count):
            assert isinstance(node.param, int)
            nodes.append(Node("convert", node.dtype, (node.param,)))
        else:
            nodes.append(replace(node, args=tuple(count + arg for arg in node.args)))
    results = tuple(replace(result, node=count + result.node) for result in program.results)
    inputs = (*[dtype] * count, *program.inputs[count:])
    return replace(program, inputs=inputs, nodes=tuple(nodes), results=results)
