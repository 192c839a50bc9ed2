"""`linear_cross_entropy` against float64: its options, its edge cases and its errors."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loss_oracle import assert_step, our_loss, plain_loss, problem, with_gradients
from support import assert_same_bits, f64, gpu_sweep, random_array
from support.float64 import in_float64

import ck_jax as ck

TOKENS, DEPTH, CLASSES = (3, 50), 16, 37  # two chunks, and padding along both axes


def capped(bias):
    return lambda c: 5 * jnp.tanh((c + bias) / 5)


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    gpu_sweep([("bfloat16", "mean")], ("bfloat16", "float32"), ("mean", None)),
)
def test_a_step_runs_in_kernels(dtype, reduction):
    x, w, labels = problem((256,), DEPTH, 64, dtype)
    args = x, w, random_array((64,), seed=3)

    def model(loss, x, w, bias):
        return loss(x, w, labels, epilogue=capped(bias), reduction=reduction)

    step = with_gradients(lambda *xs: model(our_loss, *xs))
    assert_step(model, *args, dtype=dtype)
    report = ck.explain(step, *args)
    assert report.kernel_flops == report.flops == (3 if reduction else 4) * 2 * 256 * DEPTH * 64
    assert not report.fallbacks


# Each takes a bias, a scalar, and a positive value for each token.
OPTIONS = {
    "nothing": lambda bias, scalar, each: {},
    "a bias after a temperature": lambda bias, scalar, each: {"epilogue": lambda c: c / 0.7 + bias},
    "all at once": lambda bias, scalar, each: {
        "epilogue": lambda c: capped(bias)(c * scalar) / each[..., None],
        "weights": each[0],
        "label_smoothing": 0.1,
        "z_loss": 0.05,
    },
    "smoothing of rank one": lambda bias, scalar, each: {
        "epilogue": lambda c: (c + bias) * np.linspace(0.5, 2, CLASSES, dtype="float32"),
        "weights": each,
        "label_smoothing": 0.4,
    },
    "smoothing under a cap": lambda bias, scalar, each: {
        "epilogue": capped(bias),
        "label_smoothing": 0.4,
    },
    "weights and z": lambda bias, scalar, each: {"weights": each, "z_loss": scalar**2},
    "rules and positions": lambda bias, scalar, each: {
        "epilogue": lambda c: jnp.where(
            jnp.arange(CLASSES) == jnp.arange(50)[:, None], -9, jax.nn.softplus(c + bias)
        )
    },
    "not pointwise": lambda bias, scalar, each: {"epilogue": lambda c: c * c.mean(-1)[..., None]},
}
DTYPES = ("bfloat16", "float16", "float32")
EVERYWHERE = [
    ("all at once", "float32", None),
    ("rules and positions", "bfloat16", "mean"),
    ("smoothing of rank one", "bfloat16", "mean"),
    ("smoothing of rank one", "float16", "mean"),
]


def check_options(name, dtype, reduction):
    transpose_w = len(name) % 2 == 1
    x, w, labels = problem(TOKENS, DEPTH, CLASSES, dtype, transpose_w)
    others = random_array((CLASSES,), seed=3), np.float32(0.8), abs(random_array(TOKENS)) + 0.5

    def model(loss, x, w, *others):
        options = OPTIONS[name](*others)
        return loss(x, w, labels, transpose_w=transpose_w, reduction=reduction, **options)

    assert_step(model, x, w, *others, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "reduction"), gpu_sweep(EVERYWHERE, [*OPTIONS][:-1], DTYPES, ("mean", None))
)
def test_options(references, name, dtype, reduction):
    check_options(name, dtype, reduction)


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [("bfloat16", "mean"), ("bfloat16", None), ("float16", None), ("float32", "mean")],
)
def test_every_launch_of_a_step_is_planned_for_sm_90(dtype, reduction, requested):
    x, w, labels = problem(TOKENS, DEPTH, CLASSES, dtype)

    def model(x, w, *others):
        return our_loss(x, w, labels, reduction=reduction, **OPTIONS["all at once"](*others))

    others = np.ones(CLASSES, "f4"), np.float32(1), np.ones(TOKENS, "f4")
    with ck.backend("kernel", arch="sm_90"):
        jax.jit(with_gradients(model)).trace(x, w, *others).lower(lowering_platforms=("cuda",))
    assert any("kernels/gemm" in source for source in requested)


@pytest.mark.parametrize(
    ("name", "loops"),
    [
        ("nothing", "while scan"),
        ("smoothing of rank one", "while scan"),
        ("smoothing under a cap", "scan cond scan"),
    ],
)
def test_no_condition_makes_the_host_wait_for_each_chunk(name, loops):
    x, w, labels = problem(TOKENS, DEPTH, CLASSES, "bfloat16")

    def loss(x, w, bias):
        return our_loss(x, w, labels, **OPTIONS[name](bias, 1, 1))

    text = str(jax.make_jaxpr(jax.grad(loss, (0, 1, 2)))(x, w, np.ones(CLASSES, "f4")))
    assert re.findall(r" (while|scan|cond)\[", text) == loops.split()


@pytest.mark.parametrize(("tokens", "chunks"), [(2048, []), (4096, ["1"]), (2**17, ["32"])])
def test_a_gpu_s_small_loss_takes_one_chunk_or_goes_to_xla(tokens, chunks, monkeypatch):
    monkeypatch.undo()  # of chunks_of_any_size
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(tokens, 64), (64, 2000)])
    with ck.backend("auto", arch="sm_90"):
        text = str(jax.make_jaxpr(ck.linear_cross_entropy)(x, w, np.zeros(tokens, "int32")))
    assert re.findall(r"length=(\d+)", text) == chunks


def test_a_smoothed_loss_with_a_huge_bias_takes_its_mean_about_the_shifts(references):
    x, w, labels = problem((6,), DEPTH, CLASSES, "bfloat16")

    def loss(w):
        return our_loss(x, w, labels, epilogue=lambda c: (c - 1e30) * 1.3, label_smoothing=0.1)

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(loss))(w)[0], np.log(CLASSES), rtol=1e-6)


def test_any_other_epilogue_gets_all_logits_and_explain_says_so(monkeypatch):
    monkeypatch.setattr("ck_jax._ops.loss.api._FEW_LOGITS", 0)
    x, w, labels = problem(TOKENS, DEPTH, CLASSES)
    with ck.backend("auto"):
        check_options("not pointwise", "float32", "mean")
        report = ck.explain(lambda: our_loss(x, w, labels, **OPTIONS["not pointwise"](0, 0, 0)))
    assert "computed all at once" in report.advice[0]


@pytest.mark.gpu
def test_float64(references, x64):
    x, w, labels = problem((20,), DEPTH, CLASSES, "float64")
    loss, _ = assert_step(lambda loss, x, w: loss(x, w, labels), x, w, dtype="float64")
    assert loss.dtype == np.float64


@pytest.mark.parametrize(("dtype",), gpu_sweep([("bfloat16",)], ("bfloat16", "float32")))
def test_known_values(references, dtype):
    def step(x, w, labels, cotangent, **options):
        x, w, labels = jnp.asarray(x, dtype), jnp.asarray(w, dtype), jnp.asarray(labels)

        @jax.jit
        def both(w):
            loss, pull = jax.vjp(lambda w: our_loss(x, w, labels, **options), w)
            return loss, pull(jnp.asarray(cotangent, "float32"))[0][0]

        return f64(both(w))

    ones, zeros, tolerance = np.ones((3, 1)), np.zeros((1, 4)), 1e-6 if dtype == "float32" else 4e-3
    losses, dw = step(ones, zeros, [0, 1, 3], [0, 2, 3], reduction=None)
    np.testing.assert_allclose(losses, [1.386294] * 3, rtol=1e-6)
    np.testing.assert_allclose(dw, [1.25, -0.75, 1.25, -1.75], atol=tolerance)
    for cotangent, reduction in (([1, 1, 1], None), (1, "sum")):
        _, dw = step(ones, zeros, [-100, 1, -100], cotangent, reduction=reduction)
        np.testing.assert_allclose(dw, [0.25, -0.75, 0.25, 0.25], atol=tolerance)
    loss, dw = step([[1]], [[math.log(3), 0]], [0], 1, label_smoothing=0.2)
    np.testing.assert_allclose([loss, *dw], [0.397543, -0.15, 0.15], atol=tolerance)
    loss, dw = step(ones, zeros, [-1, -1, -1], 1)
    np.testing.assert_array_equal([loss, *dw], 0)
    loss, dw = step([[2.0**20]], [[2.0**20] * 2], [1], 2.0**-20)
    np.testing.assert_allclose([loss, *dw], [math.log(2), 0.5, -0.5], atol=tolerance)


def test_a_label_beyond_the_vocabulary_gives_nan(references):
    x, w, _ = problem((3,), DEPTH, CLASSES, "bfloat16")
    losses = our_loss(x, w, np.uint32([CLASSES, 2**32 - 1, 5]), reduction=None)
    np.testing.assert_array_equal(np.isnan(losses), [True, True, False])
    assert np.isnan(our_loss(x, w, np.int8([1, 2, CLASSES])))


def assert_near_float64(model, x, w):
    """As `assert_step`, whose tolerances would grow with a mask's size, and take long to find."""
    results = jax.jit(with_gradients(lambda *xs: model(our_loss, *xs)))(x, w)
    expected = in_float64(with_gradients(lambda *xs: model(plain_loss, *xs)), x, w)
    np.testing.assert_allclose(results[0], expected[0], rtol=1e-4)
    for y, z in zip(results[1], expected[1], strict=True):
        np.testing.assert_allclose(f64(y), z, rtol=2**-6, atol=2**-5 * z[z != 0].std())


def test_float16_logits_far_apart_under_weights_far_apart(references):
    x, w, labels = problem((40,), DEPTH, CLASSES, "float16")
    bias, weights = np.zeros(CLASSES, "f4"), 2.0 ** -np.arange(40, dtype="f4")
    bias[CLASSES // 2], bias[:3] = -300, (-np.inf, -20, 5)
    labels = np.where(labels == 0, 1, labels)

    def model(loss, x, w):
        return loss(x, w, labels, epilogue=lambda c: c + bias, weights=weights, dtype="float16")

    dx = jax.jit(jax.grad(lambda x: model(our_loss, x, w)))(x.astype("f4"))
    plain = jax.grad(
        lambda x: plain_loss(x, w, labels, epilogue=lambda c: c + bias, weights=weights)
    )
    scales = weights[:, None] / weights[labels >= 0].sum()  # every token's gradient is as exact
    np.testing.assert_allclose(dx / scales, in_float64(plain, x) / scales, atol=2**-9)


@pytest.mark.parametrize(("reduction",), gpu_sweep([("mean",)], ("mean", None)))
def test_logits_far_apart_and_masked(references, reduction):
    """The middle logit says nothing of a row's maximum, and an ignored row has nothing but -inf."""
    x, w, labels = problem((40,), DEPTH, CLASSES, "bfloat16")
    labels[:5] = 3, 4, 5, 6, -1
    offsets = np.zeros((40, CLASSES), np.float32)
    offsets[0, 18], offsets[1], offsets[2, 9], offsets[3, 15:20] = -300, -200, 150, -np.inf

    def model(loss, x, w):
        mask = np.where(np.arange(40)[:, None] == 4, -np.inf if loss is our_loss else 0, offsets)
        return loss(x, w, labels, epilogue=lambda c: c + mask, reduction=reduction)

    assert_near_float64(model, x, w)


@pytest.mark.parametrize(
    ("backend", "dtype", "reduction"),
    gpu_sweep(
        [("auto", "bfloat16", "sum"), ("auto", "float32", None), ("xla", "float32", None)],
        ("auto", "xla"),
        DTYPES,
        ("sum", None),
    ),
)
def test_an_offset_of_a_whole_row_does_not_change_a_smoothed_loss(
    references, backend, dtype, reduction
):
    """The products are small integers, so float32 holds the logits exactly, or else only 0."""
    x, w, labels = problem((6,), DEPTH, CLASSES)
    x, w, labels = np.round(x), np.round(w), abs(labels)
    offsets = np.float32([0, 1e5, -1e7, -1e10, 1e30, np.finfo("float32").min])[:, None]
    options = {"label_smoothing": 0.1, "reduction": reduction}

    def ours(x, w):
        return our_loss(x, w, labels, epilogue=lambda c: c + offsets, dtype=dtype, **options)

    def plain(x, w):
        return plain_loss(x, w, labels, epilogue=lambda c: c * (abs(offsets) < 1e8), **options)

    with ck.backend(backend) if backend == "xla" else contextlib.nullcontext():
        losses = jax.jit(with_gradients(ours))(x, w)[0]
    np.testing.assert_allclose(losses, in_float64(plain, x, w), rtol=2e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", None])
def test_a_huge_mask_under_a_temperature(reduction):
    """Whole tiles hold the mask. Fused with a subtraction, its product would not cancel."""
    x, w, labels = problem((40,), DEPTH, 1024, "bfloat16")
    labels = np.where(np.arange(40) == 0, -1, labels % 100)

    def model(loss, x, w):
        is_ignored = (labels[:, None] < 0) & (loss is our_loss)  # XLA's own code overflows there
        offsets = np.float32(np.where((np.arange(1024) >= 100) | is_ignored, -1e30, 0))
        return loss(x, w, labels, epilogue=lambda c: (c + offsets) * 1.3, reduction=reduction)

    assert_near_float64(model, x, w)


@pytest.mark.parametrize(("dtype", "weight"), [("float16", 2.0**-30), ("bfloat16", 2.0**-100)])
def test_tiny_weights_under_a_large_cotangent_keep_their_gradients(references, dtype, weight):
    x, w, labels = problem((40,), DEPTH, CLASSES, dtype)
    assert_step(
        lambda loss, x, w: loss(x, w, labels, weights=weight, reduction="sum") / weight,
        *(x, w),
        dtype=dtype,
    )


@pytest.mark.gpu
def test_a_float32_weight_gets_an_unrounded_gradient(references):
    x, w, labels = problem(TOKENS, DEPTH, CLASSES)
    dw = jax.grad(our_loss, 1)(x, w, labels, dtype="bfloat16")
    rounded = jax.grad(our_loss, 1)(x.astype("bfloat16"), w.astype("bfloat16"), labels)
    assert_same_bits(dw.astype("bfloat16"), rounded)
    assert (dw != rounded).mean() > 0.9


@pytest.mark.parametrize(("tokens", "depth"), [((0, 3), 4), ((2,), 0), ((), 4)])
def test_empty_inputs_and_a_single_token(references, tokens, depth):
    x, w, labels = jnp.zeros((*tokens, depth)), jnp.ones((depth, 5)), jnp.zeros(tokens, "int32")
    loss, gradients = jax.jit(jax.value_and_grad(our_loss, (0, 1)))(x, w, labels)
    np.testing.assert_allclose(loss, math.log(5) if labels.size else 0, rtol=1e-6)
    np.testing.assert_array_equal(gradients[1], 0 * w)
    assert our_loss(x, w, labels, reduction=None).shape == tokens


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": np.zeros(4)}, TypeError, "class as an integer"),
        ({"labels": np.zeros((4, 1), int)}, ValueError, "one label for each row"),
        ({"w": np.ones((5, 3))}, ValueError, "transpose_w=True"),
        ({"w": np.ones((2, 3, 5))}, ValueError, r"give \(\.\.\., D\) and \(D, V\)"),
        ({"w": np.ones((3, 5), "int8")}, TypeError, "16 bits or more"),
        ({"x": ck.Quantized(np.ones((2, 3), "int8"), 1.0)}, TypeError, "dequantize"),
        ({"weights": np.ones(5)}, ValueError, "weight by class"),
        ({"reduction": "none"}, ValueError, "'mean', 'sum' or None"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1"),
        ({"z_loss": np.ones(4)}, TypeError, "one number"),
        ({"epilogue": lambda c: c.sum(-1)}, ValueError, "must return the logits"),
        ({"epilogue": lambda c: (c, c)}, TypeError, "must be an array"),
    ],
)
def test_errors(changes, error, message):
    given = {"x": np.ones((4, 3)), "w": np.ones((3, 5)), "labels": np.zeros(4, int)}
    with pytest.raises(error, match=message):
        ck.linear_cross_entropy(**given | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["sum", None])
def test_more_than_two_to_the_31_logits(reduction):
    """The tokens are 64 different ones, repeated, so that the oracle stays small."""
    repeats, (x, w, labels) = 520, problem((64,), 64, 65537, "bfloat16")

    def model(loss, x, w):
        if loss is not our_loss:
            return loss(x, w, labels, reduction="sum") * repeats
        many = jnp.tile(x.astype("float32"), (repeats, 1)), w, np.tile(labels, repeats)
        return loss(*many, reduction=reduction, dtype="bfloat16").sum()

    assert repeats * 64 * 65537 > 2**31
    assert_near_float64(model, x, w)
