"""`python -m ck_jax`: runs the examples, checks them against float64, and times them."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import jax
from jax.stages import Compiled
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

import ck_jax as ck
from ck_jax import _backend
from ck_jax._cli import trial
from ck_jax._cli.backends import EMULATOR
from ck_jax._cli.examples import EXAMPLES, TRANSFORMATIONS, scale_for
from ck_jax._cli.trial import Runnable
from ck_jax._plan.architectures import CPU
from ck_jax._runtime.extension import targets
from ck_jax.bench import count_calls
from ck_jax.bench._timing import on_gpu

_ABOUT_THE_REST = "On a CPU the rest run wholly or partly in XLA, where a kernel would not gain."
_ABOUT_EMULATION = "The GPU kernels below are checked in an emulator, and so are not timed."
_LEGEND = (
    "calls: how many of ck_jax's custom calls the compiled program holds.\n"
    "error: of the worst element, against float64 and relative to its size.\n"
    "JAX: the op as a user would write it, with unquantized weights in place of int4 ones."
)


@dataclass(frozen=True)
class _Check:
    backend: str
    ours: Runnable
    plain: Runnable | None  # None where timing would be of the emulator
    oracle: Compiled
    tolerance: float
    note: str = ""


def _backends() -> list[str]:
    """Those to try for each example, in order."""
    chosen = _backend.current()
    if chosen.name in ("auto", "kernel"):
        return ["kernel", "xla"] if on_gpu() else ["kernel", EMULATOR, "xla"]
    return [str(chosen)]


def _compile(name: str, transformation: str, backend: str) -> _Check:
    scale = scale_for(backend)
    transform, untransformed = TRANSFORMATIONS[transformation], EXAMPLES[name][0](scale)
    example = transform(untransformed)
    if backend == "kernel" and not on_gpu():
        with ck.backend("auto"):  # on a CPU, only the kernels that a user would get are of interest
            if reasons := ck.explain(example.fn, *example.structs).fallbacks:
                raise ck.UnsupportedError(reasons[0])
    ours = trial.compile_ours(example, backend)
    return _Check(
        backend,
        ours,
        trial.compile_plain(transform(untransformed.rival)) if scale.is_timed else None,
        trial.compile_oracle(example, ours),
        max(example.tolerance, trial.TOLERANCES[scale.dtype]),
    )


def _compile_first(name: str, transformation: str, backends: list[str]) -> _Check:
    backend, *others = backends
    try:
        return _compile(name, transformation, backend)
    except ck.UnsupportedError as error:
        if not others:
            raise
        check = _compile_first(name, transformation, others)
        return replace(check, note=f"Left to XLA: {error}") if check.backend == "xla" else check


def _error(check: _Check) -> float:
    inputs = check.ours.sample()
    return trial.worst_error(check.oracle, check.ours.run(*inputs), inputs)


def _times(ours: Runnable, plain: Runnable, notes: list[str]) -> list[str]:
    our_time, their_time, note = trial.microseconds(ours, plain)
    notes.append(note or "")
    return [f"{our_time:.0f}", f"{their_time:.0f}", f"{their_time / our_time:.1f}x"]


def _table(*timing_headings: str) -> Table:
    figures = ("calls", "error", *timing_headings)
    columns = [Column(heading, no_wrap=True) for heading in ("op", "under", "backend")]
    columns += [Column(heading, justify="right") for heading in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def run(only: str) -> int:
    """Prints the table of the examples with `only` in their names, and returns the exit status."""
    console = Console(highlight=False, markup=False)
    rows = [
        (name, transformation)
        for name, (_, transformations) in EXAMPLES.items()
        for transformation in transformations
        if only.lower() in name.lower()
    ]
    if not rows:
        raise ValueError(f"No op's name has {only!r} in it. They are: {'; '.join(EXAMPLES)}.")
    backends = _backends()
    device = jax.devices()[0].device_kind if on_gpu() else f"the CPU ({targets(CPU)[0]})"
    console.print(f"ck_jax with jax {jax.__version__} on {device}")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pending = [pool.submit(_compile_first, *row, backends) for row in rows]
        for future in track(pending, "Compiling", console=console, transient=True):
            future.exception()

    timed, emulated = _table("ck_jax µs", "JAX µs", "speedup"), _table()
    notes, failures = list[str](), list[str]()
    for (name, transformation), future in zip(rows, pending, strict=True):
        try:
            check = future.result()
            error = _error(check)
        except RuntimeError as cause:  # from a planner, a compiler or a driver
            timed.add_row(name, transformation, "failed", style="red")
            failures.append(f"{name} under {transformation} failed: {cause}")
            continue
        notes.append(check.note)
        wrong = error > check.tolerance
        if wrong:
            failures.append(
                f"{name} under {transformation} is WRONG: its error is {error:.1e}, "
                f"and {check.tolerance:.1e} is allowed."
            )
        cells = [check.backend, str(count_calls(check.ours.run)), f"{error:.0e}"]
        cells += _times(check.ours, check.plain, notes) if check.plain else []
        table = timed if check.plain else emulated
        table.add_row(name, transformation, *cells, style="red" if wrong else None)

    if timed.rows:
        console.print(timed)
    if emulated.rows:
        if backends[0] == "kernel":
            console.print(_ABOUT_THE_REST)
        console.print(_ABOUT_EMULATION, emulated)
    console.print(_LEGEND)
    for note in filter(None, dict.fromkeys(notes)):
        console.print(note)
    for failure in failures:
        console.print(failure, style="red")
    if not failures:
        console.print(f"All {len(rows)} checks passed.", style="green")
    return int(bool(failures))
