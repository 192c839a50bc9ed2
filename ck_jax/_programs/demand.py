"""Works back from a region's results to the views in which each of its values is needed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from ck_jax._programs import moves, steps
from ck_jax._programs.access import membership
from ck_jax._programs.coordinates import Shifted, View
from ck_jax._programs.function import Step, Value, expanded
from ck_jax._programs.region import NoKernelError, Region
from ck_jax._programs.space import joined

_MOST_VIEWS = 64  # of one value; each is computed on its own


class Demand(NamedTuple):
    """What the steps of a region must compute, to give its results."""

    body: list[Step]  # the steps, with those of their bodies in place of custom calls
    wanted: dict[Value, dict[View, None]]  # the views of each value, in order
    # For a step and a view of its output, the views in which it reads its inputs. None stands for
    # an input that it does not read so: a table, or a piece that lies elsewhere.
    reads: dict[tuple[Step, View], Sequence[View | None]]


def demand_of(region: Region) -> Demand:
    body = expanded(region.function.steps)
    wanted: dict[Value, dict[View, None]] = defaultdict(dict)
    reads = {}
    for way in region.exits:
        wanted[way.source].update(dict.fromkeys(region.views_of(way)))
    for step in reversed(body):
        if len(wanted[step.outputs[0]]) > _MOST_VIEWS:
            raise NoKernelError(f"a value is needed in more than {_MOST_VIEWS} places")
        for view in list(wanted[step.outputs[0]]):
            reads[step, view] = _views_read(step, view, region)
            for value, before in zip(step.inputs, reads[step, view], strict=True):
                if before is not None:
                    wanted[value][before] = None
    return Demand(body, wanted, reads)


def _views_read(step: Step, view: View, region: Region) -> Sequence[View | None]:
    views = zip(step.inputs, _views_before(step, view, region), strict=True)
    # A value that is needed in its own place is computed once, for all the windows on it.
    return [
        View(region.placed[value])
        if own and own.windows and _is_placed(value, own, region)
        else own
        for value, own in views
    ]


def _is_placed(value: Value, view: View, region: Region) -> bool:
    layout = region.placed.get(value)
    return layout is not None and [*map(joined, layout)] == [*map(joined, view.layout)]


def _views_before(step: Step, view: View, region: Region) -> Sequence[View | None]:
    params, layout = step.eqn.params, view.layout
    if step.name in steps.REDUCTIONS or step.name == "ck_block_max":
        if not _is_placed(step.outputs[0], view, region):
            raise NoKernelError("a reduction's result is needed in other rows")
        return [View(region.placed[value]) for value in step.inputs]
    if step.name == moves.CUT:
        size = step.inputs[0].shape[params["dim"]]
        return [view.shifted(params["dim"], params["start"], params["stride"], size)]
    if step.name == moves.JOIN:
        return _pieces(step, view, region)
    if step.name == moves.TAKE:
        offsets, count = params["dimension_numbers"].offset_dims, len(step.inputs) - 1
        batch = [group for dim, group in enumerate(layout) if dim not in offsets]
        components = (Shifted((), k, 1, count).whole for k in range(count))
        return [None, *(view._replace(layout=(*batch, component)) for component in components)]
    if steps.is_reshape(step):
        return [view.reshaped(step.inputs[0].shape)]
    if step.name == "transpose":
        permutation = list(params["permutation"])
        layout = tuple(layout[permutation.index(dim)] for dim in range(len(layout)))
    elif steps.is_broadcast(step):
        layout = tuple(layout[dim] for dim in params["broadcast_dimensions"])
    view = view if layout is view.layout else View(layout, view.windows)
    return [_broadcasting(value.shape, view) for value in step.inputs]


def _broadcasting(shape: Sequence[Any], view: View) -> View:
    """The view of an array of `shape` that is broadcast to the one in `view`."""
    layout = view.layout[: len(shape)]
    if 1 in shape:
        layout = tuple(() if n == 1 else group for n, group in zip(shape, layout, strict=False))
    return View(layout, view.windows if any(layout) else ())


def _pieces(join: Step, view: View, region: Region) -> list[View | None]:
    dim, starts, stride = (join.eqn.params[key] for key in ("dim", "starts", "stride"))
    pieces: list[View | None] = []
    for value, start in zip(join.inputs, starts, strict=False):
        piece = view.within(dim, start, stride, value.shape[dim])
        pieces.append(None if membership(piece, view, region.frame) is False else piece)
    return pieces + [_broadcasting(fill.shape, view) for fill in join.inputs[len(starts) :]]
