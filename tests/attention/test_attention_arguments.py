"""The forms that attention's arguments may take, and the errors for those that they may not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, f64, random_array
from support.reports import array

import ck_jax as ck

Q, K = array(2, 5, 4, 8), array(2, 7, 2, 8)

ERRORS = {
    "all must lack the batch": (ValueError, {"q": array(5, 4, 8)}),
    "differ only in their last axis": (ValueError, {"v": array(2, 6, 2, 8)}),
    "same batch size and the same width": (ValueError, {"q": array(2, 5, 4, 9)}),
    "3 heads of q must be a multiple of the 2": (ValueError, {"q": array(2, 5, 3, 8)}),
    "k has dtype int32": (TypeError, {"k": array(2, 7, 2, 8, dtype=jnp.int32)}),
    "v must be an array": (TypeError, {"v": None}),
    "score must be a function": (TypeError, {"score": 1.0}),
    "The result of score must be an array": (TypeError, {"score": lambda s: (s, s)}),
    "score returned a bool": (TypeError, {"score": lambda s: s > 0}),
    r"score returned an array of shape \(2, 4, 7, 5\)": (ValueError, {"score": lambda s: s.mT}),
    "mask is an array of float32": (TypeError, {"mask": array(5, 7)}),
    "mask returned an array of int32": (TypeError, {"mask": lambda i, j: i - j}),
    r"\(B, H, T, S\) = \(2, 4, 5, 7\)": (ValueError, {"mask": array(2, 7, dtype=bool)}),
    "is_causal must be True or False": (TypeError, {"is_causal": "yes"}),
    "give a scalar": (ValueError, {"scale": array(8)}),
    "from 0 to 1": (ValueError, {"dropout_rate": 1.5}),
    "known while tracing": (TypeError, {"dropout_rate": array()}),
    "give a dropout_key": (ValueError, {"dropout_rate": 0.1}),
    "give one key": (TypeError, {"dropout_rate": 0.1, "dropout_key": 3}),
    "out_dtype is": (TypeError, {"out_dtype": "wide"}),
    "precision is": (ValueError, {"precision": "best"}),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    error, changes = ERRORS[message]
    given = {"q": Q, "k": K, "v": K, **changes}
    arrays = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda arrays: ck.attention(**given | arrays), arrays)


def test_a_score_function_that_does_not_fuse_runs_in_xla():
    q = random_array((1, 6, 2, 8))

    def attend(q):
        return ck.attention(q, q, q, score=lambda s: jnp.cumsum(s, -1), precision="highest")

    with pytest.raises(ck.UnsupportedError, match="stored whole, since cumsum"):
        attend(q)
    p = np.exp(np.einsum("bthd,bshd->bhts", f64(q), f64(q)).cumsum(-1) / 8**0.5)
    with ck.backend("auto"):
        assert "stored whole" in ck.explain(attend, q).fallbacks[0]
        out = jax.jit(attend)(q)
    assert_close(out, np.einsum("bhts,bshd->bthd", p / p.sum(-1, keepdims=True), q), atol=1e-5)


def test_a_mask_that_is_too_long_to_fuse_is_stored_once_for_all_heads():
    def mask(i, j):
        return functools.reduce(lambda x, k: x ^ (i - j == k), range(300), i > j)

    with ck.backend("auto"):
        program = jax.jit(lambda q: ck.attention(q, q, q, mask=mask)).trace(Q).jaxpr
    assert "bool[1,1,5,5]" in str(program) and "bool[2,4,5,5]" not in str(program)


def test_a_head_that_is_too_wide_has_no_kernel():
    with pytest.raises(ck.UnsupportedError, match="264 wide"):
        jax.jit(ck.attention).lower(*[array(1, 4, 1, 264)] * 3)


@pytest.mark.parametrize(
    "sizes",
    [(0, 3, 4, 2, 8), (2, 0, 4, 2, 8), (2, 3, 0, 2, 8), (2, 3, 4, 0, 8), (2, 3, 4, 2, 0)],
    ids=str,
)
def test_empty_inputs(sizes):
    batch, queries, keys, heads, width = sizes
    q, k = (np.ones((batch, n, heads, width), np.float32) for n in (queries, keys))
    v = np.ones((batch, keys, heads, 3), np.float32)

    @jax.jit
    def step(*qkv):
        results, pull = jax.vjp(lambda *xs: ck.attention(*xs, return_logsumexp=True), *qkv)
        return *results, *pull(jax.tree.map(jnp.ones_like, results))

    out, logsumexp, d_q, d_k, d_v = step(q, k, v)
    assert_close(out, np.full((batch, queries, heads, 3), min(keys, 1)))
    assert_close(logsumexp, np.full(q.shape[:3], np.log(keys) if keys else -np.inf))
    assert (d_q.shape, d_k.shape) == (q.shape, k.shape) and not d_q.any() and not d_k.any()
    assert_close(d_v, v * queries / max(keys, 1))


@pytest.mark.parametrize(
    ("dtypes", "out_dtype", "expected"),
    [
        (("bfloat16", "float32", "bfloat16"), None, "bfloat16"),
        (("float16", "float8_e4m3fn", "float8_e4m3fn"), None, "float16"),
        (("float8_e4m3fn",) * 3, None, "float32"),
        (("bfloat16",) * 3, "float8_e5m2", "float8_e5m2"),
    ],
)
def test_result_types(dtypes, out_dtype, expected):
    def attend(*qkv):
        return ck.attention(*qkv, out_dtype=out_dtype, return_logsumexp=True)

    out, logsumexp = jax.eval_shape(attend, *(array(5, 4, 8, dtype=dtype) for dtype in dtypes))
    assert (out.shape, out.dtype, logsumexp.shape, logsumexp.dtype) == (
        (5, 4, 8),
        expected,
        (5, 4),
        "float32",
    )


def test_it_means_what_jax_does_eagerly_and_with_a_traced_scale(quickest):
    q, k, v = (
        random_array((5, 4, 8)),
        random_array((7, 2, 8), seed=1),
        random_array((7, 2, 8), seed=2),
    )
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            lambda scale, attend=attend: attend(q, k, v, is_causal=True, scale=scale)
            for attend in (ck.attention, jax.nn.dot_product_attention)
        )
        assert_close(ours(0.7), jax.jit(theirs)(0.7), atol=1e-5)
        assert_close(
            *(jax.jit(jax.grad(lambda x, f=f: f(x).sum()))(0.7) for f in (ours, theirs)), atol=1e-4
        )


def test_dropping_everything_gives_zeros(quickest):
    q = random_array((1, 5, 2, 8))
    assert not ck.attention(q, q, q, dropout_rate=1.0, dropout_key=jax.random.PRNGKey(0)).any()
