"""Every op under every transformation, against plain JAX under the same one.

The rules act on jaxprs, the same for every backend. So most cases count the kernel primitives there
and interpret the program in float64, and `test_on_kernels` runs the kernels themselves.
"""

from collections import Counter
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from no_compile import interpreted
from op_table import OPS, UNOPTIMIZED, N, assert_trees_agree, gradient, kernels_in, loss
from support import custom_calls, has_gpu, random_array

import ck_jax as ck

SIZE = 2  # of the batch, the sequence and every mapped axis, so that confused axes still fit


def stacked(x, axis):
    return x if axis is None else jnp.stack([x, jnp.cos(x)], axis)


def mapped(fn, choose_axis, out_axes=0):
    """`vmap` of `fn` over two versions of each argument for whose position there is an axis."""

    def run(*args):
        axes = [choose_axis(k, len(args)) for k in range(len(args))]
        return jax.vmap(fn, axes, out_axes)(*map(stacked, args, axes))

    return run


def over_first(fn):
    return mapped(fn, lambda k, _: None if k else 1, out_axes=2)


def over_last(fn):
    """That is a weight or a captured array, for the ops that have one."""
    return mapped(fn, lambda k, count: -1 if k == count - 1 else None)


def over_all(fn):
    return mapped(fn, lambda k, _: -(k % 2))


def per_example(fn):
    return mapped(gradient(fn), lambda k, _: None if k else 0)


def pushed(fn):
    return lambda *args: jax.jvp(fn, args, tuple(map(jnp.cos, args)))


def by_last(fn, transform):
    return lambda *args: transform(partial(fn, *args[:-1]))(args[-1])


def hessian(fn):
    """By one factor for each of the first and the last argument, which keeps it small."""

    def scaled(factors, *args):
        args = [factors[0] * args[0], *args[1:]]
        return loss(fn)(*args[:-1], factors[1] * args[-1])

    return partial(jax.hessian(scaled), np.ones(2))


def linearized_and_transposed(fn):
    def run(*args):
        y, linear = jax.linearize(fn, *args)
        return linear(*args), jax.linear_transpose(linear, *args)(y)

    return run


def scanned(fn):
    def run(x, *rest):
        def step(carry, factor):
            return x * jnp.cos(loss(fn)(carry * factor, *rest) / 64), None

        return lax.scan(step, x, jnp.array([0.5, 1.5]))[0]

    return run


def branched(fn):
    return lambda *args: lax.cond(args[0].sum() < 1e9, loss(fn), lambda *_: 0.0, *args)


def looped(fn):
    def run(x, *rest):
        def step(state):
            return state[0] + 1, x * jnp.cos(loss(fn)(state[1], *rest) / 64)

        return lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    return run


def forward(op):
    return op.forward


def backward(op):
    return op.gradient


def recomputed(op):
    return lambda found: Counter(op.gradient) <= found <= Counter(op.gradient) + Counter(op.forward)


def some(op):
    return lambda found: set(op.forward) <= set(found)


# Each transformation, and the kernels that it must leave: their counts, or a test of those.
TRANSFORMATIONS = {
    "jit": (lambda f: f, forward),
    "vmap of the first argument": (over_first, forward),
    "vmap of the last": (over_last, forward),
    "nested vmap": (lambda f: over_last(over_all(f)), forward),
    "grad of jit": (lambda f: gradient(jax.jit(f)), backward),
    "vmap of grad": (per_example, backward),
    "grad of vmap": (lambda f: gradient(over_first(f)), backward),
    "grad of nested vmap": (lambda f: gradient(over_all(over_last(f))), some),
    "jvp": (pushed, some),
    "linearize and transpose": (linearized_and_transposed, some),
    "checkpoint": (lambda f: gradient(jax.checkpoint(f)), recomputed),
    "grad of scan": (lambda f: gradient(scanned(f)), backward),
    "grad of cond": (lambda f: gradient(branched(f)), backward),
    "jvp of while": (lambda f: pushed(looped(f)), some),
    "hessian": (hessian, some),
    "grad of jvp": (lambda f: gradient(pushed(f)), some),
    "third order": (lambda f: by_last(f, lambda g: pushed(gradient(gradient(g)))), some),
}
ON_KERNELS = ["vmap of grad", *(["grad of nested vmap", "grad of scan"] if has_gpu() else [])]


def traced_pair(op, transformation, args):
    """The transformed op and its plain JAX, once the op is seen to keep its kernels."""
    transform, kernels = TRANSFORMATIONS[transformation]
    both = jax.jit(lambda *xs: [transform(f)(*xs) for f in (op.ours, op.plain)], keep_unused=True)
    traced = both.trace(*args)
    found, wanted = kernels_in(traced), kernels(op)
    assert wanted(Counter(found)) if callable(wanted) else found == wanted, found
    return traced


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("name", OPS)
def test_rules(name, transformation, x64):
    args = OPS[name].arrays(SIZE, SIZE, "float64")
    with ck.backend("auto"):
        assert_trees_agree(*interpreted(traced_pair(OPS[name], transformation, args), *args), 1e-10)


@pytest.mark.parametrize("transformation", ON_KERNELS)
@pytest.mark.parametrize("name", OPS)
def test_on_kernels(name, transformation):
    args = OPS[name].arrays(SIZE, SIZE)
    lowered = traced_pair(OPS[name], transformation, args).lower()
    assert "@ck_jax" in lowered.as_text()
    assert_trees_agree(*lowered.compile(UNOPTIMIZED)(*args))


@pytest.mark.parametrize("name", OPS)
def test_eager_calls_and_donation(name):
    op = OPS[name]
    args = op.arrays()
    expected = jax.jit(op.plain)(*args)
    assert_trees_agree(op.ours(*args), expected)
    with jax.disable_jit():
        assert_trees_agree(op.ours(*args), expected)
    if jax.tree.leaves(expected)[0].shape == args[0].shape:
        donated = jnp.array(args[0])
        assert_trees_agree(jax.jit(op.ours, donate_argnums=0)(donated, *args[1:]), expected)
        assert donated.is_deleted()


@pytest.mark.parametrize("name", ["layer_norm", "image_to_column", "gemm"])
def test_eager_gradients(name):
    op = OPS[name]
    args = op.arrays()
    assert_trees_agree(gradient(op.ours)(*args), jax.jit(gradient(op.plain))(*args))


@pytest.mark.parametrize("name", OPS)
def test_x64_mode_leaves_float32_alone(name, x64):
    op = OPS[name]
    results = jax.eval_shape(lambda *xs: (op.ours(*xs), gradient(op.ours)(*xs)), *op.arrays())
    assert {y.dtype.name for y in jax.tree.leaves(results)} == {"float32"}


@pytest.mark.parametrize("name", OPS)
def test_no_op_relies_on_implicit_promotion(name):
    """Where there is no kernel, the flat program's plain JAX form is traced too."""
    op = OPS[name]

    def step(*args):
        results, pull_back = jax.vjp(op.ours, *args)
        return ck.quantize(args[0], jnp.int8), pull_back(results)

    with ck.backend("auto"), jax.numpy_dtype_promotion("strict"):
        lowered = jax.jit(step).trace(*op.arrays()).lower(lowering_platforms=("tpu",))
    assert "@ck_jax" not in lowered.as_text()


@pytest.mark.parametrize("name", OPS)
def test_vmap_over_no_examples(name):
    op = OPS[name]
    x, *rest = op.arrays(SIZE, SIZE)
    in_axes = (0, *[None] * len(rest))
    both = jax.jit(lambda *xs: [gradient(jax.vmap(f, in_axes))(*xs) for f in (op.ours, op.plain)])
    assert_trees_agree(*both(np.zeros((0, *x.shape), x.dtype), *rest))


def test_the_forward_only_functions():
    def narrowed(x, divider):
        q = ck.quantize(x, jnp.int8)
        return q.values, q.scale, ck.saturate_cast(99 * x, jnp.int8), ck.unary_divide(x, divider)

    def transformed(x, dividers):
        step = jax.checkpoint(jax.vmap(narrowed, (1, 0)))
        return lax.map(lambda x: step(x, dividers), x)

    args = random_array((SIZE, N, SIZE, N)), np.int32([3, -7])
    assert len(custom_calls(transformed, *args)) == 3
    actual = jax.jit(transformed)(*args)
    with ck.backend("xla"):
        assert_trees_agree(actual, jax.jit(transformed)(*args))


def test_a_derivative_keeps_the_backend_of_its_op():
    def under(name):
        return jax.jit(jax.grad(loss(ck.backend(name)(ck.layer_norm))))

    x = random_array((N, N))
    with ck.backend("xla"):
        assert kernels_in(under("kernel").trace(x)) == {"norm": 2}
    assert kernels_in(under("xla").trace(x)) == {}


def test_a_plain_call_is_traced_once_for_each_backend_and_option(monkeypatch):
    x, events = random_array((N, N)), []
    ck.rms_norm(x, eps=1)
    listener = lambda event, *_, **__: events.append(event)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        ck.rms_norm(x, eps=1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not events

    ck.rms_norm(x, axis=1)
    with pytest.raises(TypeError, match="axis must be a Python int"):
        ck.rms_norm(x, axis=True)
    monkeypatch.setenv("CK_JAX_BACKEND", "xla")
    assert not custom_calls(partial(ck.rms_norm, eps=1), x)


def test_a_second_derivative_through_a_scan():
    x, weights = random_array((4, 8)), random_array((3, 8, 8), seed=1, scale=0.3)

    def gated(y):
        return jnp.tanh(y) * lax.stop_gradient(jnp.cos(y))

    def second(layer):
        def total(weights):
            return lax.scan(lambda h, w: (layer(h, w), None), x, weights)[0].sum()

        return jax.jit(jax.grad(lambda weights: jnp.square(jax.grad(total)(weights)).sum()))

    fused = partial(ck.gemm, epilogue=gated, precision="highest")
    expected = second(lambda h, w: gated(jnp.matmul(h, w, precision="highest")))(weights)
    if jax.__version_info__ >= (0, 12):
        assert_trees_agree(second(fused)(weights), expected)
        return
    with pytest.raises(ck.UnsupportedError, match=r"gemm: .* in a scan.*backend\('xla'\)"):
        second(fused)(weights)
    with ck.backend("xla"):
        assert_trees_agree(second(fused)(weights), expected)
