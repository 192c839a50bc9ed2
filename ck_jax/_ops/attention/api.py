"""`attention`."""

import functools
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ck_jax import _backend
from ck_jax._engine.fused import shared
from ck_jax._ops import arguments, rounding
from ck_jax._ops.attention import dropout, plain
from ck_jax._ops.attention.call import Call
from ck_jax._ops.attention.derivative import results_of
from ck_jax._ops.attention.programs import hoisted
from ck_jax._ops.gemm.operands import allows_tf32
from ck_jax._ops.staging import staged
from ck_jax._plan.attention.spec import AttentionSpec
from ck_jax._programs.dtypes import bits, is_float
from ck_jax._programs.function import Function
from ck_jax._programs.shards import (
    entries,
    mesh_axes,
    reshape,
    resharded,
    sharded_like,
    varying_like,
)
from ck_jax._programs.trace import trace
from ck_jax._rules.autodiff import Arrays

# From the scaled scores to the scores, or to a bool for each of them.
OnScores = Callable[[jax.Array], jax.Array]


@staged("q", "k", "v", "mask", "dropout_key")
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    score: Callable[[jax.Array], Any] | None = None,
    mask: Any = None,
    is_causal: bool = False,
    scale: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    deterministic: bool = True,
    return_logsumexp: bool = False,
    out_dtype: Any = None,
    precision: Any = None,
) -> Any:
    """`softmax(score(scale * q @ k.T)) @ v` for each head, without ever storing the scores.

    Args:
        q: the queries, (B, T, H, D), or (T, H, D).
        k: the keys, (B, S, G, D). G divides H, and H / G neighbouring heads of `q` share each.
        v: the values, (B, S, G, Dv).
        score: a function of the scaled scores, (B, H, T, S) in the accumulate type, such as a bias
            or a soft cap. It may close over arrays, which get gradients.
        mask: which keys each query sees, after `score`. A bool array that broadcasts to the scores,
            or a function of the positions, (T, 1) and (1, S), that returns one.
        is_causal: whether query i sees only the keys up to i.
        scale: a scalar, by default 1 / sqrt(D).
        dropout_rate: the share of the probabilities to drop. The others are scaled up.
        dropout_key: a JAX random key. The same key drops the same positions on every backend.
        deterministic: if False, gradients may be added atomically, in any order. It has no effect
            on dropout.
        return_logsumexp: whether to return each query's log-sum-exp of its scores too, (B, T, H).
        out_dtype: what the output is rounded to. By default the type of `q`.
        precision: how float32 is multiplied, as in `gemm`.

    Returns:
        The output, (B, T, H, Dv). It is 0 for a query that sees no key, whose log-sum-exp is -inf.
    """
    backend = _backend.current()
    q, k, v = (_floats(x, name) for x, name in ((q, "q"), (k, "k"), (v, "v")))
    _check_shapes(q, k, v)
    wanted = rounding.default_out_dtype(q.dtype)
    wanted = wanted if out_dtype is None else arguments.dtype(out_dtype, "out_dtype")
    element = _multiplied_type(q, k, v)
    score, scale = _with_scale(arguments.function(score, "score"), scale, q.shape[-1])
    rate = _rate(dropout_rate, dropout_key)
    spec = AttentionSpec(
        "forward",
        scale,
        (element if wanted == element else rounding.wide_float(element)).name,
        is_causal=arguments.flag(is_causal, "is_causal"),
        tf32=allows_tf32(precision) and element == jnp.float32,
        deterministic=arguments.flag(deterministic, "deterministic"),
        dropout_scale=1 / (1 - rate) if rate < 1 else 1.0,
    )
    functions: dict[str, OnScores] = {}
    if score is not None:
        functions["score"] = partial(_scores, score)
    if mask is not None:
        functions["mask"] = partial(_visible, mask)
    if rate:
        functions["dropout"] = lambda scores: dropout.kept(dropout_key, rate, scores.shape)

    has_batch = q.ndim == 4
    inputs = [(x if has_batch else x[None]).astype(element) for x in (q, k, v)]
    out, logsumexp = attend(spec, functions, backend, *inputs)
    logsumexp = jnp.where(logsumexp == -jnp.inf, -jnp.inf, logsumexp)  # which has no gradient there
    out = out if out.dtype == wanted else rounding.round_to(out, wanted)
    results = (out, logsumexp) if has_batch else (out[0], logsumexp[0])
    return results if arguments.flag(return_logsumexp, "return_logsumexp") else results[0]


def attend(
    spec: AttentionSpec,
    functions: Mapping[str, OnScores],
    backend: _backend.Backend,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The output and the log-sum-exp, for checked arrays of one type, and a spec with no programs.

    `functions` stand for those. They are in the order of the spec's, and have the same names.
    """
    along = entries(jax.typeof(q))
    inputs = _aligned(q, k, v)

    def traced_for(q: jax.Array, k: jax.Array, _: jax.Array) -> Any:
        (scores,) = trace(partial(plain.products, spec), q, k).function.outputs
        return trace(lambda x: [_spread(fn(x), x) for fn in functions.values()], scores.aval)

    traced = traced_for(*inputs)
    # Under `shard_map`, the scores vary wherever anything does that goes into them.
    everything = [*inputs, *traced.captured]
    varying = [functools.reduce(varying_like, everything, x) for x in inputs]
    if any(x is not y for x, y in zip(inputs, varying, strict=True)):
        traced = traced_for(*varying)
    outer, inner = hoisted(traced.function, 1)
    args = [*varying, *outer.arrays(*traced.captured)]
    options = spec, tuple(functions), backend
    is_own = backend.inquiry is not None
    out, maximum, log_sum = (
        _run(inner, *options, *args) if is_own else shared(_run, inner, options, args)
    )
    # An empty row's `log_sum` is +inf. A factor, unlike a selection, lets its cotangent through.
    logsumexp = plain.by_token(maximum + log_sum * jnp.where(log_sum == jnp.inf, -1, 1))
    return resharded(out, [*along[:3], None]), resharded(logsumexp[..., 0], along[:3])


def _run(function: Function, spec: AttentionSpec, names: Any, backend: Any, *args: Any) -> Arrays:
    return results_of(Call(spec, function, names, backend), *args)


def _spread(y: jax.Array, scores: jax.Array) -> jax.Array:
    """`y`, with the shape and the sharding of the scores."""
    return sharded_like(jnp.broadcast_to(varying_like(y, scores), scores.shape), scores)


def _aligned(q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
    """The arrays, with their batch and heads sharded as those of `q` are, and all else whole."""
    mesh = jax.typeof(q).sharding.mesh
    batch, _, heads, _ = entries(jax.typeof(q))
    shards, groups = math.prod(mesh.shape[name] for name in mesh_axes(heads)), k.shape[2]

    def for_shards(x: jax.Array) -> jax.Array:
        """Devices that have heads of one group each get a copy of its keys and values."""
        if groups % shards == 0 or groups == 1:
            return x
        x, copies = resharded(x, [batch, None, None, None]), shards // math.gcd(groups, shards)
        repeated = jnp.broadcast_to(x[:, :, :, None], (*x.shape[:3], copies, x.shape[3]))
        return reshape(repeated, (*x.shape[:2], groups * copies, x.shape[3]))

    arrays = q, for_shards(k), for_shards(v)
    return [resharded(x, [batch, None, heads if x.shape[2] != 1 else None, None]) for x in arrays]


def _floats(value: Any, name: str) -> jax.Array:
    x = arguments.array(value, name)
    if not is_float(x.dtype):
        raise TypeError(f"{name} has dtype {x.dtype}; attention takes floats. Cast it to one.")
    return x


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    given = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim or q.ndim not in (3, 4):
        raise ValueError(
            f"{given}; each must be (batch, length, heads, width), or all must lack the batch. "
            "Use jax.vmap for further axes."
        )
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"{given}; k and v may differ only in their last axis.")
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"{given}; q and k must have the same batch size and the same width.")
    heads, groups = q.shape[-2], k.shape[-2]
    if heads != groups and (groups == 0 or heads % groups != 0):
        raise ValueError(
            f"{given}; the {heads} heads of q must be a multiple of the {groups} of k and v. The "
            "axes are (batch, length, heads, width)."
        )


def _multiplied_type(*arrays: jax.Array) -> np.dtype:
    """The promoted type. Floats of 8 bits take that of the others, or else bfloat16."""
    wide = [x for x in arrays if bits(x.dtype.name) >= 16]
    return jnp.result_type(*wide) if wide else jnp.dtype(jnp.bfloat16)


def _with_scale(score: Any, scale: Any, width: Any) -> tuple[Any, float]:
    """Kernels take a positive number that is known. Any other becomes a part of the function."""
    if scale is None:
        scale = 1 / math.sqrt(max(width, 1)) if isinstance(width, int) else 1 / jnp.sqrt(width)
    is_number = isinstance(scale, int | float | np.integer | np.floating)
    if is_number and 2**-64 < scale < 2**64:
        return score, float(scale)
    if not is_number and arguments.array(scale, "scale").shape:
        raise ValueError(f"scale has shape {scale.shape}; give a scalar, or multiply in `score`.")
    return lambda x: (score or (lambda y: y))(x * jnp.asarray(scale, x.dtype)), 1.0


def _rate(rate: Any, key: Any) -> float:
    if isinstance(rate, bool) or not isinstance(rate, int | float | np.integer | np.floating):
        raise TypeError(
            f"dropout_rate must be a Python float, known while tracing, but is {rate!r}."
        )
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_rate is {rate}; it must be from 0 to 1.")
    if rate and key is None:
        raise ValueError(f"dropout_rate is {rate}, so give a dropout_key, as from jax.random.key.")
    if rate:
        dtype, shape = getattr(key, "dtype", None), np.shape(key)
        is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
        if not (shape == () if is_typed else dtype == jnp.uint32 and len(shape) == 1):
            raise TypeError(f"dropout_key is {key!r}; give one key, as from jax.random.key.")
    return float(rate)


def _scores(score: Callable[[jax.Array], Any], scaled: jax.Array) -> jax.Array:
    y = arguments.array(score(scaled), "The result of score")
    _check_broadcasts(y, scaled, "score returned")
    if y.dtype == jnp.bool_:
        raise TypeError("score returned a bool array. Pass a function that gives one as `mask`.")
    return y.astype(scaled.dtype)


def _visible(mask: Any, scores: jax.Array) -> jax.Array:
    what = "mask returned" if callable(mask) else "mask is"
    if callable(mask):
        m, n = scores.shape[-2:]
        mask = mask(
            lax.broadcasted_iota(jnp.int32, (m, 1), 0), lax.broadcasted_iota(jnp.int32, (1, n), 1)
        )
    y = arguments.array(mask, "The mask")
    if y.dtype != jnp.bool_:
        raise TypeError(
            f"{what} an array of {y.dtype}; it must be of bools, True where a query sees a key. "
            "Add a bias in `score`."
        )
    _check_broadcasts(y, scores, what)
    return y


def _check_broadcasts(y: jax.Array, scores: jax.Array, what: str) -> None:
    pairs = zip(y.shape[::-1], scores.shape[::-1], strict=False)
    if y.ndim > scores.ndim or any(own not in (1, full) for own, full in pairs):
        raise ValueError(
            f"{what} an array of shape {y.shape}, which does not broadcast to the scores' "
            f"(B, H, T, S) = {scores.shape}."
        )
