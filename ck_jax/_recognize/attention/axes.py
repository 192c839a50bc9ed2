"""Follows the axes of the scores through transposes, reshapes and broadcasts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from ck_jax._programs import steps
from ck_jax._programs.function import Step, Value
from ck_jax._programs.shards import reshape


@dataclass(eq=False)
class Atom:
    """An axis of more than one element. A reshape may cut it into parts, for all who hold it."""

    size: int
    parts: tuple["Atom", ...] = ()


Group = tuple[Atom, ...]  # that one axis of an array runs over; none if it is broadcast
Layout = tuple[Group, ...]


def fresh(size: int) -> Group:
    return () if size == 1 else (Atom(size),)


def atoms(*groups: Iterable[Atom]) -> Group:
    """Returns the finest parts of these, in order."""
    return tuple(part for group in groups for x in group for part in (atoms(x.parts) or (x,)))


def size_of(group: Iterable[Atom]) -> int:
    return math.prod(atom.size for atom in group)


def is_move(step: Step) -> bool:
    is_plain = step.name in ("transpose", "pvary", "copy") or steps.is_reshape(step)
    return is_plain or steps.is_broadcast(step)


def after(move: Step, layout: Layout) -> Layout | None:
    """Returns the layout of a move's result, or None if its axes cut across the operand's."""
    shape, params = move.outputs[0].shape, move.eqn.params
    if move.name == "transpose":
        return tuple(layout[axis] for axis in params["permutation"])
    if move.name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], layout, strict=True))
        return tuple(placed.get(axis, ()) for axis in range(len(shape)))
    return layout if shape == move.inputs[0].shape else _regrouped(layout, shape)


def before(move: Step, layout: Layout) -> Layout | None:
    """The reverse of `after`."""
    shape, params = move.inputs[0].shape, move.eqn.params
    if move.name == "transpose":
        return tuple(layout[params["permutation"].index(axis)] for axis in range(len(shape)))
    if move.name == "broadcast_in_dim":
        return spanned(move.inputs[0], [layout[axis] for axis in params["broadcast_dimensions"]])
    return _regrouped(layout, shape)


def spanned(operand: Value, layout: Sequence[Group]) -> Layout:
    """Returns the layout of a pointwise step's operand, given that of its result."""
    return tuple(
        () if size == 1 else group for size, group in zip(operand.shape, layout, strict=False)
    )


def source(value: Value, layout: Layout, makers: Mapping[Value, Step]) -> tuple[Value, Layout]:
    """Returns the array that `value` only transposes, reshapes or repeats, with its layout."""
    step = makers.get(value)
    if (
        step
        and is_move(step)
        and step.name != "pvary"
        and (own := before(step, layout)) is not None
    ):
        return source(step.inputs[0], own, makers)
    return value, layout


def _regrouped(layout: Layout, shape: Sequence[int]) -> Layout | None:
    rest = [*atoms(*layout)]
    if size_of(rest) != math.prod(shape):
        return None
    groups = []
    for size in shape:
        group: list[Atom] = []
        while (missing := size // size_of(group)) > 1:
            atom = rest.pop(0)
            if missing % atom.size:
                if atom.size % missing:
                    return None
                atom.parts = Atom(missing), Atom(atom.size // missing)
                atom, rest = atom.parts[0], [atom.parts[1], *rest]
            group.append(atom)
        groups.append(tuple(group))
    return tuple(groups)


def arranged(x: jax.Array, layout: Layout, wanted: Layout, *, is_thin: bool = False) -> jax.Array:
    """Returns `x` in the layout `wanted`. If it `is_thin`, an axis that only repeats has size 1."""
    own = atoms(*layout)
    groups = [() if is_thin and set(own).isdisjoint(atoms(g)) else atoms(g) for g in wanted]
    order = atoms(*groups)
    x = reshape(jnp.asarray(x), [atom.size for atom in own])
    x = x.transpose([own.index(atom) for atom in order if atom in own])
    x = jnp.expand_dims(x, [axis for axis, atom in enumerate(order) if atom not in own])
    return reshape(jnp.broadcast_to(x, [atom.size for atom in order]), [*map(size_of, groups)])
