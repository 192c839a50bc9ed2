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

from benchmarks import first_call, pytorch, report, result, runner
from benchmarks.suites import SUITES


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
    parser.add_argument("--kernels", action="store_true", help="print the time of each launch")
    parser.add_argument(
        "--rival",
        action="append",
        default=[],
        choices=[result.TORCH, "lax"],
        help="add a rival that is slow to compile or to run",
    )
    return parser


def main(
    argv: Sequence[str] | None = None,
    measuring: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> int:
    """Runs the command line. Each suite is timed inside `measuring()`, and compiled before it."""
    parser = _parser()
    options = parser.parse_args(argv)
    if unknown := [name for name in options.suites if name not in SUITES]:
        parser.error(f"no suite is called {unknown[0]!r}. There are: {', '.join(SUITES)}")
    if result.TORCH in options.rival and not pytorch.is_available():
        parser.error(f"--rival {result.TORCH} needs PyTorch with a GPU")
    # PyTorch and the first-call processes share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    platform = jax.default_backend()
    names = options.suites or [name for name in SUITES if SUITES[name].platform == platform]

    tables: dict[str, result.Table] = {}
    for name in names:
        suite = SUITES[name]
        cases = tuple(case for case in suite.cases if re.search(options.only, case.name))
        if not cases:
            continue
        suite = dataclasses.replace(suite, cases=cases, backend=options.backend or suite.backend)
        table = tables[name] = result.Table(suite.title, result.describe_machine())
        start = time.perf_counter()
        if suite.clock == "first call":
            rows = first_call.run(name, suite)
        else:
            rows = runner.run(suite, options.rival, measuring)
        for row in rows:
            print(report.line(row, options.kernels), flush=True)
            table.results.append(row)
            if options.json:
                result.save(tables, options.json)
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)

    if not tables:
        parser.error(f"no case of {', '.join(names)} matches {options.only!r}")
    for table in tables.values():
        rich.print(report.terminal(table))
    return int(any(row.error for table in tables.values() for row in table.results))


if __name__ == "__main__":
    sys.exit(main())
