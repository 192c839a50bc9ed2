"""Our own format, for whatever no published one holds: the arrays of a `Quantized` as they are.

Types that safetensors cannot load into NumPy are stored as bytes, and the config names them.
`values` is flat, with two 4-bit values in a byte, and `shape` gives its shape.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ck_jax._checkpoints import packing
from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import INDICES, Weight, cannot_hold


def read(tensors: Tensors, config: Config) -> Weight:
    config.choice("version", (1,))
    shape = tuple(map(int, tensors.get("shape", INDICES).ravel()))
    size, dtype = math.prod(shape), config.dtype("values")
    if _bits(dtype) == 4:
        codes = packing.unpack(tensors.get("values", ("uint8",), (-(-size // 2),)), 4)
        values = codes[:size].view(dtype)
    else:
        values = _read(tensors, config, "values", (size,))
    scale = _read(tensors, config, "scale")
    optional = {
        name: _read(tensors, config, name) if config.get(name, None) else None
        for name in ("zero_point", "group_index")
    }
    block = None if config.get("block", None) is None else config.sizes("block", len(shape))
    return Weight(values.reshape(shape), scale, block, None, **optional)


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    for key, value in exact_config(weight).items():
        if config.get(key, None) != value:
            raise cannot_hold("ck_jax", f"its {key} is {value}, and not {config.get(key, None)}")
    arrays = {name: x for name, x in weight.arrays.items() if x is not None}
    tensors = {name: x.view(_stored_type(x.dtype)) for name, x in arrays.items()}
    values = tensors["values"].ravel()
    if _bits(weight.values.dtype) == 4:
        values = packing.pack(packing.bit_patterns(values, 4), 4, np.uint8)
    return tensors | {"values": values, "shape": np.array(weight.values.shape, np.int64)}


def exact_config(weight: Weight) -> dict[str, Any]:
    types = {name: None if x is None else x.dtype.name for name, x in weight.arrays.items()}
    block = None if weight.block is None else list(weight.block)
    return {"quant_method": "ck_jax", "version": 1, "block": block, **types}


def _read(tensors: Tensors, config: Config, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    dtype = config.dtype(name)
    return tensors.get(name, (_stored_type(dtype).name,), *shapes).view(dtype)


def _stored_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype.itemsize == 1 and dtype != np.int8 else dtype


def _bits(dtype: np.dtype) -> int:
    return 4 if dtype in (jnp.int4, jnp.uint4, jnp.float4_e2m1fn) else 8 * dtype.itemsize
