"""Cuts a traced function in three: what XLA runs before the kernel, the kernel, and what follows.

A value is *placed* when it derives from the op's arguments by steps that fuse, and has one element
for each row or each element of the space. Other work that placed values need is sunk into the
kernel where that moves fewer bytes. Everything downstream of a step that does not fuse runs after.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ck_jax._fusion import dtypes, steps
from ck_jax._fusion.space import Layout, Space, axes_of
from ck_jax._fusion.trace import Function, Step, Value, expanded, needed
from ck_jax._fusion.widening import reshaping_first

# Compile time grows with the function; and a kernel's arguments, and its registers, are limited.
MAX_STEPS = 500
MAX_BUFFERS = 48


@dataclass(frozen=True)
class Exit:
    """How a value leaves the kernel: a placed `source`, perhaps summed or thinned on the way."""

    source: Value
    layout: Layout
    summed: tuple[int, ...] = ()
    step: int = 1


@dataclass(frozen=True, eq=False)
class Region:
    """The part of a function that becomes a kernel."""

    function: Function
    space: Space
    placed: dict[Value, Layout]
    exits: Sequence[Exit]  # one for each output


@dataclass(frozen=True, eq=False)
class Split:
    before: Function  # gives the region's inputs, then what only `after` needs
    region: Region
    after: Function  # takes the region's outputs, then those
    obstacles: list[str]  # why work on the op's arguments is left to XLA

    def run(self, args: Sequence[Any], kernel: Callable[..., Sequence[Any]]) -> list[Any]:
        """The whole function, with `kernel` standing for the region.

        Produced values, if `split` was told of any, are neither in `args` nor passed to `kernel`.
        """
        values = self.before(*args)
        count = len(values) - (len(self.after.inputs) - len(self.region.exits))
        stored = kernel(*values[:count]) if self.region.exits else []
        return self.after(*stored, *values[count:])


@dataclass
class _Sorter:
    """Sorts steps, in order, into the three parts."""

    space: Space
    derived: set[Value]  # from the op's arguments
    placed: dict[Value, Layout]
    leaving: dict[Value, Exit] = field(default_factory=dict)
    late: set[Value] = field(default_factory=set)
    before: list[Step] = field(default_factory=list)
    fused: list[Step] = field(default_factory=list)
    after: list[Step] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    def add(self, step: Step) -> None:
        is_derived = not self.derived.isdisjoint(step.inputs)
        if is_derived:
            self.derived.update(step.outputs)
        reads_placed = any(value in self.placed for value in step.inputs)
        if any(value in self.late or value in self.leaving for value in step.inputs):
            if self._continue_exit(step):
                self.fused.append(step)
                return
            ends_a_gradient = self.space.sums and not reads_placed
            if not (self.obstacles or ends_a_gradient or steps.is_free(step)):
                self.obstacles.append(f"{step.name} does not fuse: it waits for a sum or a slice")
            self._postpone(step)
        elif is_derived and (self._place(step, reads_placed) or self._start_exit(step)):
            self.fused.append(step)
        elif reads_placed:
            self.obstacles.append(self._obstacle(step))
            self._postpone(step)
        elif step.eqn.effects and any(earlier.eqn.effects for earlier in self.after):
            self._postpone(step)  # effects keep their order
        else:
            self.before.append(step)

    def stranded(self, early: Sequence[Step]) -> list[str]:
        """Why those of the `early` steps that work on the op's arguments are left to XLA."""
        own = expanded(step for step in early if not self.derived.isdisjoint(step.inputs))
        work = [step for step in own if not steps.is_free(step)]
        work.sort(key=lambda step: step.name == "convert_element_type")  # a cast tells the least
        causes = [step for step in work if not steps.can_sink(step)] or work[:1]
        return [self._obstacle(step) for step in causes]

    def _postpone(self, step: Step) -> None:
        self.after.append(step)
        self.late.update(step.outputs)

    def _place(self, step: Step, reads_placed: bool) -> bool:
        fills = any(self.space.filling(value.shape) is not None for value in step.outputs)
        if not (reads_placed or fills):
            return False
        found: dict[Value, Layout] = {}
        if self._first_misfit(step, found) is not None:
            return False
        self.placed.update(found)
        return True

    def _first_misfit(self, step: Step, found: dict[Value, Layout]) -> Step | None:
        """The first step in `step` that cannot fuse. Adds the layouts of the others to `found`."""
        for inner in expanded([step]):
            given = [found.get(value, self.placed.get(value)) for value in inner.inputs]
            if inner is not step and all(layout is None for layout in given):
                if not steps.can_sink(inner):
                    return inner
                if inner.outputs[0] not in step.outputs:
                    continue
            layout = self._layout(inner, given)
            if layout is None:
                return inner
            found[inner.outputs[0]] = layout
        return None

    def _layout(self, step: Step, given: Sequence[Layout | None]) -> Layout | None:
        loaded = [v for v, layout in zip(step.inputs, given, strict=True) if layout is None]
        if step.eqn.effects or len(step.outputs) != 1:
            return None
        if not all(
            steps.is_loadable(v) or (v.constant is not None and not v.shape) for v in loaded
        ):
            return None
        layout = steps.layout_after(step, given, self.space)
        if layout is None:
            return None
        row = self.space.proper(self.space.row)
        if step.name in steps.REDUCTIONS and (
            loaded or steps.reduced_axes(step, given[0] or ()) not in (row, ())
        ):
            return None
        return layout if set(axes_of(layout)).union(row) >= set(self.space.axes) else None

    def _start_exit(self, step: Step) -> bool:
        source = step.inputs[0]
        layout = self.placed.get(source)
        if layout is None:
            return False
        if step.name == "reduce_sum":
            way = self._summed(step, Exit(source, layout))
        elif step.name == "slice" and (stride := _last_axis_stride(step)):
            thinnable = (
                layout[-1] == (-1,) and self.space.row and axes_of(layout) == self.space.axes
            )
            way = Exit(source, layout, step=stride) if thinnable and -1 in self.space.row else None
        else:
            way = None
        if way is not None:
            self.leaving[step.outputs[0]] = way
        return way is not None

    def _summed(self, step: Step, way: Exit) -> Exit | None:
        layout = steps.layout_after(step, [way.layout], self.space)
        if layout is None or not self.space.sums:
            return None
        summed = tuple(sorted(way.summed + steps.reduced_axes(step, way.layout)))
        return replace(way, layout=layout, summed=summed)

    def _continue_exit(self, step: Step) -> bool:
        """Takes in the reshapes, further sums and the one cast that end a gradient."""
        value = step.inputs[0]
        way = self.leaving.get(value)
        if way is None or not way.summed or len(step.inputs) != 1 or len(step.outputs) != 1:
            return False
        output = step.outputs[0]
        uncast = value.dtype == way.source.dtype
        moves_nothing = math.prod(output.shape) == math.prod(value.shape)
        if step.name == "reduce_sum" and (uncast or moves_nothing):
            way = self._summed(step, way)
        elif (steps.is_reshape(step) or steps.is_broadcast(step)) and moves_nothing:
            layout = self.space.regroup(way.layout, output.shape)
            way = None if layout is None else replace(way, layout=layout)
        elif step.name == "convert_element_type":
            rounds_once = uncast and steps.is_loadable(output) and dtypes.is_float(output.dtype)
            way = way if rounds_once else None
        elif step.name not in steps.IDENTITIES:
            way = None
        if way is not None:
            self.leaving[output] = way
        return way is not None

    def _obstacle(self, step: Step) -> str:
        misfit = self._first_misfit(step, {}) or step
        types = ", ".join(f"{value.dtype}{list(value.shape)}" for value in misfit.inputs)
        what = f"{misfit.name.removeprefix('ck_')} of {types}"
        if misfit.name in steps.REDUCTIONS and not self.space.row:
            return f"{what} does not fuse: reductions do only in a norm"
        if misfit.name == "ck_block_max":
            return (
                f"{what} does not fuse: quantization blocks do only along a normalized last axis, "
                f"in powers of two up to {steps.MAX_BLOCK} that divide it if others are normalized"
            )
        if misfit.name in steps.REDUCTIONS:
            return f"{what} does not fuse: only a float reduction over the normalized axes does"
        if any(value.dtype == "int4" and value not in self.placed for value in misfit.inputs):
            return f"{what} does not fuse: only a GEMM reads int4"
        if steps.is_pointwise(misfit) or steps.is_broadcast(misfit):
            return f"{what} does not fuse: its shape does not fit the op's {list(self.space.shape)}"
        return f"{what} does not fuse"


def _last_axis_stride(step: Step) -> int | None:
    """`n` if the step is `x[..., ::n]`."""
    params = step.eqn.params
    *others, last = params["strides"] or (1,)
    whole = all(start == 0 for start in params["start_indices"]) and (
        tuple(params["limit_indices"]) == step.inputs[0].shape
    )
    return last if whole and last != 1 and all(stride == 1 for stride in others) else None


def _bytes(value: Value) -> int:
    return dtypes.bits(value.dtype) * math.prod(
        n if isinstance(n, int) else 64 for n in value.shape
    )


def _worth_sinking(before: Sequence[Step]) -> list[Step]:
    """The steps that cost fewer bytes inside the kernel than as a result that XLA writes out.

    An argument is read either way. So a cast of a captured array is sunk, while the last steps of a
    random mask are not: XLA would have to store four bytes an element for them, rather than one.
    """
    written: dict[Value, float] = {}
    chosen = []
    for step in before:
        sizes = {v: _bytes(v) if steps.is_loadable(v) else math.inf for v in step.outputs}
        if steps.can_sink(step):
            inside = sum(written.get(value, 0) for value in set(step.inputs))
            if inside <= sum(sizes.values()):
                chosen.append(step)
                sizes = dict.fromkeys(step.outputs, inside)
        written.update(sizes)
    return chosen


def _free_values(part: Sequence[Step], outputs: Iterable[Value]) -> list[Value]:
    made = {value for step in part for value in step.outputs}
    read = dict.fromkeys([*(value for step in part for value in step.inputs), *outputs])
    return [value for value in read if value not in made and value.constant is None]


def split(function: Function, space: Space, arguments: int, *, produced: bool = False) -> Split:
    """Splits `function`, whose first `arguments` inputs are the op's own.

    With `produced`, those exist only inside the kernel, as a GEMM's accumulators do: they fill the
    space, and stay the region's first inputs whether it reads them or not.
    """
    own = function.inputs[:arguments]
    seeds = {
        value: layout
        for value in own
        if steps.is_loadable(value) and (layout := space.filling(value.shape)) is not None
    }
    function = reshaping_first(function, [value for value in own if value not in seeds])
    sorter = _Sorter(space, set(own), dict(seeds))
    for step in function.steps:
        sorter.add(step)
    inner = own if produced else ()
    parts = _assemble(function, sorter, inner)
    region = parts.region.function
    size, buffers = len(expanded(region.steps)), len(region.inputs) + len(region.outputs)
    if size <= MAX_STEPS and buffers <= MAX_BUFFERS:
        return parts
    nothing = _Sorter(space, set(), dict(seeds), after=list(function.steps))
    nothing.obstacles.append(
        f"the function has {size} operations on {buffers} arrays, and no more than {MAX_STEPS} "
        f"on {MAX_BUFFERS} fuse"
    )
    return _assemble(function, nothing, inner)


def _assemble(function: Function, sorter: _Sorter, produced: Sequence[Value]) -> Split:
    from_kernel = {value for step in sorter.fused for value in step.outputs}.union(produced)
    late = _free_values(sorter.after, function.outputs)
    stored = [value for value in late if value in from_kernel]
    passed = [value for value in late if value not in from_kernel]
    inside = set(sorter.fused).union(_worth_sinking(sorter.before))
    fused = needed([step for step in function.steps if step in inside], stored)
    leaves = [value for value in _free_values(fused, ()) if value not in produced]
    leaves.sort(
        key=lambda value: function.inputs.index(value) if value in function.inputs else math.inf
    )
    exits = [sorter.leaving.get(value) or Exit(value, sorter.placed[value]) for value in stored]
    early = [*leaves, *passed]
    # The chain rule goes on after a gradient's sum. That is small work, and so are its factors.
    reported = [v for v in early if not sorter.space.sums or v in (*leaves, *function.outputs)]
    return Split(
        Function(function.inputs[len(produced) :], needed(sorter.before, early), early),
        Region(Function([*produced, *leaves], fused, stored), sorter.space, sorter.placed, exits),
        Function([*stored, *passed], sorter.after, function.outputs),
        [*sorter.stranded(needed(sorter.before, reported)), *sorter.obstacles],
    )
