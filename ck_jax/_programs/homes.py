"""Where in the space a kernel computes the values that follow a slice or a join.

A value stays where its elements came from, so that most reads need no shift: a slice lies in a
window of its array's positions, and a join goes back to where its pieces were cut from. A join with
no such place, as when it is larger than the space, is computed and stored piece by piece.

Any view would give the right values. These are the ones that a GEMM's accumulators are close to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ck_jax._programs import moves, steps
from ck_jax._programs.coordinates import View, Window, size_of
from ck_jax._programs.function import Step
from ck_jax._programs.space import Space, joined, regroup


class Home(NamedTuple):
    """One view of all of a value, or a view of each of its pieces."""

    views: tuple[View, ...]
    is_in_pieces: bool = False

    @property
    def is_plain(self) -> bool:
        return not self.is_in_pieces and self.views[0].is_plain


def home_after(
    step: Step, given: Sequence[Home | None], space: Space, joins_in_place: bool
) -> Home | None:
    """The home of the step's output, from those of its inputs that have one."""
    shape, first = step.outputs[0].shape, given[0]
    if step.name == moves.JOIN:
        return _joined(step, given, space, joins_in_place)
    if steps.is_pointwise(step):
        homes = [h for h, x in zip(given, step.inputs, strict=True) if h and x.shape == shape]
        if whole := [home for home in homes if not home.is_in_pieces]:
            return max(whole, key=lambda home: home.is_plain)
        views = tuple(dict.fromkeys(view for home in homes for view in home.views))
        return Home(views, is_in_pieces=True) if views else None
    if first is None:
        return None
    if step.name == moves.CUT:
        return None if first.is_in_pieces else Home((_cut(step, first.views[0]),))
    if step.name == "transpose":
        order = step.eqn.params["permutation"]
        turned = (v._replace(layout=tuple(v.layout[dim] for dim in order)) for v in first.views)
        return first._replace(views=tuple(turned))
    if steps.only_arranges(step) and step.inputs[0].aval.size == step.outputs[0].aval.size:
        return first._replace(views=tuple(view.reshaped(shape) for view in first.views))
    return None


def _cut(step: Step, view: View) -> View:
    dim, start, stride = (step.eqn.params[key] for key in ("dim", "start", "stride"))
    size = step.outputs[0].shape[dim]
    if stride < 0 and size == 2:  # the two trade places, as a rotation's pair does
        return view
    # Every `stride`-th element is one of each group, just as after a reshape into groups.
    if stride > 1 and (groups := regroup(view.layout[dim], (size, stride))) and start < stride:
        window = Window(groups[1], start, 1, 1)
        return View(view.replacing(dim, groups[0]).layout, (*view.windows, window))
    return view.within(dim, start, stride, size)


def _joined(step: Step, given: Sequence[Home | None], space: Space, in_place: bool) -> Home | None:
    dim, stride = step.eqn.params["dim"], step.eqn.params["stride"]
    shape = step.outputs[0].shape
    pieces = [(h, start) for h, start in zip(given, step.eqn.params["starts"], strict=False) if h]
    if len(given) > len(step.eqn.params["starts"]) and given[-1]:  # an update of that array
        return given[-1] if step.inputs[-1].shape else None
    if in_place:
        for home, start in pieces:
            if not home.is_in_pieces and (view := _around(home.views[0], step, start)):
                return Home((view,))
        if (layout := space.filling(shape)) is not None:
            return Home((View(layout),))
    views = [v.shifted(dim, start, stride, shape[dim]) for h, start in pieces for v in h.views]
    return Home(tuple(views), is_in_pieces=True) if views else None


def _around(piece: View, join: Step, start: int) -> View | None:
    """The view of the join among the positions from which its `piece` at `start` was cut."""
    dim, stride = join.eqn.params["dim"], join.eqn.params["stride"]
    size, parts = join.outputs[0].shape[dim], joined(piece.layout[dim])
    windows = list(piece.windows)
    for window in reversed(piece.windows):
        if (source := window.source(parts, stride)) is None:
            continue
        parts = source
        windows.remove(window)
        view, room = View(piece.layout, tuple(windows)).replacing(dim, parts), size_of(parts) - size
        if room >= 0:
            first = min(max(window.start - start, 0), room)
            return view.within(dim, first, 1, size) if room else view
    return None
