"""Races one GEMM's candidate plans against XLA, after checking what each computes."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

import ck_jax as ck
from ck_jax import _backend
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._programs.dtypes import is_float
from ck_jax._rules import sharding
from ck_jax._rules.operation import Operation, Signature
from ck_jax._rules.plan_choice import Call
from ck_jax._rules.primitives import bind
from ck_jax.bench import (
    Input,
    compile_generator,
    compile_under,
    compile_untimed,
    disagreement,
    input_sets,
    largest_errors,
)
from ck_jax.bench._inputs import uneven_sizes
from ck_jax.bench._timing import measure_by_best_clock

_MOST_CANDIDATES = 24


class Times(NamedTuple):
    """In microseconds."""

    plans: dict[Plan, float]  # of those that can be compiled, in the planner's order
    xla: float
    note: str | None = None


@dataclass(frozen=True)
class _Pinned(Operation):
    """A GEMM with just one of its plans."""

    name: ClassVar[str] = "gemm"
    operation: Operation
    plan: Plan

    def signature(self, shapes: Sequence[Any], dtypes: Sequence[str]) -> Signature:
        return self.operation.signature(shapes, dtypes)

    def reference(self, *operands: jax.Array) -> list[jax.Array]:
        return self.operation.reference(*operands)

    def plans(
        self, operands: Sequence[Buffer], results: Sequence[Buffer], arch: Architecture
    ) -> Iterator[Plan]:
        yield self.plan


def can_race(call: Call) -> bool:
    # A norm is left alone: its rows must not depend on how many there are, so neither may its plan.
    is_gemm = call.operation.stages() is not None
    return is_gemm and all(isinstance(n, int) and n for x in call.operands for n in x.shape)


def candidates(call: Call) -> list[Plan]:
    try:
        plans = call.operation.plans(call.operands, call.results, call.arch)
        return list(dict.fromkeys(itertools.islice(plans, _MOST_CANDIDATES)))
    except ck.UnsupportedError:
        return []


def _compile(call: Call, backend: str, structs: Sequence[Any], plan: Plan) -> Compiled | None:
    def pinned(*operands: jax.Array) -> list[jax.Array]:
        return bind(_Pinned(call.operation, plan), *operands, backend=_backend.current())

    try:
        return compile_under(backend, pinned, *structs)
    except ck.UnsupportedError:  # no compiler for it here
        return None


def _as_written(operation: Operation, *operands: jax.Array) -> list[jax.Array]:
    """Rounds the product before the epilogue, as a model does, and so stores half the bytes."""
    return sharding.in_stages(lambda stage, arrays: stage.reference(*arrays), operation, operands)


def _with_exact_sums(operation: Operation, *operands: jax.Array) -> list[jax.Array]:
    """Makes the factors whole numbers. Else the order of a sum would flip a few of ReLU's masks."""
    stages = operation.stages()
    assert stages is not None
    return [
        jnp.round(x) if k < stages.factors and is_float(x.dtype) else x
        for k, x in enumerate(operands)
    ]


def _inputs(call: Call) -> list[Input]:
    """Random arrays. Groups get likely sizes and rows, since their time depends on those."""
    inputs = [Input(b.shape, b.dtype) for b in call.operands]  # type: ignore[arg-type]
    spec = getattr(call.operation, "spec", None)
    if not isinstance(spec, GemmSpec) or not (routing := spec.by_role(range(len(inputs))).routing):
        return inputs

    def fill(k: int, values: np.ndarray) -> None:
        inputs[k] = replace(inputs[k], values=tuple(np.resize(values, inputs[k].shape).ravel()))

    count = inputs[routing.rows or 0].shape[-2]
    fill(routing.group_sizes, uneven_sizes(count, inputs[routing.group_sizes].shape[-3]))
    if routing.rows:
        stored = inputs[spec.gathers == "b"].shape[-2]
        fill(routing.rows, np.random.default_rng(0).integers(stored, size=count))
    return inputs


def _errors(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> list[jax.Array]:
    """Leaves out where random operands lie outside an epilogue's domain, as for a logarithm."""

    def defined(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(arrays, expected, strict=True)
        return [jnp.where(jnp.isfinite(want), x, jnp.zeros_like(x)) for x, want in pairs]

    return largest_errors(defined(actual), defined(expected))


def race(call: Call, plans: Sequence[Plan], backend: str, against_written: bool) -> Times:
    """Raises `RuntimeError` if a plan's results are wrong.

    XLA runs the operation's reference, or with `against_written` what `fuse` would leave to it.
    """
    operation = call.operation
    inputs = _inputs(call)
    results = [jax.ShapeDtypeStruct(b.shape, jnp.dtype(b.dtype)) for b in call.results]
    structs = [spec.struct for spec in inputs]
    with ThreadPoolExecutor() as pool:
        reference = rival = pool.submit(compile_under, "xla", operation.reference, *structs)
        if against_written:
            rival = pool.submit(compile_under, "xla", partial(_as_written, operation), *structs)
        compiled = pool.map(partial(_compile, call, backend, structs), plans)
        generator = pool.submit(compile_generator, inputs)
        coarsen = pool.submit(compile_untimed, partial(_with_exact_sums, operation), *structs)
        compare = pool.submit(compile_untimed, _errors, results, results)
    programs = {plan: program for plan, program in zip(plans, compiled, strict=True) if program}

    sets = input_sets(inputs, generator.result())
    sample = coarsen.result()(*sets[0])
    expected = reference.result()(*sample)
    for plan, program in programs.items():
        if fault := disagreement(results, compare.result()(program(*sample), expected)):
            raise RuntimeError(f"{', '.join(x.name for x in plan.launches)} is WRONG: {fault}")

    turns = itertools.cycle(sets)
    rivals = enumerate([rival.result(), *programs.values()])
    calls = {str(k): partial(lambda f: f(*next(turns)), program) for k, program in rivals}
    timings, note = measure_by_best_clock(calls)
    xla, *times = (round(timing.microseconds, 2) for timing in timings.values())
    return Times(dict(zip(programs, times, strict=True)), xla, note)
