"""`conv` and `conv_transpose` against float64 loops, on kernels and in XLA."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_oracle import Case, assert_passes
from hypothesis import strategies as st
from jax import lax
from support import assert_close, f64, has_gpu, random_array, references_for_kernels, run
from support.float64 import assert_like_float64, in_float64

import ck_jax as ck

SMALL = Case.of((2, 5, 6, 4), (3, 2), 6, strides=(2, 1), padding=((1, 1), (0, 1)))


@pytest.fixture
def references():
    """The whole engine runs, and then XLA computes each kernel's results."""
    with ck.backend("auto"), references_for_kernels():
        yield


@st.composite
def cases(draw, channels=(1, 2, 3)):
    rank = draw(st.integers(1, 3))

    def per_axis(values):
        return draw(st.tuples(*[values] * rank))

    groups = draw(st.sampled_from([1, 1, 2, 8]))
    inputs, outputs = (groups * draw(st.sampled_from(channels)) for _ in range(2))
    return Case(
        (draw(st.integers(1, 3)), *per_axis(st.integers(1, 16 // rank + 2)), inputs),
        per_axis(st.integers(1, 5 - rank)),
        outputs,
        per_axis(st.integers(1, 3)),
        per_axis(st.integers(1, 2)),
        per_axis(st.tuples(*[st.integers(-2, 4)] * 2)),
        groups,
    )


@hypothesis.settings(max_examples=12 if has_gpu() else 3, phases=[hypothesis.Phase.generate])
@hypothesis.given(cases((3, 1, 8, 24, 64)), st.sampled_from(["bfloat16", "float32", "float16"]))
def test_any_geometry_on_kernels(case, dtype):
    hypothesis.assume(0 not in case.output and np.prod(case.window) > 1)
    assert_passes(case, dtype)


@hypothesis.settings(max_examples=20, phases=[hypothesis.Phase.generate])
@hypothesis.given(cases((3, 1, 40)))
def test_any_geometry_on_the_cpu_s_kernels(case):
    hypothesis.assume(0 not in case.output and np.prod(case.window) > 1)
    with jax.default_device(jax.devices("cpu")[0]), ck.backend("kernel"):
        assert_passes(case)


@hypothesis.settings(max_examples=8)
@hypothesis.given(cases(), st.sampled_from(["auto", "xla"]))
def test_any_geometry_in_xla(case, backend):
    with ck.backend(backend), references_for_kernels():
        assert_passes(case, calls=0)


@pytest.mark.parametrize("backend", [None, "xla"])
@pytest.mark.parametrize(
    ("width", "taps", "gradient"), [(7, [1, 2, 3], [1, 2, 4, 2, 4, 2, 3]), (4, [5], [5, 0, 5, 0])]
)
def test_a_strided_gradient_fills_every_pixel(width, taps, gradient, backend):
    def pulled(image, dirty):
        conv = functools.partial(ck.conv, kernel=np.float32(taps)[:, None, None], strides=2)
        return jax.grad(lambda x: (ck.backend(backend)(conv) if backend else conv)(x).sum())(image)

    image = np.ones((width, 1), np.float32)
    reusing = jax.jit(pulled, donate_argnums=1, keep_unused=True)
    assert reusing(image, jnp.full_like(image, np.nan)).ravel().tolist() == gradient


def test_padding_that_crops_all_but_one_pixel():
    image = np.arange(1, 13, dtype=np.float32).reshape(2, 6, 1)

    def cropped(x):
        return ck.conv(x, np.ones((1, 1, 1, 1), np.float32), padding=[0, (-5, 1)])[..., 0]

    assert run(cropped, image, calls=1).tolist() == [[6, 0], [12, 0]]
    assert run(ck.backend("xla")(cropped), image, calls=0).tolist() == [[6, 0], [12, 0]]


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((2, 0), (1, 5)), ((-1, 2), (0, -1))])
@pytest.mark.parametrize(("strides", "dilation"), [((2, 4), (1, 1)), ((1, 3), (2, 2))])
def test_conv_transpose_is_that_of_lax(padding, strides, dilation, references):
    def ours(x, w):
        options = {"strides": strides, "dilation": dilation, "padding": padding}
        return ck.conv_transpose(x, w, **options, precision="highest")

    def plain(x, w):
        if isinstance(padding, str):
            return lax.conv_transpose(x, w, strides, padding, dilation)
        spread = Case.of((), (3, 2), 0, dilation=dilation, padding=padding)
        gaps = [(0, 0, 0), *((0, 0, stride - 1) for stride in strides), (0, 0, 0)]
        return spread.plain(lax.pad(x, 0.0, gaps), w)

    def step(fn, x, w):
        y, pull = jax.vjp(fn, x, w)
        return y, *pull(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    args = random_array((2, 4, 3, 2)), random_array((3, 2, 2, 3), seed=1)
    actual = run(functools.partial(step, ours), *args, calls=0)
    for y, z in zip(actual, in_float64(functools.partial(step, plain), *args), strict=True):
        assert_close(y, z, atol=1e-5)


def with_gradients(fn):
    def step(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(jnp.sin(y))

    return step


def test_an_epilogue_has_gradients_for_what_it_closes_over():
    def block(conv, x, w, bias, time, skip):
        return conv(x, w, lambda y: jax.nn.silu(y + bias + time[:, None, None]) + skip)

    ours = functools.partial(
        block, lambda x, w, f: SMALL.conv(x, w, epilogue=f, precision="highest")
    )
    plain = functools.partial(block, lambda x, w, f: f(SMALL.plain(x, w)))
    args = *SMALL.arrays()[:2], *(random_array(s, seed=3) for s in ((6,), (2, 6), SMALL.output))
    assert_like_float64(
        run(with_gradients(ours), *args, calls=4), with_gradients(plain), *args, error=2e-6
    )


@pytest.mark.parametrize("op", [ck.conv, ck.conv_transpose])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_channels_first_gives_the_same_values(op, batch, references):
    def first(x, w, bias):
        options = {"channels_first": True, "epilogue": lambda y: jnp.tanh(y + bias[:, None, None])}
        y = op(jnp.moveaxis(x, -1, -3), w.transpose(3, 2, 0, 1), strides=2, **options)
        return jnp.moveaxis(y, -3, -1)

    def last(x, w, bias):
        return op(x, w, strides=2, epilogue=lambda y: jnp.tanh(y + bias))

    args = [random_array(shape, scale=0.3) for shape in ((*batch, 5, 6, 3), (2, 3, 3, 4), (4,))]
    with jax.default_matmul_precision("highest"):
        results = (jax.tree.leaves(jax.jit(with_gradients(fn))(*args)) for fn in (first, last))
        for y, z in zip(*results, strict=True):
            assert_close(y, z, atol=1e-5)


def test_channels_first_is_a_kernel_too():
    x, w, _ = SMALL.arrays()
    conv = functools.partial(SMALL.conv, channels_first=True, precision="highest")
    y = run(conv, x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), calls=1)
    assert_close(y.transpose(0, 2, 3, 1), SMALL.passes(*SMALL.arrays())[0])


@pytest.mark.parametrize(
    "case",
    [
        Case.of((0, 5, 2), (2,), 3),
        Case.of((2, 0, 2), (2,), 3, padding=2),
        Case.of((2, 5, 0), (2,), 3),
        Case.of((2, 5, 2), (2,), 0),
        Case.of((2, 2, 2), (4,), 3),
    ],
    ids=["images", "pixels", "channels", "features", "windows"],
)
def test_none_of_something(case):
    assert_passes(case, calls=0)
    x, w, _ = case.arrays()
    assert np.array_equal(case.conv(x, w, epilogue=jnp.exp), np.ones(case.output))


@pytest.mark.parametrize(
    ("image", "kernel", "options", "result"),
    [
        ("bfloat16", "float32", {}, "bfloat16"),
        ("float32", "float32", {"dtype": "bfloat16", "out_dtype": "float32"}, "float32"),
        ("float8_e4m3fn", "float8_e5m2", {}, "float32"),
        ("float16", "int8", {}, "float16"),
        ("int8", "int8", {}, "int32"),
    ],
)
def test_types_follow_gemm(image, kernel, options, result, references):
    x, w = SMALL.arrays(image)[0], SMALL.arrays(kernel)[1]
    y = SMALL.conv(x, w, **options, precision="highest")
    assert y.dtype == result == ck.gemm(x, w[0, 0], **options).dtype
    factors = [f64(v.astype(options.get("dtype", v.dtype))) for v in (x, w)]
    zeros = np.zeros(SMALL.output)
    expected, size = (SMALL.passes(*xs, zeros)[0] for xs in (factors, map(abs, factors)))
    assert_close(y, expected, magnitude=size)


def test_int8_is_exact_when_transposed_too(references):
    x, w = random_array((2, 3, 4, 5), "int8"), random_array((3, 2, 5, 2), "int8", 1)
    expected = in_float64(lambda x, w: lax.conv_transpose(x, w, (2, 3), "SAME"), x, w)
    assert np.array_equal(ck.conv_transpose(x, w, strides=(2, 3), padding="SAME"), expected)


def test_a_float16_cotangent_may_leave_the_type_s_range(references):
    x, w = np.full((1, 4, 2), 2**-10, np.float16), np.full((2, 2, 2), 2**-10, np.float16)

    def total(x, w):
        return ck.conv(x, w, epilogue=lambda y: 2.0**18 * jnp.sin(y), out_dtype="float32").sum()

    by_image, by_kernel = jax.jit(jax.grad(total, (0, 1)))(x, w)
    assert by_image[0, :, 0].tolist() == [512, 1024, 1024, 512]
    assert np.array_equal(by_kernel, np.full(w.shape, 768))


@pytest.mark.parametrize(
    ("image", "kernel", "options", "message"),
    [
        ((2, 8, 8, 3), (16, 3, 5, 5), {}, r"shape \(kH, kW, C / groups, N\) for an image of shape"),
        ((2, 3, 8, 8), (16, 3, 5, 5), {}, "would fit channels_first=True"),
        ((8, 8, 3), (3, 3, 3, 4), {"channels_first": True}, r"\(N, C / groups, kH, kW\)"),
        ((9, 6), (3, 1, 6), {}, "would fit groups=6"),
        ((9, 6), (3, 3, 5), {"groups": 2}, "groups must divide N"),
        ((9, 6), (3, 6, 6), {"groups": 0}, "groups must be at least 1"),
        ((9, 6), (6, 4), {}, r"\(\*window, C / groups, N\), with a window of 1, 2 or 3 axes"),
        ((8, 8), (3, 3, 1, 4), {}, "A single channel needs an axis of size 1"),
        ((9, 6), (0, 6, 4), {}, "needs a tap along each axis"),
        ((9, 6), (3, 6, 4), {"strides": (1, 2)}, "one entry for each of the window's 1 axes"),
        ((9, 6), (3, 6, 4), {"padding": "CAUSAL"}, "padding must be 'VALID', 'SAME'"),
    ],
)
def test_errors_name_the_expected_layout(image, kernel, options, message):
    with pytest.raises(ValueError, match=message):
        ck.conv(np.ones(image, np.float32), np.ones(kernel, np.float32), **options)


def test_explain_names_each_pass():
    step = jax.grad(lambda x, w: jnp.sin(SMALL.conv(x, w)).sum(), (0, 1))
    with ck.backend("auto"):
        rows = ck.explain(step, *SMALL.arrays()[:2], arch="cpu").rows
    flops = 2 * np.prod(SMALL.output) * np.prod(SMALL.kernel[:-1])
    assert {row.op: (row.types, row.flops) for row in rows} == {
        "conv": ("f32[2,5,6,4], f32[3,2,4,6]", flops),
        "conv_transpose": ("f32[2,3,6,6], f32[3,2,4,6]", flops),
        "conv_weights": ("f32[2,5,6,4], f32[2,3,6,6]", flops),
    }


def test_other_errors():
    x, w = np.ones((9, 6), np.float32), np.ones((3, 6, 4), np.float32)
    with pytest.raises(ValueError, match=r"kernel must have the shape \(kW, C, N\)"):
        ck.conv_transpose(x, w.mT)
    with pytest.raises(ValueError, match="padding must be"):
        ck.conv_transpose(x, w, padding="FULL")
    with pytest.raises(TypeError, match="Dequantize it"):
        ck.conv(x, ck.Quantized(w.astype(np.int8), np.float32(1)))
    with pytest.raises(TypeError, match="Cannot multiply image of int32"):
        ck.conv(x.astype(np.int32), w)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), np.float32)
    with pytest.raises(ValueError, match="only the batch axes"):
        jax.eval_shape(ck.conv, symbolic, w)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (64, 64), (4, 1)])
def test_an_image_of_more_than_two_billion_elements(channels, groups):
    """Its rows repeat with an odd period, so every element has its twin in a small image."""
    period, width = 7, 4096
    periods = 2**31 // (period * width * channels) + 2
    small = Case.of((1, 3 * period, width, channels), (3, 3), channels, padding=1, groups=groups)
    x, w, dy = (np.round(v).astype(jnp.bfloat16) for v in small.arrays())
    x, dy = (np.tile(v[:, :period], (1, 3, 1, 1)) for v in (x, dy))
    y, dx, dw = small.passes(x, w, dy)
    shorter = Case.of((1, 2 * period, width, channels), (3, 3), channels, padding=1, groups=groups)
    of_a_period = dw - shorter.passes(x[:, period:], w, dy[:, period:])[2]

    def large(v):
        return jax.jit(lambda v: jnp.tile(v[:, :period], (1, periods, 1, 1)))(v)

    @jax.jit
    def agrees(actual, expected):
        first, *_, last = rounded = expected.astype(actual.dtype).reshape(3, period, -1)
        actual = actual.reshape(periods, period, -1)
        return (
            (actual[0] == first).all()
            & (actual[1:-1] == rounded[1]).all()
            & (actual[-1] == last).all()
        )

    def pulled(argument, x, w, dy):
        return jax.vjp(functools.partial(small.conv, dtype=jnp.bfloat16), x, w)[1](dy)[argument]

    image = large(x)
    assert image.size > 2**31
    assert agrees(jax.jit(small.conv)(image, w), np.float32(y))
    cotangent, gradient = large(dy), jax.jit(pulled, static_argnums=0)
    actual = gradient(1, image, w.astype(np.float32), cotangent)
    assert_close(
        actual, dw + (periods - 3) * of_a_period, atol=1e-3 * periods * (period * width) ** 0.5
    )
    image.delete()
    by_image = jax.jit(lambda dy: pulled(0, jnp.zeros_like(dy), w, dy))
    assert agrees(by_image(cotangent), np.float32(dx))
