"""Under `fuse`, each spelling of a norm is one kernel each way. Near misses keep their meaning."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr
from norm_spellings import EPS, SPELLINGS, affine, mean
from support import random_array, run
from support.float64 import in_float64

import ck_jax as ck
from ck_jax._engine.anchors import rows_p
from ck_jax._programs.program import REDUCTIONS
from ck_jax._programs.trace import closed_trace
from ck_jax._recognize import norms
from ck_jax._recognize.found import Found

SHAPE = (4, 8, 8, 8)  # equal sizes let a wrong axis pass for the right one


def arguments(dtype=jnp.float32, shape=SHAPE):
    x, ct = (random_array(shape, seed=k) for k in (0, 1))
    g, b = (random_array(shape[-1:], seed=k) for k in (2, 3))
    return (x + 0.5).astype(dtype), g, b, ct.astype(dtype)


def step(fn):
    """Gives the results, and the gradients of the first."""

    def results_and_gradients(x, g, b, cotangent):
        def first_and_rest(*xs):
            first, *rest = jax.tree.leaves(fn(*xs))
            return first, rest

        y, pull, rest = jax.vjp(first_and_rest, x, g, b, has_aux=True)
        return y, rest, pull(cotangent.reshape(y.shape))

    return results_and_gradients


def _leaves(jaxpr):
    for eqn in jaxpr.eqns:
        bodies = [] if "operation" in eqn.params else list(jaxprs_in_params(eqn.params))
        yield from (inner for body in bodies for inner in _leaves(body)) if bodies else [eqn]


def calls_and_passes(fn, dtype):
    """The calls of kernels in a training step, and XLA's steps on arrays of the input's size."""
    x, g = jax.ShapeDtypeStruct((8, 64, 32, 64), dtype), jax.ShapeDtypeStruct((64,), jnp.float32)
    jaxpr = jax.make_jaxpr(step(fn))(x, g, g, x).jaxpr
    eqns = list(_leaves(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))
    passes = [
        eqn.primitive.name
        for eqn in eqns
        if "operation" not in eqn.params and eqn.primitive.name != "reshape"
        if any(v.aval.size > x.size // 4 for v in (*eqn.invars, *eqn.outvars))
    ]
    return [eqn for eqn in eqns if "operation" in eqn.params], passes


def rounds_of_sums(program):
    """How many reductions wait for one another. The moments of a value do not."""
    depths = []
    for node in program.nodes:
        args = node.args[:1] if node.op in REDUCTIONS else node.args
        depths.append(max((depths[k] for k in args), default=0) + (node.op in REDUCTIONS))
    return max(depths)


def slow_steps_by_element(call):
    """The divisions and roots whose values vary along the normalized axes."""
    operation, varies = call.params["operation"], []
    for node in operation.program.nodes:
        shape = () if node.operand is None else call.invars[node.operand].aval.shape
        own = bool(shape) and any(shape[axis] != 1 for axis, _ in operation.row)
        varies.append(own or (node.op not in REDUCTIONS and any(varies[k] for k in node.args)))
    pairs = zip(operation.program.nodes, varies, strict=True)
    return [node.op for node, slow in pairs if slow and re.search("div|sqrt|^pow", node.op)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_one_call_each_way_with_one_round_of_sums(name):
    dtype = jnp.float32 if list(SPELLINGS).index(name) % 3 == 0 else jnp.bfloat16
    calls, passes = calls_and_passes(ck.fuse(SPELLINGS[name]), dtype)
    assert (len(calls), passes) == (2, [])
    assert [rounds_of_sums(call.params["operation"].program) for call in calls] == [1, 1]
    assert [slow_steps_by_element(call) for call in calls] == [[], []]


@pytest.mark.parametrize(
    ("name", "explicit"),
    [
        ("linen_layer", ck.layer_norm),
        ("equinox_layer", ck.layer_norm),
        ("var", ck.layer_norm),
        ("gemma", lambda x, g, b: ck.rms_norm(x, g)),
        ("linen_group_two_pass", lambda x, g, b: ck.group_norm(x, 4, g, b)),
    ],
)
def test_the_backward_reads_no_more_than_that_of_the_explicit_op(name, explicit):
    def bytes_read(fn):
        (_, backward), _ = calls_and_passes(fn, jnp.bfloat16)
        return sum(v.aval.size * v.aval.dtype.itemsize for v in backward.invars)

    assert bytes_read(ck.fuse(SPELLINGS[name])) <= bytes_read(explicit)


def test_a_residual_sum_and_an_activation_join_the_norm():
    def fn(x, g, b):
        return jax.nn.silu(SPELLINGS["linen_group"](x + jnp.tanh(x), g, b))

    calls, passes = calls_and_passes(ck.fuse(fn), jnp.bfloat16)
    assert (len(calls), passes) == (2, [])


def test_a_norm_after_a_sum_over_other_axes_is_a_kernel():
    def fn(x, g, b):
        return SPELLINGS["var"](x * jax.nn.sigmoid(mean(x, (1, 2))), g, b)

    calls, _ = calls_and_passes(ck.fuse(fn), jnp.float32)
    assert [rounds_of_sums(call.params["operation"].program) for call in calls] == [1, 1]


def test_explain_lists_only_what_fuses_with_a_norm():
    (row,) = ck.explain(ck.fuse(SPELLINGS["equinox_rms"]), *arguments()[:3]).rows
    assert (row.op, row.fused) == ("norm", "mul, add")


def assert_like_original(fn, args, tolerance=1e-4):
    """Each element is within `tolerance` of the typical size of its array, or of its own."""
    actual, expected = run(step(ck.fuse(fn)), *args, calls=2), in_float64(step(fn), *args)
    for y, z in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        atol = tolerance * np.median(np.abs(z))
        np.testing.assert_allclose(y.astype(float), z, rtol=tolerance, atol=atol)


@pytest.mark.parametrize(
    "name",
    ["linen_group", "linen_batch_mapped", "equinox_channels_first", "std", "rotated_heads"],
)
def test_values_and_gradients(name):
    assert_like_original(SPELLINGS[name], arguments())


def test_a_16_bit_gradient_is_rounded_once():
    """With the result as its own cotangent, the terms of the input's gradient nearly cancel."""
    norm = SPELLINGS["linen_group"]
    x, g, b, _ = arguments(jnp.bfloat16)
    args = x, np.ones_like(g), np.zeros_like(b)
    args += (norm(*args),)
    actual = run(step(ck.fuse(norm)), *args)[2][0]
    expected = in_float64(step(norm), *args)[2][0]
    np.testing.assert_allclose(actual.astype(float), expected, rtol=2**-7, atol=1e-5)


def scaled(centred, variance):
    return centred * lax.rsqrt(variance + EPS)


def about(centre):
    return lambda x: scaled(x - centre(x), mean((x - centre(x)) ** 2))


def tiled_groups(x):
    """Takes statistics of neighbouring channels, and hands them out in turn."""
    groups = x.reshape(*x.shape[:-1], 4, 2)
    return scaled(x - jnp.tile(groups.mean(-1), 2), jnp.tile(groups.var(-1), 2))


NEAR_MISSES = {
    "mean_of_another_axis": about(lambda x: mean(x, -2)),
    "mean_at_another_axis": about(lambda x: x.mean(-1)[..., None, :]),
    "mean_of_more_axes": about(lambda x: mean(x, (-2, -1))),
    "mean_of_another_array": about(lambda x: mean(jnp.tanh(x))),
    "another_count": about(lambda x: x.sum(-1, keepdims=True) / 9),
    "constant_mean": about(lambda x: lax.stop_gradient(mean(x))),
    "constant_variance": lambda x: scaled(x - mean(x), lax.stop_gradient(x.var(-1, keepdims=True))),
    "uncentred_result": lambda x: scaled(x, x.var(-1, ddof=1, keepdims=True)),
    "one_factor_centred": lambda x: scaled(x, mean((x - mean(x)) * (x - mean(x, 0))) + 9),
    "half_the_mean": lambda x: scaled(x - mean(x), mean(x * x) - (mean(x) / 2) ** 2),
    "one_pass_ddof": lambda x: scaled(x, (x * x).sum(-1, keepdims=True) / 7 - mean(x) ** 2),
    "floor_on_the_variance": lambda x: scaled(x, jnp.maximum(mean(x * x) - mean(x) ** 2, 1)),
    "another_power": lambda x: x * (mean(x * x) + EPS) ** -0.25,
    "root_at_another_axis": lambda x: x / jnp.sqrt(jnp.mean(x * x, -1) + EPS)[..., None, :],
    "tiled_groups": tiled_groups,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_computes_what_it_says(name):
    """It is the rewriting that could go wrong, so this runs that in float64, with no kernel."""

    def rewritten(x):
        function = norms.anchored(Found(closed_trace(NEAR_MISSES[name], x)), {}).function
        anchors = {s: lambda *xs: xs for s in function.steps if s.eqn.primitive is rows_p}
        return function(x, replacing=anchors)[0]

    def both(x, cotangent):
        results = (jax.vjp(fn, x) for fn in (rewritten, NEAR_MISSES[name]))
        return [(y, *pull(cotangent)) for y, pull in results]

    x, *_, cotangent = arguments()
    np.testing.assert_allclose(*in_float64(both, x, cotangent), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["constant_mean", "one_pass_ddof"])
def test_a_near_miss_is_still_a_kernel(name):
    assert_like_original(affine(NEAR_MISSES[name]), arguments())


def test_intermediates_are_still_given_and_differentiated():
    def fn(x, g, b):
        centred = x - mean(x)
        variance = mean(centred**2)
        root = jnp.sqrt(variance + EPS)
        return centred / root * g + b * variance + root * mean(x), centred, variance, root

    assert_like_original(fn, arguments())


def test_a_stored_16_bit_mean_is_the_one_that_is_subtracted():
    def fn(x):
        centre = mean(x)
        centred = (x - centre).astype(jnp.float32)
        return centre, scaled(centred, mean(centred**2))

    x = (random_array((8, 8)) + 64).astype(jnp.bfloat16)
    centre, y = run(ck.fuse(fn), x)
    centred = x.astype(float) - centre.astype(float)
    expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + EPS)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["var", "length"])
def test_odd_rows_give_what_the_original_gives(name):
    x, *rest = arguments(shape=(6, 8))
    x = np.array(x)
    x[0], x[1], x[2, 0], x[3, 0], x[4] = 0, 3, np.inf, np.nan, x[4] * 1e25
    y, _, (dx, *_) = run(step(ck.fuse(SPELLINGS[name])), x, *rest)
    expected, _, (expected_dx, *_) = jax.jit(step(SPELLINGS[name]))(x, *rest)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(dx, expected_dx, rtol=1e-4, atol=1e-5)


def test_second_derivatives():
    x, g, b, ct = arguments(shape=(4, 8))

    def curvature(fn):
        gradient = jax.grad(lambda x, ct: (fn(x, g, b) ** 2 * ct).sum())
        return jax.grad(lambda x, ct: (gradient(x, ct) * ct).sum())

    expected = in_float64(curvature(SPELLINGS["var"]), x, ct)
    actual = run(curvature(ck.fuse(SPELLINGS["var"])), x, ct)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_factor_after_a_norm_need_not_be_its_scale():
    def fn(x, factor):
        return (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-12) * factor

    by_rows = run(ck.fuse(fn), jnp.array([[1.0, -1], [1, -1]]), jnp.array([[2.0], [3]]))
    np.testing.assert_allclose(by_rows, [[2, -2], [3, -3]], rtol=1e-6)
    widened = jax.jit(ck.fuse(fn))(jnp.ones((1, 1)), jnp.array([2.0, 3]))
    np.testing.assert_array_equal(widened, np.zeros((1, 2), np.float32), strict=True)
