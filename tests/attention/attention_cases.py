"""The cases that every backend runs: all of them on a GPU, and a few on the emulator."""

import jax
import jax.numpy as jnp
import numpy as np
from attention_oracle import Case
from support import random_array

CAUSAL = {"is_causal": True}


def distance(scores):
    return jnp.arange(scores.shape[-2])[:, None] - jnp.arange(scores.shape[-1])


def soft_cap(scores, cap=2.0):
    return cap * jnp.tanh(scores / cap)


def alibi(scores, slopes):
    return scores - 0.1 * jnp.abs(slopes * distance(scores))


def by_distance(scores, table):
    return scores + table[:, distance(scores) + scores.shape[-1]]


def by_bucket(scores, table):
    buckets = jnp.clip(distance(scores) // 8 + 4, 0, len(table) - 1)
    return scores + table[buckets].transpose(2, 0, 1)


def by_blocks(scores, table):
    return (
        scores
        + table[jnp.arange(scores.shape[-2])[:, None] % 3, jnp.arange(scores.shape[-1]) // 64]
    )


def everything(scores, cap, slopes, of_rows, of_columns, bias):
    return alibi(soft_cap(scores * of_rows, 2 + cap**2), slopes) + of_columns + bias


def window(_):
    return lambda i, j: (i >= j) & (i - j < 40)


def documents(case):
    """Packed documents, which differ along the batch. One query's has no key."""
    rng = np.random.default_rng(1)
    of_keys = np.cumsum(rng.random((case.batch, max(case.scores[2:]))) < 0.02, 1)
    of_queries = np.where(np.arange(of_keys.shape[1]) == 3, -1, of_keys)
    of_keys, of_queries = jnp.asarray(of_keys), jnp.asarray(of_queries)
    return lambda i, j: of_queries[:, None, i] == of_keys[:, None, j]


def cache_lengths(case):
    lengths = np.linspace(0, case.keys, case.batch + 1, dtype=np.int32)[1:] - 5
    return lambda i, j: j <= i + lengths[:, None, None, None]


def scattered(case):
    return random_array(case.scores[1:], bool)


def padding(case):
    return np.arange(case.keys) < np.arange(case.batch)[:, None, None, None] * (case.keys - 9)


EVERYTHING = Case(
    queries=100,
    keys=150,
    heads=4,
    groups=2,
    width=40,
    value_width=24,
    score=everything,
    arrays=((), ("H", 1, 1), ("T", 1), ("B", 1, 1, "S"), ("H", "T", "S")),
    mask=documents,
    options={"dropout_rate": 0.25, **CAUSAL},
)

CASES = {
    "everything": EVERYTHING,
    "plain": Case(queries=197, keys=197, width=64),
    "causal": Case(queries=300, keys=300, width=128, options=CAUSAL),
    "more queries": Case(queries=290, keys=33, dtype="float16", options=CAUSAL),
    "more keys": Case(queries=90, keys=530, heads=3, groups=1, options=CAUSAL),
    "few keys": Case(batch=1, queries=800, keys=20, width=8, options=CAUSAL),
    "one key": Case(keys=1),
    "widest": Case(batch=1, queries=130, keys=140, width=256),
    "wider values": Case(width=16, value_width=200),
    "latent": Case(batch=1, queries=140, keys=140, width=192, value_width=128, options=CAUSAL),
    "odd widths": Case(width=7, value_width=1),
    "float32": Case(dtype="float32", width=48, options=CAUSAL),
    "widest float32": Case(batch=1, dtype="float32", width=256),
    "tf32": Case(dtype="float32", width=64, options={"precision": None}),
    "wide output": Case(options={"out_dtype": "float32", "scale": 0.3}),
    "negative scale": Case(options={"scale": -0.2}),
    "atomic": Case(queries=260, keys=260, width=64, options={"deterministic": False, **CAUSAL}),
    "decoding": Case(queries=1, keys=2100, heads=8, groups=2, width=128, mask=cache_lengths),
    "speculating": Case(queries=3, keys=700, heads=6, groups=2, score=alibi, arrays=(("H", 1, 1),)),
    "decoding by head": Case(queries=2, keys=300, heads=4, groups=1, mask=scattered),
    "soft cap": Case(queries=150, keys=150, width=64, score=soft_cap, options=CAUSAL),
    "bias": Case(score=jnp.add, arrays=(("B", "H", "T", "S"),)),
    "shared bias": Case(queries=131, score=jnp.add, arrays=(("T", "S"),), options=CAUSAL),
    "table": Case(queries=260, score=by_distance, arrays=(("H", "L"),)),
    "buckets": Case(score=by_bucket, arrays=((9, "H"),), options=CAUSAL),
    "other table": Case(keys=300, score=by_blocks, arrays=((3, 5),)),
    "windows": Case(
        batch=19, heads=1, queries=49, keys=49, score=jnp.add, arrays=(("H", "T", "S"),)
    ),
    "no products": Case(score=lambda s, b: jax.lax.stop_gradient(s) * 0 + b, arrays=(("S",),)),
    "window": Case(queries=520, keys=520, width=64, mask=window),
    "documents": Case(queries=400, keys=400, width=64, mask=documents, options=CAUSAL),
    "scattered": Case(mask=scattered),
    "padding": Case(keys=300, mask=padding),
    "dropout": Case(queries=140, keys=140, width=64, options={"dropout_rate": 0.5}),
}
