"""The process that opens the device. It tells the supervisor of each step before it takes it."""

import os
import resource
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import jax

import ck_jax as ck
from ck_jax import _backend
from ck_jax._cli import trial
from ck_jax._cli.backends import EMULATOR, kernel_architecture, kernel_backend
from ck_jax._cli.report.cases import CASES, ONLY_FOR_GPUS
from ck_jax._cli.report.findings import (
    COMPILED,
    COMPILING,
    FAILED,
    PASSED,
    RUNNING_KERNELS,
    WRONG,
    Progress,
    Row,
    Started,
)
from ck_jax._runtime import tuning
from ck_jax._runtime.compilers import compiler_for
from ck_jax._runtime.extension import targets
from ck_jax.bench._timing import on_gpu

_sending = threading.Lock()


def _facts(backend: str) -> dict[str, str]:
    devices = jax.local_devices()
    facts = {
        "devices": ", ".join(device.device_kind for device in devices),
        "driver": devices[0].client.platform_version,
        "backend": backend,
        "tuned calls": str(len(tuning.current_winners())),
    }
    try:
        arch = kernel_architecture(backend)
        facts["chip"] = targets(arch)[0] + f", {arch.cores} cores" * (arch.vendor != "cpu")
        facts["compiler"] = compiler_for(arch).identity.splitlines()[0]
    except ck.UnsupportedError as error:
        facts["compiler"] = str(error)
    return facts


class _Trial:
    """One case, from compiling to its outcome."""

    def __init__(self, name: str, backend: str, connection: Connection) -> None:
        if name in ONLY_FOR_GPUS and backend == "kernel" and not on_gpu():
            backend = EMULATOR
        self._name, self._backend, self._connection = name, backend, connection
        self._row = Row()

    def _tell(self, status: str, *details: str, note: str | None = None, **fields: Any) -> None:
        details = (*self._row.details, *details)
        self._row = replace(self._row, status=status, details=details, **fields)
        with _sending:
            self._connection.send(Progress(self._name, self._row, note))

    def _fail(self, error: Exception) -> None:
        cause = "".join(traceback.format_exception_only(error)).strip()
        self._tell(FAILED, f"While {self._row.status}:", cause)

    def compile(self) -> bool:
        """Returns whether the case can run."""
        self._tell(COMPILING)
        try:
            with jax.enable_x64(CASES[self._name].dtype == "float64"):
                self._compile()
        except Exception as error:  # one broken case must not cost the others
            self._fail(error)
            return False
        self._tell(COMPILED)
        return True

    def _compile(self) -> None:
        self._example, rival, self._tolerance = CASES[self._name].examples(self._backend)
        inputs = " ".join(
            f"{x.dtype}{list(x.shape)}".replace(" ", "") for x in self._example.inputs
        )
        self._tell(COMPILING, inputs=inputs, tolerance=self._tolerance)
        with _backend.inquiring(inquiry := _backend.Inquiry(None)):
            self._ours = trial.compile_ours(self._example, self._backend)
        names = [launch.name for plan, _, _ in inquiry.calls for launch in plan.launches]
        reasons = [*(note.text for note in inquiry.fallbacks), *inquiry.left_by_fuse.values()]
        details = (f"Left to XLA: {reason}" for reason in dict.fromkeys(reasons))
        self._tell(COMPILING, *details, kernels=tuple(dict.fromkeys(names)))
        if not names:  # `fuse` does not raise
            raise ck.UnsupportedError("none of it runs in a kernel")
        self._oracle = trial.compile_oracle(self._example, self._ours)
        self._plain = trial.compile_plain(rival) if rival else None

    def run(self) -> bool:
        """Returns whether the device is still to be trusted. After a fault, every call fails."""
        try:
            with jax.enable_x64(CASES[self._name].dtype == "float64"):
                self._run()
        except Exception as error:
            self._fail(error)
            return False
        return True

    def _run(self) -> None:
        self._tell("making its inputs")
        inputs = jax.block_until_ready(self._ours.sample())
        self._tell(RUNNING_KERNELS)
        results = jax.block_until_ready(self._ours.run(*inputs))
        self._tell("running XLA in float64")
        error = trial.worst_error(self._oracle, results, inputs)
        outcome = PASSED if error <= self._tolerance else WRONG
        self._tell("running XLA", error=error)
        if self._plain is None:
            self._tell(outcome)
            return
        if self._plain.inputs == self._ours.inputs:
            xla_error = trial.worst_error(self._oracle, self._plain.run(*inputs), inputs)
            self._tell("running XLA", xla_error=xla_error)
        self._tell("being timed")
        ours, xla, note = trial.microseconds(self._ours, self._plain)
        self._tell(outcome, note=note, microseconds=ours, xla_microseconds=xla)


def main() -> None:
    connection = Connection(int(sys.argv[1]))
    batches = connection.recv()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a GPU's core file takes gigabytes
    backend = kernel_backend()
    if backend.startswith("emulate"):
        jax.config.update("jax_platforms", "cpu")
    connection.send(Started(_facts(backend), on_gpu()))
    for batch in batches:
        trials = [_Trial(name, backend, connection) for name in batch]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            compiled = list(pool.map(_Trial.compile, trials))
        if not all(one.run() for one, can_run in zip(trials, compiled, strict=True) if can_run):
            break
    connection.close()


if __name__ == "__main__":
    main()
