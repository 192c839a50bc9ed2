"""The standard instances: the launches that the build compiles into the library.

They are found by tracing example calls, so their source is exactly what lowering will look for.
Each is an operation's last plan, which takes all sizes as arguments. Every entry adds about half a
second, for each architecture, to the install.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

import ck_jax as ck
from ck_jax._errors import UnsupportedError
from ck_jax._plan.architectures import Architecture
from ck_jax._plan.launch import Launch
from ck_jax._programs.function import nested_equations
from ck_jax._rules.plan_choice import whole_buffers
from ck_jax._rules.primitives import is_call

_FLOATS = ("bfloat16", "float16", "float32")
_Call = tuple[Callable[..., Any], list[tuple[tuple[int, ...], str]]]  # and its arguments' types


def _norms(arch: Architecture) -> Iterator[_Call]:
    def add_norm(norm: Callable[..., Any], returns: bool, x: Any, y: Any, *parameters: Any) -> Any:
        return norm((x, y), *parameters, return_input=returns)

    for (norm, count), dtype in itertools.product([(ck.rms_norm, 1), (ck.layer_norm, 2)], _FLOATS):
        yield norm, [((2, 64), dtype)]
        # A CPU instance takes longer to compile, so it gets fewer.
        others = [] if arch.vendor == "cpu" else [(64, "float32"), (63, dtype)]
        for width, parameter_type in dict.fromkeys([(64, dtype), *others]):
            rows, parameters = ((2, width), dtype), [((width,), parameter_type)] * count
            yield norm, [rows, *parameters]
            yield partial(add_norm, norm, True), [rows, rows, *parameters]
            if (width, parameter_type) == (64, dtype):
                yield partial(add_norm, norm, False), [rows, rows, *parameters]


def _rearranges() -> Iterator[_Call]:
    for dtype, channels in itertools.product(_FLOATS, (64, 3)):
        yield partial(ck.image_to_column, window=(3, 3)), [((2, 8, 8, channels), dtype)]
        fold = partial(ck.column_to_image, spatial_shape=(8, 8), window=(3, 3))
        yield fold, [((2, 6, 6, 9 * channels), dtype)]


def _gemms(arch: Architecture) -> Iterator[_Call]:
    rows = 8 if arch.vendor == "cpu" else 128
    for dtype, transpose_b in itertools.product(_FLOATS, (False, True)):
        yield partial(ck.gemm, transpose_b=transpose_b), [((rows, 128), dtype), ((128, 128), dtype)]


def launches(arch: Architecture) -> Iterator[Launch]:
    for function, types in itertools.chain(_norms(arch), _rearranges(), _gemms(arch)):
        with ck.backend("kernel"):
            traced = jax.make_jaxpr(function)(*itertools.starmap(jax.ShapeDtypeStruct, types))
        (eqn,) = (eqn for eqn in nested_equations([traced.jaxpr]) if is_call(eqn))
        operation = eqn.params["operation"]
        buffers = whole_buffers(operation, [var.aval for var in eqn.invars])
        try:
            plans = list(operation.plans(*buffers, arch))
        except UnsupportedError:
            continue
        yield from plans[-1].launches if plans else ()
