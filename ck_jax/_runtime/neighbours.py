"""When one GEMM's shapes are close enough to another's that its measurement says something.

This decides only speed. A call runs none but its own plans, whichever neighbour chose among them.
"""

import math
from collections.abc import Sequence

from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.sizes import typical
from ck_jax._programs.dtypes import bits

_FARTHEST = 2.0
_VECTOR_BITS = 128


def distance(ours: Sequence[Buffer], theirs: Sequence[Buffer]) -> float | None:
    """The factor by which the least alike arrays differ, or None if the calls are no neighbours."""
    if list(map(_traits, ours)) != list(map(_traits, theirs)):
        return None
    factor = max(map(_factor, ours, theirs))
    return factor if factor <= _FARTHEST else None


def _traits(buffer: Buffer) -> tuple[object, ...] | None:
    """What must be equal. Both our kernels and the vendors' slow down sharply on unaligned rows."""
    if not all(isinstance(size, int) and size for size in buffer.shape):
        return None
    alignment = math.gcd(_matrix(buffer)[1], _VECTOR_BITS // bits(buffer.dtype))
    return buffer.dtype, [size == 1 for size in buffer.shape], alignment


def _matrix(buffer: Buffer) -> tuple[int, int]:
    """The number of rows, over all batch axes, and their length."""
    *leading, length = map(typical, buffer.shape or (1,))
    return math.prod(leading), length


def _factor(ours: Buffer, theirs: Buffer) -> float:
    """More rows do not make up for shorter ones: both changes count."""
    pairs = zip(_matrix(ours), _matrix(theirs), strict=True)
    return math.prod(max(pair) / min(pair) for pair in pairs)


def counterpart(winner: Plan, plans: Sequence[Plan]) -> int | None:
    """The position in `plans` of the one that is configured as another shape's `winner` is."""
    alike = [k for k, plan in enumerate(plans) if _configuration(plan) == _configuration(winner)]
    same = (k for k in alike if _sources(plans[k]) == _sources(winner))
    return next(same, alike[0] if alike else None)


def _configuration(plan: Plan) -> list[tuple[str, int, int]]:
    """A name holds the main loop and its tile, and a split of K shows as a further launch."""
    own = (x for x in plan.launches if x.name.startswith(("gemm", "conv")))
    return [(x.name, x.block, x.cluster) for x in own]


def _sources(plan: Plan) -> list[str]:
    return [launch.source for launch in plan.launches]
