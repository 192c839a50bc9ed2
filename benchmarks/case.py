"""What a suite declares: cases, their rivals and their targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ck_jax._cli.data import Input
from ck_jax._cli.programs import AGREEMENT

Function: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Target:
    kind: Literal["copy", "speedup", "seconds"]
    value: float


def of_copy(share: float) -> Target:
    """The bytes that must move, over the time, reach this share of a copy's bandwidth."""
    return Target("copy", share)


def speedup(ratio: float) -> Target:
    """Plain JAX's time over ours reaches this ratio."""
    return Target("speedup", ratio)


@dataclass(frozen=True)
class Backward:
    """Makes a case a training step: its results, then its inputs' gradients."""

    cotangents: tuple[Input, ...]
    frozen: tuple[int, ...] = ()  # positions of the inputs whose gradients are not asked for
    alone: bool = False  # the results are dropped, and with them what the gradients do not need


@dataclass(frozen=True)
class Case:
    name: str
    inputs: tuple[Input, ...]
    ours: Function
    # Ways to write it in plain JAX. Ours must agree with the first, and races the fastest.
    plain: tuple[Function, ...]
    target: Target
    backward: Backward | None = None
    moved: int | None = None  # the bytes that must move, if not each input and result once
    beside: Mapping[str, Function] = field(default_factory=dict)  # timed, and not compared
    on_request: Mapping[str, Function] = field(default_factory=dict)  # the same, but slow to run
    torch: Function | None = None  # takes the `torch` module, then the inputs
    rotates: bool = True  # whether calls take turns through several sets of inputs
    queued: int = 1  # calls made before each wait for the device; the time is that of one

    @property
    def all_inputs(self) -> tuple[Input, ...]:
        return self.inputs + (self.backward.cotangents if self.backward else ())


@dataclass(frozen=True)
class Suite:
    title: str
    cases: tuple[Case, ...]
    backend: str = "kernel"
    platform: Literal["gpu", "cpu"] = "gpu"  # where its targets apply
    clock: Literal["device", "wall", "first call"] = "device"
    memory_bound: bool = True  # whether a copy is a fair yardstick
    reports_memory: bool = False  # whether its table shows each program's peak
    tolerance: float = AGREEMENT
    compile_threads: int | None = None  # 1 where XLA's autotuning must not be disturbed


def label(shape: tuple[int, ...], dtype: str = "bfloat16") -> str:
    """A shape as it appears in a case's name, which is silent about bfloat16."""
    return "x".join(map(str, shape)) + ("" if dtype == "bfloat16" else f" {dtype}")
