"""Which elements a norm takes together, and how gamma and beta lie among them."""

import reprlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from ck_jax._ops import arguments
from ck_jax._programs.shards import entries, mesh_axes, reshape, resharded
from ck_jax._programs.space import Space


@dataclass(frozen=True)
class NormLayout:
    """Which elements are normalized together; and gamma and beta, ready to broadcast."""

    space: Space
    gamma: jax.Array | None
    beta: jax.Array | None

    def grouped(self, h: jax.Array) -> jax.Array:
        """`h` in the shape of the space, where each group of channels has an axis of its own."""
        return reshape(h, self.space.shape)

    def scaled(self, normalized: jax.Array, like: jax.Array) -> jax.Array:
        """The grouped `normalized` with the shape and sharding of `like`, scaled and shifted."""
        y = resharded(reshape(normalized, like.shape), entries(jax.typeof(like)))
        if self.gamma is not None:
            y = lax.mul(y, _broadcastable(self.gamma, y))
        return y if self.beta is None else lax.add(y, _broadcastable(self.beta, y))


def over_axes(axis: Any, gamma: Any, beta: Any, shape: tuple[Any, ...]) -> NormLayout:
    axes = arguments.axes(axis, len(shape))
    trailing = axes == tuple(range(-len(axes), 0))

    def parameter(value: Any, name: str) -> jax.Array | None:
        if value is None:
            return None
        p = _parameter_array(
            value, name, "Name the axes to normalize with axis=, not their sizes, and pass eps=."
        )
        pairs = zip(p.shape[::-1], shape[::-1], strict=False)
        if p.ndim > len(shape) or any(own not in (1, size) for own, size in pairs):
            span = range(axes[0] if trailing else -len(shape), 0)
            fitting = tuple(shape[a] if a in axes else 1 for a in span)
            raise ValueError(
                f"{name} has shape {p.shape}, which does not broadcast to {shape}. For "
                f"axis={axis!r}, give it the shape {fitting}."
            )
        if not trailing and p.ndim not in (0, len(shape)):
            raise ValueError(
                f"{name} has shape {p.shape}, but axis={axis!r} is not the last axes of {shape}, "
                f"so it is unclear along which it runs. Give it rank {len(shape)}, with sizes of 1."
            )
        return p

    return NormLayout(Space(shape, axes), parameter(gamma, "gamma"), parameter(beta, "beta"))


def over_groups(
    num_groups: Any,
    channels_first: bool,
    batch_ndim: Any,
    gamma: Any,
    beta: Any,
    shape: tuple[Any, ...],
) -> NormLayout:
    groups = arguments.integer(num_groups, "num_groups")
    batch = arguments.integer(batch_ndim, "batch_ndim")
    channels_first = arguments.flag(channels_first, "channels_first")
    if not 0 <= batch < len(shape):
        raise ValueError(
            f"batch_ndim is {batch} for an input of shape {shape}; it must be at least 0 and leave "
            "a channel axis."
        )
    at = batch if channels_first else len(shape) - 1
    channels = shape[at]
    where = f"on axis {at} of {shape}, as channels_first is {channels_first}"
    if groups < 1 or channels % groups:
        raise ValueError(
            f"num_groups is {groups}; it must be a positive divisor of the {channels} channels "
            f"{where}."
        )

    def parameter(value: Any, name: str) -> jax.Array | None:
        if value is None:
            return None
        p = _parameter_array(
            value, name, "The number of channels comes from x, and eps= is a keyword."
        )
        if p.shape != (channels,):
            raise ValueError(
                f"{name} has shape {p.shape}; it must be ({channels},), one for each channel "
                f"{where}."
            )
        return lax.expand_dims(p, range(1, len(shape) - at))

    split_shape = (*shape[:at], groups, channels // groups, *shape[at + 1 :])
    rank = len(split_shape)
    row = tuple(axis - rank for axis in range(batch, rank) if axis != at)
    space = Space(split_shape, row, views=(shape,))
    return NormLayout(space, parameter(gamma, "gamma"), parameter(beta, "beta"))


def _parameter_array(value: Any, name: str, instead: str) -> jax.Array:
    """Refuses what PyTorch's norms take in this position: a size, a shape or eps."""
    if isinstance(value, int | float | tuple | list) and not isinstance(value, np.generic):
        raise TypeError(
            f"{name} must be an array or None, but is the {type(value).__name__} "
            f"{reprlib.repr(value)}. {instead} For a constant {name}, pass jnp.asarray of it."
        )
    return arguments.array(value, name)


def _broadcastable(parameter: jax.Array, y: jax.Array) -> jax.Array:
    """The parameter with the type and rank of `y`, and gathered where their shardings clash."""
    p = lax.expand_dims(parameter.astype(y.dtype), range(y.ndim - parameter.ndim))
    of_y = entries(jax.typeof(y))
    taken = {name for entry in of_y for name in mesh_axes(entry)}
    along = [
        own if own == theirs or (theirs is None and taken.isdisjoint(mesh_axes(own))) else None
        for own, theirs in zip(entries(jax.typeof(p)), of_y, strict=True)
    ]
    return resharded(p, along)
