"""Which plan a call gets: the tuner's winner, or else the best whose code can be had."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ck_jax._backend import Backend
from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import CPU, Architecture, architecture
from ck_jax._plan.launch import Buffer, Plan
from ck_jax._rules import chips, hosts, precompile, sharding
from ck_jax._rules.loops import layers
from ck_jax._rules.operation import Operation
from ck_jax._runtime import ranking
from ck_jax._runtime.compile import code_object
from ck_jax._runtime.parallel import compile_all
from ck_jax._runtime.spills import spills

TYPICAL_SYMBOLIC_SIZE = 256

Buffers: TypeAlias = tuple[Buffer, ...]


class Call(NamedTuple):
    """An operation, and all that its plans depend on."""

    operation: Operation
    operands: Buffers
    results: Buffers
    arch: Architecture


# Takes a call, and whether `fuse` only asks about it, to choose between it and the code as written.
Watcher: TypeAlias = Callable[[Call, bool], None]

_watchers: list[tuple[list[Call], Watcher | None]] = []


@contextmanager
def watching(watcher: Watcher | None = None) -> Iterator[list[Call]]:
    """Collects the calls that any thread plans, for tuning.

    `watcher` gets each before the tuning file is read, so what it adds there decides that call.
    """
    calls: list[Call] = []
    _watchers.append((calls, watcher))
    expected_obstacle.cache_clear()
    try:
        yield calls
    finally:
        _watchers.pop()


def choose_plan(call: Call, backend: Backend) -> tuple[Plan, list[bytes]]:
    """The best plan whose code objects can be had, and those."""
    failure, arch = None, call.arch
    for plan in _tuned_plans(call):
        if plan.slower_than_xla and not backend.demands_kernel:
            raise failure or UnsupportedError(plan.slower_than_xla)
        precompile.compile_program_of(plan, arch)
        try:
            code = _code_objects(plan, arch)
        except UnsupportedError as error:
            failure = failure or error
            continue
        if not (plan.unless_it_spills and any(spills(binary, arch) for binary in code)):
            return plan, code
    raise failure or UnsupportedError(f"there is no kernel for {arch.name}")


def choose_shared_plan(call: Call, backend: Backend) -> tuple[Plan, list[bytes]]:
    """As `choose_plan`, for a program that several hosts must lower alike."""
    agree = partial(hosts.agree, call.operation, backend, call[1:])
    try:
        plan, code = choose_plan(call, backend)
    except UnsupportedError as error:
        agree("XLA", error)
        raise
    agree(hosts.identify(plan, code, call.arch))
    return plan, code


@functools.lru_cache(maxsize=256)
def expected_obstacle(operation: Operation, avals: Sequence[Any], backend: Backend) -> str | None:
    """Why this call would run in XLA on the default device, if its plans tell. Nothing compiles."""
    buffers = whole_buffers(operation, avals)
    try:
        if backend.arch in (None, "cpu"):
            arch = CPU if backend.arch else chips.device_architecture(chips.default_device())
        else:
            arch = architecture(backend.arch, emulated=backend.name == "emulate")
        plan = next(_tuned_plans(Call(operation, *buffers, arch), is_forecast=True), None)
        reason = plan.slower_than_xla if plan else f"there is no kernel for {arch.name}"
        is_simplified = operation.simplified([aval.dtype.name for aval in avals], arch)
        reason = None if plan and (backend.demands_kernel or is_simplified) else reason
    except UnsupportedError as error:
        reason = str(error)
    if hosts.are_several():
        forecast = "forecast", buffers, chips.default_device().device_kind
        hosts.agree(operation, backend, forecast, "XLA" if reason else "a kernel", reason)
    return reason and f"{operation.name}: {reason}"


def whole_buffers(operation: Operation, avals: Sequence[Any]) -> tuple[Buffers, Buffers]:
    """The operands and results of a call on one device, with a guess for each symbolic size."""
    types = [*avals, *sharding.result_avals(operation, avals)]
    shapes = [[n if isinstance(n, int) else TYPICAL_SYMBOLIC_SIZE for n in x.shape] for x in types]
    buffers = tuple(Buffer(k, tuple(shapes[k]), x.dtype.name) for k, x in enumerate(types))
    return buffers[: len(avals)], buffers[len(avals) :]


def _tuned_plans(call: Call, is_forecast: bool = False) -> Iterator[Plan]:
    """Returns the call's plans, led by the tuner's winner. Stacks are tuned as their layers are."""
    operation, operands, results, arch = call
    inputs, outputs = layers.sliced_buffers(operands, results)
    for calls, watcher in _watchers:
        calls.append(Call(operation, inputs, outputs, arch))
        if watcher:
            watcher(calls[-1], is_forecast)
    plans, untuned = itertools.tee(operation.plans(inputs, outputs, arch))
    tuned = ranking.winner_first(plans, (*inputs, *outputs), arch, operation.plans)
    if not any(x.stack for x in operands):
        return tuned
    # No planner's choices depend on stacks, so both kinds of plans come in the same order.
    twins = zip(untuned, operation.plans(operands, results, arch), strict=True)
    return layers.stacked_plans(tuned, twins, operands)


def _code_objects(plan: Plan, arch: Architecture) -> list[bytes]:
    """Side by side if there are several: a group norm's three would take over a second in turn."""
    if len(plan.launches) > 1:
        compile_all(plan.launches, arch)
    return [code_object(launch, arch) for launch in plan.launches]
