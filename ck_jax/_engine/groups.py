"""Gathers the kernels of a partitioned function into the groups that are differentiated as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax

from ck_jax._engine.parts import Call, Kernel, Passage
from ck_jax._engine.plain_conv import Equation
from ck_jax._programs import steps
from ck_jax._programs.function import (
    Function,
    Step,
    Value,
    free_values,
    makers_of,
    needed,
    size_in_bits,
)
from ck_jax._rules.autodiff import Arrays
from ck_jax._rules.checkpoint import DotOperand, as_product

_MOVES = ("reshape", "transpose", "slice")


def grouped(function: Function, run: Callable[..., Arrays], *, joins: bool) -> Function:
    """Returns the same function, in which `run(group, *args)` computes each group of kernels.

    If it `joins`, a group runs on until a kernel waits for work that XLA does on its results.
    """
    groups = _Grouper()
    for step in function.steps:
        if isinstance(step, Kernel):
            groups.add_kernel(step, joins)
        elif isinstance(step, Passage):
            groups.group.append(step)
        else:
            groups.add_step(step)
    groups.close()

    live, body = set(function.outputs), []
    for unit in reversed(groups.units):
        if isinstance(unit, list):
            made = [v for step in unit if isinstance(step, Kernel | Passage) for v in step.outputs]
            outputs = [value for value in made if value in live]
            inner = needed(unit, outputs)
            group = Function(free_values(inner, ()), inner, outputs)
            unit = Call(unit[-1].eqn, list(group.inputs), outputs, fn=partial(run, group))
        if unit.eqn.effects or not live.isdisjoint(unit.outputs):
            live.update(unit.inputs)
            body.append(unit)
    return replace(function, steps=body[::-1])


@dataclass
class _Grouper:
    units: list[Step | list[Step]] = field(default_factory=list)
    group: list[Step] = field(default_factory=list)  # the open one
    waiting: list[Step] = field(default_factory=list)  # XLA's steps that must follow it
    # The steps that make a value from others that take no more memory, and those others.
    recipes: dict[Value, tuple[list[Step], set[Value]]] = field(default_factory=dict)

    def add_step(self, step: Step) -> None:
        later = {v for s in (*self.group, *self.waiting) for v in s.outputs if s not in self.units}
        waits = not later.isdisjoint(step.inputs) or (step.eqn.effects and self.waiting)
        (self.waiting if waits else self.units).append(step)
        if _is_cheap(step):
            made = [self.recipes.get(v, ([], {v})) for v in step.inputs if v.constant is None]
            sources = set[Value]().union(*(sources for _, sources in made))
            if sum(map(size_in_bits, sources)) <= size_in_bits(step.outputs[0]):
                recipe = [*(earlier for some, _ in made for earlier in some), step]
                self.recipes[step.outputs[0]] = recipe, sources

    def add_kernel(self, kernel: Kernel, joins: bool) -> None:
        # The backward makes a product's operands again, instead of saving them. `scan` stacks a
        # copy of every residual but its own inputs, so even a reshape would copy all the weights.
        remade = kernel.inputs if kernel.products and joins else ()
        recipes = [self.recipes[value][0] for value in remade if value in self.recipes]
        own = [*dict.fromkeys(step for recipe in recipes for step in recipe), kernel]
        late = makers_of(self.waiting).keys()
        if not joins or not late.isdisjoint(free_values(own, ())):
            self.close()
        # What an earlier kernel of the group takes from outside cannot be made after it.
        given = set(free_values(self.group, ()))
        self.group += [s for s in own if s not in self.group and given.isdisjoint(s.outputs)]

    def close(self) -> None:
        self.units += [self.group, *self.waiting] if self.group else []
        self.group, self.waiting = [], []


def _is_cheap(step: Step) -> bool:
    # The transpose of `pvary` is a collective, which is no work for a kernel's derivative.
    if isinstance(step, Call) or len(step.outputs) != 1 or step.name == "pvary":
        return False
    return step.name in _MOVES or steps.is_free(step) or steps.is_pointwise(step)


def marked_as_products(group: Function, args: Arrays, results: Arrays) -> Arrays:
    """Shows checkpoint policies which of a group's `results` come from which product."""
    arrays, marked = dict(zip(group.inputs, args, strict=True)), list(results)

    def sources(values: Sequence[Value]) -> list[jax.Array]:
        return [arrays[value] for value in free_values(needed(group.steps, values), values)]

    for kernel in group.steps:
        if isinstance(kernel, Kernel) and kernel.products:
            product = kernel.products[0]
            factors = product.eqn.params["spec"].by_role(product.inputs)
            sides = _dot(product), sources([factors.a]), sources(factors.b)
            for k, value in enumerate(group.outputs):
                if value in kernel.outputs:
                    marked[k] = as_product(marked[k], *sides)
    return marked


def _dot(product: Step) -> tuple[DotOperand, DotOperand] | Equation:
    """Returns the operands of the `dot_general` that plain JAX would have run."""
    spec, (a, b, *_) = product.eqn.params["spec"], (value.aval for value in product.inputs)
    if spec.windows:
        return Equation(spec.windows, (a.shape, b.shape), spec.multiply)

    def operand(x: jax.core.ShapedArray, k_axis: int) -> DotOperand:
        spanned = [d for d in range(x.ndim - 2) if x.shape[d] != 1]
        shared = [k for k, d in enumerate(spanned) if a.shape[d] == b.shape[d]]
        inner = [k for k in shared if spanned[k] >= x.ndim - 2 - spec.contracted_batch]
        batch = tuple(k for k in shared if k not in inner)
        shape = (*(x.shape[d] for d in spanned), *x.shape[-2:])
        return DotOperand(shape, x.dtype, (*inner, len(shape) + k_axis), batch)

    return operand(a, spec.a_k_axis), operand(b, spec.b_k_axis)
