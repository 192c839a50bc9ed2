"""Where a test runs, when that is not simply the suite's backend on the default device."""

import contextlib
import itertools
import os
from unittest import mock

import jax
import pytest

import ck_jax as ck
from ck_jax._rules import plan_choice

SUITE_BACKEND = os.environ["CK_JAX_BACKEND"]


def has_gpu():
    return jax.default_backend() != "cpu"


def has_hopper():
    """Whether the suite runs sm_90's kernels, on that GPU or in the emulator."""
    capability = getattr(jax.devices()[0], "compute_capability", None)
    return capability == "9.0" or SUITE_BACKEND == "emulate:sm_90"


def gpu_sweep(everywhere, *axes):
    """Returns all combinations of `axes`. Only a GPU runs those not listed `everywhere`."""
    others = (case for case in itertools.product(*axes) if case not in everywhere)
    return [*everywhere, *(pytest.param(*case, marks=pytest.mark.gpu) for case in others)]


@contextlib.contextmanager
def emulate(arch):
    """Runs the kernels of the GPU `arch` on the CPU, whatever the default device is."""
    with jax.default_device(jax.devices("cpu")[0]), ck.backend(f"emulate:{arch}"):
        yield


@contextlib.contextmanager
def references_for_kernels():
    """All rules run, but each kernel then lowers to its plain JAX reference, if it may."""
    refusal = ck.UnsupportedError("this test compiles no kernel")
    with mock.patch.object(plan_choice, "choose_plan", side_effect=refusal):
        yield


def on_cpu():
    """Keeps the suite's backend if that runs on the CPU, and otherwise emulates."""
    return emulate("gfx942") if has_gpu() else contextlib.nullcontext()
