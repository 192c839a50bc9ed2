"""Compiles all the kernels of a program at once, when its lowering meets the first that is new.

JAX lowers one call after another, and each would wait for its own compiler. This only fills the
cache: where a guess at a call's plan is wrong, as it may be on a mesh, lowering compiles another.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ck_jax._internals import jaxpr_being_lowered
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Buffer, Launch, Plan
from ck_jax._programs.function import nested_equations
from ck_jax._rules.operation import Operation
from ck_jax._runtime import ranking
from ck_jax._runtime.compile import needs_compiling
from ck_jax._runtime.parallel import compile_all

_done: weakref.WeakKeyDictionary[Any, set[Architecture]] = weakref.WeakKeyDictionary()


def compile_program_of(plan: Plan, arch: Architecture) -> None:
    """If `plan` needs a compiler, compiles each call's first plan in the program being lowered."""
    program = jaxpr_being_lowered()
    if program is None or arch in _done.get(program, ()):
        return
    if any(needs_compiling(launch, arch) for launch in plan.launches):
        _done.setdefault(program, set()).add(arch)
        calls = {_description(eqn): eqn for eqn in nested_equations([program]) if _is_call(eqn)}
        compile_all((x for eqn in calls.values() for x in _launches(eqn, arch)), arch)


def _is_call(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.params.get("operation"), Operation)


def _description(eqn: JaxprEqn) -> tuple[Any, ...]:
    return eqn.params["operation"], eqn.params["backend"], *(x.aval for x in eqn.invars)


def _launches(eqn: JaxprEqn, arch: Architecture) -> Iterator[Launch]:
    operation, backend, count = eqn.params["operation"], eqn.params["backend"], len(eqn.invars)
    avals: list[Any] = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    is_static = all(isinstance(size, int) and size for x in avals for size in x.shape)
    is_for_arch = (backend.name == "emulate") == arch.emulated
    if not (is_static and is_for_arch):
        return
    # These shapes may be none that a device sees. A true fault shows when the call is lowered.
    with contextlib.suppress(Exception):
        if expand := operation.expansion():

            def run(inner: Any, operands: Any) -> Any:
                return eqn.primitive.bind(*operands, **eqn.params | {"operation": inner})

            expanded = jax.make_jaxpr(lambda *operands: expand(run, operands))(*avals[:count])
            for call in filter(_is_call, nested_equations([expanded.jaxpr])):
                yield from _launches(call, arch)
            return
        shapes = [x.sharding.shard_shape(x.shape) for x in avals]
        buffers = [Buffer(k, shapes[k], x.dtype.name) for k, x in enumerate(avals)]
        plans = operation.plans(buffers[:count], buffers[count:], arch)
        plan = next(ranking.winner_first(iter(plans), buffers, arch, operation.plans), None)
        if plan and (backend.demands_kernel or not plan.slower_than_xla):
            yield from plan.launches
