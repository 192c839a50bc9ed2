"""Lets a norm's backward take in the elementwise kernel that follows it.

That kernel is the backward of the epilogue before the norm. Often it only sums a bias's gradient.
"""

from dataclasses import replace

from ck_jax._engine.anchors import rows_p
from ck_jax._engine.partition import Obstacle, partition
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, copies
from ck_jax._programs.space import Space, regroup


def partition_merged(function: Function) -> tuple[Function, list[Obstacle]]:
    """Returns what `partition` does, with such kernels merged if all their work still fuses."""
    norms: dict[Value, Step] = {}  # the anchor from which each value follows, by fusible steps
    body: list[Step] = []
    for step in function.steps:
        sources = {norms.get(value) for value in step.inputs}
        norm = next(filter(None, map(norms.get, step.inputs)), None)
        if step.name != rows_p.name:
            if norm and (
                steps.can_sink(step) or steps.is_reshape(step) or step.name in steps.REDUCTIONS
            ):
                norms.update(dict.fromkeys(step.outputs, norm))
        elif (space := step.eqn.params["space"]).row and space.sums:
            norms.update(dict.fromkeys(step.outputs, step))
        elif norm and sources == {norm} and _is_alike(space, norm.eqn.params["space"]):
            body += copies(step.eqn, step.inputs, step.outputs)
            continue
        body.append(step)
    if body == list(function.steps):
        return partition(function)
    parts, obstacles = partition(replace(function, steps=body))
    # Merging changes only the kernels of the norms' anchors.
    merged = set(norms.values())
    has_failed = any(obstacle.anchor in merged for obstacle in obstacles)
    return partition(function) if has_failed else (parts, obstacles)


def _is_alike(space: Space, norm: Space) -> bool:
    """Whether an elementwise kernel's space is the norm's, or a reshape of it."""
    is_reshaped = (
        space.sums and not (space.row or space.merged) and regroup(norm.parts, space.shape)
    )
    return bool(is_reshaped) or space == replace(norm, row=())
