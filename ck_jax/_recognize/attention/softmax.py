"""Follows a product's result through a softmax to a second product, which must be its only use."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ck_jax._programs.function import Function, Step, Value, makers_of
from ck_jax._recognize.attention import axes, diagonals
from ck_jax._recognize.attention.axes import Group, Layout, atoms
from ck_jax._recognize.attention.expressions import Expression, Reader
from ck_jax._recognize.editor import is_arithmetic, is_float_cast

Kind = Literal["scores", "maximum", "shifted", "exponentials", "sum", "probabilities"]


class State(NamedTuple):
    """Says which part of the softmax of `scores` a value is."""

    kind: Kind
    layout: Layout
    scores: Expression
    keys: Group = ()  # over which it runs
    shift: Value | None = None  # the maximum, after any `stop_gradient`
    kept: Expression | None = None  # by dropout
    factor: float = 1.0  # on the probabilities


@dataclass(frozen=True)
class Graph:
    """A function's steps, by what they make and read."""

    function: Function
    makers: Mapping[Value, Step]
    readers: Mapping[Value, Sequence[int]]  # positions among the steps

    @staticmethod
    def of(function: Function) -> "Graph":
        readers = defaultdict(list)
        for position, step in enumerate(function.steps):
            for value in dict.fromkeys(step.inputs):
                readers[value].append(position)
        return Graph(function, makers_of(function.steps), readers)


def followed(graph: Graph, first: Step, layout: Layout) -> tuple[list[Step], Value, State] | None:
    """Returns the steps after `first`, the softmax that the last one reads, and its state."""
    (start,) = first.outputs
    scores = Expression(start, layout, reads_scores=True)
    walk = _Walk(Reader(graph.makers), {start: State("scores", layout, scores)})
    pending, visited = [*graph.readers.get(start, ())], list[Step]()
    while pending:
        step = graph.function.steps[heapq.heappop(pending)]
        if visited[-1:] == [step]:
            continue
        visited.append(step)
        given = [value for value in step.inputs if value in walk.states]
        if step.name == "dot_general":
            is_last = len(given) == 1 and not pending
            is_hidden = walk.states.keys().isdisjoint(graph.function.outputs)
            state = walk.states[given[0]]
            return (
                (visited, given[0], state)
                if is_last and is_hidden and state.kind == "probabilities"
                else None
            )
        if len(step.outputs) != 1 or (made := walk.after(step, given)) is None:
            return None
        walk.states[step.outputs[0]] = made
        for position in graph.readers.get(step.outputs[0], ()):
            heapq.heappush(pending, position)
    return None


@dataclass
class _Walk:
    reader: Reader
    states: dict[Value, State] = field(default_factory=dict)

    def after(self, step: Step, given: Sequence[Value]) -> State | None:
        """Returns the state of the step's result, from those of its operands that are `given`."""
        own = [self.states[value] for value in given]
        state, is_small = own[0], own[0].kind in ("maximum", "sum")
        if not all(isinstance(size, int) for size in step.outputs[0].shape):
            return None
        if is_float_cast(step):
            return state
        if (step.name, state.kind) == ("stop_gradient", "maximum"):
            return state._replace(shift=step.outputs[0])
        if not is_small and step.outputs[0].aval.size > given[0].aval.size:
            return None
        if axes.is_move(step):
            layout = axes.after(step, state.layout)
            return None if layout is None else state._replace(layout=layout)
        if (step.name, state.kind) in (("reduce_max", "scores"), ("reduce_sum", "exponentials")):
            return _reduced(step, state)
        if all(other.kind == "scores" for other in own):
            return self._arithmetic(step, own)
        if (step.name, state.kind) == ("exp", "shifted"):
            return state._replace(kind="exponentials")
        if len(own) == 2:
            return _normalized(step, *own)
        if step.name not in ("max", "select_n", "mul", "div"):  # others may have another layout
            return None
        others = [self.reader.read(v, state.layout) for v in step.inputs if v not in given]
        if (step.name, state.kind) == ("max", "maximum"):
            return state if diagonals.constant(others[0]) == -float("inf") else None
        return (
            _dropped(step, state, step.inputs.index(given[0]), others)
            if state.kind == "probabilities"
            else None
        )

    def _arithmetic(self, step: Step, own: Sequence[State]) -> State | None:
        layout = own[0].layout
        if not is_arithmetic(step) or not all(_agree(other.layout, layout) for other in own):
            return None
        operands = tuple(
            self.states[value].scores if value in self.states else self.reader.read(value, layout)
            for value in step.inputs
        )
        return State("scores", layout, Expression(step.outputs[0], (), step, operands, True))


def _agree(first: Layout, second: Layout, without: Group = ()) -> bool:
    """Whether the layouts are the same, if the second loses the atoms `without`."""
    kept = [tuple(x for x in atoms(group) if x not in atoms(without)) for group in second]
    return [*map(atoms, first)] == kept


def _reduced(step: Step, state: State) -> State | None:
    gone = step.eqn.params["axes"]
    keys = atoms(*(state.layout[axis] for axis in gone))
    if not keys or (state.kind == "exponentials" and set(keys) != set(atoms(state.keys))):
        return None
    layout = tuple(group for axis, group in enumerate(state.layout) if axis not in gone)
    if state.kind == "scores":
        return State("maximum", layout, state.scores, keys, step.outputs[0])
    return state._replace(kind="sum", layout=layout)


def _normalized(step: Step, whole: State, row: State) -> State | None:
    """The maximum and its gradient cancel, if the terms and their sum have the same one."""
    kinds: dict[tuple[str, Kind, Kind], Kind] = {
        ("sub", "scores", "maximum"): "shifted",
        ("div", "exponentials", "sum"): "probabilities",
    }
    kind = kinds.get((step.name, whole.kind, row.kind))
    is_own = whole.scores is row.scores and whole.shift in (None, row.shift)
    if kind and is_own and _agree(row.layout, whole.layout, row.keys):
        return whole._replace(kind=kind, keys=row.keys, shift=row.shift)
    return None


def _dropped(step: Step, state: State, position: int, others: Sequence[Expression]) -> State | None:
    """Takes dropout, as a selection or as a factor that is 0 or one other number."""
    factor: float | None = None
    if step.name == "select_n" and position == 2 and diagonals.constant(others[1]) == 0:
        factor, kept = (1.0, others[0]) if others[0].value.dtype == "bool" else (None, None)
    elif step.name == "mul" or (step.name, position) == ("div", 0):
        factor, kept = _factor(others[0], step.name == "div")
    if factor is None or (kept and state.kept):
        return None
    return state._replace(factor=state.factor * factor, kept=kept or state.kept)


def _factor(x: Expression, divides: bool = False) -> tuple[float | None, Expression | None]:
    """Returns the positive number and the bools of which `x`, or its reciprocal, is the product."""
    if (number := diagonals.constant(x)) is not None:
        return (number ** (-1 if divides else 1) if 0 < number < float("inf") else None), None
    if not divides and x.name == "convert_element_type":
        return (1.0, x.operands[0]) if x.operands[0].value.dtype == "bool" else (None, None)
    if not divides and x.name in ("mul", "div"):
        (a, kept), (b, also) = _factor(x.operands[0]), _factor(x.operands[1], x.name == "div")
        if a and b and not (kept and also):
            return a * b, kept or also
    return None, None
