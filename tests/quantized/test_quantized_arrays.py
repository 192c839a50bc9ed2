"""`Quantized` with zero points and a group index: what it stands for, and what it refuses."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, assert_same_bits, f64, random_array
from weight_forms import FORMS

import ck_jax as ck

VALUES, SCALE = random_array((64, 8), "uint4"), random_array((2, 8))
ZEROS, INDEX = random_array((2, 8), "uint4"), np.arange(64) % 2


def dequantized(q):
    return jax.jit(ck.Quantized.dequantize)(q)


@pytest.mark.parametrize("name", FORMS)
def test_what_it_stands_for(name):
    q, dense = FORMS[name].weights((2, 80, 50))
    both = jax.jit(lambda q: (q.dequantize(), jax.vmap(lambda w: w.T.dequantize())(q)))(q)
    assert_close(both[0], dense)
    assert_close(both[1], dense.mT)


def test_each_array_reads_back_as_it_was_given():
    q = pickle.loads(pickle.dumps(ck.Quantized(VALUES, SCALE, (32, 1), "float16", ZEROS, INDEX)))
    assert (q.block, q.T.block, q.dtype) == ((32, 1), (1, 32), np.float16)
    assert_same_bits(q.zero_point, ZEROS)
    np.testing.assert_array_equal(q.group_index, INDEX, strict=False)
    assert q.group_index.shape == q.T.group_index.shape == (64,)
    assert jax.tree.map(lambda x: np.stack([x] * 3), q).group_index.shape == (3, 64)
    again = ck.Quantized(q.T.values, q.T.scale, q.T.block, q.dtype, q.T.zero_point, q.T.group_index)
    assert_same_bits(dequantized(again), dequantized(q).T)
    assert "zero_point=" in repr(q) and "group_index=" in repr(q)


def test_only_the_arrays_that_were_given_are_leaves():
    def paths(**others):
        q = ck.Quantized(VALUES, SCALE, (32, 1), **others)
        return "".join(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q))

    assert paths() == ".values.scale"
    assert paths(group_index=INDEX) == ".values.scale.group_index"
    assert paths(zero_point=ZEROS, group_index=INDEX) == ".values.scale.zero_point.group_index"


@pytest.mark.parametrize("name", ["int4", "activation order", "ragged tiles", "one zero point"])
def test_an_export_keeps_its_structure(name):
    q, _ = FORMS[name].weights((80, 50))
    exported = jax.export.export(jax.jit(lambda q: q))(q)
    assert jax.export.deserialize(exported.serialize()).out_tree == jax.tree.structure(q)


def test_an_index_that_gives_each_row_its_own_group():
    scale, index = random_array((8, 8)), np.arange(8)[::-1]
    q = ck.Quantized(VALUES[:8], scale, group_index=index).T
    again = ck.Quantized(q.values, q.scale, q.block, group_index=q.group_index)
    assert_close(dequantized(again), (f64(VALUES[:8]) * f64(scale)[index]).T)


def test_a_scalar_zero_point():
    q = ck.Quantized(VALUES, 0.5, zero_point=8)
    assert q.zero_point.shape == ()
    assert_close(dequantized(q), (f64(VALUES) - 8) / 2)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_index_stays_with_its_axis_wherever_vmap_puts_the_batch(axis):
    q, dense = FORMS["activation order"].weights((2, 64, 2))  # two groups too
    moved = jax.tree.map(lambda x: np.moveaxis(x, 0, axis), q)
    assert_close(dequantized(moved), np.moveaxis(dense, 0, axis))


def test_an_index_needs_no_block_and_may_be_shared_by_a_stack():
    values, scale = np.stack([VALUES, VALUES[::-1]]), random_array((2, 3, 8))
    index = np.arange(64) % 3
    q = ck.Quantized(values, scale, group_index=index)
    assert_close(dequantized(q), f64(values) * f64(scale)[:, index])


def test_a_traced_index_is_clamped():
    index = np.array([-1, 2, 1, 0] * 16)
    dense = jax.jit(lambda i: ck.Quantized(VALUES, SCALE, group_index=i).dequantize())(index)
    assert_close(dense, f64(VALUES) * f64(SCALE)[index.clip(0, 1)])


@pytest.mark.parametrize("stack", [(), (2,)])
def test_cutting_the_groups_that_an_index_names_is_an_error(stack):
    q, _ = FORMS["activation order"].weights((*stack, 64, 8))
    half = jax.tree.map(lambda x: x[..., : x.shape[-2] // 2, :], q)
    with pytest.raises(ValueError, match="each part needs all groups' scales"):
        half.dequantize()


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"zero_point": ZEROS[:1]}, ValueError, r"zero_point has shape \(1, 8\).*\(2, 8\)"),
        ({"zero_point": 8}, ValueError, "must have the scale's"),
        ({"zero_point": ZEROS.astype(bool)}, TypeError, "give integers or floats"),
        ({"group_index": INDEX[:8]}, ValueError, r"must be \(64,\)"),
        ({"group_index": INDEX[None]}, ValueError, r"must be \(64,\)"),
        ({"group_index": 0}, ValueError, r"must be \(64,\)"),
        ({"group_index": INDEX * 1.0}, TypeError, "give integers"),
        ({"group_index": INDEX * 2}, ValueError, "from 0 to 2.*only groups 0 to 1"),
        ({"group_index": jnp.asarray(-INDEX)}, ValueError, "from -1 to 0"),
        ({"group_index": INDEX, "block": (32, 4)}, ValueError, "Only one axis may have groups"),
        ({"group_index": INDEX, "scale": SCALE[:, :3]}, ValueError, "Only one axis"),
    ],
)
def test_bad_arguments(given, error, message):
    with pytest.raises(error, match=message):
        ck.Quantized(**{"values": VALUES, "scale": SCALE, "block": (32, 1), **given})


def test_a_pair_must_have_one_form():
    plain = ck.Quantized(VALUES, SCALE, (32, 1))
    shifted = ck.Quantized(VALUES, SCALE, (32, 1), zero_point=ZEROS)
    with pytest.raises(TypeError, match=r"zero_point=uint4\[2, 8\].*must be alike"):
        ck.gemm(random_array((3, 64)), (plain, shifted))


@pytest.mark.parametrize("use", [np.asarray, lambda q: jnp.ones(64) @ q, lambda q: q[0]])
def test_it_does_not_pass_for_an_array(use):
    with pytest.raises(TypeError, match=r"call ck\.dequantize"):
        use(ck.Quantized(VALUES, SCALE, (32, 1)))


def test_a_product_refuses_packed_words():
    with pytest.raises(TypeError, match=r"values of int32.*from_checkpoint"):
        ck.gemm(np.ones(8, "f4"), ck.Quantized(np.ones((8, 8), "i4"), 0.5))
