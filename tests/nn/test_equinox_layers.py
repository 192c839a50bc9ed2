"""`ck_jax.nn.equinox` against Equinox's own layers."""

import io

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from layer_checks import assert_alike, randomized
from support import assert_same_bits, custom_calls, random_array

from ck_jax.nn import equinox as fused

KEY = {"key": jax.random.key(0)}


def batched(layer, call=lambda layer, x: layer(x)):
    """`layer` as a function of its arrays and a batch."""
    structure = jax.tree.structure(layer)
    return lambda arrays, *xs: jax.vmap(lambda *x: call(structure.unflatten(arrays), *x))(*xs)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "shape", "dtype"),
    [
        ("LayerNorm", (40,), {}, (40,), "bfloat16"),
        ("LayerNorm", ((5, 8),), {"use_bias": False, "eps": 0.5}, (5, 8), "float32"),
        ("RMSNorm", (40,), {}, (40,), "float32"),
        ("GroupNorm", (3, 12), {}, (12, 4, 5), "float32"),
        ("GroupNorm", (2,), {"channelwise_affine": False}, (12,), "float32"),
        ("Linear", (24, 40), KEY, (24,), "float32"),
        ("Linear", ("scalar", "scalar"), KEY, (), "float32"),
    ],
)
def test_a_layer_is_equinox_s_and_a_batch_is_one_call(name, sizes, options, shape, dtype):
    ours, theirs = (getattr(module, name)(*sizes, **options) for module in (fused, eqx.nn))
    args = jax.tree.leaves(randomized(theirs)), random_array((18, *shape), dtype)
    assert len(custom_calls(batched(ours), *args)) == 1
    assert_alike(batched(ours), batched(theirs), *args)


def test_a_checkpoint_of_equinox_s_layers_loads():
    def model(module):
        norms = [module.LayerNorm(8), module.RMSNorm(8), module.GroupNorm(2, 8)]
        return eqx.nn.Sequential([module.Linear(4, 8, **KEY), *norms])

    saved, file = jax.tree.map(jnp.asarray, randomized(model(eqx.nn))), io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, model(fused))
    pairs = zip(*map(jax.tree.leaves_with_path, (loaded, saved)), strict=True)
    for (path, array), (saved_path, saved_array) in pairs:
        assert path == saved_path
        assert_same_bits(array, saved_array)
    assert jax.eval_shape(lambda x: loaded(x, **KEY), jnp.zeros(4)).shape == (8,)


def test_prologues_and_epilogues_follow_the_bias():
    def ours(layers, x, residual):
        h, state = layers[0]((x, residual), "state", prologue=jnp.subtract, epilogue=jnp.tanh)
        assert state == "state"
        return layers[1](h, epilogue=jax.nn.silu, add_to=x)

    def theirs(layers, x, residual):
        return x + jax.nn.silu(layers[1](jnp.tanh(layers[0](x - residual))))

    models = [(module.RMSNorm(24), module.Linear(24, 24, **KEY)) for module in (fused, eqx.nn)]
    inputs = random_array((18, 24)), random_array((18, 24), seed=2)
    arrays = jax.tree.leaves(randomized(models[1]))
    assert len(custom_calls(batched(models[0], ours), arrays, *inputs)) == 2
    assert_alike(*map(batched, models, (ours, theirs)), arrays, *inputs)


def test_a_batch_without_vmap_is_refused():
    for layer in (fused.LayerNorm(8), fused.RMSNorm(8), fused.Linear(8, 8, **KEY)):
        with pytest.raises(ValueError, match=r"shape \(8,\), but got \(8, 8\).*jax.vmap"):
            layer(random_array((8, 8)))
