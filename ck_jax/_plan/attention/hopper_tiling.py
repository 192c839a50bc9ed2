"""Chooses the tiles of Hopper's attention kernels, and lays out their shared memory.

`kernels/attention/hopper/pipeline.h` explains the passes, and their resident and streamed tiles.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.sizes import ceil_div, typical

# "gradients" is the pass over the keys when it also adds to dQ.
Pass: TypeAlias = Literal["forward", "query_gradient", "key_gradients", "gradients"]

CONSUMER_ROWS = 64
_CONTROL_BYTES = 1024  # barriers and the descriptions of work, padded to the tiles' alignment
_MOST_STAGES = 4
_MERGE_STEPS = 2  # what the launch costs that merges a split's parts, counted in steps
_LEAST_KEYS_FOR_ATOMICS = 1024  # that a query sees on average
_STEP_OVERHEAD = 24  # what a step costs beside its rows, counted in rows


class Width(NamedTuple):
    """How a head lies in shared memory."""

    columns: int  # that the products cover
    box: int  # the columns of one TMA box

    @property
    def row_bytes(self) -> int:
        return 2 * _padded(self.columns, self.box)


@dataclass(frozen=True)
class Tiling:
    """Holds the shape of one pass."""

    kind: Pass
    qk: Width
    vo: Width
    consumers: int
    step_rows: int
    tile_rows: int  # fewer than 64 for each consumer, where they share rows and part the columns
    tile_tokens: int
    packed_heads: int = 1  # heads of one group that share a tile
    splits: int = 1  # of a resident tile's steps, among blocks
    ping_pong: bool = False
    statistics: int = 0  # floats that are streamed with each query
    resident_stages: int = 1
    qk_stages: int = 2
    vo_stages: int = 2

    @property
    def streams_queries(self) -> bool:
        return self.kind in ("key_gradients", "gradients")

    @property
    def workspace_bytes(self) -> int:
        """Two tiles of the scores' gradients, which the consumers trade."""
        return 2 * 2 * self.tile_rows * self.step_rows if self.kind == "gradients" else 0

    @property
    def shared_bytes(self) -> int:
        resident = self.qk.row_bytes + (self.kind != "forward") * self.vo.row_bytes
        streamed_qk = _padded(self.step_rows * (self.qk.row_bytes + 4 * self.statistics), 1024)
        return (
            self.resident_stages * self.tile_rows * resident
            + self.qk_stages * streamed_qk
            + self.vo_stages * self.step_rows * self.vo.row_bytes
            + self.workspace_bytes
            + _CONTROL_BYTES
        )


def statistics_count(problem: AttentionProblem) -> int:
    """As `Statistics::count`."""
    return 3 if problem.spec.score else 2


def forward_tiling(problem: AttentionProblem, arch: Architecture, spare: int) -> Tiling | None:
    """Returns the best tiling that leaves `spare` registers to the user's functions, if any."""
    base = _over_queries("forward", problem)
    # The scores and their rounded copy take three registers for every four keys.
    most = (208 - spare - base.vo.columns // 2) * 4 // 3
    is_decoding = base.consumers == 1
    if is_decoding or problem.spec.is_causal or problem.spec.mask:
        most = min(most, 128)
    tiling = _with_best_step(replace(base, ping_pong=not is_decoding), problem.n, most, arch)
    return tiling and _with_splits(tiling, problem, arch)


def backward_tilings(
    problem: AttentionProblem, arch: Architecture, spare: int
) -> tuple[Tiling, ...] | None:
    """Returns the passes of a backward, as `forward_tiling` does."""
    qk, vo = _width(problem.head_dim), _width(problem.value_dim)
    rows = 2 * CONSUMER_ROWS
    keys = Tiling("key_gradients", qk, vo, 2, 0, rows, rows, statistics=statistics_count(problem))
    sums = (qk.columns + vo.columns) // 2
    if not spare and _gains_by_atomics(problem):
        one_pass = _with_stages(replace(keys, kind="gradients", step_rows=CONSUMER_ROWS), arch)
        return one_pass and (_with_splits(one_pass, problem, arch),)

    if sums > 160:
        halved = (
            Width(_padded(x.columns, 64), 32 if _padded(x.columns, 64) % 128 else 64)
            for x in (qk, vo)
        )
        qk, vo = halved
        keys = replace(keys, qk=qk, vo=vo, tile_rows=CONSUMER_ROWS, tile_tokens=CONSUMER_ROWS)
        sums = (qk.columns + vo.columns) // 4
    queries = _over_queries("query_gradient", problem)
    # The scores and their gradients take a register for each token of a step.
    first = _with_best_step(queries, problem.n, 192 - spare - queries.qk.columns // 2, arch)
    second = _with_best_step(keys, problem.m, 208 - spare - sums, arch)
    return first and second and tuple(_with_splits(x, problem, arch) for x in (first, second))


def _gains_by_atomics(problem: AttentionProblem) -> bool:
    """Whether two products fewer repay clearing and rounding float32 totals of dQ.

    On an H200 the backward of 8192 causal tokens takes 4718 us to 5150 at a width of 128. At a
    width of 64, 1024 take 202 to 199, and 198 unmasked ones 270 to 199.
    """
    is_wide = _width(problem.head_dim).columns == 128 and problem.value_dim <= 128
    seen = min(problem.m, problem.n) // 2 if problem.spec.is_causal else problem.n
    return not problem.spec.deterministic and is_wide and seen >= _LEAST_KEYS_FOR_ATOMICS


def _over_queries(kind: Pass, problem: AttentionProblem) -> Tiling:
    """A tiling with resident queries, and no step yet. Few queries fill it with their group."""
    packed = 1
    shares_mask = not problem.spec.mask or problem.batch_of(problem.captured["mask"])[-1] == 1
    if problem.m <= CONSUMER_ROWS and shares_mask:
        packed = max(k for k in range(1, CONSUMER_ROWS + 1) if problem.group % k == 0)
    consumers = 1 if problem.m * packed <= CONSUMER_ROWS else 2
    rows = consumers * CONSUMER_ROWS
    qk, vo = _width(problem.head_dim), _width(problem.value_dim)
    return Tiling(kind, qk, vo, consumers, 0, rows, min(rows // packed, problem.m), packed)


def _width(values: int) -> Width:
    columns = _padded(values, 16)
    return Width(columns, 64 if _padded(columns, 32) % 64 == 0 else 32)


def _with_best_step(base: Tiling, length: int, most: int, arch: Architecture) -> Tiling | None:
    """The tiling that fits, and covers `length` streamed tokens soonest, `most` at a time."""
    steps: Iterable[int] = sorted(
        range(16, min(most, 256) + 1, 16),
        key=lambda rows: ceil_div(length, rows) * (rows + _STEP_OVERHEAD),
    )
    staged = (_with_stages(replace(base, step_rows=rows), arch) for rows in steps)
    return next(filter(None, staged), None)


def _with_stages(tiling: Tiling, arch: Architecture) -> Tiling | None:
    """Spends the shared memory that is left, on the stages that hide the most."""
    if tiling.shared_bytes > arch.shared_bytes:
        return None
    # A backward holds its streamed "qk" tile to the end of a step, and so reloads it late.
    wishes = ["qk_stages", "vo_stages"] * (_MOST_STAGES - 2)
    wishes.insert(0 if tiling.kind == "forward" else 2, "resident_stages")
    for name in wishes:
        deeper = replace(tiling, **{name: getattr(tiling, name) + 1})
        if deeper.shared_bytes <= arch.shared_bytes:
            tiling = deeper
    return tiling


def _with_splits(tiling: Tiling, problem: AttentionProblem, arch: Architecture) -> Tiling:
    """Cuts the steps of few resident tiles into the number of parts that ends soonest."""
    heads, is_causal = typical(problem.batch_count), problem.spec.is_causal
    if tiling.streams_queries:
        works = heads // problem.group * ceil_div(problem.n, tiling.tile_tokens)
        steps = problem.group * ceil_div(problem.m, tiling.step_rows)
    else:
        works = heads // tiling.packed_heads * ceil_div(problem.m, tiling.tile_tokens)
        steps = ceil_div(min(problem.n, problem.m) if is_causal else problem.n, tiling.step_rows)
    if works >= 2 * arch.cores:
        return tiling
    # A part's rows are written and read again in float32, which takes about as long as this many
    # steps do.
    rows = tiling.tile_tokens * tiling.packed_heads * (1 + tiling.streams_queries)
    traffic = 2 * rows / tiling.step_rows

    def time(splits: int) -> float:
        longest = ceil_div(steps, splits) + 1 + traffic * (splits > 1)
        waves: float = ceil_div(works * splits, arch.cores)
        if is_causal:  # tiles are half as long on average, and short ones fill the gaps
            waves = max(1, 0.6 * works * splits / arch.cores)
        return waves * longest + _MERGE_STEPS * (splits > 1)

    return replace(tiling, splits=min(range(1, min(steps, arch.cores) + 1), key=time))


def _padded(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
