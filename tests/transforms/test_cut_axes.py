"""Functions that reshape, transpose or slice an op's value: what fuses, and what is stored."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from no_compile import interpreted
from op_table import assert_trees_agree, gradient, normalized
from support import assert_close, assert_same_bits, f64, random_array, run
from support.float64 import assert_like_float64

import ck_jax as ck

B, T, H, K = 2, 3, 4, 8


def product(x):
    return jnp.matmul(x, jnp.cos(weights(x)), precision="highest")


def weights(x):
    return jnp.arange(x.shape[-1] ** 2, dtype=x.dtype).reshape(x.shape[-1], -1)


def plain_groups(x):
    return normalized(x.reshape(*x.shape[:-1], 2, -1), (1, 3), 1e-5).reshape(x.shape)


# Each place for a function `f` of an array `x` of rank 3: with ck_jax, and in plain JAX.
HOSTS = {
    "gemm": (
        lambda f, x: ck.gemm(x, jnp.cos(weights(x)), epilogue=f, precision="highest"),
        lambda f, x: f(product(x)),
    ),
    "norm": (lambda f, x: ck.layer_norm(x, epilogue=f), lambda f, x: f(normalized(x, -1, 1e-5))),
    "group norm": (lambda f, x: ck.group_norm(x, 2, epilogue=f), lambda f, x: f(plain_groups(x))),
    "prologue": (
        lambda f, x: ck.rms_norm(x, prologue=f),
        lambda f, x: normalized(f(x), -1, 1e-6, centred=False),
    ),
    "elementwise": (ck.elementwise, lambda f, x: f(x)),
    "mlp": (
        lambda f, x: ck.mlp(
            x,
            *[jnp.cos(weights(x))] * 2,
            activation=lambda c: f(c).reshape(c.shape),
            precision="highest",
        ),
        lambda f, x: product(f(product(x)).reshape(x.shape)),
    ),
}


def with_gradient(op, function):
    """`function` takes the op's value, and then arrays that it captures."""

    def fn(x, *captured):
        return op(lambda y: function(y, *captured), x)

    return lambda *args: (fn(*args), gradient(fn)(*args))


def left_by_the_splitter(fn, *args):
    """What `explain` reports, but for problems that the planners find too small."""
    with ck.backend("auto"):
        reasons = ck.explain(fn, *args, arch="cpu").fallbacks
    return [reason for reason in reasons if "does not fuse" in reason]


def into_heads(y, shift, scale, bias):
    heads = jnp.tanh(y + shift).reshape(B, T, H, K)
    return jax.nn.relu(heads * scale[:, None] + bias)


@pytest.mark.parametrize("host", HOSTS)
def test_heads_fuse_forward_and_backward(host):
    ours, plain = (with_gradient(op, into_heads) for op in HOSTS[host])
    shapes = (B, T, H * K), (H * K,), (H,), (K,)
    args = [random_array(shape, seed=seed, scale=0.3) for seed, shape in enumerate(shapes)]
    assert not ck.explain(ours, *args).fallbacks
    assert_like_float64(run(ours, *args), plain, *args, error=4e-6)


def random_factors(rng, size):
    factors = []
    while size > 1:
        factors.append(rng.choice([n for n in range(2, size + 1) if size % n == 0][:4]))
        size //= factors[-1]
    factors.insert(rng.randint(0, len(factors)), 1)
    return tuple(factors if rng.random() < 0.3 else [n for n in factors if n > 1])


def random_views(rng, shape):
    """A function that reshapes and transposes its value, and the shapes that it captures."""
    stages, captured = [], []
    for _ in range(rng.randint(1, 3)):
        cut = rng.randint(0, len(shape))
        shape = sum(
            (random_factors(rng, math.prod(side)) for side in (shape[:cut], shape[cut:])), ()
        )
        order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else None
        stages.append((shape, order, rng.choice([jnp.tanh, jax.nn.relu, jnp.negative])))
        shape = shape if order is None else tuple(shape[axis] for axis in order)
        captured.append(tuple(rng.choice((1, n)) for n in shape[rng.randrange(len(shape)) :]))

    def function(y, *arrays):
        for (shape, order, activation), array in zip(stages, arrays, strict=True):
            y = y.reshape(shape) if order is None else y.reshape(shape).transpose(order)
            y = activation(y * array + 0.3)
        return y

    return function, captured


def check_random_views(host, seed):
    rng = random.Random(f"{host} {seed}")
    function, captured = random_views(rng, (2, 4, 12))
    args = [random_array(shape, "float64", k) for k, shape in enumerate([(2, 4, 12), *captured])]
    outcomes = [with_gradient(op, function) for op in HOSTS[host]]
    if seed % 3 == 2:
        outcomes = [jax.vmap(f, [None, 0, *[None] * (len(args) - 2)]) for f in outcomes]
        args[1] = np.stack([args[1], -args[1]])
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        traced = jax.jit(lambda *xs: [f(*xs) for f in outcomes], keep_unused=True).trace(*args)
        assert_trees_agree(*interpreted(traced, *args), 1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("host", HOSTS)
def test_random_views(x64, host, seed):
    check_random_views(host, seed)


def kernel_calls(fn, *args):
    """The operands and results of each kernel primitive in `fn`, as dtypes and sizes."""

    def find(jaxpr):
        for eqn in jaxpr.eqns:
            if "operation" in eqn.params:
                sides = eqn.invars, eqn.outvars
                yield [[(v.aval.dtype.name, v.aval.size) for v in side] for side in sides]
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from find(inner)

    with ck.backend("auto"):
        return list(find(jax.make_jaxpr(fn)(*args).jaxpr))


def types(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


@pytest.mark.parametrize(
    ("batch", "shape", "size"),
    [
        (1, (64,), 1024),
        (8, (1, 1, 16, 1), 1024),
        (2, (512, 1, 64), 512 * 64),
        (8, (8, 512, 16, 1), 8 * 512 * 16),
    ],
)
def test_an_operand_is_repeated_only_while_it_stays_short(batch, shape, size):
    def gated(x, w, gate):
        def epilogue(c):
            return jnp.where(gate > 0, jnp.tanh(c.reshape(batch, 512, 16, 64)), 0)

        return ck.gemm(x, w, epilogue=epilogue)

    args = types((batch, 512, 32), (32, 1024), shape)
    ((operands, _),) = kernel_calls(gated, *args)
    assert [own for _, own in operands[2:]] == [size]
    jax.eval_shape(gated, *args)


def test_a_large_operand_on_a_part_of_a_symbolic_axis_does_not_fuse():
    def gated(x, gate):
        return ck.rms_norm(x, epilogue=lambda y: y.reshape(-1, 2, 8) * gate[:, None])

    (half,) = jax.export.symbolic_shape("b")
    with pytest.raises(ck.UnsupportedError, match="spans only a part of an axis"):
        jax.eval_shape(gated, *types((2 * half, 8), (half, 8)))


def test_the_gradient_of_a_bias_by_heads_copies_no_cotangent():
    def project(x, w, bias):
        return ck.gemm(x, w, epilogue=lambda c: c.reshape(64, H, K) + bias)

    def step(cotangent, *args):
        return jax.vjp(project, *args)[1](cotangent)

    calls = kernel_calls(step, *types((64, H, K), (64, 16), (16, H * K), (K,)))
    assert [results for operands, results in calls if len(operands) == 1] == [[("float32", H * K)]]


def test_a_symbolic_axis_can_be_cut():
    def scaled(x, scale):
        return ck.rms_norm(x, epilogue=lambda y: y.reshape(-1, T, H, K) * scale)

    (rows,) = jax.export.symbolic_shape(f"{T} * b")
    args = random_array((2 * T, H * K)), random_array((T, 1, 1), seed=1)
    export = jax.export.export(jax.jit(scaled), disabled_checks=ck.export_safety_checks())
    exported = export(jax.ShapeDtypeStruct((rows, H * K), jnp.float32), args[1])
    x, scale = f64(args)
    expected = (x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)).reshape(2, T, H, K) * scale
    assert_close(exported.call(*args), expected)


HALVES = {
    "indexed": lambda y: (y[:, :, 0], y[:, :, 1]),
    "unstacked": lambda y: jnp.unstack(y, axis=2),
    "split by heads": lambda y: jnp.split(y.reshape(B, T, 4, -1), 2, axis=2),
    "merged again": lambda y: jnp.split(y.reshape(B, T, -1), 2, axis=-1),
    "within heads": lambda y: jnp.split(y, 2, axis=-1),
}
NOT_HALVES = {
    "of the batch": lambda y: jnp.unstack(y, axis=0),
    "of an added axis": lambda y: jnp.split(y[..., None] * jnp.arange(H * K), 2, axis=-1),
}


@pytest.mark.parametrize("cut", HALVES | NOT_HALVES)
def test_gate_and_up_along_an_axis_of_their_own(x64, cut):
    def gated(y, bias, scale):
        gate, up = (HALVES | NOT_HALVES)[cut](y.reshape(B, T, 2, -1) * jnp.cos(scale) + bias)
        return jax.nn.relu(gate) * up

    ours, plain = (with_gradient(op, gated) for op in HOSTS["gemm"])
    shapes = (B, T, H * K), (H * K // 2,), (2, 1)
    args = [random_array(shape, "float64", seed) for seed, shape in enumerate(shapes)]
    assert bool(left_by_the_splitter(ours, *args)) == (cut in NOT_HALVES)
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        traced = jax.jit(lambda *xs: (ours(*xs), plain(*xs)), keep_unused=True).trace(*args)
        assert_trees_agree(*interpreted(traced, *args), 1e-9)


MOVES = {
    "transpose": lambda y: y.T,
    "work after a transpose": lambda y: jnp.sin(y.reshape(8, 4, 6).transpose(1, 0, 2)),
    "unequal parts": lambda y: [x.reshape(8, -1, 4) for x in jnp.split(y, [16, 20], -1)],
    "slices": lambda y: {"q": y[:, :16], "k": y[:, 16:20].T, "last": y[-1, 20:]},
    "overlapping slices": lambda y: [y[:, :16], y[:, 8:], y],
    "reordered": lambda y: jnp.stack([y[::-1], jnp.roll(y, 3, 1)]),
    "padded": lambda y: jnp.pad(y, 2, constant_values=0.1),
    "dynamic slice": lambda y: lax.dynamic_slice_in_dim(y, jnp.int32(2), 3),
    "sorted when rounded": lambda y: jnp.sort(y.astype(jnp.bfloat16).astype(jnp.float32)),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("op", [ck.gemm, ck.rms_norm], ids=["gemm", "norm"])
def test_values_are_rounded_before_they_are_moved(op, move):
    x = random_array((8, 24), "bfloat16")
    w = random_array((24, 24) if op is ck.gemm else (24,), "bfloat16", 1, scale=0.2)

    def moved(x, w, **options):
        return op(x, w, epilogue=lambda y: MOVES[move](jnp.tanh(y)), **options)

    def rounded_last(x, w):
        return jax.tree.map(lambda y: y.astype(x.dtype), moved(x, w, out_dtype=jnp.float32))

    ((_, results),) = kernel_calls(moved, x, w)
    assert {dtype for dtype, _ in results} == {"bfloat16"}
    with ck.backend("auto"):
        jax.tree.map(assert_same_bits, jax.jit(moved)(x, w), jax.jit(rounded_last)(x, w))


@pytest.mark.parametrize(
    "twice",
    [
        lambda y: (y[:, :3], y[:, :2]),
        lambda y: (y.T[:3].T, y.T[:2].T),
        lambda y: (y, y.reshape(3, 2)),
        lambda y: jnp.concatenate([y, y]),
    ],
)
def test_cotangents_of_one_element_are_not_added_in_16_bits(twice):
    """They are 1 and 2**-9, and another result's is -1."""

    def fn(x):
        return ck.elementwise(lambda y: (twice(3 * y), 3 * y), x)

    with ck.backend("auto"):
        (pair, other), pull = jax.vjp(fn, jnp.ones((2, 3), jnp.bfloat16))
        if isinstance(pair, tuple):
            cotangents = jnp.ones_like(pair[0]), jnp.full_like(pair[1], 2**-9)
        else:
            cotangents = jnp.ones_like(pair).at[2:].set(2**-9)
        (dx,) = pull((cotangents, -jnp.ones_like(other)))
    assert dx[0, 0] == 3 * 2**-9


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("is_captured", [True, False])
def test_the_gradient_of_a_padding_value_is_not_summed_in_16_bits(dtype, is_captured):
    def padded(x, fill):
        def function(y):
            return lax.pad(
                y * fill, fill if is_captured else y[0, 0] * fill, [(1, 0, 0), (0, 0, 0)]
            )

        return ck.elementwise(function, x)

    x = jnp.zeros((64, 64), dtype).at[0, 0].set(1)
    with ck.backend("auto"):
        y, pull = jax.vjp(padded, x, jnp.float32(1))
        assert pull(jnp.full_like(y, 101))[1] == 101 * 65


MAPPED_MOVES = {
    "shared prefix": (lambda y, z, _: jnp.concatenate([z, y]), (0, None, None)),
    "shared result": (lambda y, z, _: jnp.stack([z, y]), (None, 0, None)),
    "shared buffer": (
        lambda y, z, _: lax.dynamic_update_slice(z, y[:1], (1, 0)),
        (0, None, None),
    ),
    "mapped index": (lambda y, _, i: lax.dynamic_slice_in_dim(y, i, 1), (None, None, 0)),
    "axis index": (
        lambda y, *_: lax.dynamic_slice_in_dim(y, lax.axis_index("examples") // 512, 1),
        (None, None, 0),
    ),
    "collective": (lambda y, *_: jnp.stack([y, lax.psum(y, "examples")]), (0, None, None)),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in MAPPED_MOVES), ("shared prefix", "float16")],
)
def test_cotangents_of_mapped_examples_are_not_added_in_16_bits(name, dtype):
    (move, in_axes), examples = MAPPED_MOVES[name], 301
    args = np.ones((2, 4), np.float32), np.ones((2, 4), np.float32), np.int32(0)
    x, z, index = (
        a if axis is None else np.stack([a] * examples)
        for a, axis in zip(args, in_axes, strict=True)
    )

    def gradients(op):
        fn = jax.vmap(
            lambda x, z, i: op(lambda y: move(3 * y, z, i), x), in_axes, axis_name="examples"
        )
        y, pull = jax.vjp(lambda x, z: fn(x, z, index), x, z)
        return pull(jnp.full_like(y, 255))

    with ck.backend("auto"):
        actual = gradients(lambda f, x: ck.elementwise(f, x, out_dtype=dtype))
    jax.tree.map(np.testing.assert_array_equal, actual, gradients(lambda f, x: f(x)))


def test_a_last_reshape_that_cuts_across_axes_is_free():
    x = random_array((4, 6), "bfloat16")
    y = run(lambda x: ck.rms_norm(x, epilogue=lambda y: y.reshape(6, 4)), x, calls=1)
    x = f64(x)
    assert_close(y, (x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)).reshape(6, 4))


def test_an_iota_is_no_operand():
    def causal(q, k):
        def epilogue(c):
            i, j = (lax.broadcasted_iota(jnp.int32, c.shape, axis) for axis in (0, 1))
            return jnp.tril(c - 0.5 * (i - j))

        return ck.gemm(q, k, epilogue=epilogue, precision="highest")

    q, k = random_array((12, 8)), random_array((8, 20), seed=1)
    ((operands, _),) = kernel_calls(causal, q, k)
    assert len(operands) == 2
    distance = np.arange(12)[:, None] - np.arange(20)
    expected, size = np.tril(f64(q) @ f64(k) - 0.5 * distance), abs(q) @ abs(k) + abs(distance)
    assert_close(run(causal, q, k, calls=1), expected, magnitude=size)


def test_a_hidden_gradient_beyond_float16_survives_an_activation_by_heads():
    x, w_in = np.full((2, 8), 2**-14, np.float16), np.ones((8, 4), np.float16)
    w_out = np.full((4, 4), 3e4, np.float16)

    def activation(c):
        return (c.reshape(2, 2, 2) / 64).reshape(c.shape)

    def total(x):
        return ck.mlp(x, w_in, w_out, activation=activation).astype(jnp.float32).sum()

    assert_close(run(jax.grad(total), x), np.full((2, 8), 16 * f64(w_out[0, 0]) / 64))


STEPS = [
    lambda x, y: x.T,
    lambda x, y: x[::-1],
    lambda x, y: x.reshape(2, 8).reshape(4, 4),
    lambda x, y: jnp.concatenate([x[:1], y[1:]]),
    lambda x, y: jnp.concatenate([x[:, ::2], y[:, 1::2]], 1),
    lambda x, y: jnp.concatenate(jnp.split(x, [3])[::-1]),
    lambda x, y: jnp.pad(x[1:], [(0, 1), (0, 0)]),
    lambda x, y: lax.dynamic_update_slice(x, y[:2], (1, 0)),
    lambda x, y: x.astype(jnp.float32).astype(x.dtype),
    lambda x, y: jax.nn.relu(x) * y,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_moves_ahead_of_a_rounding(x64, seed):
    rng = random.Random(seed)
    program = [
        (rng.choice(STEPS), k - rng.randint(0, min(k, 1)), rng.randint(0, k)) for k in range(5)
    ]
    results = [5, rng.randint(1, 5), rng.randint(1, 5)]

    def function(y):
        values = [jnp.tanh(y)]
        for step, first, second in program:
            values.append(step(values[first], values[second]))
        return [values[k] for k in results]

    def ours(x):
        return ck.elementwise(function, x, out_dtype=["float32", "float32", last])

    def plain(x):
        pairs = zip(function(x), ("float32", "float32", last), strict=True)
        return [y.astype(dtype) for y, dtype in pairs]

    x, last = random_array((4, 4), "float64"), rng.choice(["float32", "float64"])
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        both = jax.jit(lambda x: [(f(x), gradient(f)(x)) for f in (ours, plain)])
        assert_trees_agree(*interpreted(both.trace(x), x), 1e-12)
