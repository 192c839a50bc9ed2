"""Models from published packages, small but unchanged: one each in Linen, NNX and Equinox."""

from collections import Counter

import equinox as eqx
import jax
import numpy as np
import pytest
from equimo.models import VisionTransformer
from flax import nnx
from mamba2_jax import Mamba2Config, Mamba2ForCausalLM
from nano_moe import NanoMoE, NanoMoEConfig
from support import random_array, run

import ck_jax as ck

TOKENS = np.random.default_rng(0).integers(16, size=(2, 8))


def nano_moe():
    config = NanoMoEConfig(
        16, n_layers=1, n_heads=2, d_model=16, d_ff=16, n_experts=2, block_size=8
    )
    model = NanoMoE(config)
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    return lambda parameters: model.apply(parameters, TOKENS)[0], shapes


def mamba():
    sizes = {"hidden_size": 16, "state_size": 8, "head_dim": 8, "chunk_size": 4}
    config = Mamba2Config(vocab_size=16, num_hidden_layers=1, **sizes)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Mamba2ForCausalLM(config, rngs=nnx.Rngs(0))))
    return lambda parameters: nnx.merge(graph, parameters)(TOKENS)["logits"], shapes


def vision_transformer():
    key, images = jax.random.key(0), random_array((2, 3, 8, 8))
    model = eqx.filter_eval_shape(
        VisionTransformer, 8, 3, 16, 4, 2, [1], key=key, qk_norm=True, num_classes=8
    )
    shapes, rest = eqx.partition(model, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    def apply(parameters):
        model = eqx.combine(parameters, rest)
        return jax.vmap(lambda image: model(image, key=key, inference=True))(images)

    return apply, shapes


def step(apply):
    def results_and_gradients(parameters):
        with jax.default_matmul_precision("highest"):
            y, pull = jax.vjp(apply, parameters)
            return y, pull(random_array(y.shape, seed=1))

    return results_and_gradients


@pytest.mark.parametrize(("model", "norms"), [(nano_moe, 3), (mamba, 3), (vision_transformer, 5)])
def test_every_norm_and_product_is_a_kernel_with_the_same_values_and_gradients(model, norms):
    apply, shapes = model()
    leaves, tree = jax.tree.flatten(shapes)
    arrays = (random_array(x.shape, seed=k, scale=0.5) for k, x in enumerate(leaves))
    parameters, fused = tree.unflatten(arrays), step(ck.fuse(apply))

    rows = ck.explain(fused, parameters).rows
    found = Counter(row.phase for row in rows if row.op == "norm" for _ in range(row.count))
    assert found == {"forward": norms, "backward": norms}
    assert {row.op for row in rows if row.reason} <= {"conv"}  # of the patches

    actual, expected = run(fused, parameters), jax.jit(step(apply))(parameters)
    for y, z in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(y, z, rtol=1e-3, atol=1e-5 + 1e-4 * np.median(np.abs(z)))
