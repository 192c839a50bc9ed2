"""Splits and joins around an op: Q, K and V with rotary embeddings, and a UNet's skip."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp

import ck_jax as ck
from benchmarks import plain
from benchmarks.case import LOOSE_AGREEMENT, Backward, Case, Function, Suite, label
from benchmarks.plain import wide
from benchmarks.result import BARE
from benchmarks.suites.gemm import weights
from ck_jax.bench import Input

Array = jax.Array

Shape = tuple[int, int, int]  # batch, tokens and width

_STREAM = (4, 2048, 2048)
_QUERIES_PER_KEY = 4


def _gamma(width: int) -> Input:
    return Input((width,), scale=0.1, mean=1.0)


def _tables(tokens: int, head: int) -> tuple[Input, Input]:
    return (Input((tokens, head // 2), "float32", scale=0.7),) * 2


def _in_halves(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _interleaved(x: Array, cos: Array, sin: Array) -> Array:
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def _heads(rotate: Function, product: Array, cos: Array, sin: Array) -> tuple[Array, ...]:
    keys = product.shape[-1] // (_QUERIES_PER_KEY + 2)
    parts = jnp.split(product, [_QUERIES_PER_KEY * keys, (_QUERIES_PER_KEY + 1) * keys], -1)
    q, k, v = (y.reshape(*y.shape[:2], -1, 2 * cos.shape[-1]) for y in parts)
    return rotate(q, cos[:, None], sin[:, None]), rotate(k, cos[:, None], sin[:, None]), v


def _qkv(rotate: Function, x: Array, w: Array, cos: Array, sin: Array) -> tuple[Array, ...]:
    return ck.gemm(x, w, epilogue=lambda acc: _heads(rotate, acc, cos, sin))


def _plain_qkv(rotate: Function, x: Array, w: Array, cos: Array, sin: Array) -> tuple[Array, ...]:
    return tuple(y.astype(x.dtype) for y in _heads(rotate, x @ w, cos, sin))


def _with_step(case: Case, results: tuple[Input, ...], frozen: tuple[int, ...]) -> list[Case]:
    backward = Backward(results, frozen)
    name = f"{case.name}, step"
    return [case, replace(case, name=name, backward=backward, beside={}, tolerance=LOOSE_AGREEMENT)]


def projection(stream: Shape, head: int, *, interleaved: bool = False) -> Case:
    batch, tokens, width = stream
    columns = width + 2 * width // _QUERIES_PER_KEY
    rotate, shape = _interleaved if interleaved else _in_halves, (batch * tokens, width, columns)
    way = "interleaved" if interleaved else "in halves"
    return Case(
        f"QKV {label(shape)}, rotary {way}, heads of {head}",
        (Input(stream), weights(width, columns), *_tables(tokens, head)),
        functools.partial(_qkv, rotate),
        (functools.partial(_plain_qkv, rotate),),
        beside={BARE: lambda x, w, *_: x @ w},
    )


def heads_first(stream: Shape, head: int) -> Case:
    def turned(rotate: Function, product: Array, *tables: Array) -> tuple[Array, ...]:
        return tuple(y.swapaxes(1, 2) for y in _heads(rotate, product, *tables))

    def ours(x: Array, w: Array, *tables: Array) -> tuple[Array, ...]:
        return ck.gemm(x, w, epilogue=lambda acc: turned(_in_halves, acc, *tables))

    def theirs(x: Array, w: Array, *tables: Array) -> tuple[Array, ...]:
        return tuple(y.astype(x.dtype) for y in turned(_in_halves, x @ w, *tables))

    case = projection(stream, head)
    return replace(case, name=f"{case.name}, stored heads first", ours=ours, plain=(theirs,))


def norm_and_projection(stream: Shape, head: int) -> list[Case]:
    def ours(gamma: Array, x: Array, *rest: Array) -> tuple[Array, ...]:
        return _qkv(_in_halves, ck.rms_norm(x, gamma), *rest)

    def theirs(gamma: Array, x: Array, *rest: Array) -> tuple[Array, ...]:
        return _plain_qkv(_in_halves, (plain.rms(wide(x)) * gamma).astype(x.dtype), *rest)

    alone = projection(stream, head)
    case = Case(f"RMS norm, {alone.name}", (_gamma(stream[-1]), *alone.inputs), ours, (theirs,))
    queries = stream[-1] // head
    counts = (queries, queries // _QUERIES_PER_KEY, queries // _QUERIES_PER_KEY)
    results = tuple(Input((*stream[:2], count, head)) for count in counts)
    return _with_step(case, results, frozen=(3, 4))


def qk_norm(shape: tuple[int, int, int, int]) -> list[Case]:
    def ours(x: Array, gamma: Array, cos: Array, sin: Array) -> Array:
        return ck.rms_norm(x, gamma, epilogue=lambda y: _in_halves(y, cos[:, None], sin[:, None]))

    def theirs(x: Array, gamma: Array, cos: Array, sin: Array) -> Array:
        return _in_halves(plain.rms(wide(x)) * gamma, cos[:, None], sin[:, None]).astype(x.dtype)

    x = Input(shape)
    inputs = (x, _gamma(shape[-1]), *_tables(shape[1], shape[-1]))
    return _with_step(
        Case(f"QK-norm, rotary {label(x.shape)}", inputs, ours, (theirs,)), (x,), (2, 3)
    )


def skip_norm(image: tuple[int, ...], channels: int, skipped: int) -> list[Case]:
    def joined(*xs: Array) -> Array:
        return jnp.concatenate(xs, -1)

    def ours(x: Array, skip: Array, gamma: Array, beta: Array) -> Array:
        return ck.group_norm((x, skip), 32, gamma, beta, prologue=joined, epilogue=jax.nn.silu)

    def theirs(normalize: Function, x: Array, skip: Array, gamma: Array, beta: Array) -> Array:
        y = plain.group(wide(joined(x, skip)), 32, normalize)
        return jax.nn.silu(y * gamma + beta).astype(x.dtype)

    total = channels + skipped
    case = Case(
        f"group norm, SiLU of a skip {label(image)}x({channels}+{skipped})",
        (Input((*image, channels)), Input((*image, skipped)), _gamma(total), _gamma(total)),
        ours,
        tuple(functools.partial(theirs, way) for way in (plain.layer, plain.layer_in_one_pass)),
        result=Input((*image, total)),
    )
    return [case, case.step()]


SUITE = Suite(
    "Splits and joins",
    (
        projection(_STREAM, 128),
        projection(_STREAM, 64),
        projection(_STREAM, 128, interleaved=True),
        heads_first(_STREAM, 128),
        *norm_and_projection(_STREAM, 128),
        *qk_norm((4, 2048, 32, 128)),
        *skip_norm((16, 32, 32), 640, 320),
    ),
    memory_bound=False,
)
