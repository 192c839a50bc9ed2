"""A small attention with every kind of captured array, and the same in dense plain JAX."""

import jax
import jax.numpy as jnp
from attention_cases import distance
from support import assert_close, random_array

import ck_jax as ck


def inputs(heads=4, groups=2, batch=2, queries=5, keys=7):
    """q, k, v, slopes, a bias, a table, and each batch entry's number of keys."""
    shapes = [(batch, queries, heads, 8), *[(batch, keys, groups, 8)] * 2]
    shapes += (heads, 1, 1), (heads, queries, keys), (queries + keys,)
    arrays = [random_array(shape, seed=seed) for seed, shape in enumerate(shapes)]
    return [*arrays, keys - 2 * jnp.arange(batch) % keys]


def _score(scores, slopes, bias, table):
    by_distance = slopes * distance(scores) / 8 + table[distance(scores)]
    return jnp.tanh(scores + bias) + by_distance


def ours(q, k, v, slopes, bias, table, lengths):
    return ck.attention(
        q,
        k,
        v,
        score=lambda scores: _score(scores, slopes, bias, table),
        mask=lambda _, j: j < lengths[:, None, None, None],
        precision="highest",
        return_logsumexp=True,
    )


def dense(q, k, v, slopes, bias, table, lengths):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bthd,bshd->bhts", q, k, precision="highest") / 8**0.5
    sees = jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    scores = jnp.where(sees, _score(scores, slopes, bias, table), -jnp.inf)
    out = jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v, precision="highest")
    return out, jax.nn.logsumexp(scores, -1).swapaxes(1, 2)


def loss(attend):
    return lambda *args: sum(jnp.sin(y).sum() for y in attend(*args))


def step(attend):
    return jax.value_and_grad(loss(attend), range(6))


def assert_agree(actual, expected, atol=3e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for k, (y, z) in enumerate(zip(*map(jax.tree.leaves, (actual, expected)), strict=True)):
        assert_close(y, z, atol=atol, ulps=64, what=f"result {k}")
