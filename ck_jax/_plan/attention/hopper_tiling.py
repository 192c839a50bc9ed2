"""Chooses the tiles of Hopper's attention kernels, and lays out their shared memory.

`kernels/attention/hopper/pipeline.h` explains the passes, and their resident and streamed tiles.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.sizes import ceil_div, round_up, typical

# "gradients" is the pass over the keys when it also gives dQ.
PassKind: TypeAlias = Literal["forward", "query_gradient", "key_gradients", "gradients"]

CONSUMER_ROWS = 64
STATISTICS = 3  # floats for each query, as in statistics.h
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_LONGEST_STEP = 128  # on an H200, 4096 keys take 397 us in steps of 128, and 407 in steps of 192
_MOST_SUMMED_COLUMNS = 320  # of dK and dV together, in the registers of one consumer
_CONTROL_BYTES = 1024  # barriers and the descriptions of work, padded to the tiles' alignment
_MOST_STAGES = 4
_LEAST_CACHE = 512  # keys, from which on few queries are bound by the memory's speed
# More bytes in flight slow the memory down: an H200 reads a cache of 1 GiB in 243 us with two
# stages of this size, and in 259 us with two of thrice that.
_DECODING_STEP_BYTES = 32 * 1024  # of all the blocks on a core
_MERGE_STEPS = 2  # what the launch costs that merges a split's parts, counted in steps
_LEAST_KEYS_FOR_ATOMICS = 2048  # that a query sees, at a width of 128
_SHORT = 512  # streamed tokens
_WIDEST_OWNED = 80  # wider heads leave too few registers to the warpgroup for dQ
_STEP_OVERHEAD = 24  # what a step costs beside its rows, counted in rows


class Width(NamedTuple):
    """How a head lies in shared memory."""

    columns: int  # that the products cover
    box: int  # the columns of one TMA box

    @property
    def row_bytes(self) -> int:
        return 2 * round_up(self.columns, self.box)


@dataclass(frozen=True)
class HopperTiling:
    """Holds the shape of one pass."""

    kind: PassKind
    qk: Width
    vo: Width
    consumers: int
    step_rows: int
    tile_rows: int  # fewer than 64 for each consumer, where they share rows and part the columns
    tile_tokens: int
    packed_heads: int = 1  # heads of one group that share a tile
    splits: int = 1  # of a resident tile's steps, among blocks
    resident_stages: int = 1
    qk_stages: int = 2
    vo_stages: int = 2
    owns_heads: bool = False  # one block takes all tiles of a head, with a warpgroup for dQ

    @property
    def streams_queries(self) -> bool:
        return self.kind in ("key_gradients", "gradients")

    @property
    def has_fifth_product(self) -> bool:
        """Whether it multiplies for dQ too, beside the scores, their cotangents, dK and dV."""
        return self.kind == "gradients"

    @property
    def dq_block_columns(self) -> int:
        """The columns of dQ that one warpgroup multiplies, in a fifth product."""
        return self.qk.columns if self.owns_heads else min(self.qk.columns, CONSUMER_ROWS)

    @property
    def blocks_per_core(self) -> int:
        """Two where a block has one consumer, which would leave the core idle whenever it waits.

        Two blocks start with 128 registers a thread, and the assembler fits each `wgmma` to those.
        """
        return 2 if self.consumers == 1 and max(self.qk.columns, self.vo.columns) <= 128 else 1

    @property
    def consumer_registers(self) -> int:
        if self.consumers == 3:
            return 160
        return 192 if self.owns_heads else 232 if self.blocks_per_core == 2 else 240

    @property
    def producer_registers(self) -> int:
        return 32 if self.consumers == 3 else 40 if self.owns_heads else 24

    def fits(self, arch: Architecture) -> bool:
        reserved = _RESERVED_BYTES * (self.blocks_per_core - 1)
        return self.blocks_per_core * self.shared_bytes + reserved <= arch.shared_bytes

    @property
    def workspace_bytes(self) -> int:
        """Two tiles of the scores' gradients, for the fifth product."""
        return 2 * 2 * self.tile_rows * self.step_rows * self.has_fifth_product

    @property
    def shared_bytes(self) -> int:
        resident = self.qk.row_bytes + (self.kind != "forward") * self.vo.row_bytes
        statistics = 4 * STATISTICS * self.streams_queries
        streamed_qk = round_up(self.step_rows * (self.qk.row_bytes + statistics), 1024)
        return (
            self.resident_stages * self.tile_rows * resident
            + self.qk_stages * streamed_qk
            + self.vo_stages * self.step_rows * self.vo.row_bytes
            + self.workspace_bytes
            + _CONTROL_BYTES
        )


def forward_tiling(
    problem: AttentionProblem, arch: Architecture, spare: int
) -> HopperTiling | None:
    """Returns the best tiling that leaves `spare` registers to the user's functions, if any."""
    base = _over_queries("forward", problem)
    if _gains_by_three_consumers(problem, arch):
        rows = 3 * CONSUMER_ROWS
        base = replace(base, consumers=3, tile_rows=rows, tile_tokens=rows)
    if base.consumers == 2 and base.qk == base.vo == Width(80, 32):
        # Two boxes take 136 us at 128x256x16x72, and three 165. A backward has no room for them.
        base = replace(base, qk=Width(80, 64), vo=Width(80, 64))
    # The scores and their rounded copy take three registers for every four keys.
    most = (base.consumer_registers - 32 - spare - base.vo.columns // 2) * 4 // 3
    is_plain = not (problem.spec.is_causal or problem.spec.programs)
    takes_one_step = is_plain and base.consumers == 2 and problem.n <= most  # as ViT's 197 keys do
    if not takes_one_step:
        most = min(most, _LONGEST_STEP)
    tiling = _with_best_step(base, problem.n, most, arch)
    if base.consumers == 1 and problem.n >= _LEAST_CACHE:
        step_bytes = _DECODING_STEP_BYTES // base.blocks_per_core
        rows = step_bytes // (base.qk.row_bytes + base.vo.row_bytes) // 16 * 16
        tiling = replace(base, step_rows=min(rows, _LONGEST_STEP // 2))
    return tiling and _with_splits(tiling, problem, arch)


def backward_tilings(
    problem: AttentionProblem, arch: Architecture, spare: int
) -> tuple[HopperTiling, ...] | None:
    """Returns the tilings of a backward's two passes, with `spare` as in `forward_tiling`."""
    queries, keys = _over_queries("query_gradient", problem), _over_keys(problem)

    def with_step(tiling: HopperTiling, length: int, columns: int) -> HopperTiling | None:
        # The scores and their gradients take a register for each token of a step.
        most = tiling.consumer_registers - 32 - spare - columns // 2
        stepped = _with_best_step(tiling, length, min(most, _LONGEST_STEP), arch)
        return stepped and _with_splits(stepped, problem, arch)

    parts = keys.consumers * CONSUMER_ROWS // keys.tile_rows
    first = with_step(queries, problem.n, queries.qk.columns)
    second = with_step(keys, problem.m, (keys.qk.columns + keys.vo.columns) // parts)
    return (first, second) if first and second else None


def single_pass_tiling(problem: AttentionProblem, arch: Architecture) -> HopperTiling | None:
    """Returns the backward of five products, if that is the faster one."""
    keys = replace(_over_keys(problem), kind="gradients", step_rows=CONSUMER_ROWS)
    if keys.tile_rows != 2 * CONSUMER_ROWS:
        return None
    if _gains_by_owning_heads(problem, arch):
        return _with_stages(replace(keys, owns_heads=True), arch, is_short=True)
    if not _gains_by_atomics(problem):
        return None
    # The two consumers part a step's block of dQ: by columns if it is wide, and otherwise by rows.
    is_narrow = keys.qk.columns <= CONSUMER_ROWS
    keys = replace(keys, step_rows=2 * CONSUMER_ROWS) if is_narrow else keys
    tiling = _with_stages(keys, arch, is_short=is_narrow)
    return tiling and _with_splits(tiling, problem, arch)


def _gains_by_owning_heads(problem: AttentionProblem, arch: Architecture) -> bool:
    """Whether whole heads fill the chip, and the totals of their dQ stay in the L2.

    On an H200 the backward of 128x256x16x72 takes 344 us to 466 in two passes, that of
    128x198x12x64 takes 188 to 223, and that of 64x512x16x64 takes 460 to 483.
    """
    heads = typical(problem.batch_count) // problem.group
    fills_waves = heads >= 0.85 * round_up(heads, arch.cores)
    is_small = problem.m * problem.group <= _SHORT and _widest(problem) <= _WIDEST_OWNED
    return fills_waves and is_small and not problem.spec.mask


def _gains_by_atomics(problem: AttentionProblem) -> bool:
    """Whether two products fewer repay clearing and rounding float32 totals of dQ.

    On an H200 the backward of 8192 causal tokens takes 4718 us to 5150 at a width of 128, and
    that of 2048 takes 1498 to 1476. At a width of 64, 1024 causal tokens take 204 us to 216, and
    8192 take 1323 to 1481. At a width of 96 it was no faster on 2048.
    """
    if problem.spec.deterministic:
        return False
    if _widest(problem) <= 64:
        return _keys_seen(problem) >= _LEAST_KEYS_FOR_ATOMICS // 4 and not problem.spec.mask
    is_wide = _width(problem.head_dim).columns == 128 and problem.value_dim <= 128
    return is_wide and _keys_seen(problem) >= _LEAST_KEYS_FOR_ATOMICS


def _gains_by_three_consumers(problem: AttentionProblem, arch: Architecture) -> bool:
    """Two consumers cannot hide a narrow head's softmax behind each other's products.

    On an H200, 4096 tokens of width 64 take 533 us to 616, and 1024 take the same either way.
    """
    tiles = typical(problem.batch_count) * (problem.m // (3 * CONSUMER_ROWS))
    is_long = min(problem.m, _keys_seen(problem)) >= 2048 and tiles >= 4 * arch.cores
    return is_long and _widest(problem) <= 64 and not problem.spec.programs


def _keys_seen(problem: AttentionProblem) -> int:
    """Returns how many keys a query sees, on average."""
    return min(problem.m, problem.n) // 2 if problem.spec.is_causal else problem.n


def _widest(problem: AttentionProblem) -> int:
    return max(problem.head_dim, problem.value_dim)


def _over_queries(kind: PassKind, problem: AttentionProblem) -> HopperTiling:
    """Returns a tiling with resident queries, and no step yet.

    Where queries are few, those of several heads in a group share a tile.
    """
    packed = 1
    shares_mask = not problem.spec.mask or problem.batch_of(problem.captured["mask"])[-1] == 1
    if problem.m <= CONSUMER_ROWS and shares_mask:
        packed = max(k for k in range(1, CONSUMER_ROWS + 1) if problem.group % k == 0)
    consumers = 1 if problem.m * packed <= CONSUMER_ROWS else 2
    rows = consumers * CONSUMER_ROWS
    qk, vo = _width(problem.head_dim), _width(problem.value_dim)
    return HopperTiling(kind, qk, vo, consumers, 0, rows, min(rows // packed, problem.m), packed)


def _over_keys(problem: AttentionProblem) -> HopperTiling:
    """Returns a tiling with resident keys, and no step yet."""
    qk, vo = _width(problem.head_dim), _width(problem.value_dim)
    if qk.columns + vo.columns > _MOST_SUMMED_COLUMNS:
        # Each consumer takes half of the columns, which must begin a box.
        padded = (round_up(x.columns, 64) for x in (qk, vo))
        qk, vo = (Width(columns, math.gcd(columns // 2, 64)) for columns in padded)
        return HopperTiling("key_gradients", qk, vo, 2, 0, CONSUMER_ROWS, CONSUMER_ROWS)
    consumers = 1 if problem.n <= CONSUMER_ROWS else 2
    rows = consumers * CONSUMER_ROWS
    return HopperTiling("key_gradients", qk, vo, consumers, 0, rows, rows)


def _width(values: int) -> Width:
    columns = round_up(values, 16)
    return Width(columns, 64 if round_up(columns, 32) % 64 == 0 else 32)


def _with_best_step(
    base: HopperTiling, length: int, most: int, arch: Architecture
) -> HopperTiling | None:
    """The tiling that fits, and covers `length` streamed tokens soonest, `most` at a time."""
    steps = sorted(
        range(16, min(most, 256) + 1, 16),
        key=lambda rows: ceil_div(length, rows) * (rows + _STEP_OVERHEAD),
    )
    staged = (_with_stages(replace(base, step_rows=rows), arch, length <= _SHORT) for rows in steps)
    return next(filter(None, staged), None)


def _with_stages(tiling: HopperTiling, arch: Architecture, is_short: bool) -> HopperTiling | None:
    """Spends the shared memory that is left, on the stages that hide the most."""
    if not tiling.fits(arch):
        return None
    # A backward holds its streamed "qk" tile to the end of a step, and so reloads it late. But with
    # few steps, it loses more by waiting for the next resident tile.
    wishes = ["qk_stages", "vo_stages"] * (_MOST_STAGES - 2)
    wishes.insert(0 if tiling.kind == "forward" or is_short else 2, "resident_stages")
    for name in wishes:
        deeper = replace(tiling, **{name: getattr(tiling, name) + 1})
        if deeper.fits(arch):
            tiling = deeper
    return tiling


def _with_splits(
    tiling: HopperTiling, problem: AttentionProblem, arch: Architecture
) -> HopperTiling:
    """Cuts the steps of few resident tiles into the number of parts that ends soonest."""
    heads, is_causal = typical(problem.batch_count), problem.spec.is_causal
    if tiling.streams_queries:
        works = heads // problem.group * ceil_div(problem.n, tiling.tile_tokens)
        steps = problem.group * ceil_div(problem.m, tiling.step_rows)
    else:
        works = heads // tiling.packed_heads * ceil_div(problem.m, tiling.tile_tokens)
        steps = ceil_div(min(problem.n, problem.m) if is_causal else problem.n, tiling.step_rows)
    blocks = arch.cores * tiling.blocks_per_core
    if works >= 2 * blocks:
        return tiling
    # A part's rows are written and read again in float32, which takes about as long as this many
    # steps do.
    rows = tiling.tile_tokens * tiling.packed_heads * (1 + tiling.streams_queries)
    traffic = 2 * rows / tiling.step_rows

    def time(splits: int) -> float:
        longest = ceil_div(steps, splits) + 1 + traffic * (splits > 1)
        waves: float = ceil_div(works * splits, blocks)
        if is_causal:  # tiles are half as long on average, and short ones fill the gaps
            waves = max(1, 0.6 * works * splits / blocks)
        return waves * longest + _MERGE_STEPS * (splits > 1)

    return replace(tiling, splits=min(range(1, min(steps, blocks) + 1), key=time))
