"""Takes a function's steps in turn, and has each that reads a quantized weight read its leaves.

The steps that make the array stay in the function, and are dropped if nothing else reads it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ck_jax._ops.quantization.dequantize import dequantize_p
from ck_jax._programs.function import Function, Step, Value, copies, needed
from ck_jax._programs.trace import splice
from ck_jax._recognize.editor import FLOATS, is_float_cast
from ck_jax._recognize.weights import calls, dots, moves
from ck_jax._recognize.weights.weight import Form, NotFoldedError, Weight
from ck_jax._rules.autodiff import is_op

# An array that is made after all, the step that needs it, and why.
Made = tuple[Weight, Step, str]


def has_any(function: Function) -> bool:
    return any(step.name == dequantize_p.name for step in function.steps)


def folded(
    function: Function, why_pinned: Callable[[Step], str | None]
) -> tuple[Function, list[Made]]:
    """Returns the same function with its quantized weights folded, and those that are not.

    `why_pinned` says why a step must stay as it is written.
    """
    folder = _Folder(why_pinned)
    for step in function.steps:
        folder.take(step)
    function = replace(function, steps=needed(folder.body, function.outputs))
    return function, list(folder.made(function))


@dataclass
class _Folder:
    why_pinned: Callable[[Step], str | None]
    body: list[Step] = field(default_factory=list)
    weights: dict[Value, Weight] = field(default_factory=dict)
    reasons: dict[Step, str] = field(default_factory=dict)  # why each reads a whole weight

    def take(self, step: Step) -> None:
        if step.name == dequantize_p.name and step.outputs[0].dtype in FLOATS:
            self.weights[step.outputs[0]] = Weight(step.inputs, Form(step.eqn.params["tree"]))
        if self.weights.keys().isdisjoint(step.inputs):
            self.body.append(step)
            return
        try:
            with step.eqn.ctx.manager:
                self.body += self._on_leaves(step)
        except NotFoldedError as refusal:
            self.body.append(step)
            self.reasons[step] = str(refusal)

    def _on_leaves(self, step: Step) -> list[Step]:
        """Returns the steps that take the place of one that reads a weight."""
        if step.name.startswith("ck_") or (
            step.is_custom_call and is_op(step.eqn.params["call_jaxpr"])
        ):
            raise NotFoldedError("an op of ck_jax, or an inner fuse, is given the array")
        if reason := self.why_pinned(step):
            raise NotFoldedError(reason)
        if step.name in dots.NAMES:
            return dots.on_leaves(step, [*map(self.weights.get, step.inputs)])
        if step.name in calls.NAMES:
            return self._called(step)
        weight, result = self.weights.get(step.inputs[0]), step.outputs[0] if step.outputs else None
        if weight and result and is_float_cast(step) and not result.aval.weak_type:
            self.weights[result] = weight.cast(result.aval.dtype)
        elif weight and result and step.name == "transpose":
            self.weights[result] = weight.transposed(step.eqn.params["permutation"])
        elif weight and moves.is_move(step):
            return self._moved(step, weight)
        else:
            raise NotFoldedError(f"{step.name} reads it")
        return [step]

    def _called(self, step: Step) -> list[Step]:
        passed = {x for x in step.inputs if x in self.weights and not self.weights[x].is_rows}
        call, same = calls.without_returned(step, passed)
        body = calls.on_leaves(
            call, [self.weights[x] if x in passed else None for x in step.inputs]
        )
        self.weights |= {y: self.weights[x] for y, x in same.items()}
        return [*body, *copies(step.eqn, same.values(), same)]

    def _moved(self, step: Step, weight: Weight) -> list[Step]:
        """Any other reader of a part then dequantizes only that part."""
        body, parts = moves.on_leaves(step, weight)
        for value, part in zip(step.outputs, parts, strict=True):
            self.weights[value] = part
            with step.source():
                dense, _ = splice(lambda *xs, x=part: [x.form.dense(xs)], part.leaves, [value])
            body += dense
        return body

    def made(self, function: Function) -> Iterator[Made]:
        large = {value: weight for value, weight in self.weights.items() if not weight.is_rows}
        for step in function.steps:
            if reason := self.reasons.get(step):
                yield from ((large[value], step, reason) for value in step.inputs if value in large)
            for value in large.keys() & step.outputs & {*function.outputs}:
                yield large[value], step, "it is a result of the function, or of a call in it"
