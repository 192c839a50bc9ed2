"""Unchanged Linen, NNX and Equinox models on quantized weights, also on a mesh."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folding_checks import assert_folds, folded, quantized, survey, with_input_gradient
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import random_array, references_for_kernels

import ck_jax as ck

nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("flax.linen")
eqx = pytest.importorskip("equinox")

X = random_array((4, 64))


def with_quantized(tree, axis):
    """Each array of 2048 values or more gets blocks along `axis(path, array)`."""

    def convert(path, x):
        if not eqx.is_array_like(x) and not isinstance(x, jax.ShapeDtypeStruct):
            return x
        if x.size < 2048:
            return random_array(x.shape, x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        along = axis(jax.tree_util.keystr(path)) % x.ndim
        blocks = [32 if d == along else 1 for d in range(x.ndim)]
        return quantized(x.shape, blocks, seed=len(jax.tree_util.keystr(path)))

    return jax.tree.map_with_path(convert, tree)


def test_a_linen_llama_under_scan_and_remat():
    from benchmarks.flax_models.llama import Llama

    model, tokens = Llama(width=128, heads=4, layers=2, vocabulary=40), np.arange(6)[None]
    params = with_quantized(
        jax.eval_shape(model.init, jax.random.key(0), tokens),
        lambda path: -1 if "embedding" in path else 2 if "General_3" in path else 1,
    )
    with references_for_kernels():
        gemms, widened = survey(folded(model.apply), params, tokens)
        actual = jax.jit(folded(model.apply))(params, tokens).astype("f4")
    assert (len(gemms), widened) == (7, 6 * 128)  # Q, K, V, out, the pair, down; the head
    expected = jax.jit(lambda p: model.apply(ck.dequantize(p), tokens))(params).astype("f4")
    np.testing.assert_allclose(actual, expected, atol=0.04 * abs(expected).max())


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(64, 64, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.tanh(self.linear(x))


NNX_CALLS = {
    "plain": lambda block, x: block(x),
    "remat": nnx.remat(lambda block, x: block(x)),
    "scan": nnx.scan(
        nnx.remat(lambda block, x: block(x)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
    ),
    "loop": lambda *state: nnx.fori_loop(0, 1, lambda _, s: (s[0], s[0](s[1])), state)[1],
}


@pytest.mark.parametrize("name", NNX_CALLS)
def test_an_nnx_model_folds_and_keeps_its_updates(name):
    layers = (2,) * (name == "scan")
    block = Block(nnx.Rngs(0))
    block.linear.kernel = nnx.Param(quantized((*layers, 64, 64), (*[1] * len(layers), 32, 1)))
    block.linear.bias = nnx.Param(jnp.asarray(random_array((*layers, 64))))
    block.calls = nnx.BatchStat(jnp.zeros(layers))
    fn = NNX_CALLS[name]
    assert len(assert_folds(lambda model, x: fn(nnx.clone(model), x), block, X)) == 1
    with references_for_kernels():
        assert not any("memory" in text for text in ck.explain(folded(fn), block, X).fallbacks)
        nnx.jit(folded(fn))(block, X)
    np.testing.assert_array_equal(block.calls[...], np.ones(layers))
    assert isinstance(block.linear.kernel.get_value(), ck.Quantized)


def test_an_equinox_model_under_vmap():
    mlp = eqx.nn.MLP(64, 32, 64, 1, jax.nn.gelu, key=jax.random.key(0))
    arrays, static = eqx.partition(mlp, eqx.is_array)

    def apply(arrays, x):
        return jax.vmap(eqx.combine(arrays, static))(x)

    weights = with_quantized(arrays, lambda _: -1)
    assert len(assert_folds(apply, weights, X, transform=with_input_gradient)) == 4


def gated(p, x):
    return (jax.nn.silu(x @ p[0]) * (x @ p[1])) @ p[2]


WEIGHTS = [quantized((64, 64), (32, 1), seed=seed) for seed in range(3)]
SPECS = [PartitionSpec(None, "model")] * 2 + [PartitionSpec("model")]


def mesh_of(devices, kind):
    return jax.make_mesh((2,), ("model",), (kind,), devices=devices[:2])


def constrained(p, x):
    return gated(jax.lax.with_sharding_constraint(p, SPECS), x)


def resharded(p, x):
    p = jax.sharding.reshard(p, SPECS)
    hidden = jax.nn.silu(x @ p[0]) * jnp.tensordot(x, p[1].reshape(64, 2, 32), 1).reshape(4, 64)
    return jnp.dot(hidden, p[2], out_sharding=PartitionSpec())


def by_hand(p, x):
    total = lambda p, x: jax.lax.psum(gated(p, x), "model")  # noqa: E731
    return jax.shard_map(total, in_specs=(SPECS, PartitionSpec()), out_specs=PartitionSpec())(p, x)


@pytest.mark.parametrize(
    ("fn", "kind"),
    [(constrained, AxisType.Auto), (resharded, AxisType.Explicit), (by_hand, AxisType.Auto)],
)
def test_shardings_move_to_the_narrow_weights(fn, kind, cpu_devices):
    with jax.set_mesh(mesh_of(cpu_devices, kind)):
        assert assert_folds(fn, WEIGHTS, X, transform=with_input_gradient)


def test_a_sharded_table_is_looked_up(cpu_devices):
    mesh = mesh_of(cpu_devices, AxisType.Explicit)
    sharding = NamedSharding(mesh, PartitionSpec(None, "model"))
    with jax.set_mesh(mesh):
        table = jax.device_put(quantized((40, 64), (1, 32)), sharding)
        assert_folds(partial(jnp.take, axis=0), table, np.arange(3), widens=3 * 64)
