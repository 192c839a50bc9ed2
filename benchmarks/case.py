"""What a suite declares: cases and their rivals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from ck_jax.bench import AGREEMENT, Input

Function: TypeAlias = Callable[..., Any]

# Plain JAX rounds to 16 bits after each operation of an activation's derivative.
LOOSE_AGREEMENT = 0.25


@dataclass(frozen=True)
class Backward:
    """Makes a case a training step: its results, then its inputs' gradients."""

    cotangents: tuple[Input, ...]
    frozen: tuple[int, ...] = ()  # positions of the inputs whose gradients are not asked for
    alone: bool = False  # the results are dropped, and with them what the gradients do not need


@dataclass(frozen=True)
class Prepared:
    """A rival that keeps its weights in another form, such as packed or not quantized."""

    prepare: Function  # makes the inputs of `fn` from the case's, and is not timed
    fn: Function


Rival: TypeAlias = Function | Prepared


@dataclass(frozen=True)
class Case:
    """One row of a table: a function that uses ck_jax, and other ways to get its results."""

    name: str
    inputs: tuple[Input, ...]
    ours: Function
    # Ways to write it in plain JAX. Ours must agree with the first, and races the fastest.
    plain: tuple[Rival, ...]
    result: Input | None = None  # its shape and type, for `step`
    backward: Backward | None = None
    moved: int | None = None  # the bytes that must move, if not each input and result once
    beside: Mapping[str, Rival] = field(default_factory=dict)  # each gets a column of its own
    on_request: Mapping[str, Rival] = field(default_factory=dict)  # the same, but slow to run
    torch: Function | None = None  # takes the `torch` module, then the inputs
    # If `ours` is a whole step and `torch` its loss: how many of the inputs are parameters.
    trained: int = 0
    rotates: bool = True  # whether calls take turns through several sets of inputs
    queued: int = 1  # calls made before each wait for the device; the time is that of one
    tolerance: float = AGREEMENT
    has_kink: bool = False  # whether a rounding can flip a slope, as at ReLU's zero
    is_deep: bool = False  # whether many layers' roundings add up in a few elements
    typical_error: float = LOOSE_AGREEMENT  # in place of `tolerance`, after either of those
    compiles_alone: bool = False  # XLA picks slower convolutions while other programs compile

    @property
    def all_inputs(self) -> tuple[Input, ...]:
        return self.inputs + (self.backward.cotangents if self.backward else ())

    def step(self) -> "Case":
        """Returns the training step of this case."""
        assert self.result is not None
        return replace(
            self,
            name=f"{self.name}, step",
            backward=Backward((self.result,)),
            beside={},
            tolerance=AGREEMENT if self.result.dtype == "float32" else LOOSE_AGREEMENT,
        )

    def against_xla_only(self) -> "Case":
        """Returns this case with no rivals but the same computation in plain JAX."""
        same_inputs = tuple(way for way in self.plain if not isinstance(way, Prepared))
        return replace(self, plain=same_inputs, beside={}, on_request={}, torch=None)


@dataclass(frozen=True)
class Suite:
    """The cases of one table, and how to run them."""

    title: str
    cases: tuple[Case, ...]
    backend: str = "kernel"  # for ours; rivals are always compiled under "xla"
    platform: Literal["gpu", "cpu"] = "gpu"  # what its sizes are meant for
    clock: Literal["device", "wall", "first call", "compilation", "tracing"] = "device"
    memory_bound: bool = True  # whether a copy is a fair yardstick
    reports_memory: bool = False  # whether its table shows each program's peak
    draw: Callable[[int, int], tuple[Case, ...]] | None = None  # from a seed and a count
    build: Callable[[], tuple[Case, ...]] | None = None  # for cases that take seconds to declare

    def all_cases(self, seed: int, count: int) -> tuple[Case, ...]:
        if self.draw:
            return self.draw(seed, count)
        return self.build() if self.build else self.cases


def label(shape: tuple[int, ...], dtype: str = "bfloat16") -> str:
    """Returns a shape as it appears in a case's name, which is silent about bfloat16."""
    return "x".join(map(str, shape)) + ("" if dtype == "bfloat16" else f" {dtype}")
