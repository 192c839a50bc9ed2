"""`ck.einsum` and `ck.dot_general` give the values, gradients and types that JAX's own do."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from einsum_oracle import Case
from jax import lax
from support import assert_close, f64, random_array, run

import ck_jax as ck


def check(case, dtype="float32", contraction=None, **expected):
    """Compares the result and the four gradients with the oracle."""
    shapes = (case.result_shape, *case.shapes)
    args = [random_array(shape, dtype, seed, scale=0.5) for seed, shape in enumerate(shapes)]

    def by_subscripts(a, b, epilogue):
        return ck.einsum(case.subscripts, a, b, epilogue=epilogue, precision="highest")

    def forward(a, b, scale, bias):
        return (contraction or by_subscripts)(a, b, case.epilogue(scale, bias))

    def step(cotangent, *inputs):
        y, pull = jax.vjp(forward, *inputs)
        return [y, *pull(cotangent)]

    actual = run(step, *args, **expected) if expected else jax.jit(step)(*args)
    for k, (y, exact, size) in enumerate(zip(actual, *case.oracle(*args), strict=True)):
        assert y.dtype == dtype
        # A backward's GEMMs take the cotangent, and its slopes, in the operands' type.
        rounding = float(jnp.finfo(dtype).eps) * size if k else 0
        assert_close(y, exact, magnitude=size, atol=rounding, what=f"{case}, array {k}")


@pytest.fixture
def in_xla(x64):
    """Under "auto" so small a GEMM is split as ever, but has no kernel to compile."""
    with ck.backend("auto"), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("seed", range(28))
def test_random_contractions(in_xla, seed):
    check(Case.draw(random.Random(seed)), "float64")


@pytest.mark.parametrize("seed", range(8))
def test_random_dimension_numbers(in_xla, seed):
    rng = random.Random(seed)
    batch, summed, rows, columns = (
        list(pool[: rng.randint(0, 2)]) for pool in ["ab", "cd", "ef", "gh"]
    )
    a, b = (rng.sample(own, len(own)) for own in (batch + summed + rows, batch + summed + columns))
    result = batch + [x for x in a + b if x in rows + columns]
    numbers = [[[term.index(x) for x in some] for term in (a, b)] for some in (summed, batch)]
    subscripts = "{},{}->{}".format(*map("".join, (a, b, result)))
    sizes = {label: rng.choice((2, 3, 3)) for label in "abcdefgh"}
    case = Case.of(subscripts, result[-1:], result[-2:], "tanh", **sizes)
    check(case, "float64", lambda x, y, f: ck.dot_general(x, y, numbers, epilogue=f))


SIZES = {"b": 2, "t": 5, "s": 6, "d": 16, "h": 3, "k": 8}
KERNELS = {
    "into heads": (Case.of("btd,dhk->bthk", "h", "k", "tanh", **SIZES), "bfloat16", 4),
    "in float16": (Case.of("btd,dhk->bthk", "h", "k", "tanh", **SIZES), "float16", 4),
    "out of heads": (Case.of("bthk,hkd->btd", "", "d", **SIZES), "float32", 4),
    "heads first": (Case.of("btd,hdk->bhtk", "h", "hk", "relu", **SIZES), "float32", 4),
    "swapped": (Case.of("hkd,btd->bthk", "tk", "hk", "tanh", **SIZES), "float32", 4),
    "transposed": (Case.of("bhts,bshk->bthk", "k", "hk", "tanh", **SIZES), "float32", 4),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels(name):
    case, dtype, calls = KERNELS[name]
    check(case, dtype, calls=calls)


SUBSCRIPTS = [
    ("ij,jk", (2, 3), (3, 4)),
    ("kj,jA", (2, 3), (3, 4)),
    (" i j , j k -> k i ", (2, 3), (3, 4)),
    ("...ij,...jk", (5, 1, 2, 3), (4, 3, 2)),
    ("i...j,j...->...i", (2, 4, 5, 3), (3, 5)),
    ("...i,...i->i", (2, 3), (2, 3)),
    ("...,...", (2, 1), (3,)),
    ("ij,jk->...ik", (2, 3), (3, 4)),
    ("ii,ij->j", (3, 3), (3, 2)),
    ("ij,jk->ik", (2, 1), (3, 4)),
    ("i,j", (2,), (3,)),
    ("i,i", (3,), (3,)),
    (",ij->ji", (), (2, 3)),
    (",", (), ()),
    ("btd,dhk->bthk", (2, 0, 3), (3, 2, 4)),
    ("bthk,hkd->btd", (2, 3, 0, 4), (0, 4, 5)),
    ("ij,k->k", (0, 2), (3,)),
]


@pytest.mark.parametrize(("subscripts", "left", "right"), SUBSCRIPTS)
def test_subscripts_mean_what_they_do_in_jax(in_xla, subscripts, left, right):
    a, b = random_array(left, "float64"), random_array(right, "float64", 1)
    expected, size = (jnp.einsum(subscripts, f(a), f(b)) for f in (np.asarray, np.abs))
    assert_close(ck.einsum(subscripts, a, b), expected, magnitude=size)
    assert_close(ck.einsum(subscripts, a, b, epilogue=jnp.negative), -expected, magnitude=size)


def test_an_empty_contraction_has_gradients():
    def loss(a, b, bias):
        return ck.einsum("bthk,hkd->btd", a, b, epilogue=lambda c: c + bias).sum()

    args = jnp.ones((2, 3, 0, 4)), jnp.ones((0, 4, 5)), jnp.ones(5)
    da, db, dbias = jax.grad(loss, (0, 1, 2))(*args)
    assert (da.shape, db.shape) == (args[0].shape, args[1].shape)
    np.testing.assert_array_equal(dbias, np.full(5, 6))


def test_a_sum_over_one_operand_is_not_rounded():
    case = Case.of("bij,jk->ik", b=9, i=4, j=16, k=8)
    a, b = (random_array(shape, "bfloat16", seed) for seed, shape in enumerate(case.shapes[:2]))
    y = run(lambda a, b: ck.einsum(case.subscripts, a, b), a, b)
    assert y.dtype == jnp.bfloat16
    assert_close(y, case.product(a, b), magnitude=case.product(abs(a), abs(b)))


@pytest.mark.parametrize(
    ("left", "right", "options", "expected"),
    [
        ("bfloat16", "float32", {}, "bfloat16"),
        ("float32", "bfloat16", {}, "float32"),
        ("float32", "float32", {"dtype": "float16"}, "float16"),
        ("bfloat16", "bfloat16", {"out_dtype": "float32"}, "float32"),
        ("int8", "int8", {}, "int32"),
        ("bool", "bfloat16", {}, "bfloat16"),
    ],
)
@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,jk->ki"])
def test_result_types_do_not_depend_on_which_operand_leads(
    subscripts, left, right, options, expected
):
    a, b = jnp.ones((2, 3), left), jnp.ones((3, 4), right)
    assert jax.eval_shape(lambda: ck.einsum(subscripts, a, b, **options)).dtype == expected


def test_a_python_number_takes_the_other_operands_type(in_xla):
    y = ck.einsum(",i->i", 2.0, jnp.arange(3, dtype=jnp.bfloat16))
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [0, 2, 4])


MATMUL = (((1,), (0,)), ((), ()))


@pytest.mark.parametrize(
    ("left", "right", "preferred"),
    [
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", None),
        ("int32", "bfloat16", "float32"),
        ("int8", "int8", None),
        ("int8", "int8", "int32"),
        ("int8", "int8", "float32"),
    ],
)
def test_dot_general_has_the_type_and_the_overflow_of_lax(left, right, preferred):
    a, b = random_array((4, 16), left), random_array((16, 8), right, 1)
    y = run(lambda a, b: ck.dot_general(a, b, MATMUL, "highest", preferred), a, b)
    assert y.dtype == lax.dot_general(a, b, MATMUL, None, preferred).dtype
    exact = f64(a) @ f64(b)
    wrapped = exact.astype(np.int64).astype(np.int8) if y.dtype == np.int8 else exact
    assert_close(y, wrapped, magnitude=abs(f64(a)) @ abs(f64(b)))


def test_dot_general_overflows_to_nan_in_fp8_as_lax_does():
    a = jnp.array([[1.0] * 16, [64.0] * 16], jnp.float8_e4m3fn)
    y = run(lambda a: ck.dot_general(a, a.T, MATMUL), a)
    np.testing.assert_array_equal(f64(y), [[16, np.nan], [np.nan, np.nan]])


def test_dot_general_casts_as_its_algorithm_says():
    a, b = random_array((4, 16)), random_array((16, 8), seed=1)
    y = run(lambda a, b: ck.dot_general(a, b, MATMUL, "BF16_BF16_F32"), a, b)
    a, b = (f64(x.astype(jnp.bfloat16)) for x in (a, b))
    assert y.dtype == jnp.float32
    assert_close(y, a @ b, magnitude=abs(a) @ abs(b))


def test_dot_general_sums_in_a_preferred_float64(in_xla):
    a, b = random_array((4, 16)), random_array((16, 8), seed=1)
    y = ck.dot_general(a, b, MATMUL, preferred_element_type=jnp.float64)
    assert y.dtype == jnp.float64
    assert_close(y, f64(a) @ f64(b), magnitude=abs(f64(a)) @ abs(f64(b)))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "complex64"])
def test_types_without_a_kernel_run_in_xla_and_say_so(dtype):
    a, b = (np.arange(12).reshape(shape).astype(dtype) for shape in ((3, 4), (4, 3)))

    def both(a, b):
        return ck.dot_general(a, b, MATMUL), ck.einsum("ij,jk", a, b, epilogue=jnp.transpose)

    with pytest.raises(ck.UnsupportedError, match=f"no kernel computes {dtype}"):
        both(a, b)
    with ck.backend("auto"):
        general, summed = both(a, b)
        assert len(ck.explain(both, a, b).fallbacks) == 2
    assert general.dtype == dtype
    np.testing.assert_array_equal(general, a @ b)
    wide = np.int32 if dtype == "uint8" else dtype
    np.testing.assert_array_equal(summed, (a.astype(wide) @ b.astype(wide)).T)


def dequantized(q):
    scale = f64(q.scale)
    for axis, block in enumerate(q.block or ()):
        scale = np.repeat(scale, block, axis).take(range(q.shape[axis]), axis)
    return f64(q.values) * scale


@pytest.mark.parametrize("seed", range(16))
def test_random_quantized_operands(in_xla, seed):
    rng = random.Random(f"quantized {seed}")
    case = Case.draw(rng)

    def operand(shape, seed):
        block = [rng.choice((1, 2, 2, size)) for size in shape]
        counts = [-(-size // run) for size, run in zip(shape, block, strict=True)]
        scale = random_array(counts, seed=seed, mean=3)
        return ck.Quantized(random_array(shape, "int8", seed), scale, block)

    a, b = map(operand, case.shapes[:2], range(2))
    y = jax.jit(lambda a, b: ck.einsum(case.subscripts, a, b))(a, b)
    a, b = dequantized(a), dequantized(b)
    assert_close(y, case.product(a, b), magnitude=case.product(abs(a), abs(b)), what=str(case))


@pytest.mark.parametrize(
    ("subscripts", "options"),
    [
        ("btd,dhk->bthk", {"axis": 0}),
        ("btd,dhk->bthk", {"axis": (0, 2)}),
        ("bthk,hkd->btd", {"axis": 1}),
        ("bthk,hkd->btd", {"axis": 1, "block": 32}),
    ],
)
def test_scales_that_survive_the_reshape_fuse(subscripts, options):
    case = Case.of(subscripts, b=2, t=3, d=32, h=2, k=64)
    x = random_array(case.shapes[0], "bfloat16")
    with ck.backend("xla"):
        w = ck.quantize(random_array(case.shapes[1], seed=1), jnp.int8, **options)

    def project(x, w):
        return ck.einsum(subscripts, x, w)

    assert not ck.explain(project, x, w).fallbacks
    exact = dequantized(w)
    size = case.product(abs(x), abs(exact))
    assert_close(run(project, x, w, calls=1), case.product(x, exact), magnitude=size)


def test_scales_that_change_too_often_along_k_are_reported():
    w = ck.Quantized(jnp.ones((2, 8, 4), jnp.int8), jnp.ones((2, 1, 4)))
    report = ck.explain(lambda x, w: ck.einsum("thk,hkd->td", x, w), jnp.ones((3, 2, 8)), w)
    assert "scales for each 8 values of K are applied first" in str(report)


@pytest.mark.parametrize(
    ("subscripts", "error", "message"),
    [
        (None, TypeError, "subscripts first"),
        ("ij->i", ValueError, "1 input term, but ck.einsum takes two"),
        ("ij,jk,kl", ValueError, "3 input terms"),
        ("ijx,jk", ValueError, r"'ijx' has 3 labels, but a has shape \(2, 3\)"),
        ("ij,...jkl", ValueError, "but b has shape"),
        ("i..j,jk", ValueError, "stray '.'"),
        ("ij,jk->ik->i", ValueError, "stray '-'"),
        ("ij,jk->iz", ValueError, "'z' but no operand has"),
        ("ij,jk->ii", ValueError, "'i' more than once"),
        ("ij,ik", ValueError, "labelled 'i' have the sizes 2 and 3"),
        ("ii,jk", ValueError, "labelled 'i' have the sizes 2 and 3"),
        ("...j,...k", ValueError, "under '...' have the sizes 2 and 3"),
    ],
)
def test_bad_subscripts(subscripts, error, message):
    with pytest.raises(error, match=message):
        ck.einsum(subscripts, jnp.ones((2, 3)), jnp.ones((3, 4)))


def test_other_bad_arguments():
    a, b = jnp.ones((2, 3)), jnp.ones((3, 4))
    with pytest.raises(TypeError, match="b must be an array, but is a tuple"):
        ck.einsum("ij,jk", a, (b, b))
    with pytest.raises(TypeError, match="epilogue must be a function"):
        ck.dot_general(a, b, MATMUL, epilogue="gelu")
    with pytest.raises(TypeError, match="contracting dimensions to have the same shape"):
        ck.dot_general(a, a, MATMUL)
    with pytest.raises(ValueError, match="there is no mesh"):
        ck.einsum("ij,jk", a, b, out_sharding=jax.P("x"))


@pytest.mark.parametrize("value", [257, 257.0], ids=["integer", "weak float"])
def test_an_operand_is_not_rounded_to_the_others_type_on_its_way_to_dtype(value):
    a, b = jnp.full((4, 8), value), jnp.ones((8, 4), jnp.bfloat16)
    y = ck.einsum("ij,jk", a, b, dtype=jnp.float32, precision="highest")
    np.testing.assert_array_equal(y, np.full((4, 4), 8 * 257))


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
@pytest.mark.parametrize("given", ["float16", "float32"])
def test_the_sum_of_one_operand_may_exceed_the_range_of_dtype(given, dtype):
    a, b = jnp.full((256, 4, 2), 256, given), jnp.full((2, 4), 2**-9, given)
    y = ck.einsum("bij,jk->ik", a, b, dtype=dtype)
    assert y.dtype == dtype
    np.testing.assert_array_equal(f64(y), np.full((4, 4), 256))
