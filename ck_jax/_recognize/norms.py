"""Puts the anchor for rows ahead of each norm: a sum of squares that scales what was squared.

The rows kernel runs whatever arithmetic follows, so every spelling works, and a near miss still
computes what it says. `moments` and `statistics` only make that arithmetic cheaper.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ck_jax._engine import anchors
from ck_jax._engine.parts import Call
from ck_jax._programs import markers, steps
from ck_jax._programs.function import Function, Step, Value, dependents, makers_of, needed, renamed
from ck_jax._programs.shards import is_on_current_mesh
from ck_jax._programs.space import Space
from ck_jax._programs.trace import closed_trace, splice
from ck_jax._recognize import sums, transposes
from ck_jax._recognize.editor import FLOATS, Editor, is_elementwise
from ck_jax._recognize.found import Found
from ck_jax._recognize.moments import factors, unwidened, with_moments
from ck_jax._recognize.repeats import without_repeats
from ck_jax._recognize.statistics import applied_by_rows

_ROOTS = ("rsqrt", "sqrt", "pow")


def anchored(found: Found, left: dict[Step, str]) -> Found:
    """Anchors the norms whose sums of squares are not among the steps that are `left`."""
    if not any(step.name in _ROOTS for step in found.function.steps):
        return found
    function, merged = sums.merged(sums.unstacked(found.function))
    function, moved = transposes.postponed(function)
    found = replace(found, function=function)
    refused = {value for step in left for value in step.outputs}
    for step in (step for step in function.steps if step.name == "reduce_sum"):
        origin = moved.get(step.outputs[0], step)
        origin = merged.get(origin.outputs[0], origin)
        if origin.outputs[0] not in refused:
            found = _with_norm(found, step.outputs[0], origin) or found
    return found


def _with_norm(found: Found, total: Value, origin: Step) -> Found | None:
    """Anchors the norm whose sum of squares is `total`, or returns None if there is no such norm.

    `origin` is that sum as the user wrote it.
    """
    editor = Editor(found.function)
    step = editor.maker(total)
    if step is None or total.dtype not in FLOATS or not step.eqn.params["axes"]:
        return None
    shape, axes = step.inputs[0].shape, step.eqn.params["axes"]
    sources = {_uncentred(value, editor) for value in factors(step.inputs[0], editor)}
    if len(sources) != 1 or 0 in shape:
        return None
    (x,) = sources
    if x.constant is not None or not _normalizes(found.function, total, x):
        return None
    space = Space(shape, tuple(int(axis) - len(shape) for axis in sorted(axes)))
    found = replace(found, function=_streamlined(editor, x, total, space))
    if any(x in a.outputs and a.eqn.params.get("space") == space for a in found.sources):
        return found
    return _with_anchor(found, x, space, origin)


def _streamlined(editor: Editor, x: Value, total: Value, space: Space) -> Function:
    """Returns the function with the norm's arithmetic as a kernel runs it best."""
    count = space.size(space.row)
    is_plain = x.dtype in FLOATS and not total.aval.weak_type and is_on_current_mesh(total.aval)
    if not (is_plain and isinstance(count, int) and count > 1):
        return editor.function
    reductions = [step for step in editor.function.steps if step.name == "reduce_sum"]
    own = [step.outputs[0] for step in reductions if unwidened(step.inputs[0], editor) is x]
    function, moments = with_moments(editor.function, x, total, space)
    function = function if moments else _with_plain_squares(editor, total)
    return applied_by_rows(function, x, [total, *own, *moments], space)


def _with_plain_squares(editor: Editor, total: Value) -> Function:
    """Returns the function with a product in place of `x ** 2.0`, which takes a logarithm."""
    step = editor.maker(total)
    while step and step.name in ("reduce_sum", "convert_element_type"):
        step = editor.maker(step.inputs[0])
    if step and step.name == "pow":
        editor.replace(step, lambda x: x * x, step.inputs[0])
    return editor.edited()


def _with_anchor(found: Found, x: Value, space: Space, origin: Step) -> Found:
    """Anchors a rows kernel ahead of `x`, and of the pointwise steps that no other kernel takes."""
    body = found.function.steps
    makers = makers_of(body)
    taken = _fused_already(found)
    start = _after_last_obstacle(found.function, x, list(_prologue_inputs(x, makers, taken)))
    taken.update(value for step in body[:start] for value in step.outputs)
    args = list(dict.fromkeys(_prologue_inputs(x, makers, taken)))
    marks, own = splice(lambda *xs: anchors.rows(xs, space), args)
    marks[0].eqn = marks[0].eqn.replace(source_info=origin.eqn.source_info)
    at = max([start, *(body.index(makers[value]) + 1 for value in args if value in makers)])
    later = renamed(body[at:], dict(zip(args, own, strict=True)))
    function = replace(found.function, steps=[*body[:at], *marks, *later])
    return Found(function, {**found.sources, marks[0]: [origin]})


def _after_last_obstacle(function: Function, x: Value, args: list[Value]) -> int:
    """Returns how many steps must run ahead of a kernel that makes `x` from `args`.

    A squeeze-and-excite gate, for one, sums an argument over other axes before it scales it.
    """
    derived = dependents(function, args)
    earlier = set(needed(function.steps, args))
    readers = (step for step in needed(function.steps, [x]) if not derived.isdisjoint(step.inputs))
    obstacles = [step for step in readers if not (step in earlier or is_elementwise(step))]
    return function.steps.index(obstacles[-1]) + 1 if obstacles else 0


def _uncentred(value: Value, editor: Editor) -> Value:
    """Returns `value` as it was before any widening, reshape and subtraction of a mean."""
    value = unwidened(value, editor)
    step = editor.maker(value)
    if step is None:
        return value
    centres = step.name == "sub" and step.inputs[0].shape == value.shape != step.inputs[1].shape
    if centres or step.name in ("abs", "stop_gradient"):
        return _uncentred(step.inputs[0], editor)
    return value


def _normalizes(function: Function, total: Value, x: Value) -> bool:
    """Whether a root of `total` meets an array of the size of `x` again."""
    reached = partial(dependents, function, through=is_elementwise)
    roots = [s.outputs[0] for s in function.steps if s.name in _ROOTS]
    both = reached(reached([total]).intersection(roots)) & reached([x])
    return any(value.aval.size == x.aval.size for value in both)


def _fused_already(found: Found) -> set[Value]:
    """Returns the values that an earlier anchor's kernel may compute."""
    return dependents(
        found.function, found.anchored_values, lambda s: steps.only_arranges(s) or steps.can_sink(s)
    )


def _prologue_inputs(x: Value, makers: dict[Value, Step], taken: set[Value]) -> Iterator[Value]:
    """Yields the arrays from which pointwise steps make `x`, such as a residual sum's terms."""
    step = makers.get(x)
    operands = [v for v in step.inputs if v.shape == x.shape and v.constant is None] if step else []
    if (
        step
        and operands
        and x not in taken
        and steps.is_pointwise(step)
        and all(map(steps.is_loadable, operands))
    ):
        for value in operands:
            yield from _prologue_inputs(value, makers, taken)
    else:
        yield x


def keeping_sums(function: Function) -> Function:
    """Returns the function of a rows kernel, prepared so that its backward repeats no sum.

    A maximum is not kept: it would not equal an element that the backward has computed again.

    This also widens each input once. The terms of a norm's gradient cancel, so they must be added
    before they are rounded.
    """

    def kept(step: Step) -> Iterator[Step]:
        if step.name != "reduce_sum":
            yield step
            return
        total = Value(step.outputs[0].aval)
        yield replace(step, outputs=[total])
        yield Call(step.eqn, [total], step.outputs, fn=lambda x: [markers.keep(x)])

    function = without_repeats(closed_trace(function, *(value.aval for value in function.inputs)))
    return replace(function, steps=[new for step in function.steps for new in kept(step)])
