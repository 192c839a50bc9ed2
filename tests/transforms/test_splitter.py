"""Whatever a user's function does, the op gives plain JAX's values and gradients."""

import random
import re
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from no_compile import interpreted
from op_table import UNOPTIMIZED, assert_trees_agree, gradient, kernels_in, normalized
from random_functions import BINARY, UNARY, N, RandomFunction, crossed, random_shape
from support import random_array

import ck_jax as ck
from ck_jax._programs.split import MAX_BUFFERS, MAX_STEPS

FULL = (N, N, N)


def plain_groups(x):
    return normalized(x.reshape(N, 2, N // 2, N), (2, 3), 1e-5).reshape(x.shape)


def product(x):
    return jnp.matmul(x, jnp.cos(x[0]), precision="highest")


# Each place for a function `f` of an array `x`: with ck_jax, and in plain JAX.
HOSTS = {
    "elementwise": (ck.elementwise, lambda f, x: f(x)),
    "prologue": (
        lambda f, x: ck.rms_norm(x, prologue=lambda x: f(x)[0] + x),
        lambda f, x: normalized(f(x)[0] + x, -1, 1e-6, centred=False),
    ),
    "epilogue": (
        lambda f, x: ck.layer_norm(x, epilogue=f),
        lambda f, x: f(normalized(x, -1, 1e-5)),
    ),
    "epilogue over a middle axis": (
        lambda f, x: ck.layer_norm(x, axis=1, epilogue=f),
        lambda f, x: f(normalized(x, 1, 1e-5)),
    ),
    "group norm's epilogue": (
        lambda f, x: ck.group_norm(x, 2, channels_first=True, epilogue=f),
        lambda f, x: f(plain_groups(x)),
    ),
    "gemm's epilogue": (
        lambda f, x: ck.gemm(x, jnp.cos(x[0]), epilogue=f, precision="highest"),
        lambda f, x: f(product(x)),
    ),
}


@pytest.fixture
def auto(x64):
    """Small problems are split as ever, and then run in XLA, with no kernel to compile."""
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        yield


def assert_same_as_plain(host, function, shapes, dtype="float64", transform=lambda f: f):
    """`function` takes the op's value, and then arrays that it captures. Returns the kernels.

    Cases in float64 are interpreted, and need the `auto` fixture.
    """
    args = [random_array(shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def outcome(op):
        fn = transform(lambda x, *captured: op(lambda y: function(y, *captured), x))
        return lambda *xs: (fn(*xs), gradient(fn)(*xs))

    both = jax.jit(lambda *xs: [outcome(op)(*xs) for op in HOSTS[host]], keep_unused=True)
    traced = both.trace(*args)
    if dtype == "float64":
        assert_trees_agree(*interpreted(traced, *args), 1e-9)
    else:
        assert_trees_agree(*traced.lower().compile(UNOPTIMIZED)(*args), 2e-4)
    return kernels_in(traced)


def over_one_argument(position, fn):
    def run(*args):
        in_axes = [0 if k == position else None for k in range(len(args))]
        pairs = (
            x if axis is None else jnp.stack([x, -x]) for x, axis in zip(args, in_axes, strict=True)
        )
        return jax.vmap(fn, in_axes)(*pairs)

    return run


def check_random_function(host, seed):
    rng = random.Random(f"{host} {seed}")
    own = random_shape(rng) if host == "elementwise" else FULL
    shapes = [own, random_shape(rng), random_shape(rng, rng.choice((3, 3, 3, 4)))]
    function = RandomFunction.draw(rng, len(shapes), rng.randint(1, 3))
    transform = partial(over_one_argument, rng.randrange(3)) if seed % 3 == 2 else lambda f: f
    print(shapes, function)
    assert_same_as_plain(host, function, shapes, transform=transform)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("host", HOSTS)
def test_random_functions(auto, host, seed):
    check_random_function(host, seed)


@pytest.mark.parametrize("host", ["elementwise", "epilogue", "gemm's epilogue"])
def test_random_elementwise_functions_run_as_kernels(host):
    rng = random.Random(host)
    shapes = [FULL, random_shape(rng), random_shape(rng)]
    function = RandomFunction.draw(rng, len(shapes), 2, tables=(UNARY, BINARY))
    assert assert_same_as_plain(
        host, lambda x, *ys: [x * y for y in function(x, *ys)], shapes, "float32"
    )


CORNERS = {
    "ignores its argument": (lambda y, c: [jnp.sin(c)], (N, N)),
    "returns its argument twice, and a constant": (lambda y, c: [y, y, jnp.ones(N)], ()),
    "gives a larger result": (lambda y, c: [jnp.tanh(y) * c], (N, 1, 1, 1)),
    "adds its own transpose": (lambda y, c: [y * c + y.mT], (N,)),
    "uses one array along two axes": (lambda y, c: [y * c + c[:, None]], (N,)),
    "broadcasts a sum along the wrong axis": (lambda y, c: [y * y.sum(-1) + c], (N, 1)),
    "halves an axis that it has added": (
        lambda y, c: jnp.split(jax.lax.broadcast_in_dim(y, (*FULL, N), (0, 1, 2)) * c, 2, -1),
        (N,),
    ),
    "has a backward that is not elementwise": (lambda y, c: [crossed(y * c)], (N,)),
}


@pytest.mark.parametrize("corner", CORNERS)
@pytest.mark.parametrize("host", ["epilogue", "gemm's epilogue"])
def test_corners(auto, host, corner):
    function, shape = CORNERS[corner]
    assert_same_as_plain(host, function, [FULL, shape])


def operands_of(fn, *args):
    """The dtype and size of each array that the one kernel of `fn` reads."""

    def find(jaxpr):
        for eqn in jaxpr.eqns:
            if "operation" in eqn.params:
                yield [(v.aval.dtype.name, v.aval.size) for v in eqn.invars]
            for inner in jax.extend.core.jaxprs_in_params(eqn.params):
                yield from find(inner)

    (operands,) = find(jax.make_jaxpr(fn)(*args).jaxpr)
    return operands


def test_a_random_mask_enters_as_one_byte_an_element():
    def dropped(x, key):
        return ck.rms_norm(x, epilogue=lambda y: y * jax.random.bernoulli(key, 0.9, y.shape))

    found = operands_of(dropped, random_array(FULL), jax.random.key(0))
    assert [dtype for dtype, size in found if size == N**3] == ["float32", "bool"]


def test_casts_and_broadcasts_of_captured_arrays_stay_in_the_kernel():
    def shifted(x, residual, bias):
        def epilogue(y):
            return y + residual.astype(jnp.float32) + jnp.broadcast_to(bias, y.shape)

        return ck.rms_norm(x, epilogue=epilogue)

    args = random_array(FULL), random_array(FULL, "bfloat16"), random_array((N,))
    found = [operand for operand in operands_of(shifted, *args) if operand[1] > 1]
    assert found == [("float32", N**3), ("bfloat16", N**3), ("float32", N)]


@pytest.mark.parametrize("host", ["elementwise", "epilogue", "gemm's epilogue"])
def test_a_function_is_traced_anew_when_what_it_captures_changes(auto, host):
    state, x = {}, random_array(FULL, "float64")

    def function(y):
        return y * state["factor"]

    ours, plain = HOSTS[host]
    for state["factor"] in (2.0, 3.0, np.arange(N * 1.0), np.arange(N * 1.0) + 1):
        assert_trees_agree(ours(function, x), plain(function, x), 1e-9)


def test_a_custom_rule_may_read_captured_arrays_and_change_the_value(auto):
    def function(y, c):
        @jax.custom_vjp
        def scaled(y, c):
            return y * c

        scaled.defvjp(lambda y, c: (y + c, (y, c)), lambda r, g: (g * r[1], (g * r[0]).max((0, 1))))
        return [scaled(y, c)]

    for host in ("epilogue", "gemm's epilogue"):
        assert_same_as_plain(host, function, [FULL, (N,)])


def test_effects_happen_once(auto):
    seen = []

    def epilogue(y):
        jax.debug.callback(seen.append, y)
        return jnp.tanh(y)

    x = random_array(FULL, "float64")
    jax.block_until_ready(jax.jit(gradient(partial(ck.layer_norm, epilogue=epilogue)))(x))
    jax.effects_barrier()
    assert_trees_agree([np.asarray(y) for y in seen], [normalized(x, -1, 1e-5)], 1e-9)


def test_effects_keep_their_order():
    def through_memory(x):
        memory = jax.new_ref(jnp.zeros_like(x))

        def function(x):
            memory[...] = 2 * x
            return x + memory[...]

        return ck.elementwise(function, x)

    with ck.backend("auto"):
        np.testing.assert_array_equal(jax.jit(through_memory)(jnp.ones(N)), 3)


# Each is a call on x[N, N, N], and what `explain` must say of the part of it that XLA computes.
PARTLY_IN_XLA = {
    "a smaller result": (
        lambda x: ck.elementwise(lambda x, s: (x * s, jnp.tanh(s)), x, x[0, 0]),
        "tanh .* does not fit",
    ),
    "a result of an unrelated shape": (
        lambda x: ck.elementwise(lambda x, s: (2 * x, jax.nn.relu(s)), x, jnp.ones(7)),
        "max .* does not fit",
    ),
    "a result beside an empty one": (
        lambda x: ck.elementwise(lambda x, e: (jnp.sort(x), e), x, x[:0]),
        "sort",
    ),
    "work ahead of a reshape that cuts across axes": (
        lambda x: ck.rms_norm(x[:3], prologue=lambda x: jnp.tanh(x).reshape(2, -1)),
        "tanh .* does not fit",
    ),
    "an int4 input": (lambda x: ck.rms_norm(x.astype(jnp.int4)), "only a GEMM reads int4"),
}


@pytest.mark.parametrize("case", PARTLY_IN_XLA)
def test_work_that_is_left_to_xla_is_reported(case):
    fn, reason = PARTLY_IN_XLA[case]
    with pytest.raises(ck.UnsupportedError, match=reason):
        jax.eval_shape(fn, random_array(FULL))
    with ck.backend("auto"):
        assert re.search(reason, ck.explain(fn, random_array(FULL), arch="cpu").fallbacks[0])


def test_ops_that_auto_leaves_to_xla_are_reported():
    def three(x):
        return ck.saturate_cast(x, jnp.int8), ck.unary_divide(x, 3), ck.quantize(x, "int8", axis=0)

    with ck.backend("auto"):
        report = ck.explain(three, random_array(FULL))
    named = [reason.partition(":")[0] for reason in report.fallbacks]
    assert named == ["saturate_cast", "unary_divide", "quantize"]


def test_an_input_that_the_prologue_reshapes_is_widened_in_the_kernel():
    def merged(x):
        return ck.rms_norm(x, prologue=lambda x: x.reshape(N, N * N), out_dtype=jnp.float32)

    x = random_array(FULL, "bfloat16")
    assert operands_of(merged, x)[0] == ("bfloat16", N**3)
    expected = normalized(jnp.float32(x).reshape(N, N * N), -1, 1e-6, centred=False)
    assert_trees_agree(merged(x), expected, 1e-5)


def long_function(y, c):
    for _ in range(MAX_STEPS):
        y = jax.lax.neg(y)
    return [y * c]


def wide_function(y, c):
    return [sum((c[k] for k in range(len(c))), y)]


@pytest.mark.parametrize(
    ("function", "shape"), [(long_function, (N,)), (wide_function, (MAX_BUFFERS, N))]
)
@pytest.mark.parametrize("host", ["epilogue", "gemm's epilogue"])
def test_a_function_beyond_the_limits_falls_back_quickly(host, function, shape):
    ours, plain = (
        jax.jit(lambda x, c, op=op: op(lambda y: function(y, c), x)) for op in HOSTS[host]
    )
    args = random_array(FULL), random_array(shape)
    with pytest.raises(ck.UnsupportedError, match=f"no more than {MAX_STEPS} on {MAX_BUFFERS}"):
        ours.trace(*args)
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        start = time.thread_time()
        ours.trace(*args)
        assert time.thread_time() - start < 5
        assert_trees_agree(ours(*args), plain(*args))
