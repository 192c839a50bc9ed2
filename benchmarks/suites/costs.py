"""The first call of each family of kernels, with nothing in the cache."""

from dataclasses import replace

from benchmarks.case import Suite, Target
from benchmarks.suites import elementwise, gemm, norm, rearrange

_SECOND, _THREE_SECONDS = Target("seconds", 1.0), Target("seconds", 3.0)

SUITE = Suite(
    "The first call, with tracing and XLA's compile",
    (
        norm.with_residual("layer", (4096, 1152)).forward(_SECOND),
        norm.group_with_silu((8, 32, 32, 640)).forward(_SECOND),
        norm.simple("rms", (4096, 5120)).step(Target("seconds", 2.0)),
        *rearrange.RESNET.cases(_SECOND),
        replace(elementwise.BIAS_GELU, target=_SECOND),
        replace(gemm.bias_gelu(4096, 768, 3072, 1.0), target=_THREE_SECONDS),
        replace(gemm.int8_weights(1, 4096, 4096, 1.0), target=_THREE_SECONDS),
    ),
    clock="first call",
)
