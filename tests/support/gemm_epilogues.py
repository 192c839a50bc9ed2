"""Epilogues that use index maps, positions, partners, gathers and reducers, as flat programs.

Each comes with its own NumPy, which does not follow the program. Inputs are small whole numbers, so
every float32 step is exact and results must be equal.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import numpy as np

from ck_jax import _backend
from ck_jax._engine.operations.gemm import Gemm
from ck_jax._plan.gemm.spec import GemmSpec
from ck_jax._programs.index_map import IndexMap, Level
from ck_jax._programs.program import Builder, Node, Result
from ck_jax._rules.primitives import bind
from support import f64, run

F32 = "float32"


def along(axis, extent, size, *levels, offset=0):
    return IndexMap((axis,), (extent,), tuple(Level(*level) for level in levels), offset, size)


def window(axis, extent, start, stop):
    return along(axis, extent, stop - start, (start, stop, 1, 1))


@dataclass
class Epilogue:
    """A program being built over the product `(*batch, m, n)`, with the shapes of its operands."""

    space: tuple[int, ...]
    k: int = 32
    builder: Builder = field(default_factory=Builder)
    operands: list = field(default_factory=list)
    results: list = field(default_factory=list)
    oracle: Callable | None = None  # of the float64 product and operands
    product = 0

    def __post_init__(self):
        self.builder.input(F32)

    def _array(self, shape, dtype):
        padded = (*[1] * (len(self.space) - len(shape)), *shape)
        self.operands.append(jax.ShapeDtypeStruct(padded, dtype))

    def load(self, shape, *maps, dtype=F32):
        self._array(shape, dtype)
        return self.builder.input(dtype, maps)

    def gather(self, shape, index, axis, *maps):
        self._array(shape, F32)
        return self.builder.gather(F32, maps, index, axis)

    def __call__(self, op, *args, param=None, dtype=F32):
        return self.builder.add(Node(op, dtype, args, param))

    def inside(self, index_map):
        return self("inside", param=index_map, dtype="bool")

    def index(self, axis):
        return self("index", param=axis, dtype="int32")

    def store(self, node, *maps, dtype=F32, **options):
        self.results.append(Result(node, dtype, maps=maps, **options))

    def spec(self, **options):
        return GemmSpec("bfloat16", self.builder.finish(self.results), **options)

    def shapes(self):
        *batch, m, n = self.space
        matrices = (*batch, m, self.k), (*[1] * len(batch), self.k, n)
        return [*(jax.ShapeDtypeStruct(shape, "bfloat16") for shape in matrices), *self.operands]

    def function(self, operation=Gemm, **options):
        op = operation(self.spec(**options))
        return lambda *arrays: bind(op, *arrays, backend=_backend.current())

    def check(self, operation=Gemm, **options):
        rng = np.random.default_rng(0)
        arrays = [rng.integers(-4, 9, x.shape).astype(x.dtype) for x in self.shapes()]
        results = run(self.function(operation, **options), *arrays, calls=1)
        a, b, *rest = (x if x.dtype == np.int32 else f64(x) for x in arrays)
        with np.errstate(invalid="ignore"):
            expected = self.oracle(a @ b, *rest)
        for actual, right in zip(results, expected, strict=True):
            np.testing.assert_array_equal(f64(actual), f64(right.astype(actual.dtype)), strict=True)


def qkv(
    rows, heads, head, *, interleaved=False, half_tables=False, tables=F32, out="bfloat16", k=32
):
    """Splits `heads` of Q, K and V, and rotates the first two. `rows` may have batch axes."""
    q, qk, n = (head * sum(heads[: i + 1]) for i in range(3))
    e, half = Epilogue((*rows, n), k), head // 2
    period = 2 if interleaved else head
    width = half if half_tables else head
    if half_tables and interleaved:
        table = along(-1, n, width, (0, qk, head, 0), (0, head, 2, 1))
    else:
        table = along(-1, n, width, (0, qk, width, 0), (0, width, 1, 1))
    cos, sin = (e("convert", e.load((rows[-1], width), table, dtype=tables)) for _ in range(2))
    other = e("partner", e.product, param=(period // 2, period))
    is_first = e.inside(along(-1, n, 1, (0, n, period, 0), (0, period // 2, 1, 0)))
    turned = e("select_n", is_first, other, e("neg", other))
    rotated = e("add", e("mul", e.product, cos), e("mul", turned, sin))
    for node, start, stop in ((rotated, 0, q), (rotated, q, qk), (e.product, qk, n)):
        e.store(node, window(-1, n, start, stop), dtype=out)

    def oracle(c, cos, sin):
        x = c[..., :qk].reshape(*rows, -1, head)
        if half_tables:
            widen = (lambda t: np.repeat(t, 2, -1)) if interleaved else (lambda t: np.tile(t, 2))
            cos, sin = widen(cos), widen(sin)
        if interleaved:
            turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
        else:
            turned = np.concatenate([-x[..., half:], x[..., :half]], -1)
        y = (x * cos[..., None, :] + turned * sin[..., None, :]).reshape(*rows, qk)
        return y[..., :q], y[..., q:], c[..., qk:]

    e.oracle = oracle
    return e


def rolled(m, n, shift, period):
    """Multiplies the product by itself rolled within each period, and takes each row's maximum."""
    e = Epilogue((m, n))
    y = e("mul", e.product, e("partner", e.product, param=(shift, period)))
    e.store(y)
    e.store(y, collapsed=(-1,), summed=(-1,), reducer="max")

    def oracle(c):
        y = c * np.roll(c.reshape(m, -1, period), -shift, -1).reshape(m, n)
        return y, y.max(-1, keepdims=True)

    e.oracle = oracle
    return e


def windows(m, n, rows, columns):
    """Adds an array to a window, and stores that, the odd columns, and a join of two values."""
    e = Epilogue((2, m, n))
    maps = window(-2, m, *rows), window(-1, n, *columns)
    skip = e.load((2, rows[1] - rows[0], columns[1] - columns[0]), *maps)
    backwards = e.load((n,), along(-1, n, n, (0, n, 1, -1), offset=n - 1))
    e.store(e("add", e.product, skip), *maps, dtype="bfloat16")
    e.store(e.product, along(-1, n, n // 2, (0, n, 2, 1), (1, 2, 1, 0)))
    e.store(e("add", e.product, backwards), along(-1, n, 2 * n, (0, n, 1, 1)))
    upper = e("select_n", e.inside(maps[0]), e.product, e("neg", e.product))
    e.store(upper, along(-1, n, 2 * n, (0, n, 1, 1), offset=n), shares=True)

    def oracle(c, skip, vector):
        signs = np.where(np.isin(np.arange(m), range(*rows)), -1, 1)[:, None]
        joined = np.concatenate([c + vector[..., ::-1], signs * c], -1)
        return c[:, slice(*rows), slice(*columns)] + skip, c[..., 1::2], joined

    e.oracle = oracle
    return e


def lookups(space, *, counts_batch=False):
    """Adds a bias by each row's number, which may be out of range, and one by relative position."""
    *_, m, n = space
    e = Epilogue(space)
    bias = e.gather((5, n), e.load((*space[:-1], 1), dtype="int32"), -2)
    distance = e("sub", e.index(-3 if counts_batch else -1), e.index(-2), dtype="int32")
    e.store(e("add", e.product, bias))
    e.store(e("add", e.product, e.gather((7,), distance, -1)))
    e.store(e.gather((3, n), e("convert", e.product, dtype="int32"), -2))

    def oracle(c, numbers, bias, relative, by_value):
        first = np.arange(space[-3])[:, None, None] if counts_batch else np.arange(n)
        distance = np.clip(first - np.arange(m)[:, None], 0, 6)
        return (
            c + bias.reshape(5, n)[np.clip(numbers[..., 0], 0, 4)],
            c + relative.ravel()[distance],
            by_value.reshape(3, n)[np.clip(c, 0, 2).astype(int), np.arange(n)],
        )

    e.oracle = oracle
    return e


def rows_by_number(space, width):
    """Multiplies by rows of a table that all heads share. No position is counted along the rows."""
    n = space[-1]
    e = Epilogue(space)
    number = e.load((*space[:-1], 1), dtype="int32")
    table = e.gather(
        (6, width), number, -2, along(-1, n, width, (0, n, width, 0), (0, width, 1, 1))
    )
    e.store(e("mul", e.product, table))
    e.oracle = lambda c, numbers, table: [
        c * np.tile(table.reshape(6, width)[np.clip(numbers[..., 0], 0, 5)], n // width)
    ]
    return e


def reductions(space, *ways, nans=False):
    """Reduces the product, made negative so that a stray 0 shows, by each `(reducer, axes)`."""
    e = Epilogue(space, k=64)
    value = e("sub", e.product, e("constant", param=np.float32(1024).tobytes()))
    if nans:  # 0 / 0, in a few places
        factor = e("sub", e.product, e("constant", param=np.float32(100).tobytes()))
        zero = e("true_divide", e("sub", factor, factor), factor)
        value = e("add", value, zero)
    for reducer, axes in ways:
        node = e("neg", value) if reducer == "min" else value
        e.store(node, collapsed=axes, summed=axes, reducer=reducer)

    def oracle(c):
        y = np.where(nans & (c == 100), np.nan, c - 1024)
        assert np.isnan(y).any() == nans
        return [getattr(-y if r == "min" else y, r)(axes, keepdims=True) for r, axes in ways]

    e.oracle = oracle
    return e


ALL_REDUCERS = [(reducer, (axis,)) for axis in (-2, -1) for reducer in ("sum", "max", "min")]
