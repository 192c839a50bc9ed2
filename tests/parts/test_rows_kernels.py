"""The kernels over rows on programs with index maps, positions and gathers."""

import math
import random
import re
from functools import partial

import pytest
from rows_programs import Sketch, qk_norm, qkv_backward, relative_bias, skip

import ck_jax as ck

gpu = partial(pytest.param, marks=pytest.mark.gpu)
HALF = ("bfloat16",) * 3
LAST = {"row": (-3, -1), "axes": (-2, -1)}  # of (batch, places, groups, channels)
FIRST = {"row": (-2, -1), "axes": (-3, -2)}  # of (batch, groups, channels, places)

EXAMPLES = {
    "QK-norm": lambda: qk_norm((2, 9, 3, 128), "bfloat16"),
    "QK-norm, interleaved": lambda: qk_norm((2, 9, 3, 64), "float16", interleaved=True),
    "QK-norm, looked up": lambda: qk_norm((2, 9, 3, 40), "bfloat16", cached=True),
    "QKV's backward": lambda: qkv_backward((2, 37), (4, 2, 2), 32, "bfloat16"),
    "QKV's backward, odd": lambda: qkv_backward((2, 5), (3, 1, 1), 6, "float32", interleaved=True),
    "skip": lambda: skip((2, 70, 8, 6), cuts=[32], dtypes=HALF[:2], **LAST),
    "skips' backward": lambda: skip(
        (2, 70, 8, 6), cuts=[10, 28], dtypes=HALF, backward=True, **LAST
    ),
    "skip of two types": lambda: skip(
        (2, 70, 8, 4), cuts=[8], dtypes=("float16", "float32"), **LAST
    ),
    "skip, channels first": lambda: skip((2, 4, 3, 40), cuts=[7], dtypes=HALF[:2], **FIRST),
    "skip, in parts": lambda: skip(
        (1, 9001, 2, 4), cuts=[3], dtypes=HALF[:2], backward=True, **LAST
    ),
    "relative bias": lambda: relative_bias((3, 21, 24), "bfloat16"),
    "relative bias, normalized": lambda: relative_bias((3, 21, 19), "float32", row=(-1,)),
}
LARGE = {
    "QK-norm": lambda: qk_norm((2, 301, 16, 128), "bfloat16", cached=True),
    "QKV's backward": lambda: qkv_backward((2, 301), (16, 4, 4), 128, "bfloat16"),
    "skip": lambda: skip((2, 1023, 32, 30), cuts=[640], dtypes=HALF[:2], backward=True, **LAST),
    "wide rows": lambda: skip((9, 65536), (-1,), (-1,), [40000], HALF[:2], backward=True),
}


@pytest.mark.parametrize(
    "example",
    [pytest.param(make, id=name) for name, make in EXAMPLES.items()]
    + [gpu(make, id=f"large {name}") for name, make in LARGE.items()],
)
def test_values(example):
    example().check()


def test_results_share_a_buffer_and_a_reduction_gives_an_index():
    s = Sketch((37, 24), row=(-1,))
    x = s.new("bfloat16")
    is_positive = s.cast(s("gt", s.mean(x), s.constant(0)), "int32")
    bias = s.new("float32", shape=(2, 24), index=is_positive, axis=-2)
    for offset, y in ((0, s("add", x, bias)), (24, s("neg", x))):
        half = s.map((-1,), 48, (0, 24, 1, 1), offset=offset)
        s.store(y, "bfloat16", (half,), shares=bool(offset))
    s.check()


def _random_map(rng, s, axes):
    """A map that is total: a slice of a longer axis, a cycle, a reversal or a repetition."""
    extent = math.prod(s.space[axis] for axis in axes)
    period = rng.choice([n for n in range(1, extent + 1) if extent % n == 0])
    count, pad = extent // period, rng.choice([1, 2, 8])
    size, levels, offset = rng.choice(
        [
            (extent + 2 * pad, [(0, extent, 1, 1)], pad),
            (period, [(0, extent, period, 0), (0, period, 1, 1)], 0),
            (extent, [(0, extent, period, period), (0, period, 1, -1)], period - 1),
            (count, [(0, extent, period, 1)], 0),
        ]
    )
    return s.map(axes, size, *levels, offset=offset)


def _random_sketch(rng):
    space = (*rng.choices([1, 2, 3, 8], k=rng.randint(0, 2)), *rng.choices([2, 5, 12, 16, 64], k=2))
    axes, dtype = range(-len(space), 0), rng.choice(["bfloat16", "float32"])
    s = Sketch(space, tuple(axis for axis in axes if space[axis] > 1 and rng.random() < 0.4))

    def some_axes():
        last = rng.choice([-1, *axes])
        return tuple(range(max(last - rng.randint(0, 1), axes[0]), last + 1))

    def pieces():
        along = some_axes()
        while (extent := math.prod(space[axis] for axis in along)) == 1:
            along = some_axes()
        cut = rng.choice([extent // 2, rng.randrange(1, extent)])
        return s.window(along, 0, cut), s.window(along, cut, extent)

    def some_shape():
        return [rng.choice([1, size, size]) for size in space]

    first, second = pieces()
    x = s.where(first, s.new(dtype, (first,)), s.new(dtype, (second,)))
    x = s("add", x, s.new(dtype, (_random_map(rng, s, some_axes()),), some_shape()))
    axis, shape, along = rng.choice(axes), some_shape(), some_axes()
    shape[axis] = rng.choice([1, 3, 16])
    maps = () if axis in along else (_random_map(rng, s, along),)
    table = s.new(dtype, maps, shape, index=s.index(rng.choice(axes)), axis=axis)
    y = s("add", s("mul", x, s.scale(x)), table) if s.row else s("add", x, table)
    if rng.random() < 0.3:
        s.store(y, "float32", summed=(rng.choice(axes),))
    for window in pieces():
        s.store(y, dtype, (window,))
    return s


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    _random_sketch(random.Random(seed)).check()


@pytest.mark.parametrize("name", ["QKV's backward", "skip"])
def test_a_concatenation_is_read_in_vectors_as_one_operand(name, requested):
    s = LARGE[name]()
    with ck.backend("kernel"):
        source = ck.explain(s.function, *s.operands, arch="sm_90").kernels[0].source
    inputs = re.findall(r"rows::Input<(\w+), rows::Access::(\w+)", source)
    assert inputs.count(("bf16", "contiguous")) == {"QKV's backward": 3, "skip": 2}[name]
    assert {access for _, access in inputs} == {"contiguous"}
