"""`python -m ck_jax tune`: races each GEMM that a program comes to, and stores the winners.

A GEMM is raced at the moment when its plan is first asked for, and the program goes on with the
answer. What `fuse` makes of a model, and so its backward, depends on those answers. This way it
meets the very calls that it will meet in later runs.
"""

import runpy
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Column, Table

import ck_jax as ck
from ck_jax._cli import race
from ck_jax._cli.backends import kernel_architecture, kernel_backend
from ck_jax._rules import plan_choice
from ck_jax._rules.plan_choice import Call
from ck_jax._runtime import tuning
from ck_jax._runtime.extension import targets
from ck_jax.bench import Input

_NOISE = 0.02  # a plan must beat the untuned one by this share to replace it


def lower_products(
    shapes: Sequence[tuple[int, int, int]], dtype: str, transpose_b: bool, gradients: bool
) -> None:
    """Lowers plain products of these M, K and N."""

    def product(a: jax.Array, b: jax.Array) -> Any:
        return ck.gemm(a, b, transpose_b=transpose_b)

    def step(a: jax.Array, b: jax.Array) -> Any:
        result, pull_back = jax.vjp(product, a, b)
        return result, pull_back(result)

    with ck.backend(kernel_backend()):
        for m, k, n in shapes:
            a, b = Input((m, k), dtype), Input((n, k) if transpose_b else (k, n), dtype)
            jax.jit(step if gradients else product).lower(a.struct, b.struct)


def run_script(script: str, arguments: Sequence[str]) -> None:
    """Runs a Python program to its end."""
    # As under `python script`, so that it finds the modules beside it.
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    except Exception as error:  # `main` would print a ValueError without its traceback
        raise RuntimeError(f"{script} failed. What was tuned until then is kept.") from error


class Tuner:
    """Races each distinct call once, and stores its winner at once."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False)
        self._backend = kernel_backend()
        self._lock = threading.Lock()  # two races at a time would spoil each other's times
        self._seen: set[Call] = set()
        self._notes: list[str | None] = []
        self._failures: list[str] = []
        headings = ("plans", "untuned µs", "best µs", "XLA µs", "winner")
        columns = [Column(heading, justify="right") for heading in headings]
        calls = Column("call", overflow="fold")
        self._table = Table(calls, *columns, box=box.SIMPLE_HEAD, pad_edge=False)

    def watching(self) -> Any:
        """Returns the context in which calls are tuned."""
        return plan_choice.watching(self._meet)

    def _meet(self, call: Call, is_forecast: bool) -> None:
        if not race.can_race(call):
            return
        # A new thread is outside the program's trace, and outside its mesh and its backend.
        with self._lock, ThreadPoolExecutor(1) as thread:
            if call not in self._seen:
                self._seen.add(call)
                thread.submit(self._tune, call, is_forecast).result()

    def _tune(self, call: Call, is_forecast: bool) -> None:
        # A program may also lower for a chip that is not here, as for an export.
        is_here = targets(call.arch) == targets(kernel_architecture(self._backend))
        if not (is_here and (plans := race.candidates(call))):
            return
        name = tuning.describe(call.operands, call.results)
        self._console.print(f"Tuning {name}", soft_wrap=True)
        try:
            times, xla, note = race.race(call, plans, self._backend, against_written=is_forecast)
        except RuntimeError as error:  # a wrong result, or a compiler's or a driver's error
            self._failures.append(f"{name} was not tuned: {error}")
            return
        if not times:
            self._failures.append(f"{name} was not tuned: no compiler was found for its kernels.")
            return
        untuned, fastest = next(iter(times)), min(times, key=times.__getitem__)
        best = fastest if times[fastest] < (1 - _NOISE) * times[untuned] else untuned
        winner = tuning.Winner(name, tuning.fingerprint(best), times[best], xla)
        tuning.add({tuning.key(plans[0], call.operands + call.results, call.arch): winner})
        figures = (f"{time:.1f}" for time in (times[untuned], times[best], xla))
        side = "XLA" if winner.xla_won else f"plan {plans.index(best) + 1}"
        self._table.add_row(name, str(len(times)), *figures, side)
        self._notes.append(note)

    def finish(self) -> int:
        """Prints what was found, and returns the exit status."""
        if not (self._table.rows or self._failures):
            raise ValueError("Nothing to tune: there was no GEMM that has a kernel on this device.")
        if self._table.rows:
            self._console.print(self._table, *filter(None, dict.fromkeys(self._notes)))
            self._console.print(f"The winners are in {tuning.path()}. Delete it to forget them.")
        for failure in self._failures:
            self._console.print(failure, style="red")
        if self._failures:
            self._console.print("`python -m ck_jax report` writes a file for a bug report.")
        return int(bool(self._failures))
