"""The implicit GEMM on the portable main loop against float64.

Sizes are arguments of the kernels, so cases of one rank and alignment share their code.
"""

import pytest
from conv_oracle import Case, assert_passes
from implicit_cases import assert_epilogues, only_portable

pytestmark = pytest.mark.usefixtures(only_portable.__name__)

GEOMETRIES = {
    "same": Case.of((2, 9, 11, 64), (3, 3), 64, padding=1),
    "uneven": Case.of((3, 11, 14, 64), (2, 4), 64, (3, 2), (2, 3), ((-1, 4), (5, -2))),
    "common factor": Case.of((2, 9, 13, 64), (3, 2), 64, strides=(2, 4), dilation=2, padding=2),
    "phases without taps": Case.of((2, 9, 8, 64), (1, 1), 64, strides=2),
    "patches": Case.of((2, 8, 12, 32), (4, 2), 64, strides=(4, 2)),
    "3-D in groups of odd size": Case.of((2, 4, 5, 6, 6), (2, 3, 2), 15, (2, 1, 2), 1, 1, groups=3),
    "1-D with tiles across taps": Case.of((2, 90, 24), (5,), 40, strides=2, padding=(3,)),
}
on_a_gpu = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=on_a_gpu)])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(name, dtype):
    assert_passes(GEOMETRIES[name], dtype)


@pytest.mark.parametrize(
    ("name", "per_image"),
    [
        ("uneven", False),
        ("3-D in groups of odd size", False),
        pytest.param("phases without taps", True, marks=on_a_gpu),
    ],
)
def test_epilogues(name, per_image):
    assert_epilogues(GEOMETRIES[name], per_image=per_image)
