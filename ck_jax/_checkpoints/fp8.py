"""Block-scaled fp8, as in DeepSeek-V3: an (N, K) `weight`, times `weight_scale_inv` in blocks."""

import jax.numpy as jnp
import numpy as np

from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import FLOATS, Weight, matrix_block, powers_of_two


def read(tensors: Tensors, config: Config) -> Weight:
    rows, columns, has_exponents = _options(config)
    values = read_values(tensors)
    *stack, k, n = values.shape
    types = (*FLOATS, "float8_e8m0fnu", *["uint8"] * has_exponents)
    scale = tensors.get("weight_scale_inv", types, (*stack, -(-n // columns), -(-k // rows)))
    if scale.dtype == np.uint8:
        scale = scale.view(jnp.float8_e8m0fnu)
    return Weight(values, scale.mT, matrix_block(values, rows, columns))


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    rows, columns, has_exponents = _options(config)
    weight.matrix_shape("fp8", ("float8_e4m3fn",))
    weight.check_no_zero_point("fp8")
    scale = weight.in_blocks("fp8", rows, columns).scale
    if has_exponents:  # published models store those in float32 as well as in a byte
        scale = powers_of_two("fp8", scale).astype(weight.scale.dtype)
    return {"weight": weight.values.mT, "weight_scale_inv": scale.mT}


def read_values(tensors: Tensors) -> np.ndarray:
    """The (..., K, N) values of an fp8 `weight`, which may be given as its bytes."""
    return tensors.matrix("weight", ("float8_e4m3fn", "uint8")).view(jnp.float8_e4m3fn).mT


def _options(config: Config) -> tuple[int, int, bool]:
    """A block's size along K and along N, and whether the scales are powers of two."""
    config.choice("fmt", ("e4m3",), "e4m3")
    columns, rows = config.sizes("weight_block_size", 2)
    return rows, columns, config.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
