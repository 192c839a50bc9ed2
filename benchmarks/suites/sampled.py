"""Seeded random ops, shapes, types and epilogues: does `auto` ever lose to XLA?"""

import functools
import math
from dataclasses import dataclass
from random import Random
from typing import Literal

from benchmarks.case import Case, Suite
from benchmarks.suites.draws import KINDS, Draw, log_uniform

COUNT = 100

_DTYPES = {"bfloat16": 2, "float16": 1, "float32": 1}  # how often each is drawn
_SHARE_OF_STEPS = 0.35
_CANDIDATES = 24


@dataclass(frozen=True)
class _Machine:
    """Rough speeds, which serve only to choose sizes."""

    bytes_per_microsecond: float
    flops_per_microsecond: float
    shortest: float  # microseconds
    longest: float
    expands_groups: bool = False  # XLA may run a grouped convolution as a dense one

    def microseconds(self, draw: Draw) -> float:
        flops = draw.flops * (draw.groups if self.expands_groups else 1)
        forward = max(draw.moved / self.bytes_per_microsecond, flops / self.flops_per_microsecond)
        return 3 * forward if draw.is_step else forward


_MACHINES = {"gpu": _Machine(3e6, 5e8, 0.5, 400), "cpu": _Machine(5e3, 5e4, 20, 20000, True)}


def _draw_case(rng: Random, machine: _Machine) -> Case:
    """Draws a kind of case and a duration, and returns the candidate that comes closest to it."""
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    (dtype,) = rng.choices(list(_DTYPES), list(_DTYPES.values()))
    step = rng.random() < _SHARE_OF_STEPS
    wanted = log_uniform(rng, machine.shortest, machine.longest)

    def distance(candidate: Draw) -> tuple[bool, float]:
        time = machine.microseconds(candidate)
        return time > machine.longest, abs(math.log(time / wanted))

    best = min((kind(rng, dtype, step) for _ in range(_CANDIDATES)), key=distance)
    return best.make().against_xla_only()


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
