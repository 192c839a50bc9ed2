"""Plans the launches that reduce the partial results which a GEMM or attention kernel leaves."""

from collections.abc import Sequence

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rows.schedule import Schedule, reduction_task
from ck_jax._plan.rows.task import TaskBuilder
from ck_jax._plan.rows.tiling import SPARE_REGISTERS, Target
from ck_jax._plan.rows.views import spanned
from ck_jax._plan.sizes import typical
from ck_jax._programs.program import Result

_MOST_TERMS = 2048  # that a single launch reduces into each result


def reduce_partials(
    pairs: Sequence[tuple[Buffer, Buffer]], reducer: str, arch: Architecture, first_scratch: int
) -> Plan:
    """Reduces partial results of one shape, over the axes along which their results have size 1.

    That is one launch, unless a block would have too many terms to take.
    """
    task = reduction_task(pairs, reducer)
    terms = task.size(task.program.results[0].summed)
    is_single = not isinstance(task.size(task.axes), int) or typical(terms) <= _MOST_TERMS
    return Schedule(
        reducer, Target(arch, SPARE_REGISTERS), None if is_single else first_scratch
    ).plan(task)


def add_exponentials(
    partials: Buffer, peaks: Buffer, result: Buffer, arch: Architecture, first_scratch: int
) -> Plan:
    """As `reduce_partials`, for sums of exponentials, each about its own of the `peaks`."""
    builder = TaskBuilder()
    axes = tuple(axis for axis in spanned(partials.shape) if result.shape[axis] == 1)
    node, peak = builder.arithmetic(partials.dtype, axes), builder.load(peaks)
    factor = node("exp", node("sub", peak, node.finite(node.reduce("max", peak))))
    total = node.reduce("sum", node("mul", builder.load(partials), factor))
    builder.store(Result(total, result.dtype, collapsed=axes), result)
    task = builder.finish(partials.shape, finishing=True)
    return Schedule("sum_exp", Target(arch, SPARE_REGISTERS), first_scratch).plan(task)
