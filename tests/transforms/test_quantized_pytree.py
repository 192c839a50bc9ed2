"""After any change to a `Quantized`'s arrays, each value has its own scale, or its use raises."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from meshes import EXPLICIT, placed, using_mesh
from support import assert_close, f64, random_array

import ck_jax as ck


def weights(k, n=8, block=(32, 1), seed=0):
    """A `Quantized`, and the float64 array that it stands for."""
    values = random_array((k, n), "int8", seed)
    if block == "scalar":
        scale = random_array((), seed=seed)
        return ck.Quantized(values, scale), f64(values) * f64(scale)
    rows, columns = (np.arange(size) // b for size, b in zip((k, n), block or (k, 1), strict=True))
    scale = random_array((rows[-1] + 1, columns[-1] + 1), seed=seed)
    return ck.Quantized(values, scale, block), f64(values) * f64(scale)[rows][:, columns]


def changed(change, *args, **options):
    """`change` of two `Quantized`, and of the arrays that they stand for."""
    (first, a), (second, b) = (weights(*args, **options, seed=seed) for seed in range(2))
    return jax.tree.map(partial(change, jnp), first, second), change(np, a, b)


def along_k(xp, a, b):
    return xp.concatenate([a, b])


CHANGES = {
    "joined along N": lambda xp, a, b: xp.concatenate([a, b], 1),
    "cut along N": lambda xp, a, b: a[:, 2:6],
    "padded along N": lambda xp, a, b: xp.pad(a, [(0, 0), (1, 3)]),
    "transposed": lambda xp, a, b: a.T,
    "stacked first": lambda xp, a, b: xp.stack([a, b]),
    "stacked between": lambda xp, a, b: xp.stack([a, b], 1),
    "stacked last": lambda xp, a, b: xp.stack([a, b], -1),
    "one column": lambda xp, a, b: a[:, 3],
}


@pytest.mark.parametrize(("k", "block"), [(120, (32, 1)), (128, (32, 1)), (20, (32, 1)), (8, None)])
@pytest.mark.parametrize("name", CHANGES)
def test_other_axes_may_change_freely(name, k, block):
    q, expected = changed(CHANGES[name], k, block=block)
    dense, transposed = jax.jit(lambda q: (q.dequantize(), q.T.dequantize()))(q)
    assert_close(dense, expected)
    assert_close(transposed, expected.T)


@pytest.mark.parametrize("change", [along_k, lambda xp, a, b: a[len(a) // 2 :]])
def test_whole_blocks_may_be_joined_and_cut(change):
    q, expected = changed(change, 128)
    a = random_array((4, len(expected)))
    assert_close(q.dequantize(), expected)
    assert_close(ck.gemm(a, q, precision="highest"), a @ expected, magnitude=abs(a) @ abs(expected))


MISALIGNED = {
    "short blocks joined": (along_k, 120),
    "lone short blocks joined": (along_k, 20),
    "short blocks halved": (lambda xp, a, b: a[len(a) // 2 :], 120),
    "the start cut off": (lambda xp, a, b: a[-120:], 128),
    "a part of one block": (lambda xp, a, b: a[3:20], 128),
    "a few rows": (lambda xp, a, b: a[:2], 128),
    "one row": (lambda xp, a, b: a[1], 128),
    "padded": (lambda xp, a, b: xp.pad(a, [(8, 0), (0, 0)]), 120),
    "flattened": (lambda xp, a, b: a.reshape(-1), 120),
    "two sizes of block transposed": (CHANGES["transposed"], 64, 64, (32, 16)),
    "short blocks of N joined": (CHANGES["joined along N"], 32, 30, (32, 8)),
    "scales of columns joined along K": (along_k, 32, 8, None),
    "scalar scales joined": (along_k, 32, 8, "scalar"),
}
USES = {
    "dequantize": lambda q: q.dequantize(),
    "T": lambda q: q.T,
    "block": lambda q: q.block,
    "b": lambda q: ck.gemm(jnp.ones((2, q.shape[0])), q),
    "a": lambda q: ck.gemm(q, jnp.ones((q.shape[-1], 2))),
    "mlp": lambda q: ck.mlp(jnp.ones((2, 4)), jnp.ones((4, q.shape[0])), q, activation=jnp.tanh),
}


@pytest.mark.parametrize("name", MISALIGNED)
def test_every_use_refuses_scales_that_no_longer_line_up(name):
    q, _ = changed(*MISALIGNED[name])
    assert repr(q).startswith("Quantized(")
    for use in USES.values():
        with pytest.raises(ValueError, match="no longer line up"):
            use(q)


def test_the_constructor_can_vouch_for_changed_arrays():
    q, expected = changed(lambda xp, a, b: a[:120], 128)
    assert_close(ck.Quantized(q.values, q.scale, (32, 1)).dequantize(), expected)


@pytest.mark.parametrize("k", [120, 128])
def test_shard_map_may_split_only_whole_blocks(cpu_devices, k):
    q, expected = weights(k)
    with using_mesh(EXPLICIT, cpu_devices):
        fn = jax.shard_map(USES["dequantize"], in_specs=P("x", "y"), out_specs=P("x", "y"))
        (q,) = placed([q], [P("x", "y")])
        if k % 32:
            with pytest.raises(ValueError, match="120 values in blocks of 32"):
                fn(q)
        else:
            assert_close(fn(q), expected)


@pytest.mark.parametrize("block", [(32, 1), (32, 3), None, "scalar"], ids=str)
def test_layers_may_be_stacked_saved_and_scanned(block):
    q, expected = changed(CHANGES["stacked first"], 120, block=block)
    q = pickle.loads(pickle.dumps(jax.device_get(q)))
    _, layers = jax.lax.scan(lambda _, layer: (None, layer.dequantize()), None, q)
    assert_close(layers, expected)
    assert jax.eval_shape(lambda q: q, q).block == q.block


# All axes are equally long, so that a scale on the wrong one still fits.
CUBE = random_array((4, 4, 4, 4)) * 4.0 ** np.arange(16, dtype=np.float32).reshape(4, 4, 1, 1)
per_tensor = partial(ck.quantize, dtype="int8", axis=None)


def restored(x):
    scale = np.abs(f64(x)).max((-2, -1), keepdims=True) / 127
    return np.rint(x / scale) * scale


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_scalar_scale_goes_wherever_vmap_puts_the_batch(axis):
    x, expected = CUBE[0], restored(CUBE[0])
    q = jax.vmap(per_tensor, out_axes=axis)(x)
    assert_close(q.dequantize(), np.moveaxis(expected, 0, axis))
    assert_close(q.T.dequantize(), np.moveaxis(expected, 0, axis).T)
    assert_close(jax.vmap(USES["dequantize"], in_axes=axis)(q), expected)
    b, a = np.moveaxis(expected, 0, axis), random_array((4, 4))
    assert_close(ck.gemm(a, q, precision="highest"), a @ b, magnitude=abs(a) @ abs(b))


def test_scalar_scales_under_nested_vmap_and_scan():
    inner = jax.vmap(per_tensor, out_axes=-1)
    expected = np.moveaxis(restored(CUBE), 1, -1)
    assert_close(jax.vmap(inner, out_axes=1)(CUBE).dequantize(), expected.swapaxes(0, 1))
    assert_close(jax.lax.map(inner, CUBE).dequantize(), expected)


def test_scalar_scales_stacked_last():
    q, expected = changed(CHANGES["stacked last"], 2, 2, "scalar")
    assert_close(q.dequantize(), expected)


def test_a_scalar_scale_reads_as_one():
    x = CUBE[0]
    assert float(per_tensor(x).scale) == pytest.approx(np.abs(x).max() / 127)
    assert per_tensor(x).T.scale.shape == jax.eval_shape(per_tensor, x).scale.shape == ()
    assert_close(jax.vmap(per_tensor)(x).scale, np.abs(x).max((1, 2)) / 127)
    types = jax.ShapeDtypeStruct((4, 4), jnp.int8), jax.ShapeDtypeStruct((), jnp.float32)
    assert ck.Quantized(*types).scale == types[1]


def test_vmap_may_share_one_scalar_scale():
    q = per_tensor(CUBE[0])
    in_axes = jax.tree.unflatten(jax.tree.structure(q), [1, None])
    rows = jax.vmap(USES["dequantize"], (in_axes,), 1)(q)
    assert_close(rows, f64(q.values) * f64(q.scale))
