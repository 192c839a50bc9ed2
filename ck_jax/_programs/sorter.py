"""Sorts the steps of a traced function into those before a kernel, inside it, and after it.

A value is *placed* when it derives from the op's arguments by steps that fuse, and has one element
for each row or each element of the space, or of a slice of it. Everything downstream of a step that
does not fuse runs after the kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ck_jax._programs import dtypes, moves, steps
from ck_jax._programs.access import is_in_place
from ck_jax._programs.coordinates import View, axes_under
from ck_jax._programs.function import Function, Step, Value, dependents, expanded, makers_of, needed
from ck_jax._programs.homes import Home, home_after
from ck_jax._programs.reducers import REDUCERS
from ck_jax._programs.region import Exit, Frame
from ck_jax._programs.shards import entries, has_auto_axes, is_on_current_mesh
from ck_jax._programs.space import Layout, Space, is_ordered, ordered, parts_of, regroup

_REDUCERS = {name: op for name, op in steps.REDUCTIONS.items() if op in REDUCERS}


class Transposition(str):
    """An obstacle that leaves all arithmetic to the kernel: XLA only transposes an array for it."""

    @classmethod
    def of(cls, value: Value, when: str) -> "Transposition":
        what = f"transpose of {value.dtype}{list(value.shape)}"
        return cls(f"{what} does not fuse: it is a copy {when} the kernel")


class NestedKernel(str):
    """An obstacle that leaves nothing to XLA: the step is one of our ops, with its own kernel."""


@dataclass
class Sorter:
    """Sorts steps, in order, into the three parts."""

    space: Space
    derived: set[Value]  # from the op's arguments
    placed: dict[Value, Layout]
    final: set[Value] = field(default_factory=set)  # the results that no step reads
    bulky: set[Value] = field(default_factory=set)  # XLA would repeat these into large operands
    joins_in_place: bool = True  # or else all joins of placed values are stored piece by piece
    closing: set[Step] = field(default_factory=set)  # reductions that a GEMM's store may take
    homes: dict[Value, Home] = field(default_factory=dict)  # of slices, and of joins in pieces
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
            is_small = (self.space.sums or self.closing) and not reads_placed
            if not (self.obstacles or is_small or steps.is_free(step)):
                self.obstacles.append(f"{step.name} does not fuse: it waits for a sum or a slice")
            self._postpone(step)
        elif is_derived and (self._place(step, reads_placed) or self._start_exit(step)):
            self.fused.append(step)
        elif reads_placed:
            if not (steps.is_reshape(step) and step.outputs[0] in self.final):
                self.obstacles.append(self._obstacle(step))
            self._postpone(step)
        elif step.eqn.effects and any(earlier.eqn.effects for earlier in self.after):
            self._postpone(step)  # effects keep their order
        else:
            self.before.append(step)
            if self._reads_bulky(step):
                self.bulky.update(step.outputs)

    def postpone_last_steps(self, outputs: Sequence[Value], frame: Frame) -> None:
        """Once all steps are sorted, gives XLA the last ones that a kernel would only make dearer.

        Those are a transpose that it cannot store, a view of an argument, which it would have to
        copy, and a cast that widens a value for the steps after it.
        """
        live = needed(self.fused, [*(v for step in self.after for v in step.inputs), *outputs])
        computed: set[Value] = set()
        early = makers_of(self.before)
        for step in live:
            is_view = steps.is_reshape(step) or step.name == "transpose"
            is_view = is_view and not (step.name == "transpose" and frame.is_gemm)
            sinks = is_view and step.body is not None and step.inputs[0] in early
            if not is_view or sinks or step.inputs[0] in computed:
                computed.update(step.outputs)
        read: set[Value] = set()
        for step in reversed(live):
            result = step.outputs[0]
            is_last = result in self.placed and read.isdisjoint(step.outputs)
            is_storable = is_last and result in computed and is_on_current_mesh(result.aval)
            if is_last and self._is_copy(step, frame):
                self.obstacles.append(Transposition.of(result, "after"))
            elif not is_last or (is_storable and (result in outputs or not _widens(step))):
                read.update(step.inputs)
                continue
            self.fused.remove(step)
            self.after.insert(0, step)

    def _is_copy(self, step: Step, frame: Frame) -> bool:
        """Whether the step transposes a placed value into an order that the kernel cannot store."""
        if step.name != "transpose" or step.inputs[0] not in self.placed:
            return False
        source, result = (self._is_stored_in_place(v, frame) for v in (*step.inputs, *step.outputs))
        return source and not result

    def _is_stored_in_place(self, value: Value, frame: Frame) -> bool:
        views = self.homes[value].views if value in self.homes else [View(self.placed[value])]
        return is_in_place(views[0], frame, is_stored=True)

    def frame(self, is_gemm: bool) -> Frame:
        """The space, with how the placed values are sharded over it."""
        sharded = (
            part
            for value, layout in self.placed.items()
            for group, entry in zip(layout, entries(value.aval), strict=True)
            for part in (group if entry else ())
        )
        is_auto = has_auto_axes(value.aval for value in self.placed)
        return Frame(self.space, is_gemm, frozenset(axes_under(sharded)), is_auto)

    def exit_of(self, value: Value, frame: Frame) -> Exit:
        """How a value that the kernel computes leaves it."""
        if value in self.leaving:
            return self.leaving[value]
        layout = self.placed[value]
        if value in self.homes:
            return Exit(value, layout, views=self.homes[value].views)
        is_permuted = not is_ordered(parts_of(layout)) and self._is_stored_in_place(value, frame)
        return Exit(value, layout, views=(View(layout),) if is_permuted else ())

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

    def _reads_bulky(self, step: Step) -> bool:
        reads = (not self.bulky.isdisjoint(inner.inputs) for inner in expanded([step]))
        return bool(self.bulky) and any(reads)

    def _place(self, step: Step, reads_placed: bool) -> bool:
        fills = (self.space.filling(value.shape) is not None for value in step.outputs)
        if not (reads_placed or any(fills)) or self._reads_bulky(step):
            return False
        found: dict[Value, Home] = {}
        if self._first_misfit(step, found) is not None:
            return False
        self.placed.update((value, home.views[0].layout) for value, home in found.items())
        self.homes.update((value, home) for value, home in found.items() if not home.is_plain)
        return True

    def _home(self, value: Value) -> Home | None:
        if value in self.homes or value not in self.placed:
            return self.homes.get(value)
        return Home((View(self.placed[value]),))

    def _first_misfit(self, step: Step, found: dict[Value, Home]) -> Step | None:
        """The first step in `step` that cannot fuse. Adds the homes of the others to `found`."""
        for inner in expanded([step]):
            given = [found.get(value) or self._home(value) for value in inner.inputs]
            if inner is not step and not any(given):
                if not steps.can_sink(inner):
                    return inner
                if inner.outputs[0] not in step.outputs:
                    continue
            home = self._home_after(inner, given)
            if home is None:
                return inner
            found[inner.outputs[0]] = home
        return None

    def _home_after(self, step: Step, given: Sequence[Home | None]) -> Home | None:
        loaded = [v for v, home in zip(step.inputs, given, strict=True) if home is None]
        if step.eqn.effects or len(step.outputs) != 1:
            return None
        if not all(
            steps.is_loadable(v) or (v.constant is not None and not v.shape) for v in loaded
        ):
            return None
        homes = list(filter(None, given))
        if homes and (step.name in (moves.CUT, moves.JOIN) or not all(h.is_plain for h in homes)):
            home = home_after(step, given, self.space, self.joins_in_place)
            return home if not (home and home.is_plain) else self._if_placed(home.views[0].layout)
        layouts = [home and home.views[0].layout for home in given]
        layout = steps.layout_after(step, layouts, self.space)
        if layout is None:
            return None
        if step.name == "ck_sum_exp":  # which only a store takes
            return None
        if step.name in steps.REDUCTIONS:
            row = self.space.uncut(self.space.row)
            if loaded or steps.reduced_parts(step, layouts[0] or ()) not in (row, ()):
                return None
        return self._if_placed(layout)

    def _if_placed(self, layout: Layout) -> Home | None:
        """That home, if it has one element for each row or each element of the space."""
        parts = parts_of(layout)
        spanned = {*self.space.whole_axes(parts), *self.space.row}
        is_placed = spanned.issuperset(self.space.axes) and is_ordered(ordered(parts))
        return Home((View(layout),)) if is_placed else None

    def _start_exit(self, step: Step) -> bool:
        source = step.inputs[0]
        layout = self.placed.get(source)
        if layout is None or source in self.homes:
            return False
        if step.name in _REDUCERS:
            way = self._summed(step, Exit(source, layout, reducer=_REDUCERS[step.name]))
        elif step.name == "slice" and (stride := last_axis_stride(step)):
            fills = layout == self.space.filling(source.shape)
            thinnable = fills and steps.ends_with_last_axis(layout, self.space)
            way = Exit(source, layout, step=stride) if thinnable and -1 in self.space.row else None
        else:
            way = None
        if way is not None:
            self.leaving[step.outputs[0]] = way
        return way is not None

    def _summed(self, step: Step, way: Exit) -> Exit | None:
        layout = steps.layout_after(step, [way.layout], self.space)
        if layout is None or _REDUCERS[step.name] != way.reducer:
            return None
        parts = way.partly_summed + steps.reduced_parts(step, way.layout)
        whole = self.space.whole_axes(parts)
        rest = tuple(part for part in parts if part.axis not in whole)
        stored = parts_of(layout) + rest
        if rest and (self.space.gaps(stored) or not self.space.is_small(stored)):
            return None
        summed = tuple(sorted(way.summed + whole))
        if not (self.space.sums and way.reducer == "sum"):
            is_one_row = self.space.shape[-2] == 1 and way.reducer != "sum_exp"
            takes_lines = summed and (summed[-1] >= -2 or is_one_row)
            if rest or not (step in self.closing and takes_lines):
                return None
        return replace(way, layout=layout, summed=summed, partly_summed=rest)

    def _continue_exit(self, step: Step) -> bool:
        """Takes in the reshapes, further reductions and the one cast that follow a reduction."""
        value = step.inputs[0]
        way = self.leaving.get(value)
        if way is None or not way.is_sum or len(step.inputs) != 1 or len(step.outputs) != 1:
            return False
        if way.reducer == "sum_exp" and not steps.only_arranges(step):  # it has its peak's type
            return False
        output = step.outputs[0]
        uncast = value.dtype == way.source.dtype
        moves_nothing = math.prod(output.shape) == math.prod(value.shape)
        if step.name in _REDUCERS and (uncast or moves_nothing):
            way = self._summed(step, way)
        elif (steps.is_reshape(step) or steps.is_broadcast(step)) and moves_nothing:
            layout = regroup(parts_of(way.layout), output.shape)
            way = None if layout is None else replace(way, layout=layout)
        elif step.name == "convert_element_type":
            rounds_once = uncast and steps.is_loadable(output) and dtypes.is_float(output.dtype)
            way = way if rounds_once else None
        elif step.name not in steps.IDENTITIES or not is_on_current_mesh(output.aval):
            way = None
        if way is not None:
            self.leaving[output] = way
        return way is not None

    def _obstacle(self, step: Step) -> str:
        misfit = self._first_misfit(step, {}) or step
        misfit = step if misfit.name in moves.KINDS else misfit
        types = ", ".join(f"{value.dtype}{list(value.shape)}" for value in misfit.inputs)
        what = f"{misfit.name.removeprefix('ck_')} of {types}"
        if "operation" in misfit.eqn.params:
            return NestedKernel(f"{what} does not fuse")
        if misfit.name in steps.REDUCTIONS and not self.space.row:
            return (
                f"{what} does not fuse: reductions do only in a norm, or of floats over a GEMM's "
                "whole rows or columns if nothing of the product's size follows"
            )
        if misfit.name == "ck_block_max":
            return (
                f"{what} does not fuse: quantization blocks do only along a normalized last axis, "
                f"in powers of two up to {steps.MAX_BLOCK} that divide it if others are normalized"
            )
        if misfit.name in steps.REDUCTIONS:
            return f"{what} does not fuse: only a float reduction over the normalized axes does"
        if any(value.dtype == "int4" and value not in self.placed for value in misfit.inputs):
            return f"{what} does not fuse: only a GEMM reads int4"
        if self._reads_bulky(step):
            return (
                f"{what} does not fuse: an operand spans only a part of an axis that a reshape "
                "has cut, and would be large if it were repeated along the rest"
            )
        if steps.is_pointwise(misfit) or steps.is_broadcast(misfit):
            return f"{what} does not fuse: its shape does not fit the op's {list(self.space.shape)}"
        return f"{what} does not fuse"


def closing_reductions(function: Function) -> set[Step]:
    """The reductions that only lead to small results.

    XLA runs whatever meets a row's own elements again, and finds its maximum or sum on the way.
    """

    def is_closing(step: Step) -> bool:
        size = math.prod(step.inputs[0].shape)
        return all(math.prod(v.shape) != size for v in dependents(function, step.outputs))

    return {step for step in function.steps if step.name in _REDUCERS and is_closing(step)}


def _widens(step: Step) -> bool:
    is_cast = step.name == "convert_element_type"
    return is_cast and dtypes.bits(step.inputs[0].dtype) < dtypes.bits(step.outputs[0].dtype)


def last_axis_stride(step: Step) -> int | None:
    """`n` if the step is `x[..., ::n]`."""
    params = step.eqn.params
    *others, last = params["strides"] or (1,)
    whole = all(start == 0 for start in params["start_indices"]) and (
        tuple(params["limit_indices"]) == step.inputs[0].shape
    )
    return last if whole and last != 1 and all(stride == 1 for stride in others) else None
