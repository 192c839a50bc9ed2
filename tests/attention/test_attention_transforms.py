"""Attention under JAX's transformations, beside dense plain JAX. Most run its tiled reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from plain_attention import assert_agree, dense, inputs, loss, ours, step
from support import custom_calls
from support.reports import array, counts

import ck_jax as ck


@pytest.fixture(autouse=True)
def _auto():
    with ck.backend("auto"):
        yield


def assert_alike(transform, *args):
    assert_agree(*(jax.jit(transform(attend))(*args) for attend in (ours, dense)))


def mapped(args, axes):
    return [
        x if a is None else np.stack([x, x[::-1], x], a) for x, a in zip(args, axes, strict=True)
    ]


@pytest.mark.parametrize(
    "axes", [(1, None, None, 0, None, 0, None), (None, None, 0, None, 2, None, 0)], ids=str
)
def test_gradient_of_vmap(axes):
    assert_alike(lambda f: step(jax.vmap(f, axes)), *mapped(inputs(), axes))


def test_vmap_of_gradient():
    axes = 0, None, 0, None, None, None, None
    assert_alike(lambda f: jax.vmap(step(f), axes), *mapped(inputs(), axes))


def test_forward_mode_and_second_derivatives():
    *args, lengths = inputs()

    def derivatives(attend):
        def gradient(*xs):
            return jax.grad(loss(attend), (0, 3))(*xs, lengths)

        def run(*xs):
            pushed = jax.jvp(lambda *ys: attend(*ys, lengths), xs, xs)
            return pushed, jax.jvp(gradient, xs, xs), jax.grad(loss(gradient), (1, 2))(*xs)

        return run

    assert_alike(derivatives, *args)


def test_derivative_rules_of_the_score_function_are_honoured():
    @jax.custom_vjp
    def clipping_gradients(x):
        return x

    clipping_gradients.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.01, 0.01),))
    q, k, v, slopes, bias, *_ = inputs(groups=4)

    def score(scores, slopes, bias):
        return clipping_gradients(scores + bias) * jax.lax.stop_gradient(slopes) + jax.nn.relu(
            scores * 0
        )

    def fused(q, slopes, bias):
        return [ck.attention(q, k, v, score=lambda s: score(s, slopes, bias), precision="highest")]

    def plain(q, slopes, bias):
        scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") / 8**0.5
        p = jax.nn.softmax(score(scores, slopes, bias))
        return [jnp.einsum("bhts,bshd->bthd", p, v, precision="highest")]

    for active in (0,), (0, 1, 2):
        assert_agree(*(jax.jit(jax.grad(loss(f), active))(q, slopes, bias) for f in (fused, plain)))


@pytest.mark.parametrize(("policy", "recomputed"), [(None, 1), (ck.gemms_saveable, None)])
def test_checkpoint(policy, recomputed):
    def attend(q):
        return [ck.attention(q, q, q, is_causal=True)]

    gradient = jax.value_and_grad(jax.checkpoint(loss(attend), policy=policy))
    q = inputs()[0]
    assert counts(ck.explain(gradient, q), "attention").get("recomputed") == recomputed
    assert_agree(jax.jit(gradient)(q), jax.jit(jax.value_and_grad(loss(attend)))(q))


def test_scan_and_fuse():
    def layers(attend):
        def run(q, *rest):
            return jax.lax.scan(lambda x, _: attend(x, *rest), q, length=2)

        return step(ck.fuse(run) if attend is ours else run)

    assert_alike(layers, *inputs())


def test_checkify_finds_only_true_faults():
    q = inputs()[0]

    def attend(q):
        return ck.attention(q, q, q, mask=lambda i, j: i > j, return_logsumexp=True)

    checked = jax.jit(checkify.checkify(attend, checkify.float_checks))
    assert checked(q)[0].get() is None
    assert "nan" in checked(q * np.inf)[0].get()


@pytest.mark.parametrize("sizes", ["b, 5, 7", "2, t, s"])
def test_export_with_symbolic_sizes(sizes):
    b, t, s = jax.export.symbolic_shape(sizes)

    def attend(q, k):
        return [ck.attention(q, k, k, score=jnp.tanh, mask=lambda i, j: i + 2 >= j)]

    fn = jax.jit(jax.value_and_grad(loss(attend), (0, 1)))
    export = jax.export.export(fn, disabled_checks=ck.export_safety_checks())
    exported = export(array(b, t, 4, 8), array(b, s, 2, 8))
    q, k = inputs()[:2]
    assert_agree(jax.export.deserialize(exported.serialize()).call(q, k), fn(q, k))


def test_the_xla_backend_has_no_custom_call():
    with ck.backend("xla"):
        assert custom_calls(step(ours), *inputs()) == []
        assert "the backend is 'xla' here" in str(ck.explain(ours, *inputs()))
