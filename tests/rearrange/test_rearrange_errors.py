"""A wrong argument is refused while tracing, with its name and value."""

import jax
import jax.numpy as jnp
import pytest

import ck_jax as ck


def _trace(op, shape, dtype="float32", **arguments):
    return jax.eval_shape(lambda x: op(x, **arguments), jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"window": (3, 0)}, ValueError, r"window must be at least 1.*\(3, 0\)"),
        ({"window": 3}, TypeError, "window must be a tuple"),
        ({"window": ()}, ValueError, "1, 2 or 3 sizes"),
        ({"window": (1, 1, 1, 1)}, ValueError, "1, 2 or 3 sizes"),
        ({"window": (3, 2.0)}, TypeError, "window must be a Python int"),
        ({"strides": 0}, ValueError, "strides must be at least 1"),
        ({"strides": (1, 1, 1)}, ValueError, "strides must have one entry for each"),
        ({"dilation": (1, -1)}, ValueError, "dilation must be at least 1"),
        ({"padding": "FULL"}, ValueError, "padding must be 'VALID', 'SAME'.*'FULL'"),
        ({"padding": [(1, 1)]}, ValueError, "padding must have one entry for each"),
        ({"padding": [1, (1, 2, 3)]}, ValueError, r"\(low, high\) pair"),
        ({"padding": None}, TypeError, "padding must be a Python int"),
        ({"groups": 4}, ValueError, "groups=4 for the 6 channels"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"channels_first": "NHWC"}, TypeError, "channels_first must be True or False"),
        ({"shape": (8, 8)}, ValueError, r"\(\*batch, H, W, C\)"),
        ({"shape": (8, 8), "channels_first": True}, ValueError, r"\(\*batch, C, H, W\)"),
        ({"shape": jax.export.symbolic_shape("2, h, 8, 6")}, ValueError, "may be symbolic"),
        ({"dtype": jnp.int4}, TypeError, "8 bits or more.*int4"),
        ({"dtype": jax.eval_shape(jax.random.key, 0).dtype}, TypeError, "bools or numbers"),
    ],
)
def test_image_to_column(arguments, error, message):
    with pytest.raises(error, match=message):
        _trace(ck.image_to_column, **{"shape": (2, 8, 8, 6), "window": (3, 3), **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"spatial_shape": (8, 9)}, ValueError, r"has \(6, 6\) windows, but .* has \(6, 7\)"),
        ({"spatial_shape": (8,)}, ValueError, "spatial_shape must have one entry for each"),
        ({"spatial_shape": 8}, TypeError, "spatial_shape must be a tuple"),
        ({"spatial_shape": (8, -8)}, ValueError, "must not be negative"),
        ({"shape": (6, 6, 20)}, ValueError, "K=20, which must be a multiple of the 9 taps"),
        ({"shape": (6, 6, 3, 9), "groups": 2}, ValueError, "has 3 groups, but got groups=2"),
        ({"groups": 2}, ValueError, r"\(\*batch, H, W, G, K\)"),
        ({"reduce": "max"}, ValueError, "'sum' or 'mean'"),
        ({"reduce": "mean", "dtype": "int32"}, TypeError, "needs floats.*int32"),
    ],
)
def test_column_to_image(arguments, error, message):
    valid = {"shape": (6, 6, 18), "spatial_shape": (8, 8), "window": (3, 3)}
    with pytest.raises(error, match=message):
        _trace(ck.column_to_image, **{**valid, **arguments})


def test_padding_takes_an_int_or_a_pair_for_each_axis():
    assert _trace(ck.image_to_column, (8, 8, 1), window=(3, 3), padding=[1, (3, 0)]).shape == (
        8,
        9,
        9,
    )


def test_a_sum_with_no_kernel_falls_back_only_under_auto():
    columns = jnp.ones((2, 2), jnp.float8_e3m4)
    with ck.backend("auto"):
        assert ck.column_to_image(columns, (3,), (2,)).ravel().tolist() == [1, 2, 1]
    with pytest.raises(ck.UnsupportedError, match="float8_e3m4"):
        ck.column_to_image(columns, (3,), (2,))
