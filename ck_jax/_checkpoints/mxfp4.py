"""MXFP4, as in gpt-oss: each 32 float4 values along K are 16 bytes, and share a power of two."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from ck_jax._checkpoints import packing
from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import Weight, cannot_hold, matrix_block, powers_of_two

_BLOCK = 32


def read(tensors: Tensors, config: Config) -> Weight:
    prefix = _prefix(tensors)
    blocks = tensors.matrix(f"{prefix}blocks", ("uint8",), rank=3)
    if blocks.shape[-1] != _BLOCK // 2:
        raise ValueError(
            f"The tensor '{prefix}blocks' has shape {blocks.shape}, and not (..., N, K / 32, 16)."
        )
    scale = tensors.get(f"{prefix}scales", ("uint8", "float8_e8m0fnu"), blocks.shape[:-1])
    values = packing.unpack(blocks, 4).reshape(*blocks.shape[:-2], -1).view(jnp.float4_e2m1fn)
    return Weight(values.mT, scale.view(jnp.float8_e8m0fnu).mT, matrix_block(values, _BLOCK, 1))


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    k, _ = weight.matrix_shape("MXFP4", ("float4_e2m1fn",))
    if k % _BLOCK:
        raise cannot_hold("MXFP4", f"its {k} rows are not a multiple of {_BLOCK}")
    weight.check_no_zero_point("MXFP4")
    scales = powers_of_two("MXFP4", weight.in_blocks("MXFP4", _BLOCK, 1).scale).mT
    blocks = packing.pack(packing.bit_patterns(weight.values, 4).mT, 4, np.uint8)
    return {"blocks": blocks.reshape(*scales.shape, -1), "scales": scales.view(np.uint8)}


def exact_config(weight: Weight) -> dict[str, Any] | None:
    """The config that gives back `weight` with its types and blocks, if there is one."""
    values = weight.values
    is_exact = (
        (values.dtype, weight.scale.dtype) == (jnp.float4_e2m1fn, jnp.float8_e8m0fnu)
        and weight.block == matrix_block(values, _BLOCK, 1)
        and values.shape[-2] % _BLOCK == 0
        and weight.zero_point is None
    )
    return {"quant_method": "mxfp4"} if is_exact else None


def _prefix(tensors: Tensors) -> str:
    """The layer's name, which is part of the last names in `gate_up_proj_blocks`."""
    names = [name for name in tensors.entries if str(name).endswith("blocks")]
    if len(names) > 1:
        raise ValueError(f"The tensors {names} are of several layers; give those of one.")
    return names[0].removesuffix("blocks") if names else ""
