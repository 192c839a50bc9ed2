"""AWQ's "gemm" layout: `qweight` and `qzeros` are both packed along N, even columns first."""

import numpy as np

from ck_jax._checkpoints import packing
from ck_jax._checkpoints.gptq import check_plain_layout
from ck_jax._checkpoints.inputs import Config, Tensors
from ck_jax._checkpoints.weight import (
    FLOATS,
    Weight,
    cannot_hold,
    check_symmetric,
    from_codes,
    row_groups,
)

_COLUMNS = np.array([0, 2, 4, 6, 1, 3, 5, 7])  # of a word's codes, from its lowest bits


def read(tensors: Tensors, config: Config) -> Weight:
    symmetric = _is_symmetric(config)
    codes = _unpack(tensors.matrix("qweight", packing.WORDS))
    *stack, k, n = codes.shape
    size = config.group_size(k)
    groups = (*stack, -(-k // size))
    scale = tensors.get("scales", FLOATS, (*groups, n))
    if symmetric and "qzeros" not in tensors:
        raise config.unsupported("zero_point", "Without 'qzeros', the codes have no known meaning.")
    zeros = _unpack(tensors.get("qzeros", packing.WORDS, (*groups, n // 8)))
    if symmetric and (zeros != packing.middle(4)).any():
        raise ValueError("The config has zero_point=False, but the tensor 'qzeros' is not all 8.")
    return from_codes(codes, None if symmetric else zeros, 4, scale, row_groups(codes, size))


def write(weight: Weight, config: Config) -> dict[str, np.ndarray]:
    symmetric = _is_symmetric(config)
    k, n = weight.matrix_shape("AWQ", ("int4", "uint4"))
    if n % 8:
        raise cannot_hold("AWQ", f"its {n} columns are not a multiple of 8")
    weight = weight.in_blocks("AWQ", config.group_size(k), 1)
    codes, zeros = weight.codes("AWQ", 4)
    if symmetric:
        check_symmetric("AWQ", "zero_point=False", zeros, 4)
    return {"qweight": _pack(codes), "qzeros": _pack(zeros), "scales": weight.scale}


def _is_symmetric(config: Config) -> bool:
    """Also checks the other options."""
    check_plain_layout(config)
    config.choice("bits", (4,))
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ("gemm",), "gemm")
    if config.get("backend", None) == "llm-awq":
        raise config.unsupported("backend", "Its layout is not that of version 'gemm'.")
    return not config.choice("zero_point", (True, False), True)


def _unpack(words: np.ndarray) -> np.ndarray:
    return _permuted(packing.unpack(words, 4), np.argsort(_COLUMNS))


def _pack(codes: np.ndarray) -> np.ndarray:
    return packing.pack(_permuted(codes, _COLUMNS), 4)


def _permuted(codes: np.ndarray, order: np.ndarray) -> np.ndarray:
    return codes.reshape(-1, 8).take(order, axis=1).reshape(codes.shape)
