"""Traces a partitioned function's derivative, and wraps the linear part as a function of its own.

The flat program cannot give a derivative: `relu` and `maximum(x, 0)` flatten alike and differ at 0.
So this works on the traced steps, where `custom_jvp` and `custom_vjp` calls are still whole.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import jaxprs_in_params, unmapped_aval

from ck_jax._engine import anchors, contract
from ck_jax._engine.partition import is_product
from ck_jax._engine.parts import Kernel, unmarked
from ck_jax._internals import zeros_like_aval
from ck_jax._programs.function import Function, Step, dependents
from ck_jax._programs.markers import keep, with_tangent_of
from ck_jax._programs.trace import closed_trace, trace
from ck_jax._programs.widening import with_wide_scatters
from ck_jax._rules.autodiff import Arrays, is_differentiable, of_active, zero_tangent


def trace_jvp(function: Function, active: Sequence[bool]) -> Function:
    """Traces `with_tangents` of the partitioned `function`."""
    avals = [value.aval for value in function.inputs]
    avals += list(itertools.compress(avals, active))
    jvp = closed_trace(with_tangents(partial(_run, function, False), active), *avals)
    if any(step.name == "custom_lin" for step in jvp.steps):
        jvp = closed_trace(with_tangents(partial(_run, function, True), active), *avals)
    return jvp


def with_tangents(fn: Callable[..., Arrays], active: Sequence[bool]) -> Callable[..., Arrays]:
    """Extends `fn` to take the active arguments' tangents, and to give the float results' ones."""

    def jvp(*arrays: jax.Array) -> Arrays:
        args, tangents = arrays[: len(active)], arrays[len(active) :]
        primals = tuple(itertools.compress(args, active))
        results, pushed = jax.jvp(of_active(fn, args, active), primals, tangents)
        return [*results, *itertools.compress(pushed, map(is_differentiable, results))]

    return jvp


def _run(function: Function, replays: bool, *args: jax.Array) -> Arrays:
    """Calls `function`, with the exits of its kernels marked."""

    def marked(kernel: Kernel, *xs: jax.Array) -> Arrays:
        kernel = kernel.computing(_replaying(kernel.region.function, replays))
        # The results are in memory anyway, so a backward that needs one does not recompute it.
        results = list(map(keep, kernel(*xs)))
        with kernel.source():
            return anchors.exits(replace(kernel.region.space, sums=True), *results)

    function = _replaying(function, replays)
    kernels: dict[Step, Any] = {
        step: partial(marked, step) for step in function.steps if isinstance(step, Kernel)
    }
    return function.arrays(*args, replacing=kernels)


def _replaying(function: Function, replays: bool) -> Function:
    if not replays:
        return function
    steps = [
        _Replayed(s.eqn, s.inputs, s.outputs) if s.is_custom_call else s for s in function.steps
    ]
    return replace(function, steps=steps)


class _Replayed(Step):
    """A custom call that stands for its own linear map, as a `LinearMap` allows.

    The tangent that JAX gives for a `custom_vjp` can be transposed, but not mapped by `vmap`.
    """

    def __call__(self, *args: Any) -> Sequence[Any]:
        plain = super().__call__
        call = jax.custom_jvp(lambda *xs: list(plain(*xs)))

        @partial(call.defjvp, symbolic_zeros=True)
        def _(primals: Arrays, tangents: Sequence[Any]) -> tuple[Any, Any]:
            active = [not isinstance(t, SymbolicZero) for t in tangents]
            fn = of_active(plain, primals, active)
            inputs = list(itertools.compress(primals, active))
            results, _ = jax.vjp(fn, *inputs)  # as the user's rule gives them
            # These stand for the results' tangents: a `LinearMap` reads only their derivatives.
            linear = fn(*map(with_tangent_of, inputs, itertools.compress(tangents, active)))
            return list(results), [y if is_differentiable(y) else zero_tangent(y) for y in linear]

        return call(*args)


@dataclass(frozen=True, eq=False)
class LinearMap:
    """The derivative of `function` by its last inputs. The first `count` are the residuals.

    It does not depend on the values of those last inputs, which only bring in the tangents.
    """

    function: Function
    count: int

    def _origin(self) -> list[jax.Array]:
        return [zeros_like_aval(value.aval) for value in self.function.inputs[self.count :]]

    def _unmarked(self) -> Function:
        steps = (unmarked(s) if s.name == anchors.exit_p.name else [s] for s in self.function.steps)
        return replace(self.function, steps=list(itertools.chain(*steps)))

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        """Returns the results' tangents, in plain JAX."""
        function = self._unmarked()
        products = filter(is_product, function.steps)
        plain = {step: partial(contract.in_xla, **step.eqn.params) for step in products}

        def pushed(*arrays: jax.Array) -> Arrays:
            apply = partial(function.arrays, *arrays[: self.count], replacing=plain)
            return jax.jvp(apply, self._origin(), list(arrays[self.count :]))[1]

        # The trace drops the steps on the origin, which nothing reads.
        return list(map(jnp.asarray, trace(pushed, *residuals, *tangents)(*residuals, *tangents)))

    def transposed(self, given: Sequence[bool]) -> Function:
        """Returns the transpose, as a function of the residuals and the `given` cotangents."""

        def pull(*arrays: jax.Array) -> Arrays:
            def given_results(*xs: jax.Array) -> Arrays:
                results = self.function.arrays(*arrays[: self.count], *xs)
                return list(itertools.compress(results, given))

            cotangents = list(arrays[self.count :])
            if self._is_plainly_linear():  # this takes half the time
                return jax.linear_transpose(given_results, *tangents)(cotangents)
            return jax.vjp(given_results, *self._origin())[1](cotangents)

        avals = [value.aval for value in self.function.inputs]
        residuals, tangents = avals[: self.count], avals[self.count :]
        results = itertools.compress(self.function.outputs, given)
        backward = closed_trace(pull, *residuals, *(value.aval.to_ct_aval() for value in results))
        return with_wide_scatters(backward)

    def _is_plainly_linear(self) -> bool:
        """Whether no tangent passes through a call, which may be linear only in its derivative."""
        tangents = dependents(self.function, self.function.inputs[self.count :])
        linear = (step.eqn for step in self.function.steps if not tangents.isdisjoint(step.inputs))
        return not any(eqn.effects or [*jaxprs_in_params(eqn.params)] for eqn in linear)

    def reached_from(self, marked: Sequence[bool]) -> list[bool]:
        """Returns for each result whether it depends on any of the marked inputs."""
        reached = dependents(self._unmarked(), itertools.compress(self.function.inputs, marked))
        return [value in reached for value in self.function.outputs]

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> "LinearMap":
        """Returns the map under `vmap` along `axis`, the first of each marked input."""
        avals = [
            unmapped_aval(axis.size, 0, value.aval, axis.explicit_mesh_axis) if has else value.aval
            for value, has in zip(self.function.inputs, has_axis, strict=True)
        ]
        out_axes = [0 if has else None for has in self.reached_from(has_axis)]

        def mapped(*args: jax.Array) -> Arrays:
            # `vmap` refuses an unmapped argument on its own mesh axis, but not a closure over one.
            fn = jax.vmap(of_active(self.function, args, has_axis), out_axes=out_axes)
            return fn(*itertools.compress(args, has_axis))

        return LinearMap(closed_trace(mapped, *avals), self.count)
