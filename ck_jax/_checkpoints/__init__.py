"""Reads and writes one layer of a quantized checkpoint, in NumPy on the host.

Each format is a module with `read(tensors, config)` and `write(weight, config)`.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from ck_jax._checkpoints import awq, compressed_tensors, fp8, gptq, mxfp4, native
from ck_jax._checkpoints.inputs import Config, Tensors, as_numpy
from ck_jax._checkpoints.weight import FLOATS, Weight, default_dtype

_FORMATS = {
    "gptq": gptq,
    "awq": awq,
    "compressed-tensors": compressed_tensors,
    "mxfp4": mxfp4,
    "fp8": fp8,
    "ck_jax": native,
}
# No published format says which float type a weight stands for. Their readers ignore this key.
_DTYPE_KEY = "ck_jax_dtype"


def read(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> Weight:
    options = Config(config)
    weight = _format(options).read(Tensors(tensors), options)
    return replace(weight, dtype=options.dtype(_DTYPE_KEY, default_dtype(weight.scale)))


def write(
    weight: Weight, config: Mapping[str, Any] | None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays of `weight` may be on any device."""
    arrays = {name: x for name, x in weight.arrays.items() if x is not None}
    on_host: dict[str, Any] = {k: as_numpy(x, f"Quantized.{k}") for k, x in arrays.items()}
    weight = replace(weight, **on_host)
    if config is None:
        config = _exact_config(weight)
    options = Config(config)
    tensors = _format(options).write(weight, options)
    # safetensors saves an array's memory as it lies, whatever its strides.
    in_order = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    return in_order, copy.deepcopy(dict(config))


def _format(config: Config) -> ModuleType:
    if "quantization_config" in config.entries:
        raise ValueError('The config is a whole model\'s; give config["quantization_config"].')
    return _FORMATS[config.choice("quant_method", tuple(_FORMATS))]


def _exact_config(weight: Weight) -> dict[str, Any]:
    """A config that gives back the same types and blocks: a published one, if any does."""
    config = None
    if weight.is_matrix and weight.group_index is None:
        describe = compressed_tensors if weight.scale.dtype.name in FLOATS else mxfp4
        config = describe.exact_config(weight)
    config = config or native.exact_config(weight)
    if weight.dtype != default_dtype(weight.scale):
        config[_DTYPE_KEY] = np.dtype(weight.dtype).name
    return config
