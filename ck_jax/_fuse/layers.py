"""Parts a convolutional network into layers, each of which starts with its convolution."""

from collections.abc import Sequence

from ck_jax._fuse.segment import ANCHORED
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, dependents

# A convolution reads its image through these, as it is stored.
_READ_THROUGH = ("pad", "transpose")


def cut_before(conv: Step, run: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Returns the steps of `run` that stay a segment, and those that join `conv` in the next one.

    A convolution that waits for no anchor of the run takes it all. A ResNet's shortcut is such, and
    the norms on both its sides then meet in one segment.
    """
    anchored = [value for step in run if step.name in ANCHORED for value in step.outputs]
    late = dependents(Function((), run, ()), anchored)
    if late.isdisjoint(conv.inputs) and sum(step.name == conv.name for step in run) < 2:
        return [], list(run)
    staying: list[Step] = []
    moving: list[Step] = []
    read, prepared = set[Value](), set(conv.inputs)
    for step in reversed(run):
        is_cheap = steps.is_free(step) or step.name in ("convert_element_type", "rev", "transpose")
        is_parameter = is_cheap and late.isdisjoint(step.inputs)
        is_read_through = step.name in _READ_THROUGH and not prepared.isdisjoint(step.outputs)
        if (is_parameter or is_read_through) and read.isdisjoint(step.outputs):
            moving.append(step)
            prepared.update(step.inputs)
        else:
            staying.append(step)
            read.update(step.inputs)
    return staying[::-1], moving[::-1]
