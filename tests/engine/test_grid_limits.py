"""No plan has a grid that its launch would refuse. HIP counts a grid's threads in 32 bits."""

import math

import jax
import pytest

import ck_jax as ck

BATCH = 2**26

# The function, its operands' shapes, and whether a later plan has a grid that fits.
CASES = {
    "few rows": (ck.gemm, [(BATCH, 1, 4), (BATCH, 4, 4)], False),
    "attention": (lambda q: ck.attention(q, q, q), [(BATCH, 2, 1, 8)], False),
    "many groups": (lambda x: ck.group_norm(x, 70_000), [(256, 5, 70_000 * 17)], False),
    "tiny images": (lambda x: ck.image_to_column(x, (2, 1)), [(BATCH, 2, 1, 1)], True),
    "far windows": (
        lambda x: ck.image_to_column(x, (1, 1), strides=2**28, padding=2**28),
        [(70_000, 4, 4, 1)],
        False,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_grid_that_is_too_large_gives_way_to_the_next_plan_or_to_xla(name, requested):
    fn, shapes, has_kernel = CASES[name]
    with ck.backend("auto"):
        report = ck.explain(
            fn, *(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes), arch="gfx942"
        )
    for kernel in report.kernels:
        assert kernel.grid[0] * math.prod(kernel.block) < 2**32 and max(kernel.grid[1:]) < 2**16
    assert bool(report.kernels) == has_kernel
    assert ("more tiles than one launch" in str(report.fallbacks)) != has_kernel
