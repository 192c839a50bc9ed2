"""`ck.fuse` takes attention and the loss on a mesh, with no more collectives than plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from meshes import AUTO, EXPLICIT, partitioned, placed, using_mesh
from support import f64, on_cpu, random_array, references_for_kernels

import ck_jax as ck

B, T, D, V = 4, 160, 8, 12  # each device has several chunks of tokens
LABELS = np.random.default_rng(0).integers(0, V, (B, T), np.int32)
HEAD = (*(random_array(s, "bfloat16", k) for k, s in enumerate([(B, T, D), (D, V), (V,)])), LABELS)


def compared_step(fn, args, *, error):
    """Returns the fused step's program, after comparing its results and transfers with `fn`'s."""
    fused, plain = (jax.value_and_grad(f, (0, 1, 2)) for f in (ck.fuse(fn), fn))
    with on_cpu(), references_for_kernels():
        (ours, moved), (theirs, allowed) = (partitioned(f, *args) for f in (fused, plain))
        program = str(jax.make_jaxpr(fused)(*args))
    assert len(moved) <= len(allowed)
    assert {x.kind for x in moved} <= {x.kind for x in allowed}
    # A bias's gradient is added in float32.
    assert sum(x.bytes for x in moved) <= sum(x.bytes for x in allowed) + 2 * V
    for y, z in zip(*(jax.tree.leaves(f64(f(*args))) for f in (ours, theirs)), strict=True):
        np.testing.assert_allclose(y, z, rtol=error, atol=error * np.sqrt(np.mean(z**2)))
    return program


def next_token_loss(x, w, bias, labels):
    logits = jnp.tanh(x @ w + bias)[:, :-2].astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels[:, 2:]).mean()


def smoothed_loss(x, w, bias, labels):
    logits = (x @ w + bias).astype("float32")
    return -((0.9 * jax.nn.one_hot(labels, V) + 0.1 / V) * jax.nn.log_softmax(logits)).sum()


@pytest.mark.parametrize(
    ("fn", "tokens", "of_w"), [(next_token_loss, P("x"), P()), (smoothed_loss, P("x", "y"), P("x"))]
)
def test_each_device_runs_the_loss_of_its_own_tokens(cpu_devices, fn, tokens, of_w):
    def model(x, w, *others):
        return fn(x, jax.sharding.reshard(w, P()), *others)

    with using_mesh(EXPLICIT, cpu_devices):
        args = placed(HEAD, [tokens, of_w, P(), tokens])
        program = compared_step(model, args, error=2**-4)
    # No collective lies in a loop, and the step is the single device's, with no pass.
    assert "shard_map[" in program and "while[" in program


@pytest.mark.parametrize(("kind", "of_w"), [(AUTO, P()), (EXPLICIT, P(None, "y"))])
def test_a_loss_that_would_take_collectives_for_each_chunk_stays(cpu_devices, kind, of_w):
    with using_mesh(kind, cpu_devices), on_cpu():
        args = placed(HEAD, [P("x"), of_w, P(), P("x")])
        assert "scan[" not in str(jax.make_jaxpr(ck.fuse(smoothed_loss))(*args))


@pytest.mark.parametrize(("sequences", "is_found"), [(16, True), (8, False)])
def test_auto_counts_one_device_s_tokens(cpu_devices, sequences, is_found):
    types = ((sequences, 1024, 768), "bfloat16", P("x")), ((768, 50257), "bfloat16", P())
    types += (((sequences, 1024), "int32", P("x")),)

    def loss(x, w, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    with using_mesh(EXPLICIT, cpu_devices), ck.backend("auto", arch="sm_90"):
        args = (jax.ShapeDtypeStruct(shape, dtype, sharding=s) for shape, dtype, s in types)
        assert ("scan[" in str(jax.make_jaxpr(ck.fuse(loss))(*args))) == is_found


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_attention_with_empty_rows_keeps_its_batch_and_heads_apart(cpu_devices, kind):
    def fn(q, k, v, padding):
        scores = jnp.einsum("btgrd,bsgd->bgrts", q, k)
        visible = jnp.tri(6, dtype=bool) & padding[:, None, None, None]
        weights = jax.nn.softmax(jnp.where(visible, scores, -1e30))
        return jnp.sin(jnp.einsum("bgrts,bsgd->btgrd", weights, v)).sum()

    shapes = (2, 6, 2, 2, D), (2, 6, 2, D), (2, 6, 2, D)
    args = [*(random_array(s, seed=k) for k, s in enumerate(shapes)), np.arange(6) >= [[0], [3]]]
    with using_mesh(kind, cpu_devices), jax.default_matmul_precision("highest"):
        args = placed(args, [P("x", None, "y")] * 3 + [P("x")])
        assert "ck_attention" in compared_step(fn, args, error=1e-4)
