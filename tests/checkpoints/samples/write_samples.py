r"""Writes the samples beside it: weights that each format's own library packed, and unpacked again.

    pip install torch==2.13.0 transformers==5.27.1 accelerate pydantic loguru pillow \
        datasets protobuf requests threadpoolctl
    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.21.0 \
        gptqmodel==7.7.0 defuser device-smi logbar pypcre tokenicer
    python write_samples.py auto_gptq gptqmodel autoawq compressed_tensors transformers

Activation order has left compressed-tensors, so its samples come from an earlier release:

    pip install --no-deps compressed-tensors==0.12.2
    python write_samples.py compressed_tensors_0_12

Each file holds `<sample>.<tensor>`, `<sample>.expected`, which is the library's (K, N) weight, and
each sample's `quantization_config` as metadata.
"""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

K, N, GROUP = 64, 32, 32


def bare_package(name):
    """Lets a package's modules be imported without its `__init__`, which needs much more."""
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def on_a_grid(bits, group_size, sym=False, desc_act=False, with_zero=False):
    """A linear layer whose weights have exact codes, and its scales, zero points and groups."""
    g_idx = torch.arange(K, dtype=torch.int32) // (K if group_size == -1 else group_size)
    g_idx = g_idx[torch.randperm(K)] if desc_act else g_idx
    scales = (torch.rand(N, int(g_idx.max()) + 1) / 50 + 0.01).half().float()
    zeros = torch.randint(1, 2**bits, scales.shape).float()
    if with_zero:  # a zero point of 0, which version 1 of GPTQ stores as -1
        zeros[[0, 1, 7, 12]] = 0
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    linear = torch.nn.Linear(K, N, bias=False)
    linear.weight.data = (torch.randint(2**bits, (N, K)) - zeros[:, g_idx]) * scales[:, g_idx]
    return linear.half(), scales, zeros, g_idx


def stored(layer):
    names = "qweight", "qzeros", "scales", "g_idx"
    return {name: getattr(layer, name).clone() for name in names if hasattr(layer, name)}


def auto_gptq():
    bare_package("auto_gptq")
    bare_package("auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for name, options in {
        "4_bits": {"bits": 4, "group_size": GROUP, "sym": False, "desc_act": False},
        "symmetric": {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
        "8_bits": {"bits": 8, "group_size": GROUP, "sym": False, "desc_act": False},
        "activation_order": {"bits": 4, "group_size": 16, "sym": False, "desc_act": True},
        "short_last_group": {"bits": 4, "group_size": 48, "sym": False, "desc_act": True},
        "one_group": {"bits": 4, "group_size": -1, "sym": False, "desc_act": True},
    }.items():
        layer = QuantLinear(options["bits"], options["group_size"], K, N, False)
        layer.pack(*on_a_grid(**options))
        yield name, stored(layer), {"quant_method": "gptq", **options}, layer(torch.eye(K).half())


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for version, bits in [("gptq", 4), ("gptq", 8), ("gptq_v2", 4), ("gptq_v2", 8)]:
        options = {"bits": bits, "group_size": GROUP, "sym": False, "desc_act": bits == 8}
        config = QuantizeConfig(**options, format=version, offload_to_disk=False)
        config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
        layer = TorchLinear(**options, in_features=K, out_features=N, bias=False)
        layer.pack_original(*on_a_grid(**options, with_zero=True))
        layer.post_init()
        expected = layer.dequantize_weight()
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, config)
        yield f"{version}_{bits}_bits", stored(layer), config.to_dict(), expected


def autoawq():
    bare_package("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for name, group_size in {"groups": GROUP, "one_group": -1}.items():
        linear, scales, zeros, _ = on_a_grid(4, group_size, with_zero=True)
        size = K if group_size == -1 else group_size
        layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T)
        config = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
        expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size)
        yield name, stored(layer), {"quant_method": "awq", **config}, expected


def compressed_config(layout, scheme):
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=layout, quantization_status="compressed"
    )
    return config.model_dump(mode="json")


def calibrated(shape, scale_shape, arguments):
    """A random weight, with scales and zero points under which it takes most codes."""
    limit = 2 ** (arguments.num_bits - 1)
    state = {"weight": torch.randn(shape), "weight_scale": (torch.rand(scale_shape) + 2) / limit}
    state = {name: tensor.bfloat16() for name, tensor in state.items()}
    if not arguments.symmetric:
        state["weight_zero_point"] = torch.randint(-limit, limit, scale_shape, dtype=torch.int8)
    if not arguments.symmetric and arguments.type == "float":
        # In float32, the library takes a value less its zero point without rounding.
        state = {name: tensor.float() for name, tensor in state.items()}
        state["weight_zero_point"] = (state["weight_zero_point"] / 16).to(torch.float8_e4m3fn)
    return state


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    strategies = {
        "tensor": ({}, (1,)),
        "channel": ({}, (N - 2, 1)),
        "group": ({"group_size": GROUP}, (N - 2, K // GROUP)),
        "block": ({"block_structure": [16, 32]}, (2, K // 32)),
    }
    for layout, kind, bits, symmetric, strategy, experts in [
        *(("pack", "int", 4, s, t, ()) for s in (True, False) for t in strategies),
        *(("pack", "int", 8, s, "group", ()) for s in (True, False)),
        ("pack", "int", 4, False, "group", (2,)),
        *(("int", "int", 8, s, "channel", ()) for s in (True, False)),
        ("int", "int", 4, True, "group", ()),
        ("naive", "int", 8, False, "tensor", ()),
        *(("float", "float", 8, True, t, ()) for t in strategies),
        ("float", "float", 8, False, "channel", ()),
    ]:
        options, scale_shape = strategies[strategy]
        arguments = QuantizationArgs(
            num_bits=bits, type=kind, symmetric=symmetric, strategy=strategy, **options
        )
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        compressor = BaseCompressor.get_value_from_registry(f"{layout}-quantized")
        # N - 2 rows leave the last word of zero points, and the last block, partly empty.
        state = calibrated((*experts, N - 2, K), (*experts, *scale_shape), arguments)
        tensors = compressor.compress(state, scheme)
        name = f"{layout}_{kind}{bits}_{strategy}{'_zeros' * (not symmetric)}"
        config = compressed_config(f"{layout}-quantized", scheme)
        expected = compressor.decompress(tensors, scheme)["weight"].mT
        yield name + "_experts" * len(experts), tensors, config, expected


def compressed_tensors_0_12():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    arguments = QuantizationArgs(num_bits=4, group_size=16, actorder="group")
    state = calibrated((N, K), (N, K // 16), arguments)
    g_idx = (torch.randperm(K) // 16).int()
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(
        state["weight"], state["weight_scale"], arguments, g_idx=g_idx
    )
    tensors |= {"weight_scale": state["weight_scale"], "weight_g_idx": g_idx}
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    expected = compressor.decompress_weight(tensors, arguments).T
    yield "activation_order", tensors, compressed_config("pack-quantized", scheme), expected


def transformers():
    from transformers import FineGrainedFP8Config, Mxfp4Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # Packing MXFP4 takes a GPU, but any bytes are a weight.
    blocks = torch.randint(256, (2, N, K // 32, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, blocks.shape[:-1], dtype=torch.uint8)
    expected = convert_moe_packed_tensors(blocks, scales)
    yield "mxfp4", {"blocks": blocks, "scales": scales}, Mxfp4Config().to_dict(), expected

    for name, experts, scale_fmt in [("fp8", (), "float"), ("fp8_experts", (2,), "ue8m0")]:
        config = FineGrainedFP8Config(weight_block_size=(16, 32), scale_fmt=scale_fmt)
        quantizer = SimpleNamespace(quantization_config=config)
        packed = Fp8Quantize(quantizer).convert({"weight": torch.randn(*experts, N, K)})
        expected = Fp8Dequantize(quantizer)._dequantize_one(*packed.values()).mT
        yield name, packed, config.to_dict(), expected


for library in sys.argv[1:]:
    torch.manual_seed(0)
    arrays, configs = {}, {}
    for sample, tensors, config, expected in globals()[library]():
        configs[sample] = json.dumps(config)
        for name, tensor in {**tensors, "expected": expected}.items():
            arrays[f"{sample}.{name}"] = tensor.detach().contiguous().clone()
    save_file(arrays, Path(__file__).with_name(f"{library}.safetensors"), configs)
