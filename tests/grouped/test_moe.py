"""`ck.moe` against the sum over each token's experts."""

from functools import partial

import expert_oracle as plain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from expert_oracle import arrays, assert_agrees, choices, on_gpu, step, swiglu, without_compiling
from support import assert_same_bits, f64, run

import ck_jax as ck

T, D, H, E, TOP = 24, 16, 32, 5, 3
EXPERTS = choices((2, T // 2, TOP), E)
SHAPES = ((2, T // 2, D), (E, D, H), (E, H, D), EXPERTS.shape)


def gated(moe, x, w_gate, w_out, gates, w_up):
    return moe(x, (w_gate, w_up), w_out, EXPERTS, gates, activation=swiglu)


def packed(moe, x, w_in, w_out, gates, add_to):
    def activation(y):
        return swiglu(*jnp.split(y, 2, -1))

    return moe(x, w_in, w_out[:, : H // 2], EXPERTS, gates, activation=activation, add_to=add_to)


def closing_over(moe, x, w_in, w_out, gates, slope):
    return moe(x, w_in, w_out, EXPERTS, gates, activation=lambda y: jnp.tanh(y * slope))


def first_bias(moe, x, w_in, w_out, gates, b_in):
    return moe(x, w_in, w_out, EXPERTS, gates, activation=jax.nn.gelu, b_in=b_in)


def both_biases(moe, x, w_in, w_out, gates, b_in, b_out, add_to):
    biases = {"b_in": (b_in, -b_in), "b_out": b_out}
    return moe(x, (w_in, -w_in), w_out, EXPERTS, gates, activation=swiglu, add_to=add_to, **biases)


def transposed(moe, x, w_in, w_out, gates):
    if moe is plain.moe:
        return moe(x, w_in, w_out, EXPERTS, gates, activation=jnp.tanh)
    return moe(x, w_in.mT, w_out.mT, EXPERTS, gates, activation=jnp.tanh, transpose_w=True)


FORMS = {
    gated: [(E, D, H)],
    packed: [SHAPES[0]],
    closing_over: [(H,)],
    first_bias: [(E, H)],
    both_biases: [(E, H), (E, D), SHAPES[0]],
    transposed: [],
}


def check(form, dtype, **options):
    args = arrays(*SHAPES, *FORMS[form], dtype=dtype)
    ours, theirs = (step(lambda *xs, moe=moe: form(moe, *xs)) for moe in (ck.moe, plain.moe))
    assert_agrees(ours, theirs, *args, **options)


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        (form, dtype) if (form, dtype) == (gated, "bfloat16") else on_gpu(form, dtype)
        for form in FORMS
        for dtype in plain.ERRORS
    ],
)
def test_values_and_gradients(form, dtype):
    check(form, dtype)


@pytest.mark.parametrize(("form", "dtype"), [(packed, "float16"), (both_biases, "float32")])
def test_the_derivative_of_each_form(form, dtype):
    with without_compiling():
        check(form, dtype, calls=0)


def test_the_plain_form():
    with ck.backend("xla"):
        check(first_bias, "float32", calls=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "block"), [("int8", None), ("int4", 32)])
def test_quantized_weights(dtype, block):
    x, w_in, w_out, gates = arrays((T, 64), (E, 64, H), (E, H, 64), (T, TOP), dtype="bfloat16")
    weights = [ck.quantize(w, dtype, axis=1, block=block) for w in (w_in, w_out)]
    stood_for, experts = [f64(w.dequantize()) for w in weights], choices((T, TOP), E)
    ours = step(lambda x, gates: ck.moe(x, *weights, experts, gates, activation=jnp.tanh))
    theirs = step(lambda x, gates: plain.moe(x, *stood_for, experts, gates, activation=jnp.tanh))
    assert_agrees(ours, theirs, x, gates)


def test_transposed_float32_weights_get_float32_gradients():
    def ours(x, w_in, w_out, gates):
        return transposed(partial(ck.moe, dtype=jnp.bfloat16), x, w_in, w_out, gates)

    with without_compiling():
        theirs = step(lambda *xs: transposed(plain.moe, *xs))
        y, gradients = assert_agrees(step(ours), theirs, *arrays(*SHAPES), calls=0, error=0.012)
    assert y.dtype == jnp.bfloat16
    assert (gradients[1] != gradients[1].astype(jnp.bfloat16)).any()


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_number_out_of_range_adds_nothing(has_bias):
    x, w_in, w_out, gates, b_out = arrays((3, D), *SHAPES[1:3], (3, 2), (E, D))
    experts = np.array([[0, E], [-1, 2**31 - 1], [-(2**31), 256]], np.int32)
    gates[experts != 0] = w_in[1:] = w_out[1:] = b_out[1:] = np.nan

    def ours(x, gates):
        bias = b_out if has_bias else None
        return ck.moe(x, w_in, w_out, experts, gates, activation=jnp.exp, b_out=bias)

    with without_compiling(), jax.numpy_rank_promotion("raise"):
        y, (dx, dgates) = run(step(ours), x, gates, calls=0)
    assert np.isfinite([y, dx]).all() and y[0].all() and dgates[0, 0]
    assert not (y[1:].any() or dx[1:].any() or dgates.ravel()[1:].any())


@pytest.mark.parametrize(
    ("backend", "experts"),
    [("references", EXPERTS), ("xla", EXPERTS), ("references", np.full_like(EXPERTS, E))],
    ids=["some", "some in XLA", "all"],
)
def test_numbers_out_of_range_leave_an_activation_s_parameters_alone(backend, experts):
    def layer(moe, x, w_in, w_out, gates, gain, power):
        def activation(g, u):  # NaN at 0, as are all its slopes
            return gain * g / jnp.linalg.norm(g, axis=-1, keepdims=True) * (1 / u**2) ** -power

        return moe(x, (w_in, w_in[::-1]), w_out, experts, gates, activation=activation)

    ours, theirs = (step(partial(layer, moe)) for moe in (ck.moe, plain.moe))
    args = *arrays(*SHAPES, (H,)), np.float32(1.5)
    with without_compiling() if backend == "references" else ck.backend("xla"):
        assert_agrees(ours, theirs, *args, calls=0)


def test_explain_leaves_nothing_of_the_biases_gradients_to_xla():
    args = arrays(*SHAPES, *FORMS[both_biases])
    with without_compiling():
        report = ck.explain(step(partial(both_biases, ck.moe)), *args, arch="gfx942")
    assert "does not fuse" not in str(report)


def test_a_backward_keeps_no_gathered_copy():
    x, w_in, w_out, gates, w_up = arrays(*SHAPES, (E, D, H), dtype="bfloat16")
    _, pull = jax.eval_shape(
        lambda x: jax.vjp(lambda *xs: gated(ck.moe, *xs), x, w_in, w_out, gates, w_up), x
    )
    widths = {saved.shape[-1] for saved in jax.tree.leaves(pull) if T * TOP in saved.shape[:-1]}
    assert H in widths and D not in widths


@pytest.mark.parametrize(("tokens", "top"), [(0, 2), (4, 0)])
def test_empty_inputs(tokens, top):
    args = arrays((tokens, D), *SHAPES[1:3], (tokens, top))

    def ours(x, w_in, w_out, gates):
        return ck.moe(x, w_in, w_out, np.zeros((tokens, top), int), gates, activation=jnp.tanh)

    y, gradients = run(step(ours), *args, calls=0)
    assert y.shape == (tokens, D) and not any(g.any() for g in (y, *gradients))


@pytest.mark.gpu
def test_bits_repeat():
    args = arrays((2048, 256), (8, 256, 384), (8, 384, 256), (2048, 4), (8, 384), dtype="bfloat16")

    def ours(x, w_in, w_out, gates, b_in):
        experts = choices(gates.shape, 8)
        return ck.moe(x, w_in, w_out, experts, gates, activation=jnp.tanh, b_in=b_in)

    fn = jax.jit(step(ours))
    for _ in range(4):
        jax.tree.map(assert_same_bits, fn(*args), fn(*args))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"experts": np.zeros((2, T // 2), int)}, ValueError, r"give experts\[..., None\]"),
        ({"experts": np.zeros(EXPERTS.shape)}, TypeError, "must be an integer array"),
        ({"gates": np.ones((2, T // 2, E))}, ValueError, "the chosen experts only"),
        ({"w_in": np.ones((D, H))}, ValueError, r"must be \(E, K, N\)"),
        ({"w_in": np.ones((E, H, D))}, ValueError, "pass transpose_w=True"),
        ({"w_out": np.ones((E + 1, H, D))}, ValueError, "5 experts and w_out 6"),
        ({"b_in": np.ones(H)}, ValueError, "a row for each expert"),
        ({"add_to": np.ones((T, D))}, ValueError, "must have the result's"),
        ({"activation": None}, TypeError, "must be a function"),
        ({"activation": lambda y: y.sum(0)}, ValueError, r"must give \(rows, hidden\)"),
        ({"activation": lambda y: (y, y)}, TypeError, "must be an array"),
    ],
)
def test_errors(changes, error, message):
    given = dict(zip(("x", "w_in", "w_out", "gates"), arrays(*SHAPES), strict=True))
    with pytest.raises(error, match=message):
        ck.moe(**given | {"experts": EXPERTS, "activation": jnp.tanh} | changes)
