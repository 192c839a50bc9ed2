"""Lists the plans of a norm, an elementwise function or a backward of one."""

from collections.abc import Iterator
from dataclasses import replace

from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Plan, launchable
from ck_jax._plan.rows import cpu, gpu
from ck_jax._plan.rows.joins import with_views
from ck_jax._plan.rows.schedule import Schedule
from ck_jax._plan.rows.task import Task
from ck_jax._plan.rows.tiling import SPARE_REGISTERS, Target

_ALL_REGISTERS = 256


def rows_plans(name: str, task: Task, arch: Architecture) -> Iterator[Plan]:
    """Yields ways to run `task`, best first. Their kernels are called after `name`."""
    first_scratch = task.results[-1].index + 1
    task = with_views(task)
    if arch.vendor == "cpu":
        return _cpu_plans(name, task, arch, first_scratch)
    return launchable(_gpu_plans(name, task, arch, first_scratch), arch)


def _cpu_plans(name: str, task: Task, arch: Architecture, first_scratch: int) -> Iterator[Plan]:
    """The kernel that serves any width costs nothing there, unless rows are short."""
    forms = (False, True) if cpu.has_many_short_rows(task) else (True,)
    for generic in (False,) if task.is_indirect else forms:
        plan = Schedule(name, Target(arch, generic=generic), first_scratch).plan(task)
        yield replace(plan, slower_than_xla=cpu.why_xla_is_faster(task, plan))


def _gpu_plans(name: str, task: Task, arch: Architecture, first_scratch: int) -> Iterator[Plan]:
    applies_statistics = name == "norm" and not task.row and task.elements > gpu.HUGE
    if applies_statistics:  # a convolution has just written its input
        task = replace(task, rereads=True)
    # XLA's loop applies given statistics to 200 MB in 63 us on an H200, and a kernel in 49.
    verdict = None if applies_statistics else gpu.why_xla_is_faster(task, arch)
    # Registers are estimated tightly, since occupancy is speed; the compiler has the last word.
    for spare in (0, SPARE_REGISTERS):
        plan = Schedule(name, Target(arch, spare), first_scratch).plan(task)
        yield replace(plan, unless_it_spills=True, slower_than_xla=verdict)
    yield Schedule(name, Target(arch, _ALL_REGISTERS), first_scratch).plan(task)
    if task.row and not task.is_indirect:  # for where there is no compiler
        yield Schedule(name, Target(arch, generic=True), first_scratch).plan(task)
