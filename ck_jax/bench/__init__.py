"""Checks and times a function against plain JAX, as `python -m ck_jax` and the benchmarks do."""

from ck_jax.bench._agreement import AGREEMENT, disagreement, largest_errors
from ck_jax.bench._inputs import Input, compile_generator, input_sets, size_in_bytes
from ck_jax.bench._programs import compile_rival, compile_under, compile_untimed, count_calls
from ck_jax.bench._timing import Timing, measure, measure_each

__all__ = [
    "AGREEMENT",
    "Input",
    "Timing",
    "compile_generator",
    "compile_rival",
    "compile_under",
    "compile_untimed",
    "count_calls",
    "disagreement",
    "input_sets",
    "largest_errors",
    "measure",
    "measure_each",
    "size_in_bytes",
]
