"""What all tests share: seeded data, the comparison with float64, and counts of custom calls."""

from support.backends import (
    SUITE_BACKEND,
    emulate,
    gpu_sweep,
    has_gpu,
    has_hopper,
    on_cpu,
    references_for_kernels,
)
from support.calls import custom_calls, launches, run
from support.compare import assert_close, assert_same_bits, ulp
from support.data import f64, random_array, rounded

__all__ = [
    "SUITE_BACKEND",
    "assert_close",
    "assert_same_bits",
    "custom_calls",
    "emulate",
    "f64",
    "gpu_sweep",
    "has_gpu",
    "has_hopper",
    "launches",
    "on_cpu",
    "random_array",
    "references_for_kernels",
    "rounded",
    "run",
    "ulp",
]
