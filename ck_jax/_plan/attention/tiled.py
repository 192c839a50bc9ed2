"""Plans the portable kernels of `kernels/attention/tiled`, which cover every problem."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.captured import Fold, gradient_members
from ck_jax._plan.attention.members import attention_members
from ck_jax._plan.attention.merge import merge_launch, part_buffers
from ck_jax._plan.attention.parts import with_final_sum, with_partial_sums
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.attention.tile_lists import tile_lists
from ck_jax._plan.attention.tiling import WAVES, Footprint, LineTiling, stage_bytes, tilings
from ck_jax._plan.gemm.units import Unit, unit_for
from ck_jax._plan.launch import Buffer, Launch, Plan
from ck_jax._plan.members import Members, dynamic_bytes
from ck_jax._plan.sizes import Size, ceil_div, product, typical

A = TypeVar("A")
B = TypeVar("B")

_FEWEST_LINES = 256  # that a block walks over, where several share out the queries or the keys
_BLOCKS_PER_CORE = 2


def tiled_attention_plans(problem: AttentionProblem, arch: Architecture) -> Iterator[Plan]:
    """The fastest tilings first. A later plan needs fewer registers."""
    dtype = problem.q.dtype
    planner = _Planner(problem, arch, unit_for(dtype, dtype, dtype, arch, tf32=problem.spec.tf32))
    kinds = {"forward": planner.forward, "backward": planner.backward, "captured": planner.captured}
    for plan, following in itertools.pairwise(itertools.chain(kinds[problem.spec.kind](), [None])):
        assert plan
        yield replace(plan, unless_it_spills=following is not None)


@dataclass(frozen=True)
class _Planner:
    problem: AttentionProblem
    arch: Architecture
    unit: Unit

    def forward(self) -> Iterator[Plan]:
        problem = self.problem
        footprint = Footprint((problem.head_dim,), (problem.value_dim,), 1)
        for tiling in self._tilings(footprint):
            pack = self._packed_heads(tiling)
            queries = tiling.own_lines(self.unit) // pack
            blocks = problem.batch_count // pack * ceil_div(problem.m, queries)
            parts = self._parts(blocks, problem.n)
            buffers = part_buffers(problem, parts, problem.first_scratch) if parts > 1 else ()
            rows = product(problem.results[1].buffer.shape[-3:])
            members = attention_members(_with_partial_results(problem, buffers)) | Members(
                arguments={"parts": parts, "part_rows": rows},
                constants={
                    "packed_heads": pack,
                    "nan_if_empty": problem.spec.nan_if_empty and parts == 1,
                },
            )
            plan = self._with_kernel(
                Plan((), buffers), "forward", footprint, tiling, members, (blocks, parts), queries
            )
            merge = (merge_launch(problem, buffers),) if buffers else ()
            yield replace(plan, launches=(*plan.launches, *merge))

    def _packed_heads(self, tiling: LineTiling) -> int:
        """How many heads of a group share a block, which then reads their keys only once."""
        problem, rows = self.problem, tiling.own_lines(self.unit)
        shares_mask = problem.batch_of(problem.captured.get("mask", ()))[-1] == 1
        if tiling.bands > 1 or not shares_mask or problem.m >= rows:
            return 1
        return max(
            n for n in range(1, rows + 1) if problem.group % n == 0 and n * problem.m <= rows
        )

    def backward(self) -> Iterator[Plan]:
        problem, members = self.problem, attention_members(self.problem)
        widths = k_width, v_width = problem.head_dim, problem.value_dim
        of_q = Footprint(widths, (k_width,), 2)
        passes = {
            "kv": Footprint(widths, widths, 2, owns_keys=True),
            "k": Footprint(widths, (k_width,), 2, owns_keys=True),
            "v": Footprint((k_width,), (v_width,), 1, owns_keys=True),
        }
        of_keys = [{"kv": x} for x in self._tilings(passes["kv"])[:-1] if x.holds_own]
        apart = _combinations(self._tilings(passes["k"]), self._tilings(passes["v"]))
        of_keys += ({"k": k, "v": v} for k, v in apart)

        for tiling, chosen in _combinations(self._tilings(of_q), of_keys):
            blocks = problem.batch_count * ceil_div(problem.m, tiling.own_lines(self.unit))
            plan = self._with_kernel(Plan(()), "query_gradient", of_q, tiling, members, (blocks,))
            for gives, own in chosen.items():
                plan = self._with_key_gradients(plan, gives, passes[gives], own)
            yield plan

    def _with_key_gradients(
        self, plan: Plan, gives: str, footprint: Footprint, tiling: LineTiling
    ) -> Plan:
        """Adds the kernel for dK, dV or both, as `gives` says.

        With few keys, as in cross-attention, several blocks share out the queries of each tile.
        """
        problem = self.problem
        blocks = product(problem.batch[:-1]) * ceil_div(problem.n, tiling.own_lines(self.unit))
        parts = self._parts(blocks, problem.m)
        shared = ["qkv".index(name) for name in gives if parts > 1]
        stored = list(problem.results)
        for i in shared:
            plan, stored[i] = with_partial_sums(problem, plan, stored[i], parts)
        members = attention_members(replace(problem, results=tuple(stored))) | Members(
            arguments={"parts": parts, "part_lines": product(problem.batch[:-1]) * problem.n},
            constants={f"gives_d_{name}": name in gives for name in "kv"},
        )
        plan = self._with_kernel(plan, "key_gradients", footprint, tiling, members, (blocks, parts))
        for i in shared:
            plan = with_final_sum(problem, self.arch, plan, stored[i], problem.results[i])
        return plan

    def captured(self) -> Iterator[Plan]:
        problem = self.problem
        assert problem.spec.score
        summed, count = problem.spec.score.results[1].summed, len(problem.results)
        by_line, owns_keys = summed in ((-1,), (-2,)), summed == (-2,)
        tiles = 2 + count * (1 if by_line else 2)
        footprint = Footprint((problem.head_dim, problem.value_dim), (), tiles, owns_keys)
        for tiling in self._tilings(footprint):
            if by_line:
                members = attention_members(problem) | gradient_members(problem.results)
                members |= Members(constants={"owns_keys": owns_keys})
                owners = ceil_div(
                    problem.n if owns_keys else problem.m, tiling.own_lines(self.unit)
                )
                grid = (problem.batch_count * owners,)
                yield self._with_kernel(Plan(()), "line_sums", footprint, tiling, members, grid)
            else:
                yield self._score_sums(footprint, tiling)

    def _score_sums(self, footprint: Footprint, tiling: LineTiling) -> Plan:
        problem, plan = self.problem, Plan(())
        fold = Fold.of(problem)
        down, across = (
            ceil_div(fold.rows, tiling.own_lines(self.unit)),
            ceil_div(fold.columns, tiling.lines),
        )
        blocks = product(fold.kept) * down * across
        parts = self._parts(blocks, typical(fold.sharers) * fold.count * tiling.lines)
        results = list(map(fold.matrix, problem.results))
        stored = list(results)
        for i, result in enumerate(results if parts > 1 or problem.spec.by_diagonal else ()):
            plan, stored[i] = with_partial_sums(problem, plan, result, parts)
        members = attention_members(problem) | gradient_members(stored) | fold.members(parts)
        plan = replace(
            plan,
            launches=(self._launch("score_sums", footprint, tiling, members, (blocks, parts)),),
        )
        for copies, result in zip(stored, problem.results, strict=True):
            if problem.spec.by_diagonal:
                summing = fold.diagonal_sums(copies.buffer, result.buffer)
                plan = replace(plan, launches=(*plan.launches, summing))
            elif parts > 1:
                plan = with_final_sum(problem, self.arch, plan, copies, result)
        return plan

    def _parts(self, blocks: Size, lines: int) -> int:
        """Into how many parts to cut the `lines` that each block walks over, to fill the chip."""
        wanted = _BLOCKS_PER_CORE * self.arch.cores // typical(blocks)
        return max(min(wanted, lines // _FEWEST_LINES), 1)

    def _tilings(self, footprint: Footprint) -> list[LineTiling]:
        if found := tilings(self.problem, footprint, self.unit, self.arch):
            return found
        raise UnsupportedError(
            f"heads this wide, in {self.problem.q.dtype}, do not fit the shared memory of "
            f"{self.arch.name}"
        )

    def _with_kernel(
        self,
        plan: Plan,
        name: str,
        footprint: Footprint,
        tiling: LineTiling,
        members: Members,
        grid: Sequence[Size],
        queries: int | None = None,
    ) -> Plan:
        """Adds a kernel that walks over tiles, after the launches that list them."""
        own, first = queries or tiling.own_lines(self.unit), self.problem.first_scratch
        listed: Literal["query", "key"] = "query" if footprint.owns_keys else "key"
        lists = tile_lists(
            self.problem, self.arch, listed, own, tiling.lines, first + len(plan.scratch)
        )
        launch = self._launch(name, footprint, tiling, members | lists.members, grid)
        return Plan((*plan.launches, *lists.launches, launch), (*plan.scratch, *lists.scratch))

    def _launch(
        self,
        name: str,
        footprint: Footprint,
        tiling: LineTiling,
        members: Members,
        grid: Sequence[Size],
    ) -> Launch:
        arch, own_lines = self.arch, tiling.own_lines(self.unit)
        threads = WAVES * arch.wave_size
        shared_bytes = tiling.stages * stage_bytes(self.problem, footprint, tiling.lines)
        members |= Members(
            types={"Unit": self.unit.cpp_type},
            constants={
                "threads": threads,
                "bands": tiling.bands,
                "own_lines": own_lines,
                "tile_lines": tiling.lines,
                "stages": tiling.stages,
                "holds_own": tiling.holds_own,
                "shared_bytes": shared_bytes,
                "chiplets": arch.chiplets,
            },
        )
        return members.launch(
            f"attention_{name}_{self.unit.kind}_{own_lines}x{tiling.lines}",
            f"kernels/attention/tiled/{self.problem.spec.kind}.h",
            f"tiled_{name}",
            grid=grid,
            block=threads,
            blocks_per_core=_BLOCKS_PER_CORE if 2 * shared_bytes <= arch.shared_bytes else 1,
            shared_bytes=dynamic_bytes(arch, shared_bytes),
        )


def _combinations(first: Sequence[A], second: Sequence[B]) -> list[tuple[A, B]]:
    """Returns all pairs from two rankings, ordered by the sum of their ranks."""
    ranks = sorted(itertools.product(range(len(first)), range(len(second))), key=sum)
    return [(first[i], second[j]) for i, j in ranks]


def _with_partial_results(problem: AttentionProblem, buffers: Sequence[Buffer]) -> AttentionProblem:
    """The problem whose results are the first parts in `buffers`, if there are any."""
    if not buffers:
        return problem
    results = []
    for matrix, buffer in zip(problem.results, buffers, strict=True):
        *outer, of_group, of_head = matrix.batch_strides
        strides = (*(stride * buffer.shape[-4] for stride in outer), of_group, of_head)
        results.append(replace(matrix, buffer=buffer, batch_strides=strides))
    return replace(problem, results=tuple(results))
