"""Every row of the table of scalar ops, in kernels, against NumPy and Python's integers."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from samples import NARROW_FLOATS, assert_identical, edges, every_value, pairs, run_all
from scipy import special
from support import assert_close, f64, random_array

import ck_jax as ck
from ck_jax._programs import elementwise, markers
from ck_jax._programs.program import Node

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about NaN and inf


def round_away(x):
    return np.copysign(np.floor(np.abs(x)) + (np.abs(x) % 1 >= 0.5), x)


# name: the function, its oracle, and the ulp that it may be off by in float32 and float64
UNARY = {
    "abs": (lax.abs, np.abs, 0),
    "acos": (lax.acos, np.arccos, 4),
    "acosh": (lax.acosh, np.arccosh, 4),
    "asin": (lax.asin, np.arcsin, 4),
    "asinh": (lax.asinh, np.arcsinh, 4),
    "atan": (lax.atan, np.arctan, 4),
    "atanh": (lax.atanh, np.arctanh, 4),
    "cbrt": (lax.cbrt, np.cbrt, 4),
    "ceil": (lax.ceil, np.ceil, 0),
    "cos": (lax.cos, np.cos, 4),
    "cosh": (lax.cosh, np.cosh, 4),
    "cube": (lambda x: x**3, lambda x: x**3, 2),
    "erf": (lax.erf, special.erf, 4),
    "erfc": (lax.erfc, special.erfc, 10),
    "exp": (lax.exp, np.exp, 4),
    "exp2": (lax.exp2, np.exp2, 3),
    "expm1": (lax.expm1, np.expm1, 5),
    "floor": (lax.floor, np.floor, 0),
    "log": (lax.log, np.log, 4),
    "log1p": (lax.log1p, np.log1p, 4),
    "log2": (jnp.log2, np.log2, 6),
    "logistic": (lax.logistic, special.expit, 7),
    "neg": (lax.neg, np.negative, 0),
    "reciprocal": (lambda x: x**-1, np.reciprocal, 2),
    "round_away": (lax.round, round_away, 0),
    "round_even": (jnp.round, np.round, 0),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 3),
    "sign": (lax.sign, lambda x: np.where(x == 0, x, np.sign(x)), 0),
    "sin": (lax.sin, np.sin, 4),
    "sinh": (lax.sinh, np.sinh, 4),
    "sqrt": (lax.sqrt, np.sqrt, 2),
    "square": (lax.square, np.square, 1),
    "tan": (lax.tan, np.tan, 4),
    "tanh": (lax.tanh, np.tanh, 4),
}
# Older versions of JAX spell these out.
if hasattr(lax, "one_minus_square"):
    UNARY["one_minus_square"] = (lax.one_minus_square, lambda x: (1 - x) * (1 + x), 2)
if hasattr(lax, "polynomial"):
    UNARY["polynomial"] = (lambda x: lax.polynomial(x, [1.0, 2.0]), lambda x: 1 + 2 * x, 1)

COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

BINARY = {
    "add": (lax.add, np.add, 1),
    "atan2": (lax.atan2, np.arctan2, 4),
    "clamp": (lambda x, y: lax.clamp(x, y, jnp.full_like(x, 2)), lambda x, y: y.clip(x, 2), 0),
    "div": (lax.div, np.divide, 2),
    "is_finite": (lambda x, _: lax.is_finite(x), lambda x, _: np.isfinite(x), 0),
    "maximum": (lax.max, np.maximum, 0),
    "minimum": (lax.min, np.minimum, 0),
    "mul": (lax.mul, np.multiply, 1),
    "pow": (lax.pow, np.power, 4),
    "rem": (lax.rem, np.fmod, 0),
    "select": (lambda x, y: lax.select(x > 1, x, y), lambda x, y: np.where(x > 1, x, y), 0),
    "signbit": (lambda x, _: jnp.signbit(x) & (x == x), lambda x, _: np.signbit(x) & (x == x), 0),
    "sub": (lax.sub, np.subtract, 1),
    "true_divide": (markers.true_divide, np.divide, 0.5),
    **{name: (compare, compare, 0) for name, compare in COMPARISONS.items()},
}


def sweep(dtype):
    """Every exponent, and densely the range where activations change their formulas."""
    if jnp.dtype(dtype).itemsize == 2:
        return every_value(dtype)
    patterns = random_array(20000, f"uint{jnp.finfo(dtype).bits}").view(dtype)
    dense = [random_array(15000, dtype, seed, scale=s) for seed, s in enumerate([0.5, 3, 40])]
    near_one = random_array(1000, dtype, mean=1, scale=1e-4)
    return np.concatenate([patterns, *dense, near_one, edges(dtype)])


def check_floats(table, dtype, *arrays):
    """`ck.elementwise` widens its arguments, so the functions narrow them again."""
    narrowed = {
        name: lambda *xs, function=function: function(*(x.astype(dtype) for x in xs))
        for name, (function, _, _) in table.items()
    }
    results = run_all(narrowed, *arrays)
    x = f64(arrays[0])
    for name, (_, oracle, ulps) in table.items():
        got, expected = results[name], f64(oracle(*f64(arrays)))
        if jnp.dtype(dtype).itemsize == 2:
            ulps = min(ulps, 2 if name == "log2" else 0.51)
        elif name == "erfc":
            ulps = ulps + 2.5 * np.where(x > 0, np.minimum(x, 30), 0) ** 2  # its own sensitivity
        assert_close(got, expected, magnitude=0, ulps=ulps, what=name)
        if len(arrays) == 1:
            zeros = (x == 0) & (expected == 0)
            assert_identical(f64(got)[zeros], expected[zeros], f"the zeros of {name}")


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_float_ops(dtype):
    with jax.enable_x64(dtype == "float64"):
        check_floats(UNARY, dtype, sweep(dtype))
        check_floats(BINARY, dtype, *pairs(dtype))


def test_values_that_must_be_exact():
    functions = {name: UNARY[name][0] for name in ("exp", "logistic", "erfc", "tanh", "erf")}
    results = run_all(functions, np.float32([0, np.inf, -np.inf, 1e30, -1e30]))
    assert {name: y.tolist() for name, y in results.items()} == {
        "exp": [1, np.inf, 0, np.inf, 0],
        "logistic": [0.5, 1, 0, 1, 0],
        "erfc": [1, 0, 2, 0, 2],
        "tanh": [0, 1, -1, 1, -1],
        "erf": [0, 1, -1, 1, -1],
    }


def test_each_narrow_step_rounds():
    def cancel(x, dtype):
        return x.astype(dtype) + 256 - 256

    functions = {t: lambda x, t=t: cancel(x, t) for t in ("bfloat16", "float16", "float8_e4m3fn")}
    results = run_all(functions, np.float32([0.375, 3, 20]))
    assert [f64(results[t]).tolist() for t in functions] == [[0, 4, 20], [0.5, 3, 20], [0, 0, 32]]


def test_reduce_precision():
    x = sweep("float32")
    half = x.astype(np.float16).astype(np.float32)
    formats = {"half": (5, 10), "brain": (8, 7), "same": (8, 23)}
    results = run_all(
        {k: lambda x, f=f: lax.reduce_precision(x, *f) for k, f in formats.items()}, x
    )
    assert_identical(results["same"], x)
    assert_identical(results["brain"], x.astype(jnp.bfloat16).astype(np.float32))
    assert_identical(results["half"], np.where(np.abs(x) < 2**-14, 0 * x, half))


def truncated(a, b):
    return abs(a) // abs(b) * int(math.copysign(1, a * b))


def integer_ops(dtype):
    """The oracles take Python's integers, and the test wraps their results."""
    width = jnp.iinfo(dtype).bits
    size = 2**width

    def signed(a):
        return (a + size // 2) % size - size // 2

    table = {
        "add": (lax.add, operator.add),
        "sub": (lax.sub, operator.sub),
        "mul": (lax.mul, operator.mul),
        "div": (lax.div, lambda a, b: truncated(a, b) if b else -1),
        "rem": (lax.rem, lambda a, b: a - b * truncated(a, b) if b else a),
        "maximum": (lax.max, max),
        "minimum": (lax.min, min),
        "and": (lax.bitwise_and, operator.and_),
        "or": (lax.bitwise_or, operator.or_),
        "xor": (lax.bitwise_xor, operator.xor),
        "not": (lambda a, _: ~a, lambda a, _: ~a),
        "neg": (lambda a, _: -a, lambda a, _: -a),
        "abs": (lambda a, _: abs(a), lambda a, _: abs(a)),
        "sign": (lambda a, _: lax.sign(a), lambda a, _: (a > 0) - (a < 0)),
        "fifth": (lambda a, _: a**5, lambda a, _: a**5),
        "left": (lax.shift_left, lambda a, b: a << min(b % size, width)),
        "logical": (lax.shift_right_logical, lambda a, b: a % size >> min(b % size, width)),
        "arithmetic": (lax.shift_right_arithmetic, lambda a, b: signed(a) >> min(b % size, width)),
        "select": (
            lambda a, b: lax.select_n((a & 3).astype(jnp.int32), a, b, ~a, ~b),
            lambda a, b: [a, b, ~a, ~b][a & 3],
        ),
        "lowest": (
            lambda a, _: a ^ np.array(jnp.iinfo(dtype).min, dtype),
            lambda a, _: a ^ int(jnp.iinfo(dtype).min),
        ),
    }
    return table | {name: (compare, compare) for name, compare in COMPARISONS.items()}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_ops(dtype):
    table, (x, y) = integer_ops(dtype), pairs(dtype)
    with jax.enable_x64("64" in dtype):
        results = run_all({name: function for name, (function, _) in table.items()}, x, y)
    for name, (_, oracle) in table.items():
        exact = [oracle(a, b) % 2**64 for a, b in zip(x.tolist(), y.tolist(), strict=True)]
        expected = np.array(exact, np.uint64).astype(bool if name in COMPARISONS else dtype)
        assert_identical(results[name], expected, name)


def test_int4_values_wrap():
    x, y = pairs("int8")
    ops = {"add": operator.add, "mul": operator.mul, "first": lambda a, _: a}
    functions = {
        name: lambda a, b, op=op: op(a.astype(jnp.int4), b.astype(jnp.int4)).astype(jnp.int8)
        for name, op in ops.items()
    }
    for name, got in run_all(functions, x, y).items():
        assert_identical(got, (ops[name](x, y) + 8 & 15) - 8, name)


def test_bool_ops():
    x, y = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    ops = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": lambda a, _: ~a}
    ops |= COMPARISONS
    for name, got in run_all(ops, x, y).items():
        assert_identical(got, ops[name](x, y), name)


def test_plain_jax_form_of_every_op():
    """`evaluate` inverts `translate`, and the tables above leave no op out."""
    seen = set()

    def through_the_table(function, *args):
        closed = jax.make_jaxpr(function)(*args)
        values = dict(zip(closed.jaxpr.invars, args, strict=True))
        for eqn in closed.eqns:
            inputs = [jnp.asarray(v.val) if hasattr(v, "val") else values[v] for v in eqn.invars]
            if found := elementwise.translate(eqn):
                seen.add(found[0])
                node = Node(found[0], eqn.outvars[0].aval.dtype.name, param=found[1])
                values[eqn.outvars[0]] = elementwise.evaluate(node, *inputs)
            else:
                assert eqn.primitive.name in ("jit", "broadcast_in_dim"), eqn
                (values[eqn.outvars[0]],) = jax.tree.leaves(
                    eqn.primitive.bind(*inputs, **eqn.params)
                )
        return values[closed.jaxpr.outvars[0]]

    others = [
        lambda x: lax.reduce_precision(x, 5, 3),
        lambda x: markers.saturate(x * 100, jnp.int8),
        lambda x: markers.round_for_good(x, jnp.bfloat16),
        lambda x: lax.bitcast_convert_type(x, jnp.int32).astype(jnp.int16),
    ]
    floats, integers = [random_array(9, seed=k) for k in (0, 1)], pairs("int8")
    cases = [(f, floats[:1]) for f in [*(row[0] for row in UNARY.values()), *others]]
    cases += [(row[0], floats) for row in BINARY.values()]
    cases += [(row[0], integers) for row in integer_ops("int8").values()]
    both = jax.jit(
        lambda inputs: [
            (through_the_table(f, *args), f(*args))
            for (f, _), args in zip(cases, inputs, strict=True)
        ]
    )([args for _, args in cases])
    for got, expected in both:
        assert got.dtype == expected.dtype
        assert_close(got, expected)
    absent = {name for name in ("log2", "one_minus_square", "polynomial") if not hasattr(lax, name)}
    assert set(elementwise.OPS) - seen - {"log2"} == absent - {"log2"}


@pytest.mark.parametrize(
    "function",
    [
        lax.digamma,
        lambda x: lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST),
        lambda x: x.astype(jnp.float8_e3m4),
        lambda x: lax.bitcast_convert_type(x, jnp.int8),
    ],
    ids=["primitive", "parameter", "dtype", "width"],
)
def test_what_the_table_does_not_know_is_refused(function):
    x = np.ones(4, np.float32)
    assert elementwise.translate(jax.make_jaxpr(function)(x).eqns[-1]) is None
    with pytest.raises(ck.UnsupportedError):
        run_all({"y": lambda x: function(x + 1)}, x)


@pytest.mark.parametrize(
    "arch",
    [
        pytest.param("sm_90", marks=pytest.mark.compilers("nvrtc")),
        pytest.param("gfx942", marks=pytest.mark.compilers("hiprtc")),
    ],
)
def test_every_op_compiles_for_gpus(arch, x64):
    def everything(x, n):
        values = [row[0](n, n + 1) for row in integer_ops("int16").values()]
        for wide in (x, x.astype(jnp.float64)):
            values += [row[0](wide) for row in UNARY.values()]
            values += [row[0](wide, wide + 1) for row in BINARY.values()]
        for dtype in [*NARROW_FLOATS, "int8", "uint32", "int64"]:
            values += [x.astype(dtype), ck.saturate_cast(x, dtype)]
        return sum(value.astype(jnp.float32) for value in values)

    arrays = np.ones(3, np.float32), np.ones(3, np.int16)
    report = ck.explain(lambda *xs: ck.elementwise(everything, *xs), *arrays, arch=arch)
    assert not report.fallbacks
    assert [kernel.code[:4] for kernel in report.kernels] == [b"\x7fELF"]


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("exp", -86, -105), ("exp2", -124, -151), ("logistic", -86, -105), ("erfc", 9, 10.2)],
)
def test_a_subnormal_result_is_right_or_zero(name, first, last):
    function, oracle, _ = UNARY[name]
    x = np.linspace(first, last, 4000, dtype=np.float32)
    got, expected = f64(run_all({name: function}, x)[name]), oracle(f64(x))
    info = np.finfo(np.float32)
    flushed = (got == 0) & (expected < 1.001 * info.tiny)
    tolerance = {"rtol": 3e-5, "atol": info.smallest_subnormal}
    np.testing.assert_allclose(got, np.where(flushed, 0, expected), **tolerance)
