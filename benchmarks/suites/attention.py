"""Attention, beside JAX's own and cuDNN's. A name gives batch x length x heads x width."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks.case import LOOSE_AGREEMENT, Case, Suite, label
from ck_jax.bench import Input

Array = jax.Array
Shape = tuple[int, int, int, int]

_CAP = 50.0
_WINDOW = 1024
_DOCUMENTS = 8  # in a sequence, of unequal lengths

_VIT, _GPT, _LLAMA = (128, 198, 12, 64), (16, 1024, 12, 64), (2, 8192, 32, 128)


def _soft_cap(scores: Array) -> Array:
    return _CAP * jnp.tanh(scores / _CAP)


def _alibi(scores: Array) -> Array:
    *_, heads, queries, keys = scores.shape
    slopes = jnp.exp2(-8 * jnp.arange(1, heads + 1) / heads)
    return scores + slopes[:, None, None] * (jnp.arange(keys) - jnp.arange(queries)[:, None])


def _window(i: Array, j: Array) -> Array:
    return i - j < _WINDOW


def _documents(i: Array, j: Array) -> Array:
    """The documents grow longer. Their numbers are an array, as they would be in a batch."""
    numbers = jax.lax.optimization_barrier(jnp.sqrt(j[0] * _DOCUMENTS**2 / j.size).astype(int))
    return numbers[i] == numbers[j]


FUNCTIONS: dict[str, dict[str, Any]] = {
    "soft cap": {"score": _soft_cap},
    "ALiBi": {"score": _alibi},
    f"window of {_WINDOW}": {"mask": _window},
    "packed documents": {"mask": _documents},
}


def _cudnn(q: Array, k: Array, v: Array, **options: Any) -> Array:
    has_cudnn = "cuda" in jax.devices()[0].client.platform_version.lower()
    implementation: Any = "cudnn" if has_cudnn else None
    return jax.nn.dot_product_attention(q, k, v, implementation=implementation, **options)


def _by_hand(
    q: Array, k: Array, v: Array, score: Callable | None = None, mask: Callable | None = None
) -> Array:
    scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
    scores = (score or (lambda x: x))(scores * q.shape[-1] ** -0.5)
    i, j = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])[None]
    sees = (i >= j) & (mask(i, j) if mask else True)
    weights = jax.nn.softmax(jnp.where(sees, scores, -jnp.inf))
    return jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def _case(name: str, q: Shape, k: Shape, ours: Callable, plain: Callable, **beside: Any) -> Case:
    inputs = Input(q), Input(k), Input(k)
    return Case(name, inputs, ours, (plain,), Input(q), beside=beside, tolerance=LOOSE_AGREEMENT)


def standard(shape: Shape, is_causal: bool) -> list[Case]:
    """Returns the forward, its repeatable step, and the step that may add atomically."""
    ours, plain, cudnn = (
        partial(attend, is_causal=is_causal)
        for attend in (ck.attention, jax.nn.dot_product_attention, _cudnn)
    )
    case = _case(label(shape) + ", causal" * is_causal, shape, shape, ours, plain, cuDNN=cudnn)
    step = replace(case.step(), beside=case.beside)
    atomic = partial(ck.attention, is_causal=is_causal, deterministic=False)
    return [case, step, replace(step, name=f"{step.name}, not deterministic", ours=atomic)]


def with_function(shape: Shape, name: str) -> list[Case]:
    """Returns causal attention with one of `FUNCTIONS`, and its step."""
    ours = partial(ck.attention, is_causal=True, **FUNCTIONS[name])
    plain = partial(_by_hand, **FUNCTIONS[name])
    case = _case(f"{label(shape)}, causal, {name}", shape, shape, ours, plain)
    return [case, case.step()]


def general(
    q: Shape, k: Shape, dtype: str, *, is_causal: bool, window: int | None, step: bool
) -> Case:
    """Returns attention with any grouping of heads, beside cuDNN's wherever that runs."""
    name = label(q, dtype) + f" against {label(k)}" * (q != k) + ", causal" * is_causal
    options: dict[str, Any] = {"is_causal": is_causal}
    ours = partial(ck.attention, is_causal=is_causal, deterministic=False)  # as cuDNN is
    if window:
        name += f", window of {window}"
        options["local_window_size"] = (window - 1, 0)
        ours = partial(ours, mask=lambda i, j: i - j < window)
    plain, cudnn = (partial(attend, **options) for attend in (jax.nn.dot_product_attention, _cudnn))
    has_cudnn = dtype != "float32" and not (step and (q[1] % 2 or k[1] % 2))
    inputs = Input(q, dtype), Input(k, dtype), Input(k, dtype)
    ways = (plain, cudnn) if has_cudnn else (plain,)
    case = Case(name, inputs, ours, ways, inputs[0])
    return replace(case.step() if step else case, tolerance=LOOSE_AGREEMENT)


def decoding(cache: Shape, heads: int) -> Case:
    """Returns one query for each of `heads`, against a cache with fewer."""
    q = cache[0], 1, heads, cache[3]
    name = f"{label(q)} against {label(cache)}"
    return _case(name, q, cache, ck.attention, jax.nn.dot_product_attention, cuDNN=_cudnn)


SUITE = Suite(
    "Attention",
    (
        *standard(_VIT, is_causal=False),
        *standard(_GPT, is_causal=True),
        *standard(_LLAMA, is_causal=True),
        *(case for name in ("soft cap", "ALiBi") for case in with_function(_GPT, name)),
        *(case for name in FUNCTIONS for case in with_function(_LLAMA, name)),
    ),
    memory_bound=False,
    reports_memory=True,
)

DECODING = Suite("Attention against a cache", (decoding((32, 8192, 8, 128), heads=32),))
