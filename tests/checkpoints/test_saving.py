"""`to_checkpoint` round-trips through safetensors, or says why its format has no room."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quantized_checks import assert_same_arrays, in_float64, random_codes, random_weight
from support import random_array

import ck_jax as ck

safetensors = pytest.importorskip("safetensors")
safetensors_numpy = pytest.importorskip("safetensors.numpy")

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
GPTQ_2 = GPTQ | {"checkpoint_format": "gptq_v2"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32}
MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 32]}
E4M3, E8M0, E2M1 = "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn"


def form(dtype, block, **options):
    """The arguments of `random_weight`."""
    return {"dtype": dtype, "block": block, **options}


def compressed(layout="pack", **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}}
    config = {"format": f"{layout}-quantized", "config_groups": groups}
    return {"quant_method": "compressed-tensors", **config}


def saved_and_loaded(q, path):
    """Also returns the name of the format that it chose."""
    tensors, config = q.to_checkpoint()
    safetensors_numpy.save_file(tensors, path, {"config": json.dumps(config)})
    config = json.loads(safetensors.safe_open(path, "numpy").metadata()["config"])
    loaded = ck.Quantized.from_checkpoint(safetensors_numpy.load_file(path), config)
    assert_same_arrays(loaded.to_checkpoint(config)[0], tensors)
    return loaded, config["quant_method"]


@pytest.mark.parametrize(
    "dtype", ["int4", "uint4", "int8", "uint8", E2M1, E4M3, "float8_e5m2", "float8_e4m3fnuz"]
)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((64, 10), {"axis": 0, "block": 32}),
        ((45, 7), {"axis": 0, "block": 32}),
        ((45, 7), {"axis": 0, "block": 64}),
        ((45, 7), {"axis": 0, "block": 1}),
        ((45, 7), {"axis": 0}),
        ((45, 7), {"axis": 1}),
        ((45, 7), {"axis": None}),
        ((45, 7), {"axis": (0, 1), "block": (16, 4)}),
        ((3, 64, 5), {"axis": 1, "block": 32}),
        ((3, 64, 5), {"axis": None}),
        ((1, 1), {"axis": 0}),
        ((7,), {}),
        ((), {"axis": None}),
        ((0, 4), {"axis": 0}),
    ],
)
def test_whatever_quantize_makes_comes_back_as_it_was(dtype, shape, options, tmp_path):
    with ck.backend("xla"):
        x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
        kinds = jax.eval_shape(lambda x: ck.quantize(x, dtype, **options), x)

    def filled(kind):  # which is much faster than compiling each case
        if kind.dtype == jnp.float32:
            return np.random.default_rng(0).standard_normal(kind.shape, np.float32)
        return np.asarray(random_codes(kind.shape, kind.dtype))

    q = jax.tree.map(filled, kinds)
    assert_same_arrays(saved_and_loaded(q, tmp_path / "q")[0], q)


@pytest.mark.parametrize(
    ("options", "method"),
    [
        (form("int4", (32, 1)), "compressed-tensors"),
        (form("uint8", (32, 1), zeros="uint8", scale="bfloat16"), "compressed-tensors"),
        (form(E2M1, (1, 32, 1), shape=(2, 64, 3), scale=E8M0), "mxfp4"),
        (form(E2M1, (16, 1), scale=E4M3), "ck_jax"),
        (form("int4", (32, 1), zeros="int4"), "ck_jax"),
        (form("uint4", (32, 1), zeros="int8"), "ck_jax"),
        (form("uint4", (32, 1)), "ck_jax"),
        (form("uint4", (1, 24, 1), shape=(2, 64, 3), index=True), "ck_jax"),
    ],
)
def test_a_published_format_is_chosen_if_it_keeps_the_types(options, method, tmp_path):
    q = random_weight(**options)
    for weight in (q.T, q):
        loaded, chosen = saved_and_loaded(weight, tmp_path / "q")
        assert_same_arrays(loaded, weight)
    assert chosen == method


def test_version_1_of_our_own_format_still_opens():
    config = {"quant_method": "ck_jax", "version": 1, "values": "int4", "block": [2]}
    config |= {"scale": E8M0, "zero_point": "int4", "ck_jax_dtype": "float16"}
    tensors = {"values": np.uint8([0x8F, 0x07]), "shape": np.int64([3])}
    tensors |= {"scale": np.uint8([128, 126]), "zero_point": np.uint8([1, 15])}
    q = ck.Quantized.from_checkpoint(tensors, config)
    assert (q.dtype, in_float64(q).tolist()) == (jnp.float16, [-4, -18, 4])
    with pytest.raises(ValueError, match="version=2"):
        ck.Quantized.from_checkpoint(tensors, config | {"version": 2})


def through(config, q):
    data = safetensors_numpy.save(q.to_checkpoint(config)[0])
    return ck.Quantized.from_checkpoint(dict(safetensors.deserialize(data)), config)


@pytest.mark.parametrize("config", [GPTQ, AWQ, compressed(group_size=32, symmetric=False)])
@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_a_quantized_weight_goes_into_each_4_bit_format(dtype, config):
    with ck.backend("xla"):
        q = ck.quantize(random_array((64, 16)), dtype, axis=0, block=32)
    assert (q.scale < 0).any() == (dtype == "int4")
    np.testing.assert_array_equal(in_float64(through(config, q)), in_float64(q))


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (form("int4", (32, 1)), GPTQ | {"sym": True}),
        (form("int4", (32, 1)), GPTQ | {"desc_act": True}),
        (form("int4", (32, 1)), AWQ | {"zero_point": False}),
        (form("int4", (32, 1), zeros="int4"), GPTQ_2),
        (form("uint4", (32, 1), zeros="uint4"), GPTQ),
        (form("int8", (64, 1), zeros="int8"), GPTQ_2 | {"bits": 8, "group_size": -1}),
        (form("uint4", (32, 1)), AWQ),
        (form("uint4", (64, 4), zeros="uint4"), AWQ),  # scales are repeated
        (form("int4", (32, 1), scale=E8M0), AWQ),
        (form("int4", (32, 1), index=True), GPTQ | {"desc_act": True}),
        (form("int4", (32, 1), index=True), compressed(group_size=32, actorder=True)),
        (form("int4", (45, 1), shape=(45, 7)), compressed(strategy="channel")),
        (form("int4", (64, 16), zeros="int4"), compressed("int", symmetric=False)),
        (form(E4M3, (32, 8), shape=(45, 11)), FP8),
        (form(E4M3, (64, 16), scale=E8M0), FP8),
        (form(E4M3, (64, 16)), compressed("float", type="float", num_bits=8)),
        (form(E2M1, (64, 1), scale=E8M0), MXFP4),
    ],
)
def test_a_given_format_holds_the_same_numbers(options, config):
    q = random_weight(**options)
    np.testing.assert_array_equal(in_float64(through(config, q)), in_float64(q))


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        (form("int8", (32, 1)), GPTQ, "values are int8, and not int4"),
        (form("float8_e5m2", (32, 8)), FP8, "values are float8_e5m2"),
        (form("int4", (32,), shape=(64,)), AWQ, r"shape is \(64,\)"),
        (form("int4", (16, 1)), GPTQ, r"block=\(16, 1\).*block=\(32, 1\)"),
        (form("int4", (48, 1)), AWQ, r"block=\(48, 1\)"),
        (form("int4", (1, 16)), AWQ, r"block=\(1, 16\)"),
        (form("int4", (64, 1)), compressed(), r"block=\(64, 16\)"),
        (form("int4", (32, 1), shape=(60, 8)), GPTQ, "multiples of 8"),
        (form("int4", (32, 1), shape=(64, 12)), AWQ, "12 columns"),
        (form("uint4", (32, 1), zeros="int8"), AWQ, "not all uint4"),
        (form("uint4", (32, 1), zeros=E2M1), AWQ, "not all uint4"),
        (form("int4", (32, 1), zeros="int4"), GPTQ_2 | {"sym": True}, "sym=True"),
        (form("uint4", (32, 1)), compressed(group_size=32), "symmetric=True"),
        (form("uint4", (32, 1)), AWQ | {"zero_point": False}, "zero_point=False"),
        (form("int4", (32, 1), index=True), GPTQ, "group_index"),
        (form("int4", (32, 1), index=True), AWQ, "group_index"),
        (form("int4", (16, 1), index=True), GPTQ | {"desc_act": True}, "block="),
        (form(E4M3, (32, 8), zeros="int8"), FP8, "zero points"),
        (form(E4M3, (32, 8)), FP8 | {"scale_fmt": "ue8m0"}, "powers of two"),
        (form(E2M1, (32, 1)), MXFP4, "powers of two"),
        (form(E2M1, (32, 1), shape=(48, 2), scale=E8M0), MXFP4, "48 rows"),
        (form("int4", (32, 1)), {"quant_method": "ck_jax", "version": 1}, "its block"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(options, config, message):
    with pytest.raises(ValueError, match=f"cannot hold the weight exactly.*{message}"):
        random_weight(**options).to_checkpoint(config)


def test_groups_of_columns_are_not_taken_for_groups_of_rows():
    q = random_weight("int4", (32, 1), (64, 64), index=True).T
    with pytest.raises(ValueError, match="cannot hold"):
        q.to_checkpoint(GPTQ | {"desc_act": True})
