"""Runs suites: compiles all their cases in threads, and only then checks and times them."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from benchmarks import pytorch
from benchmarks.case import Case, Suite
from benchmarks.programs import Program, Programs, compile_case, compile_kernels
from benchmarks.result import COPY, OURS, PLAIN, TORCH, Result
from ck_jax.bench import (
    Input,
    Timing,
    compile_generator,
    count_calls,
    input_sets,
    measure_each,
    size_in_bytes,
)

# A case is its programs until it has a result, which one that fails gets at once.
Progress: TypeAlias = Programs | Result
Call: TypeAlias = Callable[[], Any]

_CASES_PER_PROFILE = 25  # starting and stopping the profiler takes longer than timing a case


def compile_suites(
    suites: Mapping[str, Suite], requested: Collection[str], threads: int
) -> dict[str, list[Progress]]:
    """Compiles every case of `suites`. `requested` names the slow rivals to add."""

    def attempt(case: Case, backend: str) -> Progress:
        try:
            return compile_case(case, backend, requested)
        except Exception as error:  # one broken case must not cost the others
            return _failure(case, error)

    work = [(name, case) for name, suite in suites.items() for case in suite.cases]
    # Cases with many inputs take longest, so they start first.
    work.sort(key=lambda item: -len(item[1].all_inputs))
    with ThreadPoolExecutor(threads) as pool:
        futures = {
            (name, case.name): pool.submit(attempt, case, suites[name].backend)
            for name, case in work
            if not case.compiles_alone
        }
        for name, case in work:
            if case.compiles_alone:  # if this fails, so does the attempt below, which reports it
                pool.submit(compile_kernels, case, suites[name].backend)

    def finish(name: str, case: Case) -> Progress:
        alone = case.compiles_alone
        done = attempt(case, suites[name].backend) if alone else futures[name, case.name].result()
        # PyTorch does not allow compiling in a thread.
        return _with_torch(done) if TORCH in requested and case.torch else done

    return {name: [finish(name, case) for case in suite.cases] for name, suite in suites.items()}


def _with_torch(programs: Progress) -> Progress:
    if isinstance(programs, Programs):
        try:
            run = pytorch.compile_case(programs.case, programs.generate(np.uint32(0)))
        except Exception as error:
            return _failure(programs.case, error)
        programs.beside[TORCH] = Program(run)
    return programs


def time_suite(suite: Suite, compiled: Sequence[Progress]) -> Iterator[Result]:
    """Checks and times the compiled cases of `suite`, and yields their results in order."""
    copy = _Copy() if suite.memory_bound else None
    count = _CASES_PER_PROFILE if jax.default_backend() == "gpu" else 1
    for start in range(0, len(compiled), count):
        batch = [_checked(programs) for programs in compiled[start : start + count]]
        timed = iter(_time([item for item in batch if isinstance(item, Programs)], suite, copy))
        yield from (item if isinstance(item, Result) else next(timed) for item in batch)


def _checked(programs: Progress) -> Progress:
    if isinstance(programs, Programs):
        try:
            programs.check()
        except Exception as error:
            return _failure(programs.case, error)
    return programs


def _failure(case: Case, error: Exception) -> Result:
    return Result(case.name, error=f"{type(error).__name__}: {error}")


class _Copy:
    """The yardstick: an elementwise kernel of XLA's over far more memory than any cache holds."""

    def __init__(self) -> None:
        inputs = [Input((2**26 if jax.default_backend() == "gpu" else 2**22,), "float32")]
        self._sets = itertools.cycle(input_sets(inputs, compile_generator(inputs)))
        self._negate = jax.jit(jnp.negative).lower(inputs[0].struct).compile()
        self.moved = 2 * size_in_bytes(inputs)

    def __call__(self) -> Any:
        return self._negate(*next(self._sets))


def _time(batch: Sequence[Programs], suite: Suite, copy: _Copy | None) -> list[Result]:
    if not batch:
        return []
    races = [functools.partial(_calls, programs, copy) for programs in batch]
    try:
        timings = measure_each(races, wall=suite.clock == "wall")
        return [_result(*pair, suite, copy) for pair in zip(batch, timings, strict=True)]
    except Exception as error:
        if len(batch) == 1:
            return [_failure(batch[0].case, error)]
    # Time them one by one, so that only the case at fault fails.
    return [row for programs in batch for row in _time([programs], suite, copy)]


def _ways(programs: Programs) -> dict[str, Program]:
    return {f"way {i}": program for i, program in enumerate(programs.plain)}


def _calls(programs: Programs, copy: _Copy | None) -> dict[str, Call]:
    """Makes a case's inputs, which live as long as the calls that are returned."""
    case = programs.case
    sets = input_sets(case.all_inputs, programs.generate)[: None if case.rotates else 1]
    turns = itertools.cycle(range(len(sets)))

    def call(program: Program) -> Call:
        arguments = jax.block_until_ready([program.arguments(arrays) for arrays in sets])

        def queue() -> Any:
            for _ in range(case.queued - 1):
                program.run(*arguments[next(turns)])
            return program.run(*arguments[next(turns)])

        return queue

    timed = {OURS: Program(programs.ours), **_ways(programs), **programs.beside}
    calls: dict[str, Call] = {COPY: copy} if copy else {}
    return calls | {name: call(program) for name, program in timed.items()}


def _result(
    programs: Programs, timings: Mapping[str, Timing], suite: Suite, copy: _Copy | None
) -> Result:
    case, ways = programs.case, _ways(programs)
    times = {name: timing.microseconds / case.queued for name, timing in timings.items()}
    fastest = min(ways, key=times.__getitem__)
    columns = {OURS: OURS, PLAIN: fastest} | {name: name for name in programs.beside}
    in_jax = {OURS: programs.ours, PLAIN: ways[fastest].run}
    in_jax |= {name: rival.run for name, rival in programs.beside.items() if name != TORCH}
    of_copy = None
    if copy:
        moved = case.moved or size_in_bytes([*case.all_inputs, *programs.ours.out_info])
        of_copy = (moved / times[OURS]) / (copy.moved / timings[COPY].microseconds)
    return Result(
        case.name,
        microseconds={column: round(times[name], 2) for column, name in columns.items()},
        ways=tuple(round(times[way], 2) for way in ways),
        of_copy=of_copy,
        kernels=timings[OURS].kernels,
        temporary_bytes={name: _temporary_bytes(program) for name, program in in_jax.items()},
        peak_bytes={name: _peak_bytes(p) for name, p in in_jax.items() if suite.reports_memory},
        custom_calls=count_calls(programs.ours),
    )


def _temporary_bytes(program: Compiled) -> int:
    analysis = program.memory_analysis()
    return analysis.temp_size_in_bytes if analysis else 0


def _peak_bytes(program: Compiled) -> int:
    """Returns the size of the arguments, results and temporaries, as XLA has laid them out."""
    analysis = program.memory_analysis()
    if not analysis:
        return 0
    held = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    return held - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes
