"""Native kernels that give the right values, but that a sanitizer must stop.

`sanitizer_proof.py` runs these, and expects all but the first to fail.
"""

import dataclasses

import jax
import numpy as np
import pytest
from toy_kernel import attributes_of, integers, toy_function, toy_launch

from ck_jax._plan.architectures import CPU

FAULTS = {
    "none": "",
    "read": "volatile f32 beyond = x[count];",
    "write": "y[count] = 0;",
    "overflow": "volatile int sum = static_cast<int>(count) + 2147483647;",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_toy(fault):
    launch, start = toy_launch(CPU), "operator()(i64 task) const {"
    launch = dataclasses.replace(launch, source=launch.source.replace(start, start + FAULTS[fault]))
    x = integers(37)
    np.testing.assert_array_equal(jax.jit(toy_function(attributes_of(CPU, launch)))(x), 2 * x + 1)
