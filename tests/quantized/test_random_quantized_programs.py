"""Seeded programs over the forms of weight, the ops, the transformations and the meshes.

All rules run. On a CPU each kernel then lowers to its reference, so nothing waits for a compiler.
"""

import contextlib
import random
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import f64, random_array, references_for_kernels
from weight_forms import FORMS

import ck_jax as ck

ROWS, EXPERTS = 8, 2
SIZES, CHOICES = np.array([3, 4]), np.array([[0], [1], [1], [0], [1], [1], [0], [1]])
LABELS, GATES = np.arange(ROWS) * 3, np.float32(1 + np.arange(ROWS)[:, None] / 8)


def gated(gate, up):
    return jnp.tanh(gate) * up


def halves(y):
    return gated(*jnp.split(y, 2, -1))


def by_rows(x, w, groups):
    return sum(np.float32(groups == e)[:, None] * (x @ w[e]) for e in range(EXPERTS))


def plain_experts(x, w, v):
    return by_rows(jnp.tanh(by_rows(x, w, CHOICES[:, 0])), v, CHOICES[:, 0]) * GATES


def plain_loss(x, w):
    return -(jax.nn.log_softmax(x @ w) * jax.nn.one_hot(LABELS, w.shape[1])).sum(-1)


# For each op: its weights' shapes, our program, and the same in plain JAX.
OPS = {
    "gemm": (["kn"], ck.gemm, jnp.matmul),
    "transposed": (
        ["kn"],
        lambda x, w: ck.gemm(x.T, w.T, transpose_a=True, transpose_b=True),
        jnp.matmul,
    ),
    "batch of weights": (["ekn"], ck.gemm, jnp.matmul),
    "along N": (["nk"], partial(ck.gemm, transpose_b=True), lambda x, w: x @ w.T),
    "halves": (["kn"], partial(ck.gemm, epilogue=halves), lambda x, w: halves(x @ w)),
    "mlp": (
        ["kn", "kn", "nk"],
        lambda x, g, u, d: ck.mlp(x, (g, u), d, activation=gated),
        lambda x, g, u, d: gated(x @ g, x @ u) @ d,
    ),
    "einsum": (
        ["ekn"],
        lambda x, w: ck.einsum("ekn,mk->men", w, x),
        lambda x, w: jnp.einsum("ekn,mk->men", w, x),
    ),
    "merged K": (
        ["ekn"],
        lambda x, w: ck.einsum("mek,ekn->mn", jnp.stack([x, -2 * x], 1), w),
        lambda x, w: x @ w[0] - 2 * x @ w[1],
    ),
    "dot_general": (
        ["kn"],
        lambda x, w: ck.dot_general(w, x, (((0,), (1,)), ((), ()))),
        lambda x, w: (x @ w).T,
    ),
    "grouped": (
        ["ekn"],
        lambda x, w: ck.grouped_gemm(x, w, SIZES),
        lambda x, w: by_rows(x, w, np.searchsorted(SIZES.cumsum(), range(ROWS), "right")),
    ),
    "moe": (
        ["ekn", "enk"],
        lambda x, w, v: ck.moe(x, w, v, CHOICES, GATES, activation=jnp.tanh),
        plain_experts,
    ),
    "loss": (
        ["kn"],
        lambda x, w: ck.linear_cross_entropy(x, w, LABELS),
        lambda x, w: plain_loss(x, w).mean(),
    ),
    "loss per token": (
        ["kn"],
        lambda x, w: ck.linear_cross_entropy(x, w.T, LABELS, transpose_w=True, reduction=None),
        plain_loss,
    ),
}

# For each transformation: whether the weights have a leading axis for it, and what it does.
TRANSFORMS = {
    "jit": (False, lambda fn: fn),
    "checkpoint": (False, jax.checkpoint),
    "vmap of x": (
        False,
        lambda fn: lambda x, *w: jax.vmap(lambda y: fn(y, *w))(jnp.stack([x, x * x / 2])),
    ),
    "vmap of w": (True, lambda fn: lambda x, *w: jax.vmap(partial(fn, x))(*w)),
    "scan": (True, lambda fn: lambda x, *w: lax.map(lambda own: fn(x, *own), w)),
    "jvp": (False, lambda fn: lambda x, *w: jax.jvp(lambda y: fn(y, *w), (x,), (x * x,))[1]),
}
MESHES = {"none": None, "auto": AxisType.Auto, "explicit": AxisType.Explicit}


def with_gradient(fn):
    def loss(*args):
        y = fn(*args)
        return jnp.sin(y).sum(), y

    return jax.grad(loss, has_aux=True)


def sharded(tree, spec, mesh):
    """Shards the last two axes of each array by `spec`, as far as their lengths allow."""

    def place(x):
        own = [None if n % 2 else name for n, name in zip(x.shape[-2:], spec, strict=True)]
        return jax.device_put(x, NamedSharding(mesh, P(*[None] * (x.ndim - 2), *own)))

    return jax.tree.map(place, tree)


def check(seed, devices):
    pick = random.Random(seed).choice
    name, form = list(OPS)[seed % len(OPS)], pick(list(FORMS))
    transform, kind = pick(list(TRANSFORMS)), pick(list(MESHES))
    (layouts, ours, plain), (is_stacked, apply) = OPS[name], TRANSFORMS[transform]
    sizes = {"e": EXPERTS, "k": pick([64, 96, 128, 80]), "n": pick([64, 128, 48])}
    specs = [pick([("x", None), (None, None), (None, "y")]), pick([("y", None), (None, "y")])]
    print(name, form, transform, kind, sizes, specs, sep=", ")
    shapes = [(*[2] * is_stacked, *map(sizes.get, layout)) for layout in layouts]
    weights, dense = zip(*(FORMS[form].weights(s, k) for k, s in enumerate(shapes)), strict=True)
    x = random_array((ROWS, sizes["k"]), seed=seed)
    with jax.enable_x64(), jax.default_device(devices[0]):
        expected = jax.jit(with_gradient(apply(plain)))(f64(x), *dense)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))
        if MESHES[kind]:
            mesh = jax.make_mesh((2, 2), ("x", "y"), (MESHES[kind],) * 2, devices=devices)
            if kind == "explicit" and specs[0][1] and specs[1][layouts[0][-1] == "k"]:
                specs[0] = (None, None)  # as in JAX, a sum across devices needs `out_sharding`
            x, weights = sharded(x, specs[0], mesh), sharded(weights, specs[1], mesh)
            stack.enter_context(jax.set_mesh(mesh))
        actual = jax.jit(with_gradient(apply(ours)))(x, *weights)
    for y, z in zip(actual, map(np.asarray, expected), strict=True):
        np.testing.assert_allclose(y, z, rtol=1e-4, atol=1e-4 * np.abs(z).mean())


@pytest.mark.parametrize("seed", range(2 * len(OPS)))
def test_the_rules(seed, cpu_devices):
    with ck.backend("auto"), references_for_kernels():
        check(seed, cpu_devices)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_devices_share_k_in_activation_order(kind, cpu_devices):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (MESHES[kind],) * 2, devices=cpu_devices)
    x, values = sharded(np.float32([np.arange(64) < 32]), (None, "x"), mesh), np.ones((64, 2))
    values, scale = sharded([values.astype(jnp.int4), np.float32([[1], [10]])], ("x", None), mesh)
    index = jax.device_put(np.arange(64) % 2, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        q = ck.Quantized(values, scale, (32, 1), group_index=index)
        product = jax.jit(partial(ck.gemm, out_sharding=P() if kind == "explicit" else None))
        assert product(x, q).tolist() == [[176, 176]]
        assert not re.search(r"s4\S* all-gather", product.lower(x, q).compile().as_text())


@pytest.mark.parametrize("name", ["awq", "activation order", "channels with zero points"])
def test_shard_map_cuts_k(name, cpu_devices):
    q, dense = FORMS[name].weights((128, 16))
    x, mesh = (
        random_array((4, 128)),
        jax.make_mesh((2,), "k", (AxisType.Auto,), devices=cpu_devices[:2]),
    )
    # An index names any group, so each device then needs all the scales.
    cut = [128, 4] if q.group_index is None else [128]
    specs = jax.tree.map(lambda y: P("k") if len(y) in cut else P(), q)

    @partial(jax.shard_map, mesh=mesh, in_specs=(P(None, "k"), specs), out_specs=P())
    def product(x, q):
        return lax.psum(ck.gemm(x, q), "k")

    with ck.backend("auto"), references_for_kernels():
        dx, y = jax.jit(with_gradient(product))(x, q)
    np.testing.assert_allclose(y, x @ dense, atol=1e-5)
    np.testing.assert_allclose(dx, np.cos(x @ dense) @ dense.T, atol=1e-5)
