"""The native CPU kernels."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case, Suite, speedup
from benchmarks.suites import gemm, norm, rearrange
from ck_jax._cli.data import size_in_bytes


def _backward(op: norm.Norm, ratio: float) -> Case:
    step = op.step(speedup(ratio))
    assert step.backward is not None
    return replace(
        step,
        name=f"{op.name}, backward",
        backward=replace(step.backward, alone=True),
        moved=(op.streams + 2) * size_in_bytes(op.inputs[:1]),
    )


def _cases(dtype: str, scale: int = 1) -> Iterator[Case]:
    for op, forward in (
        (norm.simple("rms", (1024 * scale, 4096), dtype), 1.0),
        (norm.simple("layer", (4096 * scale, 768), dtype), 1.0),
        (norm.with_residual("layer", (1024 * scale, 4096), dtype), 2.0),
        (norm.group_with_silu((2 * scale, 64, 64, 320), dtype), 3.0),
    ):
        yield op.forward(speedup(forward))
        yield _backward(op, 4.0)
    yield from replace(rearrange.STEM, image=(2 * scale, 224, 224, 3)).cases(speedup(3.0), dtype)
    yield gemm.product(8, 4096, 4096 * scale, 2.0, dtype)
    yield gemm.int8_weights(1, 4096, 4096 * scale, 8.0, dtype)


SUITE = Suite(
    "CPU, by wall time",
    (*_cases("float32"), *_cases("bfloat16"), gemm.product(1, 4096, 4096, 8.0)),
    platform="cpu",
)

LARGE = Suite(
    "CPU at ten times the size, by wall time",
    tuple(replace(case, target=speedup(1.0)) for case in _cases("float32", scale=10)),
    platform="cpu",
)
