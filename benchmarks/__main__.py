"""`python -m benchmarks`: runs suites, prints their tables and writes JSON."""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import rich

from benchmarks import first_call, pytorch, report, result, runner, tracing
from benchmarks.case import Suite
from benchmarks.suites import SUITES, sampled


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="suite",
        help=f"any of {', '.join(SUITES)}; by default, all those for this machine's device",
    )
    parser.add_argument("--only", default="", metavar="REGEX", help="only cases with such names")
    parser.add_argument("--json", type=Path, metavar="FILE", help="written after every case")
    parser.add_argument("--backend", help="in place of each suite's own")
    parser.add_argument("--seed", type=int, default=0, help="of the random suites")
    parser.add_argument("--count", type=int, default=sampled.COUNT, help="of their cases")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for compiling")
    parser.add_argument("--kernels", action="store_true", help="print the time of each launch")
    parser.add_argument(
        "--rival",
        action="append",
        default=[],
        choices=[result.TORCH, "lax"],
        help="add a rival that is slow to compile or to run",
    )
    return parser


def _selected(suite: Suite, options: argparse.Namespace) -> Suite:
    """Returns `suite` with the cases and the backend that the command line asks for."""
    cases = suite.all_cases(options.seed, options.count)
    cases = tuple(case for case in cases if re.search(options.only, case.name))
    return dataclasses.replace(suite, cases=cases, backend=options.backend or suite.backend)


def _empty_table(name: str, suite: Suite, options: argparse.Namespace) -> result.Table:
    sample = f" --seed {options.seed} --count {options.count}" if suite.draw else ""
    has_torch = result.TORCH in options.rival and any(case.torch for case in suite.cases)
    has_lax = "lax" in options.rival and any(case.on_request for case in suite.cases)
    arguments = name + sample + f" --rival {result.TORCH}" * has_torch + " --rival lax" * has_lax
    return result.Table(suite.title, result.describe_machine(), arguments, bool(suite.draw))


def main(
    argv: Sequence[str] | None = None,
    measuring: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> int:
    """Runs the command line. All is compiled first, and then timed inside `measuring()`."""
    parser = _parser()
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]!r}. There are: {', '.join(SUITES)}")
    if result.TORCH in options.rival and not pytorch.is_available():
        parser.error(f"--rival {result.TORCH} needs PyTorch with a GPU")
    if options.count < 1 or options.threads < 1:
        parser.error("--count and --threads must be at least 1")
    # PyTorch and new processes share the GPU. The largest model needs most of it in one piece.
    clocks = {SUITES[name].clock for name in options.suites or SUITES}
    if result.TORCH in options.rival or clocks & {"first call", "compilation"}:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    platform = jax.default_backend()
    names = options.suites or [name for name in SUITES if SUITES[name].platform == platform]

    suites = {name: suite for name in names if (suite := _selected(SUITES[name], options)).cases}
    if not suites:
        parser.error(f"no case of {', '.join(names)} matches {options.only!r}")

    start = time.perf_counter()
    raced = {name: suite for name, suite in suites.items() if suite.clock in ("device", "wall")}
    compiled = runner.compile_suites(raced, options.rival, options.threads)
    print(f"compiling took {time.perf_counter() - start:.0f} s", flush=True)

    tables: dict[str, result.Table] = {}
    with measuring():
        for name, suite in suites.items():
            start = time.perf_counter()
            table = tables[name] = _empty_table(name, suite, options)
            if name in raced:
                rows = runner.time_suite(suite, compiled.pop(name))
            elif suite.clock == "tracing":
                rows = tracing.run(suite)
            elif suite.clock == "compilation":
                rows = first_call.run_compiles(name, suite, options.threads)
            else:
                rows = first_call.run(name, suite)
            for row in rows:
                print(report.line(row, options.kernels), flush=True)
                table.results.append(row)
                if options.json:
                    result.save(tables, options.json)
            print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)

    for table in tables.values():
        rich.print(report.terminal(table))
    return int(any(row.error for table in tables.values() for row in table.results))


if __name__ == "__main__":
    sys.exit(main())
