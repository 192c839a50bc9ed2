"""What the few-rows and portable GEMMs spend on the scales and zero points of `b`.

`kernels/gemm/scaling.h` is the other side.
"""

from ck_jax._plan.gemm.spec import GemmSpec


def dequantizes(spec: GemmSpec) -> bool:
    """Whether the values of `b` need more than a cast before they are multiplied."""
    return spec.has_zero_points or spec.scales_first
