"""`ck.fuse` finds a cross-entropy of a product by its arithmetic, and keeps its meaning."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fuse_checks import assert_same_step, assert_unchanged, gradients
from jax.interpreters.partial_eval import dce_jaxpr
from support import gpu_sweep, random_array

import ck_jax as ck

TOKENS, DEPTH, CLASSES = (3, 7), 8, 13
ARGS = (
    random_array((*TOKENS, DEPTH)),
    random_array((DEPTH, CLASSES), seed=1),
    random_array((CLASSES,), seed=2),
)
LABELS = np.random.default_rng(0).integers(0, CLASSES, TOKENS, np.int32)
ODD_LABELS = np.where(np.arange(7) < 4, np.int32([-1, -100, CLASSES, 2**30, 0, 0, 0]), LABELS)
MASK = np.float32(LABELS % 3 > 0)


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def picked(logits, labels=LABELS, **options):
    return jnp.take_along_axis(logits, labels[..., None], -1, **options)[..., 0]


def integer(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def one_hot(labels=LABELS):
    return jax.nn.one_hot(labels, CLASSES)


def by_hand(logits):
    peak = logits.max(-1, keepdims=True)
    return jnp.log(jnp.exp(logits - peak).sum(-1)) + peak[..., 0] - picked(logits)


def indexed(x, w, b):
    logits = jax.nn.log_softmax((x @ w).reshape(-1, CLASSES))
    return -logits[jnp.arange(len(logits)), ODD_LABELS.ravel()].mean()


def mapped(x, w, b):
    def of_token(x, label):
        return -jax.nn.log_softmax(w.T @ x + b)[label]

    return jax.vmap(jax.vmap(of_token))(x, ODD_LABELS).mean(-1).mean()


def with_z_loss(x, w, b):
    logits = x @ w
    return integer(logits).mean() + 0.1 * (jax.nn.logsumexp(logits, -1) ** 2 * MASK).mean()


def learnt_weights(x, w, b):
    weights = jnp.exp(b[:7]) * MASK
    return (integer(x @ w * b[0]) * weights).sum() / weights.sum()


def products_in_step(fn, *args, **options):
    """Returns how many a step takes, or None if `fuse` has found no loss."""
    program = jax.make_jaxpr(jax.value_and_grad(ck.fuse(fn), (0, 1), **options))(*args).jaxpr
    text = str(dce_jaxpr(program, [True] * len(program.outvars))[0])
    return text.count("ck_gemm[") if "scan[" in text else None


LOSSES = {
    "optax": lambda x, w, b: integer(x @ w + b).mean(),
    "optax, smoothed": lambda x, w, b: optax.softmax_cross_entropy(
        30 * jnp.tanh((x @ w + b) / 30), optax.smooth_labels(one_hot(ODD_LABELS), 0.1)
    ).mean(),
    "one-hot, all at once": lambda x, w, b: (
        -(one_hot(ODD_LABELS) * jax.nn.log_softmax(x @ w)).sum()
    ),
    "a selection": lambda x, w, b: jnp.where(
        ODD_LABELS[..., None] == jnp.arange(CLASSES), -jax.nn.log_softmax(x @ w), 0
    ).sum(),
    "masked, with NaN outside": lambda x, w, b: jnp.where(
        MASK * (np.arange(7) % 4 == 0) > 0, integer(x @ w, ODD_LABELS), 0
    ).sum(),
    "shifted and tied": lambda x, w, b: integer((x @ w.T.T + b)[:, :-1] / 2, LABELS[:, 1:]).mean(),
    "by hand": lambda x, w, b: by_hand(x @ w).mean(),
    "indexed": indexed,
    "under vmap": mapped,
    "z-loss": with_z_loss,
    "learnt weights and temperature": learnt_weights,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_reduced_loss_takes_three_products(name):
    retries = name == "optax, smoothed"  # in a branch, for rows with a large offset
    assert products_in_step(LOSSES[name], *ARGS) == 3 + retries


@pytest.mark.parametrize(
    ("name",), gpu_sweep([("optax, smoothed",), ("under vmap",), ("z-loss",)], LOSSES)
)
def test_a_loss_keeps_its_value_and_gradients(name):
    assert_same_step(LOSSES[name], *ARGS, error=2e-5)


def test_results_beside_the_loss_keep_their_gradients():
    def loss(x, w, b):
        losses = integer(x @ w + b)
        return losses.mean(), losses

    assert products_in_step(loss, *ARGS, has_aux=True) == 3
    assert_same_step(loss, *ARGS, error=2e-5)


@pytest.mark.gpu
def test_second_derivatives():
    def step(fuse):
        first = jax.grad(lambda *args: jnp.sin(fuse(learnt_weights)(*args)), (0, 1, 2))
        return lambda *args: jax.jvp(first, args, args)

    assert_unchanged(step, *ARGS, error=1e-4)


@pytest.mark.parametrize(("mode",), gpu_sweep([("fill",)], ("fill", "clip")))
def test_labels_out_of_range_give_what_the_original_gives(mode):
    def losses(x, w, b):
        return picked(jax.nn.log_softmax(x @ w), ODD_LABELS, mode=mode)

    assert products_in_step(lambda *args: jnp.sin(losses(*args)).sum(), *ARGS) == 4
    assert_same_step(losses, *ARGS, error=2e-5)


@pytest.mark.parametrize(("filling",), gpu_sweep([(-np.inf,)], (-np.inf, np.finfo("float32").min)))
def test_a_one_hot_times_a_masked_logit_gives_what_the_original_gives(filling):
    def losses(x, w, b):
        logits = jnp.where(jnp.arange(CLASSES) < 10, x @ w, filling)
        return optax.softmax_cross_entropy(logits, one_hot(LABELS % 10))

    assert products_in_step(lambda *args: losses(*args).sum(), *ARGS) == 3
    assert_same_step(losses, *ARGS, error=2e-5)


def test_a_large_maximum_does_not_absorb_the_logarithm():
    def losses(x, w, b):
        return picked(jax.nn.log_softmax(jnp.where(MASK[..., None] > 0, x @ w, -1e30)))

    assert products_in_step(lambda *args: losses(*args).sum(), *ARGS) == 3
    assert_unchanged(lambda fuse: fuse(losses), *ARGS)


@pytest.mark.parametrize(("filling",), gpu_sweep([(-1e9,)], (-1e9, 1e5, -1e30)))
def test_a_large_maximum_does_not_cancel_against_the_mean(filling):
    def losses(x, w, b):
        logits = x @ w + np.float32(filling * MASK[..., None])
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(one_hot(), 0.1))

    assert products_in_step(lambda *args: losses(*args).sum(), *ARGS)
    assert_unchanged(lambda fuse: fuse(losses), *map(np.round, ARGS))


def test_float64_logits_of_a_narrower_product_stay(x64):
    def loss(x, w, b):
        return integer(jnp.where(MASK[..., None] > 0, (x @ w).astype("float64"), -1e300)).sum()

    assert products_in_step(loss, *ARGS) is None


def test_a_comparison_sees_its_operand_rounded():
    def loss(x, w, b):
        return integer(jnp.where(x[..., :1] * b == x[0, 0, 0] * b[0], 5, x @ w)).sum()

    assert products_in_step(loss, *(jnp.asarray(x, "bfloat16") for x in ARGS)) is None


def test_bfloat16_needs_no_implicit_promotion():
    def loss(x, w, b):
        return integer((x @ w + b[None, None]).astype("float32")).mean()

    args = [jnp.asarray(x, "bfloat16") for x in ARGS]
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "while[" in str(jax.make_jaxpr(jax.grad(ck.fuse(loss), (0, 1, 2)))(*args))


def test_bfloat16_with_float32_parameters():
    def loss(x, w, b):
        logits = x.astype("bfloat16") @ w.astype("bfloat16") + b.astype("bfloat16")
        return jnp.mean(jax.nn.logsumexp(logits.astype("float32"), -1) - picked(logits))

    assert "while[" in str(jax.make_jaxpr(gradients(ck.fuse(loss)))(*ARGS))
    assert_same_step(loss, *ARGS, error=2**-4)


def test_inside_shard_map(cpu_devices):
    mesh = jax.make_mesh((3,), ("a",), (jax.sharding.AxisType.Auto,), devices=cpu_devices[:3])
    sharded, whole = jax.P("a"), jax.P()

    def loss(x, w, b):
        @jax.shard_map(mesh=mesh, in_specs=(sharded, whole, whole, sharded), out_specs=whole)
        def on_shard(x, w, b, labels):
            return jax.lax.pmean(integer(x @ w + b, labels).mean(), "a")

        return on_shard(x, w, b, LABELS)

    assert products_in_step(loss, *ARGS) == 3
    assert_same_step(loss, *ARGS, error=2e-5)


NEAR_MISSES = {
    "over the tokens": lambda z: picked(jax.nn.log_softmax(z, 1)).sum(),
    "soft targets": lambda z: optax.softmax_cross_entropy(z, abs(ARGS[2])).sum(),
    "the logits have another reader": lambda z: integer(z).sum() + z.argmax(-1).sum(),
    "two labels": lambda z: integer(z).sum() + picked(z, LABELS // 2).sum(),
    "a gradient through the peak": lambda z: by_hand(z).sum() + z.max(-1).sum(),
    "other rows": lambda z: jax.nn.log_softmax(z[0])[jnp.arange(7)[::-1], LABELS[0]].sum(),
    "some of the classes": lambda z: integer(z[..., 1:]).sum(),
    "a comparison": lambda z: integer(jnp.where(z > 0, z, 0)).sum(),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert products_in_step(lambda x, w, b: NEAR_MISSES[name](x @ w), *ARGS) is None


@pytest.mark.parametrize(
    ("arch", "tokens", "dtype", "is_found"),
    [
        ("sm_90", 8192, "bfloat16", True),
        ("sm_90", 512, "bfloat16", False),
        ("sm_90", 8192, "float32", False),
        ("gfx942", 8192, "bfloat16", False),
    ],
)
def test_auto_takes_only_what_was_timed_faster(arch, tokens, dtype, is_found):
    types = ((tokens, 768), dtype), ((768, 50257), dtype), ((tokens,), "int32")
    with ck.backend("auto", arch=arch):
        loss = ck.fuse(lambda x, w, labels: integer(x @ w, labels).mean())
        text = str(jax.make_jaxpr(loss)(*(jax.ShapeDtypeStruct(*t) for t in types)))
    assert ("scan[" in text) == is_found


@pytest.mark.parametrize(("epilogue", "is_found"), [(jnp.negative, True), (jnp.tanh, False)])
def test_auto_takes_label_smoothing_only_if_it_needs_no_pass(epilogue, is_found):
    def loss(x, w, b, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, len(b)), 0.1)
        return optax.softmax_cross_entropy(epilogue(x @ w + b), targets).mean()

    x, w, b = (jax.ShapeDtypeStruct(s, "bfloat16") for s in [(8192, 768), (768, 50257), (50257,)])
    with ck.backend("auto", arch="sm_90"):
        text = str(jax.make_jaxpr(ck.fuse(loss))(x, w, b, np.zeros(8192, "int32")))
    assert ("scan[" in text) == is_found
