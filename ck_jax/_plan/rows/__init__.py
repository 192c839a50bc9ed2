"""Plans for programs over rows: norms, elementwise functions, and their backwards.

task.py      a program with its buffers, and how to derive one from another
schedule.py  which launches it takes: one if a row fits on chip, else partial results and more
sweep.py     one launch: which axes are columns, rows and groups, and what it stores
tiling.py    how that is spread over threads and blocks
indexing.py  the buffers' addresses, as C++
source.py    the launch's `Problem`
"""

from collections.abc import Iterator

from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Launch, Plan
from ck_jax._plan.rows.schedule import Schedule, summing
from ck_jax._plan.rows.task import Task

__all__ = ["Task", "plans", "sum_partials"]


def plans(name: str, task: Task, arch: Architecture) -> Iterator[Plan]:
    if arch.vendor == "cpu":
        raise UnsupportedError("there is no kernel for the CPU")
    first_scratch = len(task.operands) + len(task.results)
    yield Schedule(name, arch, first_scratch).plan(task)
    if task.row:  # the form of the standard instances, for where there is no compiler
        yield Schedule(name, arch, first_scratch, generic=True).plan(task)


def sum_partials(partials: Buffer, result: Buffer, arch: Architecture) -> Launch:
    """One launch that sums `partials` over the axes along which `result` has size 1."""
    (launch,) = Schedule("sum", arch, None).plan(summing([(partials, result)])).launches
    return launch
