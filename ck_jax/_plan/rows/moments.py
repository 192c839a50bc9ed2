"""A row's mean and variance from plain sums, however large the mean is against the spread.

The mean comes as two floats: the nearest one, and the residual that this misses. No element is
closer to the mean than that float, so the residual never exceeds the standard deviation, and
taking its square off the mean square about that float cancels nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ck_jax._programs.dtypes import is_float
from ck_jax._programs.program import Builder, Node


class Moments(NamedTuple):
    """The nodes that stand for the reductions of these names."""

    rounded_mean: int
    mean_residual: int
    variance: int


class Part(NamedTuple):
    """The nodes that describe a part of a row. Its mean is `pivot + offset`."""

    pivot: int
    offset: int
    variance: int


@dataclass(frozen=True)
class Arithmetic:
    """Adds nodes of one dtype to a program. Its sums run over `axes`, or else over the columns."""

    builder: Builder
    dtype: str
    axes: tuple[int, ...] | None = None

    def __call__(self, op: str, *args: int) -> int:
        return self.builder.add(Node(op, self.dtype, args))

    def constant(self, value: float) -> int:
        data = np.array(value, self.dtype).tobytes()
        return self.builder.add(Node("constant", self.dtype, param=data))

    def reduce(self, op: str, x: int) -> int:
        return x if self.axes == () else self.builder.add(Node(op, self.dtype, (x,), self.axes))

    def square(self, x: int) -> int:
        return self("mul", x, x)

    def finite(self, x: int) -> int:
        """`x`, or 0 if it is not finite. An infinite mean then stays so when it is corrected."""
        is_finite = self.builder.add(Node("is_finite", "bool", (x,)))
        return self("select_n", is_finite, self.constant(0), x)

    def remainder(self, total: int, quotient: int, count: int) -> int:
        """`total - quotient * count` as an FMA, which is exact where the two nearly cancel."""
        return self.finite(self("polynomial", self("neg", quotient), total, count))

    def split_quotient(self, total: int, count: int) -> tuple[int, int]:
        """The float nearest to `total / count`, and the rest."""
        quotient = self("true_divide", total, count)
        return quotient, self("div", self.remainder(total, quotient, count), count)


def exactly_summed(nodes: Sequence[Node], x: int) -> int:
    """How many nearly equal values of node `x` add up with no rounding.

    That is many if `x` is a widened float: 2^16 of bfloat16 in float32, and 2^13 of float16.
    """
    node = nodes[x]
    if node.op != "convert" or not is_float(source := nodes[node.args[0]].dtype):
        return 1
    return 2 ** max(jnp.finfo(node.dtype).nmant - jnp.finfo(source).nmant, 0)


def of_columns(math: Arithmetic, x: int, most_columns: int) -> Moments:
    """The moments of node `x` across a row that is on chip, in two or three passes over it."""
    count, total = math("count"), math.reduce("sum", x)

    def squares_about(centre: int) -> int:
        return math.reduce("sum", math.square(math("sub", x, centre)))

    exact = exactly_summed(math.builder.nodes, x)
    mean, residual = math.split_quotient(total, count)
    if most_columns > exact:
        estimate, excess = mean, math.reduce("sum", math("sub", x, mean))
        mean = math("add", estimate, math.finite(math("div", excess, count)))
        residual = math("div", math.remainder(excess, math("sub", mean, estimate), count), count)
    if most_columns > exact > 1:
        # Narrow floats that differ at all do so by far more than the estimate's error, so the
        # variance need not wait for the mean. If none differ, exact quotients make it exactly 0.
        mean_square = math("true_divide", squares_about(estimate), count)
        distance = math("true_divide", excess, count)
    else:
        mean_square, distance = math("div", squares_about(mean), count), residual
    return Moments(mean, residual, _less_square(math, mean_square, distance))


def of_parts(math: Arithmetic, part: Part, average: Callable[[int], int]) -> Moments:
    """The moments of a row from those of its parts, which `average` weighs by their sizes."""

    def distance(centre: int) -> int:
        return math("add", math("sub", part.pivot, centre), part.offset)

    estimate = average(math("add", part.pivot, part.offset))
    mean = math("add", estimate, math.finite(average(distance(estimate))))
    residual = average(distance(mean))
    mean_square = average(math("add", part.variance, math.square(distance(mean))))
    return Moments(mean, residual, _less_square(math, mean_square, residual))


def _less_square(math: Arithmetic, mean_square: int, distance: int) -> int:
    """The variance, from the mean square about a point at `distance` from the mean."""
    return math("maximum", math("sub", mean_square, math.square(distance)), math.constant(0))
