"""What a program costs in a new process: its first call, or its compilation beside plain JAX's."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks.case import Case, Suite
from benchmarks.programs import timed_function
from benchmarks.result import OURS, Result
from benchmarks.suites import SUITES
from ck_jax.bench import compile_generator


def run(name: str, suite: Suite) -> Iterator[Result]:
    """Times first calls with an empty kernel cache, and then in a later process."""
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (_in_new_process(name, suite.cases, suite.backend, cache) for _ in range(2))
    for case in suite.cases:
        yield Result(case.name, {OURS: cold[case.name], "later process": warm[case.name]})


def run_compiles(name: str, suite: Suite, processes: int) -> Iterator[Result]:
    """Gives each program a process, since XLA remembers what it has tuned."""

    def cold(case: Case, backend: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return _in_new_process(name, [case], backend, cache)[case.name]

    with ThreadPoolExecutor(processes) as pool:
        pairs = [[pool.submit(cold, c, b) for b in (suite.backend, "xla")] for c in suite.cases]
        for case, (ours, plain) in zip(suite.cases, pairs, strict=True):
            if error := ours.exception() or plain.exception():  # as when they exhaust the GPU
                yield Result(case.name, error=f"{error} Try fewer --threads.")
            else:
                yield Result(case.name, {OURS: ours.result(), "plain JAX": plain.result()})


def _in_new_process(name: str, cases: Sequence[Case], backend: str, cache: str) -> dict[str, float]:
    environment = os.environ | {
        "CK_JAX_BACKEND": backend,
        "CK_JAX_CACHE_DIR": cache,
        "CUDA_CACHE_DISABLE": "1",  # NVRTC keeps a cache of its own
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    command = [sys.executable, "-m", __name__, name, *(case.name for case in cases)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return dict(json.loads(output))


def _first_call(case: Case) -> float:
    """Tracing, both compilers and the run."""
    arrays = jax.block_until_ready(compile_generator(case.all_inputs)(np.uint32(0)))
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(timed_function(case, case.ours))(*arrays))
    return round(1e6 * (time.perf_counter() - start))


def _compilation(case: Case) -> float:
    """Tracing and both compilers. Under the backend `xla`, `ck.fuse` changes nothing."""
    start = time.perf_counter()
    jax.jit(timed_function(case, case.ours)).lower(*(x.struct for x in case.all_inputs)).compile()
    return round(1e6 * (time.perf_counter() - start))


if __name__ == "__main__":
    suite_name, *names = sys.argv[1:]
    suite = SUITES[suite_name]
    measure = _compilation if suite.clock == "compilation" else _first_call
    cases = [case for case in suite.all_cases(0, 0) if case.name in names]
    print(json.dumps({case.name: measure(case) for case in cases}))
