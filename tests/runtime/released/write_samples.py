"""Writes the samples into the folder that it is given. See README.md for the command."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
from released_programs import (
    DENSE_SHAPES,
    TUNED,
    convolution_block,
    convolution_shapes,
    dense_block,
)

import ck_jax as ck
from ck_jax._cli import tune
from ck_jax._cli.main import main
from ck_jax._rules import plan_choice
from ck_jax._runtime import cache, extension, tuning


def write_export(file, fn, shapes, dtype, platform):
    checks = ck.export_safety_checks()
    export = jax.export.export(jax.jit(fn), platforms=[platform], disabled_checks=checks)
    exported = export(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    file.write_bytes(exported.serialize(vjp_order=1))


def write_exports_and_cache_entry(folder):
    shapes = convolution_shapes(*jax.export.symbolic_shape("batch"))
    with ck.backend("kernel"), mock.patch.object(extension, "targets", lambda arch: ["x86-64"]):
        write_export(folder / "x86-64.jaxexport", convolution_block, shapes, "float32", "cpu")
    shutil.copy(min(cache.folder().glob("*.ckcode"), key=lambda p: p.stat().st_size), folder)
    with ck.backend("kernel", arch="sm_90"):
        write_export(folder / "sm_90.jaxexport", dense_block, DENSE_SHAPES, "bfloat16", "cuda")


def tune_with_given_times(case):
    """Runs `tune` for a chip that is not present, and returns the launches that then serve."""

    def race(call, plans):
        times = {plan: 10.0 if i == case.winner else 20.0 for i, plan in enumerate(plans)}
        return times, 5.0 if case.xla_won else 30.0

    with ck.backend("kernel"), mock.patch.object(tune, "_race", race):
        with plan_choice.watching() as calls:
            ck.explain(ck.gemm, *case.operands(), arch=case.arch)
        tune.run(calls)
        report = ck.explain(ck.gemm, *case.operands(), arch=case.arch)
    return [[kernel.name, kernel.grid] for kernel in report.kernels]


def write_tuning(folder):
    with ck.backend("emulate:gfx942"):
        main(["tune", "72x32x40"])
    launches = {name: tune_with_given_times(case) for name, case in TUNED.items()}
    shutil.copy(tuning.path(), folder)
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in launches.items())
    (folder / "tuned_launches.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or the exports would name paths
    with tempfile.TemporaryDirectory() as empty:
        os.environ["CK_JAX_CACHE_DIR"] = empty
        write_exports_and_cache_entry(Path(sys.argv[1]))
        write_tuning(Path(sys.argv[1]))
