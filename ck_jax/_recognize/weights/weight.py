"""An array that is known by the leaves of a `Quantized`, and a product that reads those leaves."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ck_jax._ops.quantization.dequantize import in_its_dtype
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._programs.function import Step, Value
from ck_jax._programs.trace import splice


class NotFoldedError(Exception):
    """Says why a step needs the dequantized array."""


@dataclass(frozen=True)
class Form:
    """Says how an array follows from the leaves. Casts and transposes wait for its reader."""

    tree: Any  # of the `Quantized`
    casts: tuple[np.dtype, ...] = ()
    order: tuple[int, ...] = ()  # of the stored axes, if it is not their own

    def stored(self, leaves: Iterable[Any]) -> Quantized:
        return jax.tree.unflatten(self.tree, leaves)

    def dense(
        self, leaves: Iterable[jax.Array], dequantize: Callable[..., jax.Array] = in_its_dtype
    ) -> jax.Array:
        x = dequantize(self.stored(leaves))
        for dtype in self.casts:
            x = x.astype(dtype)
        return x.transpose(self.order) if self.order else x


@dataclass(frozen=True, eq=False)
class Weight:
    leaves: Sequence[Value]
    form: Form
    is_rows: bool = False  # whether it is only what was looked up in a table

    @property
    def values(self) -> Value:
        return self.form.stored(self.leaves).values

    @property
    def order(self) -> tuple[int, ...]:
        return self.form.order or tuple(range(len(self.values.shape)))

    def cast(self, dtype: np.dtype) -> "Weight":
        return replace(self, form=replace(self.form, casts=(*self.form.casts, dtype)))

    def transposed(self, permutation: Sequence[int]) -> "Weight":
        order = tuple(self.order[axis] for axis in permutation)
        return replace(self, form=replace(self.form, order=order * (order != tuple(sorted(order)))))

    def as_stored(self) -> "Weight":
        return replace(self, form=replace(self.form, order=()))

    def __str__(self) -> str:
        return f"{self.values.dtype}{list(self.values.shape)}"


def leaves_of(values: Sequence[Value], weights: Sequence[Weight | None]) -> list[Value]:
    """Returns the values, with the leaves of each that is a weight in its place."""
    pairs = zip(values, weights, strict=True)
    return [leaf for value, weight in pairs for leaf in (weight.leaves if weight else [value])]


def regrouped(
    forms: Iterable[Form | None], flat: Iterable[Any], join: Callable[[Form, list[Any]], Any]
) -> list[Any]:
    """Undoes `leaves_of`: returns `join(form, leaves)` for each weight, and the others as given."""
    rest = iter(flat)
    joined = [
        join(form, [*itertools.islice(rest, form.tree.num_leaves)]) if form else next(rest)
        for form in forms
    ]
    return [*joined, *rest]


def forms_of(weights: Iterable[Weight | None]) -> tuple[Form | None, ...]:
    return tuple(weight.form if weight else None for weight in weights)


class QuantizedProduct(Step):
    """A product whose inputs are the leaves of its quantized operands, and its other operands.

    Its equation is the plain product's, with two more parameters: the operands' forms and types.
    Under its own name, no pattern takes it for a product of arrays.
    """

    NAME = "quantized_product"

    @classmethod
    def of(cls, plain: Step, weights: Sequence[Weight | None]) -> "QuantizedProduct":
        avals = tuple(value.aval for value in plain.inputs)
        eqn = plain.eqn.replace(
            params={**plain.eqn.params, "forms": forms_of(weights), "avals": avals}
        )
        return cls(eqn, leaves_of(plain.inputs, weights), plain.outputs)

    def opened(self) -> tuple[Step, dict[Value, Weight]]:
        """Returns the plain product, and the weight for which each of its new inputs stands."""
        params = dict(self.eqn.params)
        operands = regrouped(params.pop("forms"), self.inputs, lambda form, xs: Weight(xs, form))
        typed = zip(operands, params.pop("avals"), strict=True)
        inputs = [Value(aval) if isinstance(x, Weight) else x for x, aval in typed]
        weights = {v: x for v, x in zip(inputs, operands, strict=True) if isinstance(x, Weight)}
        return Step(self.eqn.replace(params=params), inputs, self.outputs), weights

    @property
    def weights(self) -> list[Weight]:
        return [*self.opened()[1].values()]

    def bind(self, *args: Any) -> Sequence[Any]:
        with self.eqn.ctx.manager:
            return self.opened()[0].bind(*regrouped(self.eqn.params["forms"], args, Form.dense))

    def unfolded(self) -> list[Step]:
        """Returns the plain steps that dequantize and multiply."""
        return splice(self, self.inputs, self.outputs)[0]
