"""What the backward computes and keeps, and that `vmap` adds no call."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from norm_oracle import arrays_of, check, check_step, layer, with_gradients
from support import assert_close, custom_calls, emulate, f64, launches, random_array

import ck_jax as ck
from ck_jax._plan.launch import Pointer
from ck_jax._rules import plan_choice

SHAPE = ROWS, N = 9, 96


def _result_shapes_of_last_call(fn, *arguments):
    hlo = jax.jit(fn).lower(*arguments).as_text("hlo")
    results = re.findall(r'= (.*) custom-call\(.*custom_call_target="ck_jax', hlo)[-1]
    return [tuple(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", results)]


@pytest.mark.parametrize("wrt", [(0,), (1,)], ids=["dx", "dgamma"])
def test_only_the_gradients_asked_for_are_computed(wrt):
    arrays = arrays_of(SHAPE, (N,), (N,))
    check_step(layer, *arrays, wrt=wrt)

    step, *arguments = with_gradients(layer, arrays, wrt)
    sizes = list(map(math.prod, _result_shapes_of_last_call(partial(step, ck), *arguments)))
    if wrt == (0,):
        assert sizes == [ROWS * N]
    else:
        assert sizes[0] == N  # the rest, if any, is room for partial sums


def test_gradients_that_are_dropped_are_not_computed():
    def dx(x, gamma, beta):
        return jax.vjp(ck.layer_norm, x, gamma, beta)[1](x)[0]

    assert len(_result_shapes_of_last_call(dx, *arrays_of(SHAPE, (N,), (N,)))) == 1


@pytest.mark.parametrize(
    ("fn", "kept"),
    [
        (lambda x, r, g: ck.layer_norm(x, g, epilogue=jax.nn.gelu), 1),
        (lambda x, r, g: ck.group_norm(x, 4, g, epilogue=jax.nn.silu), 1),
        (lambda x, r, g: ck.rms_norm((x, r), g), 2),
        (lambda x, r, g: ck.rms_norm((x, r), g, return_input=True), 1),
    ],
    ids=["layer", "group", "add", "add, with the sum returned"],
)
def test_the_backward_keeps_only_the_input_and_statistics(fn, kept):
    x, gamma = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 64, 512), (512,)])
    residuals = jax.eval_shape(
        lambda *arrays: jax.tree.leaves(jax.vjp(fn, *arrays)[1]), x, x, gamma
    )
    held = sum(r.size * r.dtype.itemsize for r in residuals)
    assert held <= (kept + 0.05) * x.size * x.dtype.itemsize


@pytest.mark.gpu
def test_a_forward_allocates_nothing_of_its_input_s_size():
    x, gamma = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 4096, 512), (512,)])

    def norms(x, gamma):
        return ck.layer_norm((x, x), gamma, epilogue=jax.nn.gelu), ck.group_norm(x, 32, gamma)

    analysis = jax.jit(norms).lower(x, gamma).compile().memory_analysis()
    assert analysis.temp_size_in_bytes < x.size * x.dtype.itemsize / 8


def _gated(ops, x, gamma, gate):
    return ops.layer_norm(x, gamma, epilogue=lambda y: y * jnp.tanh(gate))


@pytest.mark.parametrize(
    ("in_axes", "shapes"),
    [
        ((1, None, None), [(5, 3, 48), (48,), (5, 1)]),
        ((0, 1, 0), [(3, 5, 48), (48, 3), (3, 5, 1)]),
        ((None, 0, None), [(5, 48), (3, 48), (5, 1)]),
    ],
    ids=["rows", "everything", "an ensemble on one input"],
)
def test_the_gradient_of_vmap_is_one_call_each_way(in_axes, shapes):
    check_step(lambda ops, *a: jax.vmap(partial(_gated, ops), in_axes)(*a), *arrays_of(*shapes))


@pytest.mark.parametrize(
    "norm",
    [layer, lambda ops, x, *p: ops.group_norm(x, 4, *p, batch_ndim=0)],
    ids=["layer", "group"],
)
def test_per_example_gradients_are_one_call_each_way(norm):
    def per_example(ops, x, target, gamma, beta):
        def loss(parameters, x, target):
            return jnp.sum(norm(ops, x, *parameters) * target)

        return jax.vmap(jax.value_and_grad(loss), (None, 0, 0))((gamma, beta), x, target)

    check(per_example, *arrays_of((3, 5, 48), (3, 5, 48), (48,), (48,)), calls=2, condition=4)


def test_nested_vmap_over_a_batch_norm_is_one_call():
    def nested(ops, x, gamma):
        batch_norm = partial(ops.layer_norm, axis=0, return_stats=True)
        return jax.vmap(jax.vmap(batch_norm, (2, None)), (0, 0))(x, gamma)

    check(nested, *arrays_of((2, 11, 8, 3), (2, 1, 8)))


def test_the_derivative_keeps_the_op_s_backend():
    def loss(x):
        with ck.backend("xla"):
            plain = ck.rms_norm(x)
        return jnp.sum(jnp.sin(ck.rms_norm(plain)))

    assert len(custom_calls(jax.grad(loss), *arrays_of(SHAPE))) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_lone_returned_input_is_not_copied_and_its_gradient_is_added_in_the_kernel(dtype):
    norm = partial(ck.rms_norm, return_input=True)

    def step(x, cotangents):
        results, pull_back = jax.vjp(norm, x)
        return results, pull_back(cotangents)

    x = jax.ShapeDtypeStruct(SHAPE, jnp.dtype(dtype))
    assert len(_result_shapes_of_last_call(norm, x)) == 1
    assert len(custom_calls(step, x, (x, x))) == 2
    assert "stablehlo.add" not in jax.jit(step).lower(x, (x, x)).as_text()


@pytest.mark.parametrize("shape", [(5, 512), (301, 200), (3, 37, 64)], ids=str)
def test_a_small_backward_is_one_launch(shape):
    def modulated(ops, x, gamma, beta):
        return ops.layer_norm(x, epilogue=lambda y: y * gamma + beta)

    parameter = (*shape[:-2], 1, shape[-1])
    arrays = arrays_of(shape, parameter, parameter, dtype="bfloat16")
    check_step(modulated, *arrays)

    step, *arguments = with_gradients(modulated, arrays, (0, 1, 2))
    with emulate("gfx942"):
        assert len(launches(partial(step, ck), *arguments)) == 2


def test_the_gradient_of_a_scalar_over_a_symbolic_batch():
    def slope(x, scale):
        return jax.grad(lambda s: ck.elementwise(lambda x, s: x * x * s, x, s).sum())(scale)

    shape = jax.export.symbolic_shape("batch, 300")
    structs = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct((), "float32")
    ours = jax.export.DisabledSafetyCheck.custom_call("ck_jax_elementwise")
    exported = jax.export.export(jax.jit(slope), disabled_checks=[ours])(*structs)
    for batch in (1, 700):
        x = random_array((batch, 300))
        assert_close(exported.call(x, np.float32(2)), (f64(x) ** 2).sum())


def test_a_batch_norm_s_last_launch_reads_the_masked_cotangent_back():
    def block(ops, x, residual):
        return ops.layer_norm(x, axis=(0, 1), epilogue=lambda y: jax.nn.relu(y + residual))

    arrays = arrays_of((4, 4096, 8), (4, 4096, 8), dtype="bfloat16")
    with emulate("gfx90a"), plan_choice.watching() as calls:
        check_step(block, *arrays)
    operation, *problem = calls[-1]
    pointers = (
        x for x in next(operation.plans(*problem)).launches[-1].arguments if type(x) is Pointer
    )
    large = [x.writable for x in pointers if x.buffer.shape == arrays[0].shape]
    assert sorted(large) == [False, False, True]
