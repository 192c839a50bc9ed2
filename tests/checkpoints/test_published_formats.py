"""Reads what each format's own library packed, and writes the same tensors again."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from quantized_checks import assert_same_arrays, in_float64
from support import assert_close, f64, gpu_sweep, random_array, run

import ck_jax as ck

safetensors = pytest.importorskip("safetensors")
TYPES = {"I8": "int8", "U8": "uint8", "I32": "int32", "I64": "int64", "F16": "float16"}
TYPES |= {"BF16": "bfloat16", "F32": "float32", "F8_E4M3": "float8_e4m3fn"}
TYPES |= {"F8_E8M0": "float8_e8m0fnu"}


def as_array(entry):
    return np.frombuffer(entry["data"], jnp.dtype(TYPES[entry["dtype"]])).reshape(entry["shape"])


def load_samples():
    """Each sample's tensors, as `safetensors.deserialize` gives them, its config and its weight."""
    for path in sorted(Path(__file__).with_name("samples").glob("*.safetensors")):
        entries = safetensors.deserialize(path.read_bytes())
        for sample, config in sorted(safetensors.safe_open(path, "numpy").metadata().items()):
            own = {k.split(".")[1]: x for k, x in entries if k.startswith(f"{sample}.")}
            expected = as_array(own.pop("expected"))
            yield f"{path.stem}-{sample}", (own, json.loads(config), expected)


SAMPLES = dict(load_samples())
assert len(SAMPLES) == 36


@pytest.mark.parametrize("name", SAMPLES)
def test_the_weight_is_the_library_s_and_packs_as_it_did(name):
    entries, config, expected = SAMPLES[name]
    q = ck.Quantized.from_checkpoint(entries, config)
    assert q.dtype == expected.dtype
    np.testing.assert_array_equal(
        f64(in_float64(q).astype(np.float32).astype(q.dtype)), f64(expected)
    )

    arrays = {name: as_array(entry) for name, entry in entries.items()}
    for convert in (np.asfortranarray, jnp.asarray):
        tensors = {"bias": np.ones(3), **jax.tree.map(convert, arrays)}
        assert_same_arrays(ck.Quantized.from_checkpoint(tensors, config), q)

    tensors, returned = q.to_checkpoint(config)
    assert returned == config
    assert_same_arrays(tensors, arrays)


@pytest.mark.parametrize(
    ("name", "rows"),
    gpu_sweep([("autoawq-groups", 3), ("transformers-mxfp4", 3)], SAMPLES, (3, 300)),
)
def test_a_kernel_multiplies_by_it(name, rows):
    q = ck.Quantized.from_checkpoint(*SAMPLES[name][:2])
    x, w = random_array((rows, q.shape[-2]), jnp.bfloat16), in_float64(q)
    y = run(lambda x, q: ck.gemm(x, q, out_dtype=jnp.float32), x, q)
    # A kernel may round each weight to bfloat16.
    assert_close(y, f64(x) @ w, atol=2**-8 * (abs(f64(x)) @ abs(w)))


def test_zero_points_and_an_index_that_say_nothing_are_dropped():
    q = ck.Quantized.from_checkpoint(*SAMPLES["auto_gptq-symmetric"][:2], dtype=jnp.bfloat16)
    assert (q.values.dtype, q.zero_point, q.group_index) == (jnp.int4, None, None)
    assert (q.block, q.scale.dtype, q.dtype) == ((32, 1), jnp.float16, jnp.bfloat16)


def words(word, *shape):
    return np.full(shape, word, np.uint32).view(np.int32)


@pytest.mark.parametrize(
    ("options", "zeros", "expected"),
    [
        ({}, 0x77777777, 0),
        ({"checkpoint_format": "gptq"}, 0x77777777, 0),
        ({"checkpoint_format": "gptq_v2"}, 0x88888888, 0),
        ({"format": "gptq_v2", "sym": True}, 0x88888888, 0),
        ({"sym": True}, 0x88888888, -0.5),  # the stored zero points count, as in the libraries
        ({}, 0xFFFFFFFF, 4),  # AutoGPTQ's -1
        ({}, 0x7F7F7F7F, [4, 0] * 4),
    ],
)
def test_gptq_s_versions(options, zeros, expected):
    tensors = {"qweight": words(0x88888888, 4, 8), "qzeros": words(zeros, 1, 1)}
    tensors["scales"] = np.full((1, 8), 0.5, np.float16)
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, **options}
    q = ck.Quantized.from_checkpoint(tensors, config)
    np.testing.assert_array_equal(q.dequantize(), np.full((32, 8), expected))
    written = q.to_checkpoint(config | {"sym": False})[0]
    np.testing.assert_array_equal(written["qzeros"], tensors["qzeros"])


@pytest.mark.parametrize(("zeros", "expected"), [(0, range(8, 16)), (0x75316420, [8] * 8)])
def test_awq_s_order(zeros, expected):
    tensors = {"qweight": words(0xFDB9ECA8, 32, 1), "qzeros": words(zeros, 1, 1)}
    tensors["scales"] = np.ones((1, 8), np.float16)
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    w = ck.Quantized.from_checkpoint(tensors, config).dequantize()
    np.testing.assert_array_equal(w, [[*expected]] * 32)


def interleaved_groups():
    tensors = {"qweight": words(0x99999999, 8, 8), "qzeros": words(0x77777777, 2, 1)}
    tensors |= {"scales": np.float16([[1] * 8, [10] * 8]), "g_idx": np.int32([0, 1] * 32)}
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    return jnp.float32(np.arange(64) < 32)[None], ck.Quantized.from_checkpoint(tensors, config)


def test_activation_order():
    np.testing.assert_array_equal(run(ck.gemm, *interleaved_groups()), [[176] * 8])


def test_activation_order_with_k_on_two_devices(cpu_devices):
    mesh = jax.make_mesh((2,), ("k",), (jax.sharding.AxisType.Auto,), devices=cpu_devices[:2])
    x, q = interleaved_groups()
    x, q = jax.device_put((x, q), (NamedSharding(mesh, P(None, "k")), NamedSharding(mesh, P("k"))))
    np.testing.assert_array_equal(jax.jit(ck.gemm)(x, q), [[176] * 8])
    assert q.to_checkpoint()[0]["group_index"].ravel().tolist() == [0, 1] * 32


@pytest.mark.parametrize(
    "name",
    [
        "auto_gptq-activation_order",
        "autoawq-groups",
        "compressed_tensors-pack_int4_tensor_zeros",
        "compressed_tensors-pack_int4_group_zeros",
        "compressed_tensors-float_float8_block",
        "compressed_tensors_0_12-activation_order",
    ],
)
def test_experts_that_were_saved_apart_may_be_stacked(name):
    entries, config, _ = SAMPLES[name]
    first = {name: as_array(entry) for name, entry in entries.items()}
    second = {name: x if name == "weight_shape" else x[::-1] for name, x in first.items()}
    q = ck.Quantized.from_checkpoint(jax.tree.map(lambda *x: np.stack(x), first, second), config)
    apart = [in_float64(ck.Quantized.from_checkpoint(x, config)) for x in (first, second)]
    np.testing.assert_array_equal(in_float64(q), apart)
    assert_same_arrays(ck.Quantized.from_checkpoint(*q.to_checkpoint(config)), q)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("transformers-mxfp4", lambda name, x: (f"gate_up_proj_{name}", x)),
        ("transformers-fp8_experts", lambda name, x: (name, x.view(np.uint8))),
        ("auto_gptq-4_bits", lambda name, x: (name, None if name == "g_idx" else x)),
    ],
    ids=["names of gpt-oss", "fp8 as bytes", "no g_idx"],
)
def test_other_spellings(name, change):
    entries, config, _ = SAMPLES[name]
    tensors = dict(change(name, as_array(entry)) for name, entry in entries.items())
    read = ck.Quantized.from_checkpoint
    assert_same_arrays(read(tensors, config), read(entries, config))


def test_early_compressed_tensors_saved_zero_points_unpacked_and_unset_indices():
    entries, config, _ = SAMPLES["compressed_tensors-pack_int4_group_zeros"]
    q = ck.Quantized.from_checkpoint(entries, config)
    early = {"weight_zero_point": np.int8(f64(q.zero_point).T - 8), "weight_g_idx": np.full(64, -1)}
    assert_same_arrays(ck.Quantized.from_checkpoint(entries | early, config), q)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_missing_cut_or_cast_tensor_is_named(name):
    entries, config, _ = SAMPLES[name]
    tensors = {name: as_array(entry) for name, entry in entries.items()}
    for key, x in tensors.items():
        with pytest.raises(ValueError, match=f"'{key}' has dtype complex64"):
            ck.Quantized.from_checkpoint({**tensors, key: np.zeros(x.shape, "complex64")}, config)
        with pytest.raises(ValueError, match=f"'{key}' has shape"):
            ck.Quantized.from_checkpoint({**tensors, key: x[..., :0]}, config)
        # The values' own shape is what the others are held to.
        for axis in range(x.ndim * (key not in ("weight", "qweight", "blocks"))):
            with pytest.raises(ValueError, match=f"'{key}' has shape"):
                ck.Quantized.from_checkpoint({**tensors, key: x.repeat(2, axis)}, config)
        if key != "g_idx" or (config["desc_act"] and config["group_size"] > 0):
            with pytest.raises(ValueError, match=f"'{key}' is missing"):
                ck.Quantized.from_checkpoint({**tensors, key: None}, config)


def with_weights(config, **options):
    group = config["config_groups"]["group_0"]
    return {**group, "weights": group["weights"] | options}


GPTQ, AWQ, FP8 = "auto_gptq-4_bits", "autoawq-groups", "transformers-fp8"
PACKED, BYTES = "compressed_tensors-pack_int4_group", "compressed_tensors-int_int8_channel_zeros"
BAD_OPTIONS = [
    (GPTQ, {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
    (GPTQ, {"quant_method": None}, "no 'quant_method'"),
    (GPTQ, {"quantization_config": {}}, "whole model"),
    (GPTQ, {"bits": 3}, "bits=3"),
    (GPTQ, {"bits": 8}, "'scales' has shape"),
    (GPTQ, {"group_size": 16}, r"'scales' has shape \(2, 32\).*\(4, 32\)"),
    (GPTQ, {"group_size": 0}, "group_size=0"),
    (GPTQ, {"group_size": None}, "no 'group_size'"),
    (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
    (GPTQ, {"format": "bitblas"}, "format='bitblas'"),
    (GPTQ, {"format": "gptq_v2", "checkpoint_format": "gptq"}, "checkpoint_format='gptq'"),
    (GPTQ, {"is_marlin_format": True}, "is_marlin_format"),
    (GPTQ, {"pack_dtype": "int16"}, "pack_dtype"),
    (GPTQ, {"rotation": "hadamard"}, "rotation"),
    (GPTQ, {"dynamic": {"-:.*head": {}, ".*mlp.*": {"bits": 8}}}, "dynamic"),
    (AWQ, {"version": "gemv"}, "version='gemv'"),
    (AWQ, {"backend": "llm-awq"}, "backend"),
    (AWQ, {"bits": 8}, "bits=8"),
    (AWQ, {"zero_point": False}, "zero_point=False"),
    (FP8, {"fmt": "e5m2"}, "fmt='e5m2'"),
    (FP8, {"weight_block_size": None}, "no 'weight_block_size'"),
    (FP8, {"weight_block_size": [32]}, "weight_block_size"),
    (FP8, {"weight_block_size": [32, 16]}, "'weight_scale_inv' has shape"),
    (PACKED, {"format": "marlin-24"}, "format='marlin-24'"),
    (PACKED, {"format": "nvfp4-pack-quantized"}, "nvfp4"),
    (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.*sparse-24"),
    (PACKED, {"transform_config": {"config_groups": {}}}, "transform_config"),
    (PACKED, {"config_groups": {"group_0": {"weights": None}}}, "'weights'"),
]
BAD_WEIGHTS = [
    (PACKED, {"num_bits": 2}, "num_bits=2"),
    (PACKED, {"num_bits": 8}, "'weight_packed'.*num_bits=8"),
    (PACKED, {"type": "float"}, "type='float'"),
    (PACKED, {"strategy": "tensor_group"}, "strategy='tensor_group'"),
    (PACKED, {"strategy": "channel"}, "group_size=32"),
    (PACKED, {"dynamic": True}, "dynamic"),
    (PACKED, {"actorder": "group"}, "'weight_g_idx' is missing"),
    (PACKED, {"symmetric": False}, "'weight_zero_point' is missing"),
    (BYTES, {"symmetric": True}, "'weight_zero_point' is not 0"),
    (BYTES, {"num_bits": 4}, "'weight' has values that num_bits=4"),
]


@pytest.mark.parametrize(("name", "options", "message"), BAD_OPTIONS + BAD_WEIGHTS)
def test_an_option_that_cannot_be_honoured_is_named(name, options, message):
    entries, config, _ = SAMPLES[name]
    if (name, options, message) in BAD_WEIGHTS:
        options = {"config_groups": {"group_0": with_weights(config, **options)}}
    with pytest.raises(ValueError, match=message):
        ck.Quantized.from_checkpoint(entries, config | options)


def test_config_groups_must_agree_on_the_weights():
    entries, config, _ = SAMPLES[PACKED]
    groups = {"a": with_weights(config), "b": with_weights(config, observer="mse"), "c": {}}
    q = ck.Quantized.from_checkpoint(entries, config | {"config_groups": groups})
    assert_same_arrays(q, ck.Quantized.from_checkpoint(entries, config))
    groups["b"] = with_weights(config, num_bits=8)
    with pytest.raises(ValueError, match=r"config_groups \['a', 'b'\]"):
        ck.Quantized.from_checkpoint(entries, config | {"config_groups": groups})


@pytest.mark.parametrize(
    ("name", "tensors", "error", "message"),
    [
        (GPTQ, {"g_idx": np.arange(64) // 16}, ValueError, "'g_idx' runs from 0 to 3"),
        (GPTQ, {"g_idx": np.full(64, -1)}, ValueError, "'g_idx' runs from -1"),
        (GPTQ, {"scales": [1.0]}, TypeError, "'scales' must be an array"),
        (PACKED, {"weight_g_idx": np.zeros(64, int)}, ValueError, "32 rows in each group"),
        (PACKED, {"weight_shape": np.array([64, 30])}, ValueError, "'weight_shape'"),
        ("transformers-mxfp4", {"down_proj_blocks": np.ones(1)}, ValueError, "several layers"),
    ],
)
def test_tensors_that_make_no_sense(name, tensors, error, message):
    entries, config, _ = SAMPLES[name]
    with pytest.raises(error, match=message):
        ck.Quantized.from_checkpoint(entries | tensors, config)


def test_arguments_of_the_wrong_kind():
    entries, config, _ = SAMPLES[GPTQ]
    with pytest.raises(TypeError, match="config must be a dict"):
        ck.Quantized.from_checkpoint(entries, "gptq")
    with pytest.raises(TypeError, match="tensors must be a dict"):
        ck.Quantized.from_checkpoint([*entries.items()], config)
    with pytest.raises(TypeError, match="is traced"):
        jax.jit(lambda q: q.to_checkpoint()[0])(ck.Quantized.from_checkpoint(entries, config))
