"""Seeded random ops, shapes, types and epilogues: does `auto` ever lose to XLA?"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from random import Random
from typing import Literal

from benchmarks.case import Case, Function, Suite
from benchmarks.plain import INT4_BLOCK
from benchmarks.suites import elementwise, gemm, norm
from benchmarks.suites.rearrange import Geometry
from ck_jax.bench import size_in_bytes

COUNT = 100

_DTYPES = {"bfloat16": 2, "float16": 1, "float32": 1}  # how often each is drawn
_SHARE_OF_STEPS = 0.35
_SHARE_OF_ODD_SIZES = 0.12
_CANDIDATES = 24


@dataclass(frozen=True)
class _Machine:
    """Rough speeds, which serve only to choose sizes."""

    bytes_per_microsecond: float
    flops_per_microsecond: float
    shortest: float  # microseconds
    longest: float


_MACHINES = {"gpu": _Machine(3e6, 5e8, 0.5, 400), "cpu": _Machine(5e3, 5e4, 20, 20000)}


@dataclass(frozen=True)
class _Draw:
    case: Case
    flops: int = 0  # of the forward

    def microseconds(self, machine: _Machine) -> float:
        case = self.case
        moved = size_in_bytes([*case.inputs, case.result or case.inputs[0]])
        forward = max(
            moved / machine.bytes_per_microsecond, self.flops / machine.flops_per_microsecond
        )
        return 3 * forward if case.backward else forward


def _log_uniform(rng: Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _size(rng: Random, low: int, high: int) -> int:
    """Draws a size. As in real models, most are multiples of 64 or of 8."""
    size = _log_uniform(rng, low, high)
    multiple = 1 if rng.random() < _SHARE_OF_ODD_SIZES else rng.choice((8, 64, 64))
    while multiple > size:
        multiple //= 8
    return round(size / multiple) * multiple


def _sizes(rng: Random) -> gemm.Sizes:
    return _size(rng, 1, 65536), _size(rng, 32, 16384), _size(rng, 16, 16384)


def _rows(rng: Random) -> tuple[int, int]:
    return _size(rng, 1, 2**20), _size(rng, 16, 32768)


def _maybe_step(case: Case, step: bool) -> Case:
    return case.step() if step else case


def _product(rng: Random, dtype: str, step: bool) -> _Draw:
    sizes = _sizes(rng)
    case = gemm.product(rng.choice(list(gemm.EPILOGUES)), sizes, dtype)
    return _Draw(_maybe_step(case, step), 2 * math.prod(sizes))


def _batched(rng: Random, dtype: str, step: bool) -> _Draw:
    batch = _size(rng, 2, 1024)
    sizes = _size(rng, 8, 2048), _size(rng, 16, 2048), _size(rng, 16, 2048)
    epilogue = rng.choice(("plain", "scaled", "scaled", "bias + tanh GELU"))
    case = gemm.product(epilogue, sizes, dtype, batch)
    return _Draw(_maybe_step(case, step), 2 * batch * math.prod(sizes))


def _gated(rng: Random, dtype: str, step: bool) -> _Draw:
    sizes = _sizes(rng)
    return _Draw(_maybe_step(gemm.gated(sizes, dtype), step), 4 * math.prod(sizes))


def _mlp(rng: Random, dtype: str, step: bool) -> _Draw:
    width = _size(rng, 32, 4096)
    sizes = _size(rng, 1, 65536), width, width * rng.choice((2, 4))
    case = gemm.mlp(rng.choice(list(gemm.ACTIVATIONS)), sizes, dtype)
    return _Draw(_maybe_step(case, step), 4 * math.prod(sizes))


def _quantized_weights(rng: Random, dtype: str, step: bool) -> _Draw:
    sizes = _size(rng, 1, 4096), INT4_BLOCK * _size(rng, 1, 128), _size(rng, 64, 16384)
    make = rng.choice((gemm.int8_weights, gemm.int4_weights))
    return _Draw(make(sizes, dtype), 2 * math.prod(sizes))


def _of_norm(op: norm.Norm, step: bool) -> _Draw:
    return _Draw(op.step() if step else op.forward())


def _row_norm(rng: Random, dtype: str, step: bool) -> _Draw:
    make = rng.choice((norm.simple, norm.simple, norm.with_residual))
    return _of_norm(make(rng.choice(("layer", "rms")), _rows(rng), dtype), step)


def _modulated_norm(rng: Random, dtype: str, step: bool) -> _Draw:
    shape = _size(rng, 1, 256), _size(rng, 16, 4096), _size(rng, 64, 4096)
    return _of_norm(norm.modulated(shape, dtype), step)


def _group_norm(rng: Random, dtype: str, step: bool) -> _Draw:
    groups, side = rng.choice((8, 16, 32, 32)), _size(rng, 4, 256)
    shape = _size(rng, 1, 128), side, side, groups * _size(rng, 2, 64)
    return _of_norm(norm.group(shape, dtype, groups, silu=rng.random() < 0.7), step)


def _elementwise(rng: Random, dtype: str, step: bool) -> _Draw:
    case = elementwise.function(rng.choice(list(elementwise.FORMULAS)), _rows(rng), dtype)
    return _Draw(_maybe_step(replace(case, name=f"elementwise {case.name}"), step))


def _rearrange(rng: Random, dtype: str, step: bool) -> _Draw:
    rank = rng.choice((1, 2, 2, 2))
    window, stride = rng.choice(((3, 1), (3, 1), (3, 2), (5, 1), (7, 2), (2, 2), (4, 4)))
    side = _size(rng, 8, 4096 if rank == 1 else 256)
    tiles = window == stride
    side -= side % stride if tiles else 0
    image = (_size(rng, 1, 128), *[side] * rank, _size(rng, 3, 512))
    geometry = Geometry(image, (window,) * rank, stride, 0 if tiles else window // 2)
    return _Draw(rng.choice(geometry.cases(dtype, channels_first=rng.random() < 0.3)))


# How often each kind is drawn. Those that have no training step ignore the last argument.
_KINDS: Mapping[Function, int] = {
    _product: 26,
    _batched: 7,
    _gated: 5,
    _mlp: 5,
    _quantized_weights: 8,
    _row_norm: 20,
    _modulated_norm: 3,
    _group_norm: 8,
    _elementwise: 9,
    _rearrange: 9,
}


def _draw_case(rng: Random, machine: _Machine) -> Case:
    """Draws a kind of case and a duration, and returns the candidate that comes closest to it."""
    (kind,) = rng.choices(list(_KINDS), list(_KINDS.values()))
    (dtype,) = rng.choices(list(_DTYPES), list(_DTYPES.values()))
    step = rng.random() < _SHARE_OF_STEPS
    wanted = _log_uniform(rng, machine.shortest, machine.longest)

    def distance(candidate: _Draw) -> tuple[bool, float]:
        time = candidate.microseconds(machine)
        return time > machine.longest, abs(math.log(time / wanted))

    best: _Draw = min((kind(rng, dtype, step) for _ in range(_CANDIDATES)), key=distance)
    return best.case.against_xla_only()


def _draw(machine: _Machine, seed: int, count: int) -> tuple[Case, ...]:
    """Draws `count` different cases. A larger count only adds to those of a smaller one."""
    rng, cases = Random(seed), dict[str, Case]()
    while len(cases) < count:
        case = _draw_case(rng, machine)
        cases.setdefault(case.name, case)
    return tuple(cases.values())


def _suite(platform: Literal["gpu", "cpu"]) -> Suite:
    draw = functools.partial(_draw, _MACHINES[platform])
    title = f"Random cases on the {platform.upper()}, under auto"
    return Suite(title, (), "auto", platform, memory_bound=False, draw=draw)


GPU, CPU = _suite("gpu"), _suite("cpu")
