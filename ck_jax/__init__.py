"""Fused norm, GEMM, convolution and attention kernels for JAX."""

from ck_jax._backend import backend
from ck_jax._checkpoints import frameworks as _frameworks
from ck_jax._errors import CompileError, UnsupportedError
from ck_jax._explain import explain
from ck_jax._fuse.api import fuse
from ck_jax._fuse.compare import compare
from ck_jax._ops.attention.api import attention
from ck_jax._ops.conv.api import conv, conv_transpose
from ck_jax._ops.einsum.api import dot_general, einsum
from ck_jax._ops.elementwise import elementwise, saturate_cast, unary_divide
from ck_jax._ops.experts.grouped import grouped_gemm
from ck_jax._ops.experts.moe import moe
from ck_jax._ops.gemm.api import gemm, gemms_saveable, mlp
from ck_jax._ops.loss.api import linear_cross_entropy
from ck_jax._ops.norm.api import group_norm, layer_norm, rms_norm
from ck_jax._ops.norm.normalize import NormStats
from ck_jax._ops.quantization.dequantize import dequantize
from ck_jax._ops.quantization.quantize import quantize
from ck_jax._ops.quantization.quantized import Quantized
from ck_jax._ops.rearrange.api import column_to_image, image_to_column
from ck_jax._programs import jit_shardings as _jit_shardings
from ck_jax._rules import checkify as _checkify
from ck_jax._rules import eager as _eager
from ck_jax._rules.loops import stacks as _stacks
from ck_jax._rules.primitives import export_safety_checks

__version__ = "0.2.0.dev0"

_checkify.register()
_eager.register()
_frameworks.register(Quantized)
_jit_shardings.register()
_stacks.register()

__all__ = [
    "CompileError",
    "NormStats",
    "Quantized",
    "UnsupportedError",
    "attention",
    "backend",
    "column_to_image",
    "compare",
    "conv",
    "conv_transpose",
    "dequantize",
    "dot_general",
    "einsum",
    "elementwise",
    "explain",
    "export_safety_checks",
    "fuse",
    "gemm",
    "gemms_saveable",
    "group_norm",
    "grouped_gemm",
    "image_to_column",
    "layer_norm",
    "linear_cross_entropy",
    "mlp",
    "moe",
    "quantize",
    "rms_norm",
    "saturate_cast",
    "unary_divide",
]
