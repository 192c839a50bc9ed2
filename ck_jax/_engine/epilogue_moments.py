"""Gives a batch or group norm its mean and variance from the convolution before it.

The epilogue sums each channel's distances from a *pivot*, and their squares, so the norm reads its
input once and not twice. The pivot is a typical value of that channel, which XLA computes ahead
of the kernel. So the sums stay small however large the mean is. They also show whether the pivot
was an outlier after all, and only then does XLA sum again, about the mean.

Only the forward changes, after its derivative has been traced. The backward is the norm's own.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from ck_jax._engine.anchors import rows_p
from ck_jax._engine.partition import is_product
from ck_jax._engine.parts import Call, Kernel
from ck_jax._engine.pivots import pivots
from ck_jax._programs import steps
from ck_jax._programs.dtypes import is_float
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    dependents,
    expanded,
    free_values,
    makers_of,
    needed,
    size_in_bits,
)
from ck_jax._programs.reducers import finite_or_zero
from ck_jax._programs.space import Space
from ck_jax._programs.trace import closed_trace, splice

_OPTION = "gives_moments"

# How many times the variance the mean square about a pivot may be. Their difference then loses
# four bits at most. Of normally distributed channels, one in 50 million exceeds this. At half the
# limit it is one in 10,000, which costs a tenth of all layers of 1024 channels the second pass.
_MOST_CANCELLATION = 16


def giving_moments(product: JaxprEqn) -> JaxprEqn:
    """Returns the same convolution, whose epilogue is to sum the moments of a norm that follows."""
    return product.replace(params={**product.params, _OPTION: True})


class Rows(NamedTuple):
    """A norm's space as (images, pixels, channels), each a run of its axes."""

    images: tuple[Any, ...]
    pixels: tuple[Any, ...]
    channels: tuple[Any, ...]
    spans_images: bool  # whether a row holds all images, as a batch norm's does
    row: tuple[int, ...]

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(math.prod, (self.images, self.pixels, self.channels)))

    @property
    def terms(self) -> Any:
        """How many elements of one channel a row holds."""
        return math.prod(self.pixels) * (math.prod(self.images) if self.spans_images else 1)


def rows_of(space: Space, accumulator: Sequence[Any]) -> Rows | None:
    """Returns how the space lies on a convolution's result, if each row holds whole channels."""
    *batch, pixels, channels = accumulator
    rank, sizes = len(space.shape), (math.prod(batch), pixels, channels)
    for first, last in itertools.combinations(range(rank), 2):
        runs = space.shape[:first], space.shape[first:last], space.shape[last:]
        if tuple(map(math.prod, runs)) != sizes:
            continue
        images, own = (
            space.proper(range(a - rank, b - rank)) for a, b in ((0, first), (first, last))
        )
        spans_images = set(images) <= set(space.row)
        if set(own) <= set(space.row) and (spans_images or set(images).isdisjoint(space.row)):
            return Rows(*runs, spans_images, space.row)
    return None


def with_epilogue_moments(function: Function) -> Function:
    """Returns the same function, in which the marked convolutions give their norms' moments."""
    kernels = [step for step in function.steps if isinstance(step, Kernel)]
    products = [*function.steps, *(product for kernel in kernels for product in kernel.products)]
    if not any(_OPTION in step.eqn.params for step in products):
        return function
    if any(kernel.region.space.row for kernel in kernels):
        function = closed_trace(function, *(value.aval for value in function.inputs))
    for mean in [step for step in function.steps if step.name == "ck_rounded_mean"]:
        function = _from_epilogue(function, mean)
    return function


def _from_epilogue(function: Function, mean: Step) -> Function:
    """Replaces this mean and its variance, if their operand comes from a marked convolution."""
    body, (x,), axes = list(function.steps), mean.inputs, mean.eqn.params["axes"]
    makers = makers_of(body)
    *_, stored = x, *(value for value in _copies(x, body) if value in makers)
    light = [step for step in body if steps.can_sink(step) or steps.only_arranges(step)]
    sources = free_values(needed(light, [stored]), [stored])
    marked = [
        s for s in body if is_product(s) and _OPTION in s.eqn.params and s.outputs[0] in sources
    ]
    variances = [s for s in body if s.inputs[:1] == [x] and _is_variance(s, axes)]
    if not marked or len(variances) != 1 or x.dtype != "float32":
        return function
    product, variance = marked[-1], variances[0]
    rows = rows_of(Space(x.shape, axes), product.outputs[0].shape)
    if rows is None:
        return function

    pivot = _pivot(function, light, product, stored, rows)
    with mean.source():
        summing, sums = splice(partial(_sums, rows), [stored, *pivot.outputs])
    inputs, results = [stored, *pivot.outputs, *sums], [*mean.outputs, *variance.outputs]
    moments = [*summing, Call(mean.eqn, inputs, results, fn=partial(_moments, rows))]
    at, made = body.index(product), body.index(makers[stored]) + 1
    ahead = [*body[:at], *needed(body, pivot.inputs), pivot]
    rest = [step for step in body[made:] if step not in (mean, variance)]
    body = list(dict.fromkeys([*ahead, *body[at:made], *moments, *rest]))
    return replace(function, steps=needed(body, function.outputs))


def _copies(value: Value, body: Sequence[Step]) -> Iterator[Value]:
    """Yields each earlier value that has the same elements in the same order."""
    makers = makers_of(expanded(body))
    while step := makers.get(value):
        source = dict(zip(step.outputs, step.inputs, strict=False)).get(value, value)
        is_cast = step.name == "convert_element_type" and is_float(value.dtype)
        widens = is_cast and size_in_bits(source) < size_in_bits(value)
        if not (widens or steps.is_reshape(step) or step.name in ("copy", "ck_keep", rows_p.name)):
            return
        yield (value := source)


def _is_variance(step: Step, axes: tuple[int, ...]) -> bool:
    return any(s.name == "ck_variance" and s.eqn.params["axes"] == axes for s in step.body or ())


def _pivot(
    function: Function, light: Sequence[Step], product: Step, stored: Value, rows: Rows
) -> Call:
    """Returns the step that gives the pivots of `stored`, from the arrays that its kernel reads."""
    anchors = (
        s for s in function.steps if s is not product and (is_product(s) or s.name == rows_p.name)
    )
    foreign = dependents(replace(function, steps=light), (v for s in anchors for v in s.outputs))
    foreign -= dependents(function, product.outputs)
    own = [s for s in light if steps.is_broadcast(s) or foreign.isdisjoint(s.outputs)]
    body = needed(own, [stored])
    operands = [value for value in free_values(body, [stored]) if value not in product.outputs]
    epilogue = Function([*product.outputs, *operands], body, [stored])

    def sample(image: jax.Array, kernel: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        spec, finish = product.eqn.params["spec"], lambda y: epilogue(y, *operands)[0]
        return [pivots(spec, image, kernel, finish, of_each_image=not rows.spans_images)]

    images, _, channels = rows.shape
    shape = (1 if rows.spans_images else images, 1, channels)
    sharding = stored.aval.sharding.update(spec=PartitionSpec(None, None, None))
    aval = stored.aval.update(shape=shape, dtype=jnp.dtype(jnp.float32), sharding=sharding)
    return Call(product.eqn, [*product.inputs, *operands], [Value(aval)], fn=sample)


def _sums(rows: Rows, y: jax.Array, pivot: jax.Array) -> list[jax.Array]:
    """Returns each channel's sum of distances from its pivot, and of their squares."""
    distances = lax.sub(y.reshape(rows.shape).astype(jnp.float32), pivot)
    axes = (0, 1) if rows.spans_images else (1,)
    return [lax.reduce_sum(terms, axes) for terms in (distances, lax.mul(distances, distances))]


@partial(jax.jit, static_argnums=0)  # which caches its traces
def _moments(rows: Rows, y: jax.Array, pivot: jax.Array, *sums: jax.Array) -> list[jax.Array]:
    """Returns the rows' means and variances. It reads `y` again if the pivots were far off."""
    mean, variance, square = _merged(rows, pivot, *sums)

    def about_the_mean() -> list[jax.Array]:
        shape = (*mean.shape[: -len(rows.channels)], *rows.channels)
        centre = jnp.broadcast_to(finite_or_zero(mean), shape).reshape(pivot.shape)
        return _merged(rows, centre, *_sums(rows, y, centre))[:2]

    # As a difference, this also fails for squares that have overflowed.
    is_accurate = (square - _MOST_CANCELLATION * variance <= 0).all()
    return lax.cond(is_accurate, lambda: [mean, variance], about_the_mean)


@partial(jax.jit, static_argnums=0)
def _merged(rows: Rows, pivot: jax.Array, *sums: jax.Array) -> list[jax.Array]:
    """Returns each row's mean, its variance, and its mean squared distance from the pivots."""
    images = [1] * len(rows.images) if rows.spans_images else rows.images
    shape = (*images, *[1] * len(rows.pixels), *rows.channels)
    pivot, count = pivot.reshape(shape), float(rows.terms)
    shift, square = (total.reshape(shape) / count for total in sums)
    variance = jnp.maximum(square - shift * shift, 0)
    if all(pivot.shape[axis] == 1 for axis in rows.row):
        return [pivot + shift, variance, square]

    # A group's channels are merged by their distances from one pivot, so no large mean is rounded.
    over_row = partial(jnp.mean, axis=rows.row, keepdims=True)
    first = pivot[tuple(slice(1 if a in rows.row else None) for a in range(-pivot.ndim, 0))]
    shifts = pivot - first + shift
    shift = over_row(shifts)
    return [first + shift, over_row(variance + jnp.square(shifts - shift)), over_row(square)]
