"""The plans of a program over rows, and of the reductions that end other kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._plan.rows import cpu, gpu
from ck_jax._plan.rows.joins import with_views
from ck_jax._plan.rows.schedule import Schedule, reducing
from ck_jax._plan.rows.task import Task, TaskBuilder
from ck_jax._plan.rows.tiling import Target
from ck_jax._plan.rows.views import spanned
from ck_jax._plan.sizes import typical
from ck_jax._programs.program import Result

_ALL_REGISTERS = 256
_MOST_TERMS = 2048


def plans(name: str, task: Task, arch: Architecture) -> Iterator[Plan]:
    first_scratch = task.results[-1].index + 1
    task = with_views(task)
    applies_statistics = name == "norm" and not task.row and task.elements > gpu.HUGE
    if arch.vendor == "cpu":  # where the generic form costs nothing, unless rows are short
        forms = (False, True) if cpu.has_many_short_rows(task) else (True,)
        for generic in (False,) if task.is_indirect else forms:
            plan = Schedule(name, Target(arch, generic=generic), first_scratch).plan(task)
            yield replace(plan, slower_than_xla=cpu.why_slower(task, plan))
        return
    if applies_statistics:  # a convolution has just written its input
        task = replace(task, repeats=True)
    # Registers are estimated tightly, since occupancy is speed; the compiler has the last word.
    # XLA's loop applies given statistics to 200 MB in 63 us on an H200, and a kernel in 49.
    verdict = None if applies_statistics else gpu.why_slower(task, arch)
    for spare in (0, 24):
        plan = Schedule(name, Target(arch, spare), first_scratch).plan(task)
        yield replace(plan, unless_it_spills=True, slower_than_xla=verdict)
    yield Schedule(name, Target(arch, _ALL_REGISTERS), first_scratch).plan(task)
    if task.row and not task.is_indirect:  # for where there is no compiler
        yield Schedule(name, Target(arch, generic=True), first_scratch).plan(task)


def reduce_partials(
    pairs: Sequence[tuple[Buffer, Buffer]], reducer: str, arch: Architecture, first_scratch: int
) -> Plan:
    """Reduces partial results of one shape, over the axes along which their results have size 1.

    That is one launch, unless a block would have too many terms to take.
    """
    task = reducing(pairs, reducer)
    terms = task.size(task.program.results[0].summed)
    is_single = not isinstance(task.size(task.axes), int) or typical(terms) <= _MOST_TERMS
    return Schedule(reducer, Target(arch, 24), None if is_single else first_scratch).plan(task)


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
    return Schedule("sum_exp", Target(arch, 24), first_scratch).plan(task)
