"""Programs over rows that are written by hand, each with its values in float64 NumPy."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from support import assert_close, f64, random_array, run

from ck_jax._backend import current
from ck_jax._engine.operations.rows import Norm
from ck_jax._programs.index_map import IndexMap, Level, mapped_shape
from ck_jax._programs.program import Builder, Node, Result
from ck_jax._rules.primitives import bind

_NUMPY = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_NUMPY |= {"rsqrt": lambda x: x**-0.5, "tanh": np.tanh, "gt": np.greater}


class Value(NamedTuple):
    node: int
    array: np.ndarray  # over the whole space; NaN where it has no set value


class Sketch:
    """Builds a program, its random operands and its expected results, all at once."""

    def __init__(self, space, row=()):
        self.space, self.row, self.builder = space, row, Builder()
        self.operands, self.results, self.expected = [], [], []

    def map(self, axes, size, *levels, offset=0):
        shape = tuple(self.space[axis] for axis in axes)
        return IndexMap(axes, shape, tuple(Level(*level) for level in levels), offset, size)

    def window(self, axes, start, stop):
        return self.map(axes, stop - start, (start, stop, 1, 1))

    def _position(self, axes):
        shape = [self.space[a] if a in axes else 1 for a in range(-len(self.space), 0)]
        return np.broadcast_to(np.arange(math.prod(shape)).reshape(shape), self.space)

    def _indices(self, shape, maps):
        """The index along each axis of a buffer, at every position, and where there is one."""
        indices = [self._position([axis]) % shape[axis] for axis in range(-len(shape), 0)]
        inside = np.ones(self.space, bool)
        for index_map in maps:
            indices[index_map.axes[-1]] = index_map.table()[self._position(index_map.axes)]
            inside &= indices[index_map.axes[-1]] >= 0
        return indices, inside

    def _value(self, op, dtype, args, array, param=None):
        node = self.builder.add(Node(op, dtype, tuple(arg.node for arg in args), param))
        return Value(node, np.broadcast_to(array, self.space))

    def cast(self, x, dtype):
        is_same = self.builder.nodes[x.node].dtype == dtype
        return x if is_same else self._value("convert", dtype, [x], x.array)

    def random(self, dtype, maps=(), shape=None):
        shape = mapped_shape(shape or self.space, maps)
        return random_array(shape, dtype, seed=len(self.operands))

    def load(self, array, maps=(), *, index=None, axis=None):
        """The operand `array`, as a float32 if it holds floats."""
        self.operands.append(array)
        indices, inside = self._indices(array.shape, maps)
        if index is None:
            node = self.builder.input(array.dtype.name, maps)
        else:
            node = self.builder.gather(array.dtype.name, maps, index.node, axis)
            indices[axis] = np.clip(index.array, 0, array.shape[axis] - 1).astype(int)
        value = Value(node, np.where(inside, f64(array)[tuple(indices)], np.nan))
        return value if array.dtype == np.int32 else self.cast(value, "float32")

    def new(self, dtype, maps=(), shape=None, **gather):
        return self.load(self.random(dtype, maps, shape), maps, **gather)

    def __call__(self, op, *args):
        dtype = "bool" if op == "gt" else self.builder.nodes[args[0].node].dtype
        return self._value(op, dtype, args, _NUMPY[op](*(arg.array for arg in args)))

    def constant(self, number, dtype="float32"):
        return self._value("constant", dtype, [], number, np.array(number, dtype).tobytes())

    def index(self, axis):
        return self._value("index", "int32", [], self._position([axis]), axis)

    def where(self, test, within, beyond):
        inside = test.table()[self._position(test.axes)] >= 0
        args = self._value("inside", "bool", [], inside, test), beyond, within
        return self._value(
            "select_n", "float32", args, np.where(inside, within.array, beyond.array)
        )

    def mean(self, x):
        return self._value("mean", "float32", [x], x.array.mean(self.row, keepdims=True), self.row)

    def scale(self, x):
        """The reciprocal of the root mean square."""
        return self("rsqrt", self("add", self.mean(self("mul", x, x)), self.constant(0.25)))

    def store(self, x, dtype, maps=(), *, shares=False, collapsed=(), summed=()):
        collapsed = collapsed or summed
        self.results.append(Result(x.node, dtype, False, collapsed, summed, 1, maps, shares))
        shape = [
            1 if axis in collapsed else self.space[axis] for axis in range(-len(self.space), 0)
        ]
        if not shares:
            self.expected.append(np.full(mapped_shape(shape, maps), np.nan))
        indices, inside = self._indices(self.expected[-1].shape, maps)
        values = np.broadcast_to(x.array.sum(summed, keepdims=True), self.space)
        self.expected[-1][tuple(index[inside] for index in indices)] = values[inside]

    def function(self, *operands):
        program = self.builder.finish(self.results)
        operation = Norm(program, tuple((axis, self.space[axis]) for axis in self.row))
        return bind(operation, *operands, backend=current())

    def check(self):
        results = run(self.function, *self.operands, calls=1)
        for k, (actual, expected) in enumerate(zip(results, self.expected, strict=True)):
            assert not np.isnan(expected).any()
            terms = math.prod(self.space) / expected.size
            magnitude = np.abs(expected) + 4 * max(terms, 1)
            assert_close(actual, expected, magnitude=magnitude, what=f"result {k}")


def _rotation(s, start, stop, head, interleaved):
    """The maps to each column's partner and to its angle, and the test for a pair's first."""
    heads, half = (start, stop, head), head // 2
    if interleaved:
        swap, angle = [(0, head, 2, 2), (0, 2, 1, -1)], [(0, head, 2, 1)]
        first = s.map((-1,), 1, (start, stop, 2, 0), (0, 1, 1, 0))
    else:
        swap, angle = (
            [(0, head, half, -half), (0, half, 1, 1)],
            [(0, head, half, 0), (0, half, 1, 1)],
        )
        first = s.map((-1,), 1, (*heads, 0), (0, half, 1, 0))
    partner = s.map((-1,), stop - start, (*heads, head), *swap, offset=1 if interleaved else half)
    return (partner,), (s.map((-1,), half, (*heads, 0), *angle),), first


def _rotated(s, x, partner, cos, sin, first):
    return s("add", s("mul", x, cos), s("mul", s.where(first, s("neg", partner), partner), sin))


def qk_norm(space, dtype, interleaved=False, cached=False):
    """An RMS norm of each head of (B, T, H, D), and a rotation by given or looked up angles."""
    s, (batch, length, _, head) = Sketch(space, (-1,)), space
    swap, angle, first = _rotation(s, 0, head, head, interleaved)
    x, gamma = s.random(dtype), s.random(dtype, shape=(1, 1, 1, head))
    plain = s.load(x)
    scale = s.scale(plain)
    y = s("mul", s("mul", plain, scale), s.load(gamma))
    partner = s("mul", s("mul", s.load(x, swap), scale), s.load(gamma, swap))
    gather = {}
    if cached:  # some positions lie beyond either end of the tables
        where = np.random.default_rng(0).integers(-2, length + 2, (batch, length, 1, 1), np.int32)
        gather = {"index": s.load(where), "axis": -2}
    shape = (1, 1, length, head) if cached else (1, length, 1, head)
    cos, sin = (s.new("float32", angle, shape, **gather) for _ in range(2))
    s.store(_rotated(s, y, partner, cos, sin, first), dtype)
    return s


def qkv_backward(lead, heads, head, dtype, interleaved=False, bias=True):
    """Rotates the cotangents of Q and K, joins them with that of V, and sums for a bias."""
    q, k, v = (np.cumsum(heads) * head).tolist()
    s = Sketch((*lead, v))
    tables = [s.random("float32", shape=(1, lead[1], head // 2)) for _ in range(2)]

    def piece(start, stop):
        swap, angle, first = _rotation(s, start, stop, head, interleaved)
        window = (s.window((-1,), start, stop),)
        dy = s.random(dtype, window)
        cos, sin = (s.load(table, angle) for table in tables)
        return _rotated(s, s.load(dy, window), s.load(dy, swap), cos, sin, first)

    rotated = s.where(s.window((-1,), 0, q), piece(0, q), piece(q, k))
    joined = s.where(s.window((-1,), 0, k), rotated, s.new(dtype, (s.window((-1,), k, v),)))
    s.store(joined, dtype)
    if bias:
        s.store(joined, "float32", summed=(-3, -2))
    return s


def skip(space, row, axes, cuts, dtypes, backward=False):
    """A norm of operands that are concatenated over `axes`, or a gradient that is split there."""
    s = Sketch(space, row)
    edges = [0, *cuts, math.prod(space[axis] for axis in axes)]
    windows = [s.window(axes, *pair) for pair in itertools.pairwise(edges)]
    x = s.new(dtypes[0], (windows[0],))
    for start, window, dtype in zip(cuts, windows[1:], dtypes[1:], strict=True):
        x = s.where(s.window(axes, 0, start), x, s.new(dtype, (window,)))
    scale, others = s.scale(x), tuple(a for a in range(-len(space), 0) if a not in axes)
    gamma = s.new("float32", shape=[1 if a in others else space[a] for a in range(-len(space), 0)])
    y = s("mul", s("mul", x, scale), gamma)
    if not backward:
        s.store(y, dtypes[0])
        s.store(scale, "float32", collapsed=row)
        return s
    dy = s.new(dtypes[0])
    for window, dtype in zip(windows, dtypes, strict=True):
        s.store(s("sub", dy, s("mul", y, s.mean(s("mul", dy, x)))), dtype, (window,))
    s.store(s("mul", dy, x), "float32", summed=others)
    return s


def relative_bias(space, dtype, row=()):
    """`x + table[head, i - j + 5]` over (H, T, S). The table is too short at both ends."""
    s = Sketch(space, row)
    distance = s("add", s("sub", s.index(-2), s.index(-1)), s.constant(5, "int32"))
    x = s("add", s.new(dtype), s.new(dtype, shape=(space[0], 1, 17), index=distance, axis=-1))
    s.store(s("mul", x, s.scale(x)) if row else x, dtype)
    return s
