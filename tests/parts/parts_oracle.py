"""Rotary embeddings as models spell them, and the comparison of an op with float64 JAX."""

import jax
import jax.numpy as jnp
from support import assert_close, f64, run

import ck_jax as ck


def rotate_half(x, cos, sin):
    first, second = jnp.split(x, 2, -1)
    cos, sin = (jnp.concatenate([table, table], -1) for table in (cos, sin))
    return x * cos + jnp.concatenate([-second, first], -1) * sin


def joined_halves(x, cos, sin):
    first, second = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rolled(x, cos, sin):
    return x * jnp.tile(cos, 2) + jnp.roll(x, cos.shape[-1], -1) * jnp.concatenate([-sin, sin], -1)


def strided(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def pairs(x, cos, sin):
    even, odd = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def every_two(x, cos, sin):
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * jnp.repeat(cos, 2, -1) + turned * jnp.repeat(sin, 2, -1)


def pairs_into_halves(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.concatenate([even * cos - odd * sin, odd * cos + even * sin], -1)


def partial_rotary(x, cos, sin):
    half = cos.shape[-1] // 2
    turned = joined_halves(x[..., : 2 * half], cos[..., :half], sin[..., :half])
    return jnp.concatenate([turned, x[..., 2 * half :]], -1)


def updated_in_place(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return x.at[..., ::2].set(even * cos - odd * sin).at[..., 1::2].set(odd * cos + even * sin)


ROTATIONS = [
    updated_in_place,
    rotate_half,
    joined_halves,
    rolled,
    strided,
    pairs,
    every_two,
    pairs_into_halves,
    partial_rotary,
]


class Plain:
    """The ops in plain JAX, to pass where a test's function takes `ck`."""

    @staticmethod
    def gemm(a, b, epilogue, **_):
        return epilogue(a @ b)

    @staticmethod
    def elementwise(fn, *arrays):
        return fn(*arrays)

    @staticmethod
    def rms_norm(x, gamma=1.0, prologue=lambda x: x, epilogue=lambda y: y):
        h = prologue(x)
        return epilogue(h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6) * gamma)

    @staticmethod
    def group_norm(xs, groups, gamma, beta, prologue, epilogue, channels_first):
        h = jnp.moveaxis(prologue(*xs), 1, -1) if channels_first else prologue(*xs)
        grouped = h.reshape(len(h), -1, groups, h.shape[-1] // groups)
        y = jax.nn.standardize(grouped, (1, 3), epsilon=1e-5).reshape(h.shape) * gamma + beta
        return epilogue(jnp.moveaxis(y, -1, 1) if channels_first else y)


def step(fn, active):
    """`fn`'s results, and the gradients of its first `active` arguments under varied cotangents."""

    def results_and_gradients(*args):
        results, pull = jax.vjp(lambda *xs: fn(*xs, *args[active:]), *args[:active])
        return results, pull(jax.tree.map(_cotangent, results))

    return results_and_gradients if active else fn


def _cotangent(y):
    values = (jnp.arange(y.size) * 7 % 17 - 8) / 8  # exact in every type
    return jnp.zeros_like(y) + values.reshape(y.shape).astype(y.dtype)


def expected_of(fn, *args, active=0):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = [
            f64(x) if jnp.issubdtype(x.dtype, jnp.floating) else jax.device_get(x) for x in args
        ]
        return jax.device_get(jax.jit(step(lambda *xs: fn(Plain, *xs), active))(*wide))


def assert_all_close(actual, expected, atol=0.0):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for k, pair in enumerate(zip(*map(jax.tree.leaves, (actual, expected)), strict=True)):
        assert_close(*pair, what=f"array {k}", atol=atol)


def check(fn, *args, active=0, calls=None, atol=1e-5):
    """`fn(ck, *args)` and its gradients, in `calls` custom calls, are those of `fn(Plain, ...)`."""
    with jax.default_matmul_precision("float32"):
        actual = run(step(lambda *xs: fn(ck, *xs), active), *args, calls=calls)
    assert_all_close(actual, expected_of(fn, *args, active=active), atol=atol)


def _only_reshapes(eqn):
    return eqn.invars[0].aval.size == eqn.outvars[0].aval.size


def left_to_xla(fn, *args, size):
    """The primitives that give `size` elements or more beside the kernels, but for reshapes."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            inner = [getattr(x, "jaxpr", x) for x in eqn.params.values()]
            if inner := [x for x in inner if hasattr(x, "eqns")]:
                yield from (name for x in inner for name in names(x))
            elif eqn.primitive.name == "broadcast_in_dim" and _only_reshapes(eqn):
                continue
            elif any(var.aval.size >= size for var in eqn.outvars):
                yield eqn.primitive.name

    found = set(names(jax.make_jaxpr(fn)(*args).jaxpr))
    return {name for name in found if not name.startswith("ck_")} - {"reshape", "squeeze"}
