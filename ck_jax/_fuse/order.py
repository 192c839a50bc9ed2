"""Orders a segment's anchors. A kernel can take in only work that waits for no later anchor."""

from dataclasses import replace

from ck_jax._engine.anchors import rows_p
from ck_jax._engine.partition import is_product
from ck_jax._programs.function import Function, Step, dependents, needed
from ck_jax._programs.space import rough_size

_SMALL_RATIO = 8


def small_products_first(function: Function) -> Function:
    """Moves each product ahead of the far larger anchors that it does not wait for.

    Its result may be their operand, as the shift, scale and gate of a modulated layer are.
    """
    anchors = [s for s in function.steps if is_product(s) or s.name == rows_p.name]
    body: list[Step] = []
    for step in function.steps:
        if step in anchors:
            small = [s for s in anchors if is_product(s) and _SMALL_RATIO * _size(s) <= _size(step)]
            late = dependents(function, step.outputs) if small else set()
            ready = [s.outputs[0] for s in small if s.outputs[0] not in late]
            body += needed(function.steps, ready)
        body.append(step)
    return replace(function, steps=list(dict.fromkeys(body)))


def _size(anchor: Step) -> int:
    return max(rough_size(value.shape) for value in anchor.outputs)
