"""Plans Hopper's attention kernels, `kernels/attention/hopper`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.hopper_tiling import (
    CONSUMER_ROWS,
    STATISTICS,
    HopperTiling,
    Width,
    backward_tilings,
    forward_tiling,
    single_pass_tiling,
)
from ck_jax._plan.attention.members import attention_members
from ck_jax._plan.attention.merge import merge_launch, part_buffers
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.attention.score_forms import (
    has_slope,
    is_relative,
    with_cancelled_factors,
    with_inner_factor_in_scale,
    without_outer_factor,
)
from ck_jax._plan.attention.tile_lists import tile_lists
from ck_jax._plan.launch import Buffer, Launch, Plan, Pointer, TensorMap
from ck_jax._plan.members import Members
from ck_jax._plan.rows.partials import reduce_partials
from ck_jax._plan.sizes import Size, ceil_div, minimum, product, round_up, typical
from ck_jax._programs.dtypes import HALVES

_FOLDER = "kernels/attention/hopper"
_WARPGROUP_THREADS = 128
_SECTION_BYTES = 16 * 2**20  # of streamed tiles, which both halves of a 50 MB L2 then hold
_SPARE_REGISTERS = (0, 24, 48, 80)  # left to the user's functions, until they do not spill
# A tenth of the instructions, and errors far below the rounding of the probabilities to 16 bits.
_TANH = "hopper::quick_tanh"


def hopper_attention_plans(problem: AttentionProblem, arch: Architecture) -> Iterator[Plan]:
    """Yields ever smaller tiles, until the user's functions fit; none if TMA cannot serve."""
    if arch.family != "hopper" or not _is_covered(problem):
        return
    choices: list[tuple[HopperTiling, ...]]
    if problem.spec.kind == "forward":
        forwards = (forward_tiling(problem, arch, spare) for spare in _SPARE_REGISTERS)
        choices = [(tiling,) for tiling in forwards if tiling]
    else:
        backwards = (backward_tilings(problem, arch, spare) for spare in _SPARE_REGISTERS)
        choices = [(tiling,) for tiling in [single_pass_tiling(problem, arch)] if tiling]
        choices += [tilings for tilings in backwards if tilings]
    distinct = list(dict.fromkeys(choices))
    for tilings in distinct:
        plan = _plan_of(problem, arch, tilings)
        # Without such functions, the few words that may spill cost less than a shorter step.
        tolerates_spills = not problem.spec.programs or tilings == distinct[-1]
        yield replace(plan, unless_it_spills=not tolerates_spills)


def _is_covered(problem: AttentionProblem) -> bool:
    read = [problem.q, problem.k, problem.v, *(problem.saved or ())]
    return (
        problem.spec.kind != "captured"
        and problem.q.dtype in HALVES
        and problem.head_dim % 8 == 0  # TMA's strides are multiples of 16 bytes
        and problem.value_dim % 8 == 0
        and all(x.buffer.shape[:-3] == problem.batch[:-2] for x in [*read, *problem.results])
        and typical(problem.batch_count) * ceil_div(max(problem.m, problem.n), 16) < 2**31
    )


def _plan_of(
    problem: AttentionProblem, arch: Architecture, tilings: Sequence[HopperTiling]
) -> Plan:
    """Returns the plan of a forward's one pass, or of a backward's passes."""
    builder = _Builder(problem, arch)
    if problem.spec.kind == "forward":
        builder.add_forward(*tilings)
    else:
        builder.add_backward(tilings)
    return Plan(tuple(builder.launches), tuple(builder.scratch), stand_ins=builder.stand_ins)


@dataclass
class _Builder:
    """Collects a plan's launches and scratch."""

    problem: AttentionProblem
    arch: Architecture
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)
    stand_ins: tuple[tuple[int, int], ...] = ()

    def add_forward(self, tiling: HopperTiling) -> None:
        problem, members = self.problem, Members()
        if self._is_dynamic(tiling):
            members = _writable(counters=self._allocate((2,), "int32"))
            self._add_helper(members, "prepare.h", "clear_counters", blocks=1)
        stored = tuple(result.buffer for result in problem.results)
        if tiling.splits > 1:
            stored = part_buffers(problem, tiling.splits, self._next_scratch)
            self.scratch += stored
        members |= _writable(result=stored[0], result_maximum=stored[1], result_log_sum=stored[2])
        nan_if_empty = problem.spec.nan_if_empty and tiling.splits == 1  # or the merge makes it
        self._add_pass(tiling, members | Members(constants={"nan_if_empty": nan_if_empty}))
        if tiling.splits > 1:
            self.launches.append(merge_launch(problem, stored))

    def add_backward(self, tilings: Sequence[HopperTiling]) -> None:
        problem, last = self.problem, tilings[-1]
        adds = last.has_fifth_product and not last.owns_heads
        padded = round_up(problem.m, _WARPGROUP_THREADS)
        shape = (*problem.q.buffer.shape[:-3], self._heads)
        statistics = self._allocate((*shape, STATISTICS, padded), "float32")
        dq, dk, dv = (result.buffer for result in problem.results)
        members = _writable(counters=self._allocate((2,), "int32"), statistics=statistics)
        members |= Members(constants={"padded_queries": padded, "adds_atomically": adds})
        if last.has_fifth_product:
            owners = minimum(self._work(last)[0], self.arch.cores)
            heads = (owners, problem.group) if last.owns_heads else shape
            totals = self._allocate((*heads, padded, last.qk.columns), "float32")
            members |= _writable(dq_totals=totals)
        members |= Members(constants={"dq_block_columns": last.dq_block_columns})

        small = members | self._saved_members(last)
        blocks = problem.batch_count * (padded // CONSUMER_ROWS)
        self._add_helper(small, "prepare.h", "prepare_backward", blocks)
        for tiling in tilings:
            box = (tiling.step_rows, STATISTICS, 1, 1)
            maps = (
                {"statistics_map": _tensor_map(statistics, box)} if tiling.streams_queries else {}
            )
            results = {"dk": dk, "dv": dv} if tiling.streams_queries else {"dq": dq}
            results |= {"dq": dq} if tiling.owns_heads else {}
            self._add_gradient_pass(tiling, members | Members(maps), results)
        if adds:
            blocks *= last.qk.columns // last.dq_block_columns
            small |= _writable(dq=dq)
            self._add_helper(small, "fifth_product.h", "round_query_gradient", blocks)

    def _saved_members(self, tiling: HopperTiling) -> Members:
        """Returns what the launches before and after a backward's passes read.

        The first computes `delta` itself, where that is just the sum of `d_out * out`.
        """
        problem, saved = self.problem, self.problem.saved
        assert saved
        finds_deltas = saved.out.dtype == problem.q.dtype and not problem.spec.has_d_logsumexp
        if finds_deltas:
            self.stand_ins = ((saved.delta.buffer.index, saved.log_sum.buffer.index),)
        pointers = {name: Pointer(x.buffer) for name, x in saved._asdict().items()}
        return Members(
            arguments={**pointers, "gradient_scale": problem.spec.scale},
            constants={
                "m": problem.m,
                "heads": self._heads,
                "head_dim": problem.head_dim,
                "value_dim": problem.value_dim,
                "qk_columns": tiling.qk.columns,
                "has_score": problem.spec.score is not None,
                "finds_deltas": finds_deltas,
                "shifts_odd_heads": _shifts_odd_heads(problem),
            },
        )

    def _add_gradient_pass(
        self, tiling: HopperTiling, members: Members, results: Mapping[str, Buffer]
    ) -> None:
        if tiling.splits == 1:
            self._add_pass(tiling, members | _writable(**results))
            return
        parts = {
            name: self._allocate((tiling.splits, product(total.shape)), "float32")
            for name, total in results.items()
        }
        self._add_pass(tiling, members | _writable(**parts))
        for name, total in results.items():
            flat = replace(total, shape=(1, product(total.shape)))
            summing = reduce_partials([(parts[name], flat)], "sum", self.arch, self._next_scratch)
            self.launches += summing.launches
            self.scratch += summing.scratch

    def _add_pass(self, tiling: HopperTiling, members: Members) -> None:
        problem = self.problem
        streamed: Literal["query", "key"] = "query" if tiling.streams_queries else "key"
        listed = tile_lists(
            problem, self.arch, streamed, tiling.tile_tokens, tiling.step_rows, self._next_scratch
        )
        self.launches += listed.launches
        self.scratch += listed.scratch

        sequences, tiles = self._work(tiling)
        members |= _with_sizes_compiled_in(_score_members(problem) | listed.members)
        members |= self._tensor_maps(tiling) | Members(
            arguments={"sequences": sequences, "batches": product(problem.batch[:-2])},
            constants={
                "heads": self._heads,
                "resident_heads": typical(self._resident(tiling).shape[-2]),
                "resident_length": typical(self._resident(tiling).shape[-3]),
                "shifts_odd_heads": _shifts_odd_heads(problem),
                "tiles": tiles,
                "section": self._section(tiling),
                "is_dynamic": self._is_dynamic(tiling),
                **_tiling_constants(tiling),
            },
        )
        template = "key_gradients" if tiling.streams_queries else tiling.kind
        pieces = sequences if tiling.owns_heads else sequences * tiles
        self.launches.append(
            members.launch(
                f"attention_hopper_{tiling.kind}_{tiling.tile_rows}x{tiling.step_rows}",
                f"{_FOLDER}/{template}.h",
                f"hopper::attention::{template}",
                grid=(minimum(pieces, self.arch.cores * tiling.blocks_per_core),),
                block=(1 + tiling.consumers + tiling.owns_heads) * _WARPGROUP_THREADS,
                blocks_per_core=tiling.blocks_per_core,
                shared_bytes=tiling.shared_bytes,
                overlaps=True,
            )
        )

    def _add_helper(self, members: Members, header: str, template: str, blocks: Size) -> None:
        members |= Members(constants={"threads": _WARPGROUP_THREADS})
        self.launches.append(
            members.launch(
                f"attention_{template}",
                f"{_FOLDER}/{header}",
                f"hopper::attention::{template}",
                grid=(blocks,),
                block=_WARPGROUP_THREADS,
                overlaps=True,
            )
        )

    def _tensor_maps(self, tiling: HopperTiling) -> Members:
        problem = self.problem
        queries = (problem.q, problem.saved.d_out) if problem.saved else (problem.q,)
        keys = (problem.k, problem.v)
        resident, streamed = (keys, queries) if tiling.streams_queries else (queries, keys)
        maps = {}
        for side, matrices, rows in (
            ("resident", resident, (tiling.packed_heads, tiling.tile_tokens)),
            ("streamed", streamed, (1, tiling.step_rows)),
        ):
            for name, matrix in zip(("qk", "vo"), matrices, strict=False):
                width: Width = getattr(tiling, name)
                box = (width.box, *rows, 1)
                maps[f"{side}_{name}"] = _tensor_map(matrix.buffer, box, 2 * width.box)
        return Members(maps)

    def _work(self, tiling: HopperTiling) -> tuple[Size, int]:
        """The number of sequences, as `Schedule` counts them, and the tiles of each."""
        *outer, length, heads, _ = self._resident(tiling).shape
        sequences = product(outer) * (heads // tiling.packed_heads * tiling.splits)
        return sequences, ceil_div(length, tiling.tile_tokens)

    def _is_dynamic(self, tiling: HopperTiling) -> bool:
        """Whether blocks take their work from a counter, since tiles differ in length."""
        sequences, tiles = self._work(tiling)
        is_uneven = self.problem.spec.mask is not None or (
            self.problem.spec.is_causal and tiles > 1 and not tiling.owns_heads
        )
        return is_uneven and typical(sequences) * tiles > self.arch.cores * tiling.blocks_per_core

    def _section(self, tiling: HopperTiling) -> int:
        """Returns how many sequences have their tiles scheduled together.

        Tiles of equal length need no sorting, and share the most in the L2 if that is 1.
        """
        problem = self.problem
        if not (problem.spec.is_causal and self._is_dynamic(tiling)):
            return 1
        row_bytes = 2 * (problem.head_dim + problem.value_dim)
        if tiling.streams_queries:
            return max(1, _SECTION_BYTES // (problem.m * problem.group * row_bytes))
        return max(1, _SECTION_BYTES // (problem.n * row_bytes)) * problem.group

    def _resident(self, tiling: HopperTiling) -> Buffer:
        return (self.problem.k if tiling.streams_queries else self.problem.q).buffer

    @property
    def _heads(self) -> int:
        return typical(self.problem.q.buffer.shape[-2])

    @property
    def _next_scratch(self) -> int:
        return self.problem.first_scratch + len(self.scratch)

    def _allocate(self, shape: tuple[Size, ...], dtype: str) -> Buffer:
        self.scratch.append(Buffer(self._next_scratch, shape, dtype))
        return self.scratch[-1]


def _tiling_constants(tiling: HopperTiling) -> dict[str, int]:
    return {
        "is_backward": tiling.kind != "forward",
        "qk_columns": tiling.qk.columns,
        "qk_box": tiling.qk.box,
        "vo_columns": tiling.vo.columns,
        "vo_box": tiling.vo.box,
        "consumers": tiling.consumers,
        "streams_queries": tiling.streams_queries,
        "has_fifth_product": tiling.has_fifth_product,
        "owns_heads": tiling.owns_heads,
        "step_rows": tiling.step_rows,
        "tile_rows": tiling.tile_rows,
        "tile_tokens": tiling.tile_tokens,
        "packed_heads": tiling.packed_heads,
        "splits": tiling.splits,
        "resident_stages": tiling.resident_stages,
        "qk_stages": tiling.qk_stages,
        "vo_stages": tiling.vo_stages,
        "shared_bytes": tiling.shared_bytes,
        "consumer_registers": tiling.consumer_registers,
        "producer_registers": tiling.producer_registers,
        "blocks_per_core": tiling.blocks_per_core,
    }


def _shifts_odd_heads(problem: AttentionProblem) -> bool:
    """Whether every second head starts in the middle of a sector, in all arrays alike."""
    heads = typical(problem.q.buffer.shape[-2])
    is_alike = heads % 2 == 0 and problem.group == 1
    return is_alike and problem.head_dim % 16 == problem.value_dim % 16 == 8


def _score_members(problem: AttentionProblem) -> Members:
    """What `Scores` needs, and the factors that the softmax and the gradients still lack."""
    spec = with_cancelled_factors(with_inner_factor_in_scale(problem.spec))
    spec, outer = without_outer_factor(spec)
    scales = {
        "softmax_scale": outer if spec.score else spec.scale,
        "gradient_scale": problem.spec.scale,
    }
    forms = {"has_slope": has_slope(spec), "is_relative": is_relative(problem)}
    return attention_members(replace(problem, spec=spec), _TANH) | Members(scales, constants=forms)


def _writable(**buffers: Buffer) -> Members:
    return Members({name: Pointer(buffer, writable=True) for name, buffer in buffers.items()})


def _with_sizes_compiled_in(members: Members) -> Members:
    """Makes constants of the known sizes, so that no kernel divides at run time.

    No index is divided by the first batch size, and so one kernel serves any.
    """
    return members.compiled_in(name for name in members.arguments if name != "batch_size0")


def _tensor_map(buffer: Buffer, box: tuple[int, ...], swizzle_bytes: int = 0) -> TensorMap:
    """Describes the buffer's last three axes, and all the others as one."""
    *outer, slow, middle, fast = buffer.shape
    size = 4 if buffer.dtype == "float32" else 2
    strides = (size * fast, size * fast * middle, size * fast * middle * slow)
    return TensorMap(
        buffer, size, (fast, middle, slow, product(outer)), strides, box, swizzle_bytes
    )
