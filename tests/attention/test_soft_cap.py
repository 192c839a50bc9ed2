"""Moving a soft cap's constants into the kernel's scales leaves the scores as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, random_array

import ck_jax as ck
from ck_jax._plan.attention.score_forms import (
    with_cancelled_factors,
    with_inner_factor_in_scale,
    without_outer_factor,
)
from ck_jax._programs.interpret import interpret


def spec_of(score, kind="forward"):
    q = jax.ShapeDtypeStruct((1, 8, 1, 16), jnp.bfloat16)
    pending = [
        jax.make_jaxpr(jax.grad(lambda q: ck.attention(q, q, q, score=score).sum()))(q).jaxpr
    ]
    while pending:
        for eqn in pending.pop().eqns:
            if eqn.primitive.name == "ck_attention" and eqn.params["operation"].spec.kind == kind:
                return eqn.params["operation"].spec
            pending += jax.extend.core.jaxprs_in_params(eqn.params)


# A function, what joins the scale, and what is left to the softmax.
@pytest.mark.parametrize(
    ("score", "inner", "outer"),
    [
        (lambda s: 5 * jnp.tanh(s / 5), 0.2, 5),
        (lambda s: jnp.tanh(0.5 * s) / 4, 0.5, 0.25),
        (lambda s: -5 * jnp.tanh(s / -5), 1, 1),
        (lambda s: 5 * jnp.tanh(s / 5) + s, 1, 1),
        (lambda s: 5 * jnp.tanh(3 / s), 1, 5),
        (lambda s: 2 * jnp.tanh((s + 1) / 2), 1, 2),
        (lambda s: 3 * s, 1, 1),
    ],
)
def test_the_scores_stay(score, inner, outer):
    spec, factor = without_outer_factor(with_inner_factor_in_scale(spec_of(score)))
    assert (spec.scale, factor) == (pytest.approx(0.25 * inner), outer)
    products = random_array((1, 1, 8, 8), scale=20)
    scaled = jnp.asarray(products * np.float32(spec.scale))
    actual = factor * interpret(spec.score, scaled, scaled)[0]
    assert_close(actual, score(0.25 * products), atol=1e-5)


@pytest.mark.parametrize(
    ("score", "cancels"),
    [
        (lambda s: 5 * jnp.tanh(s / 5), True),
        (lambda s: jnp.tanh(0.02 * s) * 50, True),
        (lambda s: 5 * jnp.tanh(s / 4), False),
        (lambda s: 5 * jnp.tanh(s / 5) + s, False),
        (lambda s: 5 * jnp.sin(s / 5), False),
    ],
)
def test_the_cotangents_stay(score, cancels):
    spec = with_inner_factor_in_scale(spec_of(score, "backward"))
    shorter = with_cancelled_factors(spec)
    assert (shorter is not spec) == cancels
    products, cotangents = random_array((1, 1, 8, 8), scale=20), random_array((1, 1, 8, 8), seed=1)
    scaled = jnp.asarray(products * np.float32(spec.scale))
    _, actual = interpret(shorter.score, scaled, jnp.asarray(cotangents))
    assert_close(actual, jax.vjp(score, 0.25 * products)[1](cotangents)[0], atol=1e-5)
