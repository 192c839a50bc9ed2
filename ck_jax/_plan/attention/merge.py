"""Plans `kernels/attention/merge.h`, for a forward whose blocks each take a part of the keys."""

import math

from ck_jax._plan.attention.problem import AttentionProblem
from ck_jax._plan.launch import Buffer, Launch, Pointer, instantiate
from ck_jax._plan.sizes import ceil_div, product
from ck_jax._programs.dtypes import CPP_TYPES

_THREADS = 128
_NAMES = ("out", "maximum", "log_sum")


def part_buffers(problem: AttentionProblem, parts: int, first_scratch: int) -> tuple[Buffer, ...]:
    """Returns scratch for the forward's results, with an axis for the parts after the batch."""
    shapes = (result.buffer.shape for result in problem.results)
    return tuple(
        Buffer(index, (*shape[:-3], parts, *shape[-3:]), problem.accumulate)
        for index, shape in enumerate(shapes, first_scratch)
    )


def merge_launch(problem: AttentionProblem, buffers: tuple[Buffer, ...]) -> Launch:
    """Returns the launch that makes the forward's results from the `part_buffers`."""
    results = [result.buffer for result in problem.results]
    *_, parts, _, heads, _ = buffers[0].shape
    assert isinstance(parts, int) and isinstance(heads, int)
    rows, run = product(results[0].shape[:-1]), math.gcd(problem.value_dim, 4)
    return instantiate(
        "attention_merge",
        "kernels/attention/merge.h",
        "merge_parts",
        arguments={
            **{f"part_{name}": Pointer(x) for name, x in zip(_NAMES, buffers, strict=True)},
            **{name: Pointer(x, writable=True) for name, x in zip(_NAMES, results, strict=True)},
            "rows": rows,
        },
        constants={
            "threads": _THREADS,
            "run": run,
            "width": problem.value_dim,
            "heads": heads,
            "queries": problem.m,
            "parts": parts,
            "nan_if_empty": problem.spec.nan_if_empty,
        },
        types={"Accumulator": CPP_TYPES[problem.accumulate], "Out": CPP_TYPES[results[0].dtype]},
        grid=(ceil_div(rows * (problem.value_dim // run), _THREADS),),
        block=_THREADS,
        overlaps=True,
    )
