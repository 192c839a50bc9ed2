"""Every op beside the plain JAX that it must equal, and the means to compare the two.

An op's first arguments are data, with the leading axes (batch, sequence). The rest are weights.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe
from support import random_array

import ck_jax as ck

N = 8  # of every axis that can be, so that axes which are confused still fit

# XLA's compile time is nearly all that these small programs cost.
UNOPTIMIZED = {"xla_backend_optimization_level": 0}


@dataclass(frozen=True)
class Op:
    ours: Callable
    plain: Callable
    data: tuple  # the shapes of the data, after (batch, sequence)
    weights: tuple
    forward: dict  # how often the op binds each primitive
    gradient: dict  # likewise for `gradient(op)`

    def shapes(self, batch=N, sequence=N):
        return [*((batch, sequence, *shape) for shape in self.data), *self.weights]

    def arrays(self, batch=N, sequence=N, dtype="float32", seed=0):
        shapes = enumerate(self.shapes(batch, sequence))
        return [random_array(shape, dtype, seed + k, scale=0.5) for k, shape in shapes]


def normalized(x, axes, eps, centred=True):
    x = x - x.mean(axes, keepdims=True) if centred else x
    return x * jax.lax.rsqrt((x * x).mean(axes, keepdims=True) + eps)


def plain_group_norm(x, gamma, beta):
    grouped = x.reshape(*x.shape[:-1], 2, N // 2)
    return jax.nn.silu(normalized(grouped, (-3, -1), 1e-5).reshape(x.shape) * gamma + beta)


def plain_columns(image):
    padded = jnp.pad(image, [(0, 0), (0, 0), (1, 0), (0, 0)])
    return jnp.concatenate([padded[:, :, :-1], padded[:, :, 1:]], -1)


def plain_image(columns):
    earlier = jnp.pad(columns[:, :, 1:, :2], [(0, 0), (0, 0), (0, 1), (0, 0)])
    return earlier + columns[..., 2:]


def gated(gate, up):
    return jax.nn.silu(gate) * up


OPS = {
    "layer_norm": Op(
        lambda x, r, g, b: ck.layer_norm((x, r), g, b, return_input=True),
        lambda x, r, g, b: (normalized(x + r, -1, 1e-5) * g + b, x + r),
        data=((N,), (N,)),
        weights=((N,), (N,)),
        forward={"norm": 1},
        gradient={"norm": 2},
    ),
    "rms_norm": Op(
        lambda x, g, s: ck.rms_norm(x, g, epilogue=lambda y: jnp.tanh(y * s)),
        lambda x, g, s: jnp.tanh(normalized(x, -1, 1e-6, centred=False) * g * s),
        data=((N,),),
        weights=((N,), ()),
        forward={"norm": 1},
        gradient={"norm": 2},
    ),
    "group_norm": Op(
        lambda x, g, b: ck.group_norm(x, 2, g, b, batch_ndim=2, epilogue=jax.nn.silu),
        plain_group_norm,
        data=((2, N),),
        weights=((N,), (N,)),
        forward={"norm": 1},
        gradient={"norm": 2},
    ),
    "elementwise": Op(
        lambda x, r, b: ck.elementwise(lambda x, r: jnp.sin(x + b) * r, x, r),
        lambda x, r, b: jnp.sin(x + b) * r,
        data=((N,), (1,)),
        weights=((N,),),
        forward={"elementwise": 1},
        gradient={"elementwise": 2},
    ),
    "image_to_column": Op(
        lambda x: ck.image_to_column(x, (2,), padding=[(1, 0)]),
        plain_columns,
        data=((3, 2),),
        weights=(),
        forward={"rearrange": 1},
        gradient={"rearrange": 2},
    ),
    "column_to_image": Op(
        lambda x: ck.column_to_image(x, (3,), (2,), padding=[(1, 0)]),
        plain_image,
        data=((3, 4),),
        weights=(),
        forward={"rearrange": 1},
        gradient={"rearrange": 2},
    ),
    "gemm": Op(
        lambda x, w, b: ck.gemm(x, w, epilogue=lambda acc: jnp.tanh(acc + b), precision="highest"),
        lambda x, w, b: jnp.tanh(jnp.matmul(x, w, precision="highest") + b),
        data=((N,),),
        weights=((N, N), (N,)),
        forward={"gemm": 1},
        gradient={"gemm": 3, "elementwise": 1},
    ),
    "conv": Op(
        lambda x, w, b: ck.conv(
            x, w, padding=[(1, 0)], epilogue=lambda y: jnp.tanh(y + b), precision="highest"
        ),
        lambda x, w, b: jnp.tanh(
            jnp.matmul(plain_columns(x), w.reshape(-1, N), precision="highest") + b
        ),
        data=((3, N),),
        weights=((2, N, N), (N,)),
        forward={"conv": 1},
        gradient={"conv": 3, "elementwise": 1},
    ),
    "mlp": Op(
        lambda x, g, u, w: ck.mlp(x, (g, u), w, activation=gated, precision="highest"),
        jax.default_matmul_precision("highest")(lambda x, g, u, w: gated(x @ g, x @ u) @ w),
        data=((N,),),
        weights=((N, N), (N, N), (N, N)),
        forward={"gemm": 2},
        gradient={"gemm": 8},
    ),
}


def loss(fn):
    """A scalar whose derivatives of every order depend on all of `fn`'s results."""
    return lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fn(*args)))


def gradient(fn):
    return lambda *args: jax.grad(loss(fn), range(len(args)))(*args)


def kernels_in(traced):
    """How often a traced function binds each kernel primitive, not counting dead code."""

    def count(jaxpr):
        found = Counter()
        for eqn in jaxpr.eqns:
            found.update([eqn.params["operation"].name] if "operation" in eqn.params else [])
            for inner in jaxprs_in_params(eqn.params):
                found += count(inner)
        return found

    jaxpr = traced.jaxpr.jaxpr
    return dict(count(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def assert_trees_agree(actual, expected, tolerance=None):
    """Each element agrees, to some hundred roundings at the size of its array's largest."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for y, z in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (y.shape, y.dtype) == (z.shape, z.dtype)
        y, z = np.asarray(y), np.asarray(z)
        if not jnp.issubdtype(z.dtype, jnp.floating):
            np.testing.assert_array_equal(y, z)
            continue
        scale = np.abs(np.nan_to_num(z, posinf=0, neginf=0)).max(initial=1)
        atol = (tolerance or 256 * float(jnp.finfo(z.dtype).eps)) * float(scale)
        np.testing.assert_allclose(y.astype(float), z.astype(float), rtol=0, atol=atol)
