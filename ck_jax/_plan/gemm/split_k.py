"""Plans the launches around a main loop that stores partial sums, `kernels/gemm/split_k.h`."""

from collections.abc import Sequence
from dataclasses import dataclass

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.epilogue import epilogue_members
from ck_jax._plan.gemm.members import matrix_members
from ck_jax._plan.gemm.problem import GemmProblem, Matrix
from ck_jax._plan.launch import Buffer, Launch, Pointer
from ck_jax._plan.members import Members
from ck_jax._plan.sizes import Size, ceil_div, minimum, product, typical
from ck_jax._programs.dtypes import CPP_TYPES
from ck_jax._programs.program import identity

_THREADS = 256
_FINISH_COLUMNS = 128  # at most, of a block that adds up the splits
_FINISH_RUN = 4  # columns of one of its threads
_MOST_UNROLLED = 16  # splits whose sums that thread requests all at once
_FEWEST_TURNS = 4  # splits that a team adds up, at least
_MOST_TEAMS = 16
_CPU_FINISH_TILE = (16, 512)


def part_store_members(
    problem: GemmProblem, parts: Sequence[Matrix], split_stride: Size, atomic: bool
) -> Members:
    """Returns an epilogue that only stores the accumulators in `parts`, or adds them there."""
    program = identity(problem.spec.accumulate, len(parts))
    split = Members(arguments={"split_stride": split_stride}, constants={"atomic": atomic})
    return split | epilogue_members(program, (), parts)


def clear_launch(buffer: Buffer, arch: Architecture) -> Launch:
    """Returns the launch that zeroes the sums to which all splits add atomically."""
    count = product(buffer.shape)
    members = Members(arguments={"data": Pointer(buffer, writable=True), "count": count})
    blocks = minimum(ceil_div(count, _THREADS), 8 * arch.cores)
    members |= Members(
        constants={"threads": _THREADS}, types={"Accumulator": CPP_TYPES[buffer.dtype]}
    )
    return members.launch(
        "gemm_clear", "kernels/gemm/split_k.h", "clear_parts", grid=(blocks,), block=_THREADS
    )


@dataclass(frozen=True)
class FinishBlocks:
    """The blocks of the launch that adds up the splits."""

    tile_m: int
    tile_n: int
    teams: int = 1  # of a block's threads, each of which adds up a share of the splits

    @classmethod
    def in_teams(cls, teams: int) -> "FinishBlocks":
        elements = _THREADS // teams * _FINISH_RUN
        tile_n = min(elements, _FINISH_COLUMNS)
        return cls(elements // tile_n, tile_n, teams)

    def count(self, problem: GemmProblem) -> Size:
        tiles = ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)
        return tiles * problem.batch_count


def finish_blocks(problem: GemmProblem, arch: Architecture, copies: Size) -> FinishBlocks:
    """Forms as many teams as have enough splits to add, while the chip has room for the blocks."""
    if arch.vendor == "cpu":
        return FinishBlocks(*_CPU_FINISH_TILE)
    teams = 1
    while (
        teams < _MOST_TEAMS
        and typical(copies) > teams * _FEWEST_TURNS
        and typical(FinishBlocks.in_teams(2 * teams).count(problem)) <= 2 * arch.cores
    ):
        teams *= 2
    return FinishBlocks.in_teams(teams)


def finish_launch(
    problem: GemmProblem,
    arch: Architecture,
    finish: FinishBlocks,
    epilogue: Members,
    parts: Sequence[Matrix],
    copies: Size,
    stride: Size,
) -> Launch:
    """Returns the launch that adds up `copies` of `parts`, `stride` apart, and runs `epilogue`."""
    members = epilogue | matrix_members("part", "Part", parts)
    tile, grid = {"tile_m": finish.tile_m, "tile_n": finish.tile_n}, (finish.count(problem),)
    if arch.vendor == "cpu":
        members |= Members(constants=tile)
        return members.launch("gemm_finish", "cpu/gemm.h", "finish_task", grid=grid, block=1)
    if isinstance(copies, int) and copies <= _MOST_UNROLLED * finish.teams:
        members |= Members(constants={"copies": copies})
    else:
        members |= Members(arguments={"copies": copies})
    members |= Members(
        arguments={"copy_stride": stride},
        constants={"threads": _THREADS, **tile, "store_run": _FINISH_RUN},
    )
    return members.launch(
        "gemm_finish",
        "kernels/gemm/split_k.h",
        "finish_parts",
        grid=grid,
        block=_THREADS,
        overlaps=True,
    )
