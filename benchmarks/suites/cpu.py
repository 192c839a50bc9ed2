"""The native CPU kernels."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.case import Case, Suite
from benchmarks.suites import gemm, norm, rearrange
from ck_jax.bench import size_in_bytes


def backward(op: norm.Norm) -> Case:
    step = op.step()
    assert step.backward is not None
    return replace(
        step,
        name=f"{op.name}, backward",
        backward=replace(step.backward, alone=True),
        moved=(op.streams + 2) * size_in_bytes(op.inputs[:1]),
    )


def _cases(dtype: str, scale: int = 1) -> Iterator[Case]:
    for op in (
        norm.simple("rms", (1024 * scale, 4096), dtype),
        norm.simple("layer", (4096 * scale, 768), dtype),
        norm.with_residual("layer", (1024 * scale, 4096), dtype),
        norm.group((2 * scale, 64, 64, 320), dtype),
    ):
        yield op.forward()
        yield backward(op)
    yield from replace(rearrange.STEM, image=(2 * scale, 224, 224, 3)).cases(dtype)
    yield gemm.product("plain", (8, 4096, 4096 * scale), dtype)
    yield gemm.int8_weights((1, 4096, 4096 * scale), dtype)


SUITE = Suite(
    "CPU, by wall time",
    (*_cases("float32"), *_cases("bfloat16"), gemm.product("plain", (1, 4096, 4096))),
    platform="cpu",
)

LARGE = Suite(
    "CPU at ten times the size, by wall time",
    tuple(_cases("float32", scale=10)),
    platform="cpu",
)
