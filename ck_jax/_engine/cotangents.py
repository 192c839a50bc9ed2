"""Rounds the matrices that a function computes for its products to the type they multiply in.

The kernel that makes such a matrix then stores it narrow. A cotangent needs more care. A constant
factor on it moves behind the product, so that it costs no pass. And since an epilogue can carry it
out of float16's range, there it is divided by powers of two, which the product's epilogue restores.
A scale must be constant along the contracted axes, and is best free along the others.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ck_jax._engine import plain
from ck_jax._engine.anchors import rows_p
from ck_jax._engine.contract import contract_p
from ck_jax._engine.partition import is_product
from ck_jax._engine.parts import Call, Kernel
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs import steps
from ck_jax._programs.function import Function, Step, Value, dependents, free_values, needed
from ck_jax._programs.shards import following, meshes_of
from ck_jax._programs.trace import splice
from ck_jax._programs.widening import without_round_trips


class _Matrix(NamedTuple):
    """A product's matrix as `values * scale`, with `factor` applied to that."""

    values: Value
    scale: Value | None = None  # a power of two, at the rank of the values
    factor: Callable[[jax.Array], jax.Array] | None = None


def with_narrow_matrices(function: Function) -> Function:
    """Returns a function with the same values, up to that rounding. It must not be differentiated.

    The scales suit these cotangents, and not their tangents.
    """
    body = list(dict.fromkeys(inner for step in function.steps for inner in _unfused(step)))
    products = list(filter(is_product, body))
    computed = dependents(replace(function, steps=body), (v for p in products for v in p.outputs))
    if not any(any(p.eqn.params["unrounded"]) or _rounds(p, computed) for p in products):
        return function
    sources = [*function.inputs, *(v for step in body if step.eqn.effects for v in step.outputs)]
    rewriter = _Rewriter(dependents(replace(function, steps=body), sources), computed)
    for step in body:
        rewriter.add(step)
    return without_round_trips(replace(function, steps=rewriter.steps))


def _unfused(step: Step) -> Sequence[Step]:
    if isinstance(step, Kernel) and step.products:
        return [*step.products, *step.region.function.steps]
    return [step]


def _is_wide(spec: GemmSpec, value: Value) -> bool:
    return plain.narrows(spec, value.dtype)


def _rounds(product: Step, computed: set[Value]) -> bool:
    spec = product.eqn.params["spec"]
    return any(value in computed and _is_wide(spec, value) for value in product.inputs[:2])


@dataclass
class _Rewriter:
    variable: set[Value]  # all that is no constant
    computed: set[Value]  # from the result of a product
    steps: list[Step] = field(default_factory=list)
    makers: dict[Value, Step] = field(default_factory=dict)
    narrowed: dict[Any, _Matrix] = field(default_factory=dict)

    def add(self, step: Step) -> None:
        self._extend(self._product(step) if is_product(step) else [step])

    def _extend(self, new: Sequence[Step]) -> None:
        self.steps += new
        self.makers.update((value, step) for step in new for value in step.outputs)

    def _apply(self, fn: Callable[..., jax.Array], *inputs: Value) -> Value:
        new, (result,) = splice(lambda *xs: [fn(*xs)], inputs)
        self._extend(new)
        return result

    def _product(self, step: Step) -> list[Step]:
        spec, unrounded = step.eqn.params["spec"], step.eqn.params["unrounded"]
        contracted = range(-2 - spec.contracted_batch, -2)
        # Windows mix the rows of a factor, and groups its columns.
        k_axes = [(-2, -1)] * 2 if spec.windows else [(spec.a_k_axis,), (spec.b_k_axis,)]
        matrices = [
            # A grouped product's matrices and its result have different rows.
            self._cotangent(spec, value, (-3, -2, -1) if spec.ragged else (*contracted, *own))
            if is_cotangent
            else self._rounded(spec, value)
            if value in self.computed
            else _Matrix(value)
            for value, is_cotangent, own in zip(step.inputs, unrounded, k_axes, strict=False)
        ]
        factors = [*(matrix.values for matrix in matrices), *step.inputs[2:]]
        scales = [matrix.scale for matrix in matrices if matrix.scale]
        params = {**step.eqn.params, "unrounded": plain.Sides()}
        if not any(matrix.scale or matrix.factor for matrix in matrices):
            return [Step(step.eqn.replace(params=params), factors, step.outputs)]
        if spec.sum_dtype == "float16":  # whose range the bare product may exceed
            params["spec"] = replace(spec, sum_dtype=None)

        def restored(product: jax.Array, scales: Sequence[jax.Array]) -> jax.Array:
            rest = iter(scales)
            for matrix, is_transposed in zip(
                matrices, (spec.transpose_a, spec.transpose_b), strict=True
            ):
                if matrix.scale:
                    scale = next(rest)
                    product = product * following(scale.mT if is_transposed else scale, product)
                product = matrix.factor(product) if matrix.factor else product
            return product

        def multiply(*xs: jax.Array) -> list[jax.Array]:
            with step.source():
                products = contract_p.bind(*xs[: len(factors)], **params)
            return [restored(product, xs[len(factors) :]) for product in products]

        return splice(multiply, [*factors, *scales], step.outputs)[0]

    def _rounded(self, spec: GemmSpec, x: Value) -> _Matrix:
        if _is_wide(spec, x) and (x, spec.multiply) not in self.narrowed:
            rounded = self._apply(lambda y: y.astype(spec.multiply), x)
            self.narrowed[x, spec.multiply] = _Matrix(rounded)
        return self.narrowed.get((x, spec.multiply), _Matrix(x))

    def _cotangent(self, spec: GemmSpec, x: Value, contracted: tuple[int, ...]) -> _Matrix:
        x, factor = self._without_factor(x)
        if spec.multiply != "float16" or self._holds_float16(x):
            return self._rounded(spec, x)._replace(factor=factor)
        if (x, contracted) not in self.narrowed:
            scale = self._scale(x, contracted)
            values = self._apply(lambda y, s: (y * (1 / s)).astype(jnp.float16), x, scale)
            self.narrowed[x, contracted] = _Matrix(values, scale)
        return self.narrowed[x, contracted]._replace(factor=factor)

    def _without_factor(self, x: Value) -> tuple[Value, Callable[[jax.Array], jax.Array] | None]:
        step = self.makers.get(x)
        if step is None or step.name not in ("mul", "div"):
            return x, None
        rest, factor = step.inputs[:: -1 if step.name == "mul" and not step.inputs[0].shape else 1]
        if factor.shape or factor in self.variable or rest.aval != x.aval:
            return x, None
        value = Function(
            [], needed([s for s in self.steps if not s.eqn.effects], [factor]), [factor]
        )
        apply = jnp.multiply if step.name == "mul" else jnp.divide
        return rest, lambda product: apply(product, *value())

    def _holds_float16(self, x: Value) -> bool:
        """Whether `x` consists of zeros and of values that float16 has."""
        if x.dtype == "float16" or not jnp.issubdtype(x.aval.dtype, jnp.floating):
            return True
        if x.constant is not None:
            return not x.shape and bool(x.constant == 0)
        step = self.makers.get(x)
        if step is None:
            return False
        if step.name == rows_p.name:
            return self._holds_float16(step.inputs[step.outputs.index(x)])
        moves = step.name in ("select_n", "convert_element_type") or steps.only_arranges(step)
        return moves and all(self._holds_float16(y) for y in step.inputs)

    def _scale(self, x: Value, axes: tuple[int, ...]) -> Value:
        """Has the kernel that makes `x` find a row's scale as it goes, and XLA find any other."""
        earlier = [s for s in self.steps if not isinstance(s, Kernel | Call) and not is_product(s)]
        marks = [step for step in earlier if step.name == rows_p.name]
        body = needed([s for s in earlier if s not in marks and not s.eqn.effects], [x])
        sources = free_values(body, [x])
        anchor = next((s for s in marks if not set(sources).isdisjoint(s.outputs)), None)
        # On a mesh, the kernel might have to gather the row.
        if anchor and axes == (-1,) and meshes_of([x.aval])[0].size <= 1:
            space = anchor.eqn.params["space"]
            if space.shape == x.shape and space.row in ((), axes):
                marked = replace(
                    anchor, eqn=anchor.eqn.replace(params={"space": replace(space, row=axes)})
                )
                self.steps[self.steps.index(anchor)] = marked
                return self._apply(lambda y: _power_of_two(y, axes), x)
        # XLA computes `x` again from the kernel's own operands, and ahead of it.
        before = {y: v for step in marks for v, y in zip(step.inputs, step.outputs, strict=True)}
        again = Function(sources, body, [x])
        (*_, last), (scale,) = splice(lambda y: [_power_of_two(y, axes)], [x])
        inputs = [before.get(value, value) for value in sources]
        call = Call(last.eqn, inputs, [scale], fn=lambda *xs: [_power_of_two(again(*xs)[0], axes)])
        makers = [
            k for k, step in enumerate(self.steps) if not set(inputs).isdisjoint(step.outputs)
        ]
        self.steps.insert(max(makers, default=-1) + 1, call)
        return scale


def _power_of_two(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Returns the power of two that brings the largest finite value near the top of the range."""
    largest = jnp.where(jnp.isfinite(x), abs(x), 0).max(tuple(axes), keepdims=True)
    bounded = jnp.clip(largest, 2.0**-100, 2.0**100)
    return lax.reduce_precision(bounded, exponent_bits=8, mantissa_bits=0) * 2.0**-14
