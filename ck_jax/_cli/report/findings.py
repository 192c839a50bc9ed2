"""What a report has found so far, and the messages by which the worker adds to it."""

from dataclasses import dataclass, field
from typing import NamedTuple

NOT_RUN, COMPILING, COMPILED = "not run", "compiling", "compiled"
RUNNING_KERNELS = "running its kernels"
PASSED, WRONG, FAILED, CRASHED, HUNG = OUTCOMES = "passed", "WRONG", "FAILED", "CRASHED", "HUNG"


@dataclass(frozen=True)
class Row:
    """One case. Errors are those of `bench.largest_errors`, against float64."""

    status: str = NOT_RUN  # or, between COMPILED and an outcome, the step that the device is at
    inputs: str = ""
    kernels: tuple[str, ...] = ()
    tolerance: float | None = None
    error: float | None = None
    xla_error: float | None = None
    microseconds: float | None = None
    xla_microseconds: float | None = None
    details: tuple[str, ...] = ()

    @property
    def is_running(self) -> bool:
        return self.status not in (NOT_RUN, COMPILING, COMPILED, *OUTCOMES)


@dataclass
class Findings:
    facts: dict[str, str]  # versions, the chip, the compiler
    rows: dict[str, Row]
    notes: list[str] = field(default_factory=list)


class Started(NamedTuple):
    """The worker has opened the device."""

    facts: dict[str, str]
    has_gpu: bool


class Progress(NamedTuple):
    name: str
    row: Row
    note: str | None = None  # on the whole report
