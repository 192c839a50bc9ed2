"""Cuts a traced function into kernels and XLA's steps.

The anchors take turns, in the order of the trace. Each is offered the steps that follow from it and
wait for no later anchor, with the work that those need; `split` then finds which of them fuse.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ck_jax._engine.anchors import MARKERS, overwritable_p, rows_p
from ck_jax._engine.contract import contract_p
from ck_jax._engine.parts import Call, Kernel, unmarked
from ck_jax._programs import steps
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    copies,
    free_values,
    makers_of,
    needed,
    size_in_bits,
)
from ck_jax._programs.halves import in_halves
from ck_jax._programs.program import identity
from ck_jax._programs.shards import entries
from ck_jax._programs.space import Space
from ck_jax._programs.split import Split, split
from ck_jax._rules.sharding import defers_sums, spans_devices

_ANCHORS = frozenset({contract_p.name, *MARKERS})


class Obstacle(NamedTuple):
    """Why some work that follows from `anchor` is left to XLA."""

    reason: str
    anchor: Step


def partition(function: Function) -> tuple[Function, list[Obstacle]]:
    """Returns the same function with a `Kernel` in place of each anchor and what fuses with it."""
    work = _Partitioner(function, list(function.steps))
    while anchor := next(filter(_is_boundary, work.pending), None):
        work.leave_to_xla(anchor)
        if is_product(anchor):
            work.take_product(anchor)
        elif anchor.name == rows_p.name:
            work.take_rows(anchor)
        else:
            work.take_as_it_is(anchor)
    parts = needed([*work.done, *work.pending], function.outputs)
    return replace(function, steps=parts), work.obstacles


def is_product(step: Step) -> bool:
    return step.name == contract_p.name


def _is_boundary(step: Step) -> bool:
    """Whether the step can be no part of an earlier anchor's kernel as it stands."""
    return step.name in _ANCHORS or isinstance(step, (Call, Kernel))


@dataclass
class _Partitioner:
    function: Function
    pending: list[Step]
    done: list[Step] = field(default_factory=list)
    overwritable: set[Value] = field(default_factory=set)
    obstacles: list[Obstacle] = field(default_factory=list)

    def leave_to_xla(self, anchor: Step) -> None:
        """Takes the steps that `anchor` needs."""
        self._commit(needed(self.pending[: self.pending.index(anchor)], anchor.inputs))

    def take_as_it_is(self, step: Step) -> None:
        self.pending.remove(step)
        is_marker = step.name in MARKERS
        self.done += unmarked(step) if is_marker else [step]
        if step.name == overwritable_p.name:
            self.overwritable.update(step.outputs)

    def take_rows(self, anchor: Step) -> None:
        self.take_as_it_is(anchor)
        space, offer = anchor.eqn.params["space"], self._offer(anchor.outputs, self.pending)
        count = len(anchor.outputs)
        if space.sums:  # a backward reads its residuals as it reads its cotangents
            offer = replace(offer, inputs=[*offer.inputs[count:], *offer.inputs[:count]])
            count = len(offer.inputs)
            if all(map(steps.keeps_order, offer.steps)):  # which costs XLA nothing
                return
        if any(defers_sums(value.aval) for value in offer.inputs):
            reason = "there is no kernel for reduced or unreduced mesh axes"
            self.obstacles.append(Obstacle(reason, anchor))
        elif 0 not in space.shape:
            self._take(anchor, [], offer, split(offer, space, count))

    def take_product(self, product: Step) -> None:
        self.pending.remove(product)
        if self._take_sum_of_products(product) or self._take_with_next_rows(product):
            return
        self._take(product, *self._epilogue(product, self.pending))

    def _take_with_next_rows(self, product: Step) -> bool:
        """Runs a whole rows kernel in the epilogue, as an MLP's backward does its activation's."""
        reached = {*product.outputs, *makers_of(_followers(product.outputs, _ready(self.pending)))}
        readers = [s for s in self.pending if _is_boundary(s) and not reached.isdisjoint(s.inputs)]
        if len(readers) != 1 or (anchor := readers[0]).name != rows_p.name:
            return False
        if anchor.eqn.params["space"].row or not reached.issuperset(anchor.inputs):
            return False
        pending, at = list(self.pending), self.pending.index(anchor)
        pending[at : at + 1] = copies(anchor.eqn, anchor.inputs, anchor.outputs)
        products, offer, parts = self._epilogue(product, pending, anchor.eqn.params["space"].sums)
        # Tiles reduce over all their rows, or else over their columns alone.
        rows, columns = (set(parts.region.space.proper([axis])) for axis in (-2, -1))
        sums = (set(w.summed) for w in parts.region.exits if w.summed)
        if parts.obstacles or any(rows - summed and summed != columns for summed in sums):
            return False
        self.pending = pending
        self._take(product, products, offer, parts)
        return True

    def _take_sum_of_products(self, first: Step) -> bool:
        """Makes one kernel of two like products that are added, so that devices add them once."""
        second = next(filter(_is_boundary, self.pending), None)
        aval = first.outputs[0].aval
        if second is None or not spans_devices(aval) or second.eqn.params != first.eqn.params:
            return False
        terms = [*first.outputs, *second.outputs]
        total = self._sole_reader(terms)
        if total is None or total.name != "add" or set(total.inputs) != set(terms):
            return False
        if first.eqn.params["spec"].ragged:
            return False
        cast = self._sole_reader(total.outputs)
        rounds = cast and cast.name == "convert_element_type" and cast.outputs[0].dtype != "float16"
        tail = [total, cast] if cast and rounds else [total]
        self.leave_to_xla(second)
        self.pending.remove(second)
        offer = Function(terms, tail, tail[-1].outputs)
        parts = split(offer, Space(aval.shape), len(terms), produced=True)
        self._take(first, [first, second], offer, parts)
        return True

    def _sole_reader(self, values: Sequence[Value]) -> Step | None:
        readers = [step for step in self.pending if not set(values).isdisjoint(step.inputs)]
        is_sole = len(readers) == 1 and set(values).isdisjoint(self.function.outputs)
        return readers[0] if is_sole else None

    def _epilogue(
        self, product: Step, pending: Sequence[Step], sums: bool = False
    ) -> tuple[list[Step], Function, Split]:
        offer = self._offer(product.outputs, pending)
        spec, aval = product.eqn.params["spec"], product.outputs[0].aval
        # A device must hold a column and its partner, which are half of N apart.
        may_gate = not (spec.gating or spec.windows or spec.merged.n or spec.ragged == "k")
        if may_gate and entries(aval)[-1] is None:
            product, offer = _in_halves(product, offer)
        merged = spec.merged[:2] if any(spec.merged[:2]) else ()
        space = Space(product.outputs[0].shape, sums=sums, merged=merged)
        return [product], offer, split(offer, space, len(product.outputs), produced=True)

    def _offer(self, own: Sequence[Value], pending: Sequence[Step]) -> Function:
        """Returns the work around an anchor, as a function of its results, `own`, and more."""
        ready = _ready(pending)
        followers = _followers(own, ready)
        outside = [step for step in pending if step not in followers]
        # A value that only later epilogues read is stored before it is widened or broadcast.
        read = {v for step in outside if _is_boundary(step) for v in step.inputs}
        read.update(self.function.outputs)
        for step in reversed(list(followers)):
            if read.isdisjoint(step.outputs) and _enlarges(step):
                del followers[step]
                outside.append(step)
            else:
                read.update(step.inputs)
        made = {*own, *makers_of(followers)}
        wanted = [*self.function.outputs, *(v for step in outside for v in step.inputs)]
        outputs = [value for value in dict.fromkeys(wanted) if value in made]
        body = needed([s for s in ready if s in followers or made.isdisjoint(s.inputs)], outputs)
        others = [value for value in free_values(body, ()) if value not in own]
        order = {value: k for k, value in enumerate(self.function.inputs)}
        others.sort(key=lambda v: -1 if v in self.overwritable else order.get(v, len(order)))
        return Function([*own, *others], body, outputs)

    def _take(self, anchor: Step, products: Sequence[Step], offer: Function, parts: Split) -> None:
        function = parts.region.function
        leaves = function.inputs[sum(len(product.outputs) for product in products) :]
        kernel = Kernel(
            anchor.eqn,
            [*(value for product in products for value in product.inputs), *leaves],
            list(function.outputs),
            region=parts.region,
            known_flat=parts.flat,
            products=products,
            overwrites=bool(products and leaves and leaves[0] in self.overwritable),
        )
        self._commit([*parts.before, kernel, *parts.after], offer.outputs)
        self.obstacles += [Obstacle(reason, anchor) for reason in parts.obstacles]

    def _commit(self, parts: Sequence[Step], settled: Iterable[Value] = ()) -> None:
        """Appends `parts`, and drops the pending steps that they replace.

        A step that was sunk into a kernel stays pending while anything else needs it.
        """
        self.done += parts
        taken, made = set(parts), {*makers_of(parts), *settled}
        rest = [s for s in self.pending if s not in taken and made.isdisjoint(s.outputs)]
        self.pending = needed(rest, self.function.outputs)


def _ready(pending: Sequence[Step]) -> list[Step]:
    """Returns the steps that wait for no boundary, by their operands or by the order of effects."""
    late: set[Value] = set()
    ready, effects_wait = [], False
    for step in pending:
        has_effects = bool(step.eqn.effects)
        if _is_boundary(step) or not late.isdisjoint(step.inputs) or (has_effects and effects_wait):
            late.update(step.outputs)
            effects_wait |= has_effects
        else:
            ready.append(step)
    return ready


def _followers(sources: Sequence[Value], ready: Sequence[Step]) -> dict[Step, None]:
    """Returns the steps that depend on `sources`, in order."""
    reached, followers = set(sources), []
    for step in ready:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
            followers.append(step)
    return dict.fromkeys(followers)


def _enlarges(step: Step) -> bool:
    sizes = (sum(map(size_in_bits, values)) for values in (step.inputs, step.outputs))
    return steps.can_sink(step) and operator.lt(*sizes)


def _in_halves(product: Step, epilogue: Function) -> tuple[Step, Function]:
    """Gives the product two accumulators, if all that `epilogue` reads of it is its two halves."""
    if (halved := in_halves(epilogue)) is None:
        return product, epilogue
    halves = list(halved.inputs[:2])
    spec = product.eqn.params["spec"]
    spec = replace(spec, gating="halves", epilogue=identity(spec.accumulate, 2))
    params = {**product.eqn.params, "spec": spec, "aval": halves[0].aval}
    return Step(product.eqn.replace(params=params), product.inputs, halves), halved
