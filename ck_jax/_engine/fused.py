"""The way into the engine: runs a function with anchors, and gives it its derivative.

    trace -> partition -> launch
    linearize the same trace, choose what to save, transpose -> partition -> launch

Kernels that follow one another form a group with one derivative, so that the backward of one can
run in the epilogue of the next one's. JAX differentiates all else, with its own rules.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ck_jax._backend import Backend
from ck_jax._engine import anchors
from ck_jax._engine.cotangents import with_narrow_matrices
from ck_jax._engine.epilogue_moments import with_epilogue_moments
from ck_jax._engine.fingerprint import Fingerprinted, fingerprinted
from ck_jax._engine.groups import grouped, marked_as_products
from ck_jax._engine.launch import launch
from ck_jax._engine.linearize import LinearMap
from ck_jax._engine.merging import partition_merged
from ck_jax._engine.partition import is_product, partition
from ck_jax._engine.recompute import bits_to_recompute
from ck_jax._engine.residuals import linearize
from ck_jax._internals import is_under_jit
from ck_jax._programs.function import Function, Value, needed
from ck_jax._programs.jit_shardings import jit_devices
from ck_jax._programs.shards import meshes_of
from ck_jax._programs.sorter import NestedKernel, Transposition
from ck_jax._programs.space import Space
from ck_jax._programs.trace import Traced, splice
from ck_jax._rules.autodiff import Arrays, Derivative, differentiable

# Set within a `jit` that like layers share, where a second one would only cost time.
already_shared = ContextVar("already_shared", default=False)


def run(traced: Traced, args: Arrays, backend: Backend, *, may_transpose: bool = False) -> Any:
    """Returns the traced function of `args`: a kernel for each anchor, and XLA for the rest.

    With `may_transpose`, a transposing copy is part of the op, and so no failure.
    """
    inputs = [*args, *traced.captured]
    if backend.inquiry is None:
        results = shared(_run, traced.function, (backend, may_transpose), inputs)
    else:
        results = _run(traced.function, backend, may_transpose, *inputs)
    return jax.tree.unflatten(traced.tree, results)


def run_rows(traced: Traced, args: Arrays, space: Space, backend: Backend) -> Any:
    """As `run`, for a function without anchors that is to be one rows kernel over `space`."""
    function = traced.function
    own, captured = function.inputs[: len(args)], function.inputs[len(args) :]
    given = [Value(value.aval) for value in own]
    anchor, _ = splice(lambda *xs: anchors.rows(xs, space), given, own)
    body = needed([*anchor, *function.steps], function.outputs)
    return run(
        replace(traced, function=Function([*given, *captured], body, function.outputs)),
        args,
        backend,
    )


def run_backward(traced: Traced, backend: Backend) -> Any:
    """As `run`, for a part of a derivative rule, whose products may take `unrounded` cotangents.

    No checkpoint policy sees its products.
    """
    results = _with_derivative(traced.function, backend)(*map(jnp.asarray, traced.captured))
    return jax.tree.unflatten(traced.tree, results)


def shared(
    fn: Callable[..., Arrays],
    function: Function,
    options: tuple[Hashable, ...],
    args: Arrays,
    key: Hashable = None,
) -> Arrays:
    """Returns `fn(function, *options, *args)`, by one jitted call for all of a model's like layers.

    Those are the calls with equal functions, options and `key`.
    """
    # An eager call must not compile again for each new Python scalar in its function.
    shares = is_under_jit() and not (already_shared.get() or is_partitioned(args))
    same = fingerprinted(function) if shares else None
    return _shared(fn, same, options, key)(*args) if same else fn(function, *options, *args)


@functools.lru_cache(maxsize=256)
def _shared(
    fn: Callable[..., Arrays], same: Fingerprinted, options: tuple[Hashable, ...], _key: Hashable
) -> Callable[..., Arrays]:
    def fused(*args: jax.Array) -> Arrays:
        return fn(same.function, *options, *args)

    return jax.jit(fused)


def is_partitioned(args: Any) -> bool:
    """Returns whether a call with these arguments runs on Auto or Explicit mesh axes.

    It must not be a nested `jit` then, or XLA would gather a weight again for the backward.
    """
    meshes = meshes_of(x for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
    return any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)


def _run(function: Function, backend: Backend, may_transpose: bool, *args: jax.Array) -> Arrays:
    parts, obstacles = partition(function)
    for reason, _ in obstacles:
        is_allowed = may_transpose and isinstance(reason, Transposition)
        (backend.note if is_allowed else backend.fall_back)(reason)
    return run_parts(parts, backend, args)


def run_parts(parts: Function, backend: Backend, args: Arrays) -> Arrays:
    """Returns the results of a partitioned function."""
    return grouped(parts, partial(_run_group, backend), joins=True).arrays(*args)


def _run_group(backend: Backend, group: Function, *args: jax.Array) -> Arrays:
    args = tuple(map(jnp.asarray, args))
    return marked_as_products(group, args, _with_derivative(group, backend)(*args))


def _with_derivative(function: Function, backend: Backend) -> Callable[..., Arrays]:
    devices = jit_devices.value  # JAX may take the derivative after that `jit` has been traced

    def linearized(args: Arrays, active: Sequence[bool]) -> tuple[Arrays, Arrays, Derivative]:
        with jit_devices(devices):
            return _linearize(function, backend, args, active)

    return differentiable(partial(_forward, function, backend), linearized)


def _forward(function: Function, backend: Backend, *args: jax.Array) -> Arrays:
    # Where the user has called the ops, each keeps its own backward kernel.
    cut = partition_merged if backend.is_lenient else partition
    parts, obstacles = cut(with_narrow_matrices(with_epilogue_moments(function)))
    for reason, anchor in obstacles:
        # After a gradient's product come only its sum over a batch and the operand's own steps.
        if not (is_product(anchor) or isinstance(reason, NestedKernel)):
            backend.note(reason)
    return launch(parts, backend, args)


def _linearize(
    function: Function, backend: Backend, args: Arrays, active: Sequence[bool]
) -> tuple[Arrays, Arrays, Derivative]:
    parts, _ = partition(function)
    forward, reads, linear = linearize(parts, active, bits_to_recompute(parts, backend))
    parts, obstacles = partition(with_epilogue_moments(forward))
    for reason, _ in obstacles:
        backend.note(reason)
    # Each kernel is a group of its own, so that a checkpoint policy can save what it gives.
    values = grouped(parts, partial(_run_group, backend), joins=False).arrays(*args)
    count = len(function.outputs)
    residuals = [*itertools.compress(args, reads), *values[count:]]
    return values[:count], residuals, _FusedDerivative(linear, backend, jit_devices.value)


@dataclass(frozen=True, eq=False, repr=False)
class _FusedDerivative(Derivative):
    linear: LinearMap
    backend: Backend
    devices: int

    def push(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        return self.linear.push(residuals, tangents)

    def pull(self, residuals: Arrays, cotangents: Sequence[jax.Array | None]) -> Arrays:
        given = [c for c in cotangents if c is not None]
        with jit_devices(self.devices):
            backward = self.linear.transposed([c is not None for c in cotangents])
            return _with_derivative(backward, self.backend)(*residuals, *given)

    def reached_from(self, marked: Sequence[bool]) -> Sequence[bool]:
        return self.linear.reached_from(marked)

    def batched(self, axis: Any, has_axis: Sequence[bool]) -> Derivative:
        return replace(self, linear=self.linear.batched(axis, has_axis))
