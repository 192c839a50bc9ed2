"""Runs a suite: compiles all its cases in threads, then checks and times them one by one."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from benchmarks import pytorch
from benchmarks.case import Case, Function, Suite
from benchmarks.result import COPY, OURS, PLAIN, TORCH, Result
from ck_jax._cli.data import Input, compile_generator, input_sets, size_in_bytes
from ck_jax._cli.programs import (
    compile_under,
    compile_untimed,
    count_calls,
    disagreement,
    largest_errors,
)
from ck_jax._cli.timing import Call, measure, on_gpu


@dataclass(frozen=True)
class _Programs:
    generate: Compiled
    ours: Compiled
    plain: list[Compiled]
    beside: dict[str, Function]
    compare: Compiled


def run(
    suite: Suite,
    requested: Collection[str],
    measuring: Callable[[], AbstractContextManager[Any]],
) -> Iterator[Result]:
    """The results, as they come. `requested` names the slow rivals to add."""
    compiler = ThreadPoolExecutor(suite.compile_threads)
    with compiler, ThreadPoolExecutor(len(suite.cases)) as waiters:
        start = functools.partial(_compile_case, compiler, suite.backend, requested)
        compiled = [waiters.submit(start, case) for case in suite.cases]
    ready: list[tuple[Case, _Programs]] = []
    for case, future in zip(suite.cases, compiled, strict=True):
        try:
            programs = future.result()
            if TORCH in requested and case.torch:  # not in a thread, which PyTorch does not allow
                programs.beside[TORCH] = pytorch.compile_case(case, programs.generate(np.uint32(0)))
            ready.append((case, programs))
        except Exception as error:  # one broken case must not cost the others
            yield _failure(case, error)
    with measuring():
        copy = _Copy() if suite.memory_bound else None
        for case, programs in ready:
            try:
                yield _time_case(case, programs, suite, copy)
            except Exception as error:
                yield _failure(case, error)


def _failure(case: Case, error: Exception) -> Result:
    return Result(case.name, case.target, error=f"{type(error).__name__}: {error}")


def timed_function(case: Case, fn: Function) -> Function:
    """`fn`, or its training step, which takes the cotangents after the inputs."""
    if (backward := case.backward) is None:
        return lambda *inputs: jax.tree.leaves(fn(*inputs))

    def step(*arrays: jax.Array) -> list[jax.Array]:
        inputs, cotangents = arrays[: len(case.inputs)], arrays[len(case.inputs) :]
        results, pull_back = jax.vjp(lambda *inputs: jax.tree.leaves(fn(*inputs)), *inputs)
        gradients = pull_back(list(cotangents))
        wanted = [g for i, g in enumerate(gradients) if i not in backward.frozen]
        return wanted if backward.alone else results + wanted

    return step


def _compile_case(
    pool: ThreadPoolExecutor, backend: str, requested: Collection[str], case: Case
) -> _Programs:
    inputs = case.all_inputs
    structs = [spec.struct for spec in inputs]
    beside = {**case.beside, **{k: fn for k, fn in case.on_request.items() if k in requested}}
    ours, *rivals = (
        pool.submit(compile_under, backend, timed_function(case, fn), *structs)
        for fn in (case.ours, *case.plain, *beside.values())
    )
    generator = pool.submit(compile_generator, inputs)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ours.result().out_info]
    compare = pool.submit(compile_untimed, largest_errors, results, results)
    others = [rival.result() for rival in rivals]
    return _Programs(
        generator.result(),
        ours.result(),
        others[: len(case.plain)],
        dict(zip(beside, others[len(case.plain) :], strict=True)),
        compare.result(),
    )


class _Copy:
    """The yardstick: an elementwise kernel of XLA's over far more memory than any cache holds."""

    def __init__(self) -> None:
        inputs = [Input((2**26 if on_gpu() else 2**22,), "float32")]
        self._sets = itertools.cycle(input_sets(inputs, compile_generator(inputs)))
        self._negate = jax.jit(jnp.negative)
        self.moved = 2 * size_in_bytes(inputs)

    def __call__(self) -> jax.Array:
        return self._negate(*next(self._sets))


def _time_case(case: Case, programs: _Programs, suite: Suite, copy: _Copy | None) -> Result:
    sets = input_sets(case.all_inputs, programs.generate)
    errors = programs.compare(programs.ours(*sets[0]), programs.plain[0](*sets[0]))
    if fault := disagreement(programs.ours.out_info, errors, suite.tolerance):
        raise ValueError(fault)

    turns = itertools.cycle(sets if case.rotates else sets[:1])

    def call(program: Function) -> Call:
        def queue() -> Any:
            for _ in range(case.queued - 1):
                program(*next(turns))
            return program(*next(turns))

        return queue

    ways = {f"way {i}": program for i, program in enumerate(programs.plain)}
    timed: dict[str, Function] = {OURS: programs.ours, **ways, **programs.beside}
    calls: dict[str, Call] = {COPY: copy} if copy else {}
    calls |= {name: call(program) for name, program in timed.items()}
    timings = measure(calls, wall=suite.clock == "wall")

    fastest = min(ways, key=lambda way: timings[way].microseconds)
    rivals = {name: timing for name, timing in timings.items() if name not in (*ways, COPY)}
    rivals = {OURS: timings[OURS], PLAIN: timings[fastest], **rivals}
    both = {OURS: programs.ours, PLAIN: ways[fastest]}
    of_copy = None
    if copy:
        moved = case.moved or size_in_bytes([*case.all_inputs, *programs.ours.out_info])
        of_copy = (moved / timings[OURS].microseconds) / (copy.moved / timings[COPY].microseconds)
    return Result(
        case.name,
        case.target,
        microseconds={name: round(t.microseconds / case.queued, 2) for name, t in rivals.items()},
        of_copy=of_copy,
        kernels=timings[OURS].kernels,
        temporary_bytes={name: _temporary_bytes(program) for name, program in both.items()},
        peak_bytes={name: _peak_bytes(p) for name, p in both.items() if suite.reports_memory},
        custom_calls=count_calls(programs.ours),
    )


def _temporary_bytes(program: Compiled) -> int:
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes if analysis else 0


def _peak_bytes(program: Compiled) -> int:
    """Arguments, results and temporaries, as XLA has laid them out."""
    analysis = program.memory_analysis()
    if not analysis:
        return 0
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    return held - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes
