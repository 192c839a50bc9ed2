"""Compiles an example's programs: ours, its rival's, and the one that compares with float64."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

import ck_jax as ck
from ck_jax._cli.examples import Example
from ck_jax._programs.dtypes import is_float
from ck_jax.bench import (
    Input,
    compile_generator,
    compile_rival,
    compile_under,
    compile_untimed,
    input_sets,
    largest_errors,
)
from ck_jax.bench._timing import Call, measure_by_best_clock

# Of an element's size plus the typical size. A 16-bit GEMM's backward rounds between its kernels.
TOLERANCES = {"bfloat16": 2**-5, "float16": 2**-8, "float32": 1e-4, "float64": 1e-10}

_shared_generator = functools.cache(compile_generator)


@dataclass(frozen=True)
class Runnable:
    """A compiled program, with the means to make its inputs."""

    run: Compiled
    inputs: tuple[Input, ...]
    generate: Compiled

    def sample(self) -> list[jax.Array]:
        return self.generate(np.uint32(0))

    def on_rotating_inputs(self) -> Call:
        turns = itertools.cycle(input_sets(self.inputs, self.generate))
        return lambda: self.run(*next(turns))


def compile_ours(example: Example, backend: str) -> Runnable:
    run = compile_under(backend, example.fn, *example.structs)
    return Runnable(run, example.inputs, _shared_generator(example.inputs))


def compile_plain(rival: Example) -> Runnable:
    run = compile_rival(rival.fn, *rival.structs)
    return Runnable(run, rival.inputs, _shared_generator(rival.inputs))


def compile_oracle(example: Example, ours: Runnable) -> Compiled:
    """The program that takes the results and the inputs, and gives each result's worst error."""

    def errors(actual: Sequence[jax.Array], *inputs: jax.Array) -> list[jax.Array]:
        wide = [
            x.astype(jnp.float64) if is_float(x.dtype) or example.widens_integers else x
            for x in inputs
        ]
        return largest_errors(actual, jax.tree.leaves(example.fn(*wide)))

    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(ours.run.out_info)]
    with jax.enable_x64(), ck.backend("xla"):
        return compile_untimed(errors, results, *example.structs)


def worst_error(oracle: Compiled, results: Any, inputs: Sequence[jax.Array]) -> float:
    with jax.enable_x64():
        return float(max(jax.device_get(oracle(jax.tree.leaves(results), *inputs))))


def microseconds(ours: Runnable, plain: Runnable) -> tuple[float, float, str | None]:
    """Our time, the rival's, and any note on the clock."""
    calls = {"ours": ours.on_rotating_inputs(), "plain": plain.on_rotating_inputs()}
    timings, note = measure_by_best_clock(calls)
    return timings["ours"].microseconds, timings["plain"].microseconds, note
