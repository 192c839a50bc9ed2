"""A wrong argument is refused while tracing, in words that name it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ck_jax as ck


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


# For each mistake: a call on a (2, 6, 12) input, and what its message must mention.
MISTAKES = {
    "axis out of range": (lambda x: ck.layer_norm(x, axis=3), "axis.*3"),
    "axis twice": (lambda x: ck.layer_norm(x, axis=(2, -1)), "axis"),
    "no axis": (lambda x: ck.rms_norm(x, axis=()), "axis"),
    "axis not an int": (lambda x: ck.rms_norm(x, axis=1.0), "axis"),
    "a scalar": (lambda x: ck.rms_norm(x[0, 0, 0]), "axis|scalar"),
    "gamma too short": (lambda x: ck.rms_norm(x, ones(11)), r"gamma.*\(11,\)"),
    "gamma along the wrong axis": (lambda x: ck.rms_norm(x, ones(6), axis=1), r"\(1, 6, 1\)"),
    "beta of higher rank": (lambda x: ck.layer_norm(x, None, ones(3, 2, 6, 12)), "beta"),
    "gamma of ambiguous rank": (lambda x: ck.layer_norm(x, ones(12), axis=1), "gamma.*rank"),
    "complex input": (lambda x: ck.rms_norm(x.astype("complex64")), "complex64"),
    "no inputs": (lambda x: ck.layer_norm(()), "empty|at least one"),
    "inputs of two shapes": (lambda x: ck.layer_norm((x, ones(2, 6, 11))), "11"),
    "a layout's name": (lambda x: ck.group_norm(x, 2, channels_first="NHWC"), "channels_first"),
    "a word for a flag": (lambda x: ck.rms_norm(x, return_stats="no"), "return_stats"),
    "negative eps": (lambda x: ck.layer_norm(x, eps=-1.0), "eps"),
    "a prologue of two results": (lambda x: ck.rms_norm(x, prologue=lambda v: (v, v)), "prologue"),
    "an epilogue that is no function": (lambda x: ck.rms_norm(x, epilogue="gelu"), "epilogue"),
    "an epilogue with no result": (
        lambda x: ck.rms_norm(x, epilogue=lambda y: None, return_stats=True),
        "epilogue.*returned None",
    ),
    "a prologue with no result": (
        lambda x: ck.rms_norm(x, prologue=lambda v: None),
        "prologue.*is None",
    ),
    "a function with no result": (lambda x: ck.elementwise(lambda v: None, x), "returned None"),
    "out_dtype of another structure": (
        lambda x: ck.rms_norm(x, epilogue=lambda y: (y, y), out_dtype=(jnp.float16,) * 3),
        "out_dtype",
    ),
    "groups that do not divide": (lambda x: ck.group_norm(x, 5), "5.*12|12.*5"),
    "traced groups": (lambda x: jax.jit(ck.group_norm)(x, 3), "num_groups.*static"),
    "no groups": (lambda x: ck.group_norm(x, 0), "num_groups"),
    "gamma per group": (lambda x: ck.group_norm(x, 3, ones(3)), r"gamma.*\(12,\)"),
    "gamma of the other layout": (
        lambda x: ck.group_norm(x, 3, ones(12), channels_first=True),
        r"gamma.*\(6,\).*channels_first is True",
    ),
    "no channel axis": (lambda x: ck.group_norm(x, 3, batch_ndim=3), "batch_ndim"),
    "quantize to a wide type": (lambda x: ck.quantize(x, jnp.float16), "float16"),
    "quantize along no such axis": (lambda x: ck.quantize(x, "int8", axis=3), "axis"),
    "blocks of nothing": (lambda x: ck.quantize(x, "int8", block=0), "block"),
    "blocks along no axis": (lambda x: ck.quantize(x, "int8", axis=None, block=4), "block"),
    "one block for two axes": (lambda x: ck.quantize(x, "int8", axis=(0, 1), block=4), "each axis"),
    "a scale of ambiguous rank": (lambda x: ck.Quantized(x.astype("int8"), ones(12)), "scale"),
    "too few scales for the blocks": (
        lambda x: ck.Quantized(x.astype("int8"), ones(2, 6, 2), block=(1, 1, 4)),
        "scale",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(mistake):
    call, words = MISTAKES[mistake]
    with pytest.raises((TypeError, ValueError), match=f"(?s){words}"):
        jax.eval_shape(call, ones(2, 6, 12))


def test_explain_takes_a_function_and_not_its_result():
    with pytest.raises(TypeError, match=r"ck.explain\(f, x\)"):
        ck.explain(np.ones(3))
