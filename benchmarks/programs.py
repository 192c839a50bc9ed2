"""Compiles the programs of a case, and checks that ours agrees with plain JAX."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

import ck_jax as ck
from benchmarks.case import Case, Function, Prepared, Rival
from benchmarks.plain import wide
from ck_jax.bench import (
    compile_generator,
    compile_rival,
    compile_under,
    compile_untimed,
    disagreement,
    largest_errors,
)


@dataclass(frozen=True)
class Program:
    """A compiled function, and what makes its arguments if they are not the case's inputs."""

    run: Any
    prepare: Compiled | None = None

    def arguments(self, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return self.prepare(*arrays) if self.prepare else arrays


@dataclass(frozen=True)
class Programs:
    """Everything that is needed to check and time a case."""

    case: Case
    generate: Compiled
    ours: Compiled
    plain: list[Program]
    beside: dict[str, Program]
    compare: Compiled

    def check(self) -> None:
        """Raises `ValueError` if our results are not those of plain JAX."""
        arrays = self.generate(np.uint32(0))
        errors = self.compare(self.ours(*arrays), self.plain[0].run(*arrays))
        tolerance = self.case.typical_error if _has_outliers(self.case) else self.case.tolerance
        if fault := disagreement(self.ours.out_info, errors, tolerance):
            raise ValueError(fault)


def timed_function(case: Case, fn: Function) -> Function:
    """Returns `fn`, or its training step, which takes the cotangents after the inputs."""
    if (backward := case.backward) is None:
        return lambda *inputs: jax.tree.leaves(fn(*inputs))

    def step(*arrays: jax.Array) -> list[jax.Array]:
        count = len(arrays) - len(backward.cotangents)
        inputs, cotangents = arrays[:count], arrays[count:]
        results, pull_back = jax.vjp(lambda *inputs: jax.tree.leaves(fn(*inputs)), *inputs)
        gradients = pull_back(list(cotangents))
        wanted = [g for i, g in enumerate(gradients) if i not in backward.frozen]
        return wanted if backward.alone else results + wanted

    return step


def rival_functions(case: Case, rival: Rival) -> tuple[Function, Function | None]:
    """Returns what is timed of `rival`, and what makes its arguments if it needs others."""
    if not isinstance(rival, Prepared):
        return timed_function(case, rival), None

    def prepare(*arrays: jax.Array) -> list[jax.Array]:
        count = len(case.inputs)
        return [*jax.tree.leaves(rival.prepare(*arrays[:count])), *arrays[count:]]

    return timed_function(case, rival.fn), prepare


def compile_case(case: Case, backend: str, requested: Collection[str]) -> Programs:
    """Compiles ours under `backend`, and the rivals. `requested` names the slow ones to add.

    They compile one after another, so that XLA tunes a product or convolution that they share only
    once, and gives each of them the same kernel for it.
    """
    beside = {**case.beside, **{k: fn for k, fn in case.on_request.items() if k in requested}}
    plain = [compile_plain(case, way) for way in case.plain]
    others = {name: compile_plain(case, rival) for name, rival in beside.items()}
    structs = [spec.struct for spec in case.all_inputs]
    ours = compile_under(backend, timed_function(case, case.ours), *structs)
    errors = _typical_errors if _has_outliers(case) else largest_errors
    compare = _shared_comparison(errors, _structs(ours))
    return Programs(case, _shared_generator(case.all_inputs), ours, plain, others, compare)


def compile_kernels(case: Case, backend: str) -> None:
    """Fills the caches with all that `compile_case` needs and that XLA does not tune."""
    _shared_generator(case.all_inputs)
    with ck.backend(backend):
        jax.jit(timed_function(case, case.ours)).lower(*(spec.struct for spec in case.all_inputs))


def compile_plain(case: Case, rival: Rival) -> Program:
    """Compiles a rival, and raises `ValueError` if it holds a kernel of ours."""
    fn, prepare = rival_functions(case, rival)
    structs = [spec.struct for spec in case.all_inputs]
    if prepare is None:
        return Program(compile_rival(fn, *structs))
    prepared = compile_untimed(prepare, *structs)
    return Program(compile_rival(fn, *_structs(prepared)), prepared)


def _structs(program: Compiled) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.out_info)


_shared_generator = functools.cache(compile_generator)


@functools.cache
def _shared_comparison(errors: Function, results: tuple[jax.ShapeDtypeStruct, ...]) -> Compiled:
    return compile_untimed(errors, list(results), list(results))


def _has_outliers(case: Case) -> bool:
    return case.is_deep or (case.has_kink and case.backward is not None)


def _typical_errors(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns each array's mean error over its mean size, which a few outliers leave low."""

    def typical(got: jax.Array, want: jax.Array) -> jax.Array:
        error = jnp.mean(jnp.abs(got - want)) / (jnp.mean(jnp.abs(want)) + 1e-30)
        return jnp.nan_to_num(error, nan=jnp.inf)

    return [typical(wide(got), wide(want)) for got, want in zip(actual, expected, strict=True)]
